"""What a program asks of its sizes. PyTorch answers as if every open size were at least 2, and keeps no record."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from tilewright.frontends.pytorch.comparison import named_arguments

aten = torch.ops.aten
_RELATIONS = {f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ASKING = {**_RELATIONS, "__sym_min__": operator.le, "__sym_max__": operator.ge}
_ASKING |= {"__bool__": operator.ne, "__abs__": operator.ge}  # these compare with zero
_ON_BEHALF_OF_THE_CALLER = (
    "sym_min",
    "sym_max",
    "_tensor_min_max",
    "<lambda>",
    "handle_torch_function",
    "__torch_function__",
)
"""What lies between a model's `min` or `max` and the size."""
_Arguments: TypeAlias = Mapping[str, Any]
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
    """Those that operators ask of their operands' sizes."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        ask = _ASKED_BY.get(getattr(node.target, "overloadpacket", None))
        if ask is not None:
            given = fx.node.map_arg(named_arguments(node), lambda operand: operand.meta["val"])
            yield from ask(node.args[0].meta["val"].shape, given, node.meta["val"])


def _of_squeeze(shape: torch.Size, given: _Arguments, _result: Any) -> Iterator[Question]:
    axes = given.get("dim", range(len(shape))) if shape else ()
    return (Question(operator.eq, (shape[n], 1)) for n in ([axes] if isinstance(axes, int) else axes))


def _of_slice(shape: torch.Size, given: _Arguments, result: torch.Tensor) -> Iterator[Question]:
    axis, start = given["dim"], 0 if given["start"] is None else given["start"]
    stop = sys.maxsize if given["end"] is None else given["end"]
    yield Question(_has_length, (shape[axis], start, stop, given["step"], result.shape[axis]), refuses_zero=True)


def _of_select(shape: torch.Size, given: _Arguments, _result: Any) -> Iterator[Question]:
    yield Question(_has_index, (shape[given["dim"]], given["index"]), refuses_zero=True)


def _of_unfold(shape: torch.Size, given: _Arguments, _result: Any) -> Iterator[Question]:
    if shape:
        yield _at_least(shape[given["dimension"]], given["size"])


def _of_pad(shape: torch.Size, given: _Arguments, _result: Any) -> Iterator[Question]:
    for n, width in enumerate(given["pad"] if given["mode"] != "constant" else ()):
        yield _at_least(shape[-1 - n // 2], {"reflect": width + 1, "circular": width, "replicate": 1}[given["mode"]])


def _of_extreme(shape: torch.Size, given: _Arguments, _result: Any) -> Iterator[Question]:
    """No elements have no largest one. With `other`, it is a comparison of two tensors."""
    axes = given.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(len(shape))
    return (_at_least(shape[n], 1) for n in axes if shape and "other" not in given)


def _at_least(size: Any, least: Any) -> Question:
    return Question(operator.ge, (size, least), refuses_zero=True)


def _has_index(size: int, index: int) -> bool:
    return -size <= index < size


def _has_length(size: int, start: int, stop: int, step: int, length: int) -> bool:
    return len(range(size)[start:stop:step]) == length


_ASKED_BY: dict[Any, Callable[[torch.Size, _Arguments, Any], Iterator[Question]]] = {
    **dict.fromkeys([aten.squeeze, aten.squeeze_, aten.squeeze_copy], _of_squeeze),
    **dict.fromkeys([aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.max, aten.min], _of_extreme),
    aten.slice: _of_slice,
    aten.select: _of_select,
    aten.unfold: _of_unfold,
    aten.pad: _of_pad,
}
