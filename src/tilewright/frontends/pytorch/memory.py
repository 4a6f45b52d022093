"""Refuses a module that remembers something between calls outside its buffers, which no trace can follow.

Many modules set attributes harmlessly, to keep a table or a result for the caller. So one that sets any is traced
again with two calls, and the second call is compared with the first.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tilewright.errors import Error
from tilewright.frontends.pytorch.distinct import changed_by, maker
from tilewright.frontends.pytorch.sizes import SYMBOLIC

_PYTORCHS_OWN = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}
_MOST_ELEMENTS_COMPARED = 4096


def _attributes(module: torch.nn.Module) -> dict[tuple[str, str], list[object]]:
    """The contents of each, by its module's path and its name. A buffer counts only as there or not."""
    found: dict[tuple[str, str], list[object]] = {}
    for path, owner in module.named_modules():
        own = {name: value for name, value in vars(owner).items() if name not in _PYTORCHS_OWN}
        own |= {name: None for name, buffer in owner._buffers.items() if buffer is None}
        found |= {(path, name): pytree.tree_leaves(value) for name, value in own.items()}
    return found


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _version(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


@contextlib.contextmanager
def _emptied_again(module: torch.nn.Module) -> Iterator[None]:
    """Exporting puts all other attributes back, but leaves its stand-ins in buffers that were None."""
    empty = [(owner, name) for owner in module.modules() for name, x in owner._buffers.items() if x is None]
    try:
        yield
    finally:
        for owner, name in empty:
            owner._buffers[name] = None


@contextlib.contextmanager
def noting_attributes(module: torch.nn.Module) -> Iterator[dict[str, bool]]:
    """Gives the names of those that change while the module is exported, each with whether it is a number."""
    before: dict[tuple[str, str], list[tuple[object, int]]] = {}
    changed: dict[str, bool] = {}

    def enter(*_: object) -> None:
        before.update((key, [(x, _version(x)) for x in leaves]) for key, leaves in _attributes(module).items())

    def leave(*_: object) -> None:
        after = _attributes(module)
        for key in dict.fromkeys([*before, *after]):
            old, new = before.get(key, []), after.get(key, [])
            pairs = zip(old, new, strict=False)
            if len(old) != len(new) or not all(_is_same(a, b) and n == _version(b) for (a, n), b in pairs):
                is_number = any(isinstance(x, (int, float, *SYMBOLIC)) for x in new)
                changed[key[1]] = changed.get(key[1], False) or is_number

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave), _emptied_again(module):
        yield changed


class _Twice(torch.nn.Module):
    """Each call starts from the same buffers, since a change of those is followed."""

    def __init__(self, once: torch.nn.Module) -> None:
        super().__init__()
        self.once = once

    def forward(self, first: list[torch.Tensor], second: list[torch.Tensor]) -> list[list[object]]:
        buffers = [(owner, name, x) for owner in self.modules() for name, x in owner._buffers.items() if x is not None]
        results = []
        for inputs in (first, second):
            for owner, name, buffer in buffers:
                owner._buffers[name] = buffer.clone()
            results.append(pytree.tree_leaves(self.once(inputs)))
        for owner, name, buffer in buffers:
            owner._buffers[name] = buffer
        return results


def refuse_memory(module: torch.nn.Module, examples: Sequence[torch.Tensor], changed: Mapping[str, bool]) -> None:
    """For a module that takes one list of tensors, and has `changed` those attributes."""
    if not changed:
        return
    refusal = Error(
        f"the model changes its {', '.join(map(repr, changed))} as it runs, and its next call depends on that; keep "
        "what it remembers in buffers that hold tensors from the start, empty ones if need be, and they become state"
    )
    calls = tuple([torch.empty_like(x) for x in examples] for _ in range(2))
    try:
        with _emptied_again(module), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first trace gave them
            program = torch.export.export(_Twice(module), calls, strict=False)
    except Exception as error:  # One call could be traced, so the second is another.
        raise refusal from error
    results = _Results(program, len(examples))
    if results.second_needs_first or (any(changed.values()) and results.differ):
        raise refusal


class _Results:
    """What the two calls of `_Twice` give, as formulas. Equal formulas have one number."""

    def __init__(self, program: ExportedProgram, count: int) -> None:
        self._numbers: dict[str, int] = {}
        self._formulas: dict[fx.Node, int] = {}
        self._from_first: set[fx.Node] = set()
        placeholders, stored = program.graph.find_nodes(op="placeholder"), program.constants
        inputs = placeholders[len(placeholders) - 2 * count :]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            constant = stored.get(spec.target or "")
            is_small = isinstance(constant, torch.Tensor) and constant.numel() <= _MOST_ELEMENTS_COMPARED
            self._note(node, constant.tolist() if is_small else inputs.index(node) % count if node in inputs else node)
        self._from_first.update(inputs[:count])
        for node in program.graph.nodes:
            if node.op == "get_attr":
                self._note(node, "a subgraph")
            elif node.op == "call_function":
                self._follow(node)
        outputs = program.graph.output_node().args[0]
        first, second = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        self.differ = fx.node.map_arg(first, self._now) != fx.node.map_arg(second, self._now)
        self.second_needs_first = any(self._needs_first(y) for y in second if isinstance(y, fx.Node))

    def _note(self, node: fx.Node, formula: object) -> None:
        self._formulas[node] = self._numbers.setdefault(repr(formula), len(self._numbers))

    def _now(self, node: fx.Node) -> list[int]:
        """A view's value also follows the changes of its base."""
        return [self._formulas[node], self._formulas[maker(node)]]

    def _needs_first(self, node: fx.Node) -> bool:
        return node in self._from_first or maker(node) in self._from_first

    def _follow(self, call: fx.Node) -> None:
        formula = (str(call.target), fx.node.map_arg((call.args, call.kwargs), self._now))
        needs_first = any(map(self._needs_first, _read_by(call)))
        for node in (call, *map(maker, changed_by(call))):
            self._note(node, formula)
            if needs_first:
                self._from_first.add(node)


def _read_by(call: fx.Node) -> list[fx.Node]:
    """Its operands, but for one that gives only its type or its shape."""
    name, operands = getattr(call.target, "__name__", "").partition(".")[0], call.all_input_nodes
    if name.startswith("new_") or name.endswith("_like"):
        return operands[1:]
    return operands[:1] if name.endswith("_as") or name == "to" else operands
