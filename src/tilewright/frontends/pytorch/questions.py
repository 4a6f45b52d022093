"""What a program asks of its sizes. PyTorch answers as if every open size were at least 2, and keeps no record."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from tilewright.frontends.pytorch.comparison import named_arguments

_RELATIONS = {f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ASKING = {**_RELATIONS, "__sym_min__": operator.le, "__sym_max__": operator.ge, "__bool__": operator.ne}
_ON_BEHALF_OF_THE_CALLER = (
    "sym_min",
    "sym_max",
    "_tensor_min_max",
    "<lambda>",
    "handle_torch_function",
    "__torch_function__",
)
"""What lies between a model's `min` or `max` and the size."""
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)
_noting = threading.RLock()


class Question(NamedTuple):
    relation: Callable[..., Any]
    operands: tuple[Any, ...]
    """Numbers, which may be symbolic."""
    refuses_zero: bool = False
    """For what is so common, as in x[:, -1:], that a second graph for empty inputs would burden ordinary models."""


@contextlib.contextmanager
def noting_questions() -> Iterator[list[Question]]:
    """Those of the model's Python and of `torch.nn`. The rest of PyTorch asks only to choose layouts and kernels."""
    questions: list[Question] = []

    def noted(method: Callable[..., Any], relation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def ask(size: Any, *other: Any) -> Any:
            if _is_the_models(sys._getframe(1)):
                questions.append(Question(relation, (size, other[0] if other else 0)))
            return method(size, *other)

        return ask

    with _noting, contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in _ASKING.keys() & vars(kind).keys():
                undo.callback(setattr, kind, name, getattr(kind, name))
                setattr(kind, name, noted(getattr(kind, name), _ASKING[name]))
        yield questions


def _is_the_models(frame: FrameType) -> bool:
    while frame.f_back and _is_pytorchs(frame) and frame.f_code.co_name in _ON_BEHALF_OF_THE_CALLER:
        frame = frame.f_back
    return not _is_pytorchs(frame)


def _is_pytorchs(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in ("torch", "sympy") and not module.startswith("torch.nn.")


def any_question(examples: Sequence[torch.Tensor]) -> list[Question]:
    """What to take a program to have asked, if it couldn't be watched."""
    return [Question(operator.eq, (size, n)) for x in examples for size in x.shape for n in (1, 0)]


def implied_questions(module: fx.GraphModule) -> Iterator[Question]:
    """A squeeze asks whether its axes have the size 1, and a slice whether its axis is long enough."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        family = getattr(node.target, "overloadpacket", None)
        if family not in (*_SQUEEZES, torch.ops.aten.slice):
            continue
        given = fx.node.map_arg(named_arguments(node), lambda operand: operand.meta["val"])
        shape, axes = given["self"].shape, given.get("dim", range(given["self"].ndim))
        if family is torch.ops.aten.slice:
            start = 0 if given["start"] is None else given["start"]
            stop = sys.maxsize if given["end"] is None else given["end"]
            operands = shape[axes], start, stop, given["step"], node.meta["val"].shape[axes]
            yield Question(_has_length, operands, refuses_zero=True)
        elif shape:
            yield from (Question(operator.eq, (shape[n], 1)) for n in ([axes] if isinstance(axes, int) else axes))


def _has_length(size: int, start: int, stop: int, step: int, length: int) -> bool:
    return len(range(size)[start:stop:step]) == length
