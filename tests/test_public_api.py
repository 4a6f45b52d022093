"""Pins the public names, their signatures and the command's flags, since whatever is exported stays for good.

After adding to them on purpose: python tests/test_public_api.py
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

from tilewright.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ("tilewright", "tilewright.te", "tilewright.onnx_backend", "tilewright.onnxruntime")
FOR_LOWERING = ("depth_of", "original", "position", "refusal", "require_compute", "require_regroupable", "snapshot")
FOR_LOWERING += ("holds_fragments", "layouts", "runs_in_warps")
"""Members of a schedule and its stages that only our other modules call."""


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, which no caller depends on, and without defaults that have no lasting spelling."""

    def plain(parameter):
        default = parameter.default
        if not (default is parameter.empty or isinstance(default, str | int | float | tuple | None)):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return inspect.Signature([plain(x) for x in inspect.signature(function).parameters.values()])


def class_lines(path, kind):
    """The members that it has from Tilewright's own classes."""
    yield f"class {path}"
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("tilewright")]
    members = {name: member for base in own for name, member in vars(base).items()}
    members |= dict.fromkeys(x.name for x in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else {}
    for name, member in sorted(members.items()):
        if not (name.startswith("_") or name in FOR_LOWERING) or name in ("__call__", "__getitem__"):
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield f"{path}.{name}{signature(getattr(kind, name)) if is_method else ''}"


def module_lines(path):
    module = importlib.import_module(path)
    for name in sorted(module.__all__):
        member = getattr(module, name)
        if inspect.isclass(member):
            yield from class_lines(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}{signature(member) if callable(member) else ''}"


def command_lines(path, command):
    for parameter in command.params:
        spelled = "/".join(parameter.opts) if parameter.param_type_name == "option" else parameter.metavar
        default = f" = {parameter.default!r}" if isinstance(parameter.default, str | int | float) else ""
        yield f"{path} {spelled}{default}"
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{path} {name}", inner)


def public_api():
    names = [line for path in MODULES for line in module_lines(path)]
    return [*names, *command_lines("$ tilewright", typer.main.get_command(app))]


def test_the_public_api_is_as_pinned():
    assert public_api() == PINNED.read_text().splitlines(), __doc__


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
