"""Targets, in the spellings of every release."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from tilewright.errors import Error
from tilewright.target import TargetSpec, parse_spec
from tilewright.target.spec import KINDS
from tvm._modules import missing_attribute
from tvm._scopes import Scope, innermost
from tvm.error import InvalidValue
from tvm.runtime.devices import Device


def _spec(target: Any) -> TargetSpec:
    if isinstance(target, dict) and isinstance(target.get("host"), Target):
        target = {**target, "host": target["host"].spec}
    try:
        return target.spec if isinstance(target, Target) else parse_spec(target)
    except Error as error:
        raise InvalidValue(str(error)) from None


def _option(key: str, default: Any) -> Any:
    return property(lambda self: self.attrs.get(key, default))


class Target(Scope):
    """`spec` is what Tilewright's own functions take."""

    def __init__(self, target: Any, host: Any = None) -> None:
        spec = _spec(target)
        self.spec = spec if host is None else TargetSpec(spec.kind, {**spec.options, "host": _spec(host)})

    @property
    def kind(self) -> SimpleNamespace:
        name = self.spec.kind
        return SimpleNamespace(name=name, default_keys=list(KINDS[name].keys), device_type=self.device_type)

    id = kind

    @property
    def target_name(self) -> str:
        return self.spec.kind

    @property
    def keys(self) -> list[str]:
        return list(self.spec.keys)

    @property
    def attrs(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in self.spec.attributes.items()}

    @property
    def options(self) -> list[str]:
        return str(self).split()[2:]

    @property
    def host(self) -> Target | None:
        return Target(self.spec.options["host"]) if "host" in self.spec.options else None

    @property
    def device_type(self) -> int:
        return Device.STR2MASK[self.spec.device]

    arch = _option("arch", "")
    device_name = _option("device", "")
    libs = _option("libs", [])
    mattr = _option("mattr", [])
    mcpu = _option("mcpu", "")
    model = _option("model", "unknown")
    tag = _option("tag", "")
    max_num_threads = _option("max_num_threads", 1)
    max_shared_memory_per_block = _option("max_shared_memory_per_block", 48 << 10)
    max_function_args = _option("max_function_args", 0)
    thread_warp_size = _option("thread_warp_size", 1)

    def get_target_device_type(self) -> int:
        return self.device_type

    def with_host(self, host: Any = None) -> Target:
        return Target(self, host)

    def export(self) -> dict[str, Any]:
        host = {"host": self.host.export()} if self.host else {}
        return {"kind": self.spec.kind, "keys": self.keys, **self.attrs, **host}

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not ((target := innermost(Target)) or allow_none):
            raise InvalidValue("there is no current target; put this under `with tvm.target.Target(...)`")
        return target

    @staticmethod
    def list_kinds() -> list[str]:
        return list(KINDS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and (str(self), self.host) == (str(other), other.host)

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return str(self.spec)


create = Target
current_target = Target.current


def _preset(text: str) -> Callable[..., Target]:
    def constructor(model: str = "unknown", options: str | Iterable[str] | None = None) -> Target:
        base = parse_spec(text)
        words = options if isinstance(options, str) else " ".join(options or ())
        given = _spec(f"{base.kind} {words}").options
        return Target(TargetSpec(base.kind, {**base.options, "model": model, **given}))

    return constructor


rocm = _preset("rocm")
mali = _preset("opencl -device=mali")
bifrost = _preset("opencl -device=bifrost")
adreno = _preset("opencl -device=adreno")
intel_graphics = _preset("opencl -device=intel_graphics -thread_warp_size=16")

_ARM_BOARDS = {
    "aarch64-linux-gnu": ("rasp4b64", "rk3399"),
    "arm64-linux-android": ("mate10", "mate10pro", "p20", "p20pro", "pixel2"),
    "armv7l-linux-gnueabihf": ("pynq", "rasp3b", "rasp4b"),
}


def arm_cpu(model: str = "unknown", options: str | Iterable[str] | None = None) -> Target:
    """The name of a board also says which system to compile for."""
    system = "".join(f" -mtriple={triple} -mattr=+neon" for triple, boards in _ARM_BOARDS.items() if model in boards)
    return _preset(f"llvm -device=arm_cpu{system}")(model, options)


def rasp(options: str | Iterable[str] | None = None) -> Target:
    return arm_cpu("rasp3b", options)


def llvm_version_major(allow_none: bool = False) -> int:
    from llvmlite import binding

    return int(binding.llvm_version_info[0])


def cuda(model: str = "unknown", arch: Any = None, options: Any = None) -> Target:
    if arch is not None and not (isinstance(arch, str) and arch.startswith("sm_")):
        arch, options = None, arch  # where the options stood before there was an architecture
    return _preset(f"cuda -arch={arch}" if arch else "cuda")(model, options)


def generic_func(fdefault: Callable[..., Any]) -> Any:
    """A function that `register(keys)` specialises for the targets with those keys."""
    special: dict[str, Callable[..., Any]] = {}

    @functools.wraps(fdefault)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        target = Target.current()
        keys = target.keys if target else []
        return next((special[key] for key in keys if key in special), fdefault)(*args, **kwargs)

    def register(key: str | Iterable[str], func: Any = None, override: bool = False) -> Any:
        if func is None:
            return functools.partial(register, key, override=override)
        for each in [key] if isinstance(key, str) else key:
            if each in special and not override:
                raise InvalidValue(f"{fdefault.__name__} is registered for {each!r} already")
            special[each] = func
        return func

    vars(dispatch).update(register=register, fdefault=fdefault, dispatch_dict=special)
    return dispatch


__getattr__ = missing_attribute(__name__)
