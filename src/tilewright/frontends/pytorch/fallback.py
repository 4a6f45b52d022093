"""Finds the calls of a torch.compile graph that we can't convert, and tells the user that PyTorch runs them."""

from __future__ import annotations

import logging
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree

from tilewright.errors import Error
from tilewright.frontends.pytorch.assertions import ASSERTIONS
from tilewright.frontends.pytorch.complex_pairs import Complex, part_type
from tilewright.frontends.pytorch.importer import Importer, is_number, module_path
from tilewright.frontends.pytorch.sizes import SYMBOLIC, Sizes, hint_of, text_of
from tilewright.graph import Symbol, graph_input

log = logging.getLogger("tilewright.pytorch")
_logged: set[str] = set()


@dataclass(frozen=True)
class Refusal:
    subject: str
    reason: str

    @staticmethod
    def of_call(node: fx.Node, reason: str) -> Refusal:
        # PyTorch wraps an operator that has side effects, or that changes its operands, in one of its own.
        target = next((x for x in node.args if isinstance(x, torch._ops.OpOverload)), node.target)
        name = str(target) if isinstance(target, torch._ops.OperatorBase) else getattr(target, "__name__", str(target))
        path = module_path(node)
        return Refusal(name.removesuffix(".default"), f"{reason} (in {path!r})" if path else reason)

    @staticmethod
    def of_graph(error: Exception) -> Refusal:
        return Refusal(f"a graph that can't be compiled ({_reason(error)})", "all of it is affected")


def _reason(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def fall_back(refusals: Iterable[Refusal], allowed: bool) -> None:
    """Logs each subject once in the life of the process, or else raises one error for them all."""
    reasons: dict[str, str] = {}
    for refusal in refusals:
        reasons.setdefault(refusal.subject, refusal.reason)
    if reasons and not allowed:
        lines = [f"  {subject}: {reason}" for subject, reason in sorted(reasons.items())]
        raise Error("\n".join(["the option 'fallback' is False, but PyTorch would have to run:", *lines]))
    for subject, reason in reasons.items():
        if subject not in _logged:
            _logged.add(subject)
            log.warning("Tilewright leaves %s to PyTorch: %s", subject, reason)


def unconvertible(nodes: Sequence[fx.Node]) -> dict[fx.Node, str]:
    """Each with the reason. A converter may refuse some arguments, so each distinct call is converted on trial."""
    sizes, wanted = Sizes(), set(nodes)
    verdicts: dict[Hashable, str | None] = {}
    found = {}
    for node in nodes:
        if node.op == "call_function" and not is_selection(node):
            selected = {user.args[1] for user in node.users if is_selection(user) and user in wanted}
            call = (node.target, repr(fx.node.map_arg((node.args, node.kwargs), _described)), repr(selected))
            if call not in verdicts:
                with unset_fake_temporarily():  # constants are real
                    verdicts[call] = _why_not(node, selected, sizes)
            if reason := verdicts[call]:
                found[node] = reason
        _bind_symbols(node.meta.get("val"), sizes)
    return found


def is_selection(node: fx.Node) -> bool:
    """Whether it picks one of a call's several results."""
    return node.target is operator.getitem


def _described(node: fx.Node) -> Any:
    x = node.meta.get("val")
    if node.op == "get_attr" or not isinstance(x, (torch.Tensor, *SYMBOLIC)):
        return node.name
    if isinstance(x, torch.Tensor):
        return (x.dtype, x.device, x.shape, x.stride(), x.storage_offset()) if _is_plain(x) else node.name
    return text_of(x)


def _is_plain(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _bind_symbols(example: Any, sizes: Sizes) -> None:
    """Makes up a value for each symbol that is new."""
    for x in pytree.tree_leaves(example):
        is_tensor = isinstance(x, torch.Tensor) and _is_plain(x)
        for number in (*x.shape, *x.stride(), x.storage_offset()) if is_tensor else [x]:
            for name in sizes.unbound(text_of(number)) if isinstance(number, SYMBOLIC) else ():
                if isinstance(number, torch.SymFloat):
                    sizes.bind(name, graph_input(name, "float64", ()))
                else:
                    sizes.bind(name, Symbol(name, max(hint_of(number) or 1, 1)))


def _why_not(node: fx.Node, selected: set[Any], sizes: Sizes) -> str | None:
    try:
        for x in pytree.tree_leaves([each.meta.get("val") for each in (*node.all_input_nodes, node)]):
            if isinstance(x, torch.Tensor):
                _require_supported(x)
        if is_number(node) and node.meta.get("unbacked_bindings"):
            raise Error("it has no converter")
        if node.target in ASSERTIONS or is_number(node):
            return None
        importer = Importer(sizes)
        operands = fx.node.map_arg((node.args, node.kwargs), lambda x: _stand_in(x, importer, sizes))
        results = importer.convert_call(node, *operands)
        if selected and max(selected) >= len(results):
            raise Error(f"its result {max(selected)} is not supported")
    except Exception as error:  # a fault of ours is no reason for a valid program to fail
        return _reason(error).partition(f"{node.name}' (")[2].partition("): ")[2] or _reason(error)
    return None


def _require_supported(x: torch.Tensor) -> None:
    part_type(x.dtype)
    if not _is_plain(x):
        raise Error("only dense tensors are supported")
    if str(x.device) not in ("cpu", "cuda:0"):
        raise Error(f"it has a tensor on {x.device}, but only the CPU and the first GPU are supported")


def _stand_in(node: fx.Node, importer: Importer, sizes: Sizes) -> Any:
    x = node.meta.get("val")
    if node.op == "get_attr":
        return importer.convert_call(node, (), {})
    if isinstance(x, torch.Tensor):
        value = graph_input(node.name, part_type(x.dtype), [sizes(text_of(size)) for size in x.shape])
        return Complex(value, value) if x.is_complex() else value
    return sizes(text_of(x)) if isinstance(x, SYMBOLIC) else x
