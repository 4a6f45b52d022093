"""Each operator has a companion, such as `nn.dense.grad`, whose definition differentiates that operator's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.graph.autodiff import gradients
from tilewright.ir.shapes import same_shape
from tvm.error import TVMError
from tvm.relay._custom import CustomOp
from tvm.relay._operator import GRADIENT_SUFFIX, Argument, Op, get
from tvm.relay.expr import Call, Expr, Tuple, TupleGetItem

_HIGHEST_ORDER = 32


def _own_names(forward: Op) -> list[str]:
    """Those of the companion's own parameters, which are numbered if it is a companion's companion."""
    order = forward.name.count(GRADIENT_SUFFIX)
    return [f"{name}{order + 1}" if order else name for name in ("cotangent", "result", "wrt")]


class BackwardOp(Op):
    """It takes the gradients at the results, the results, and all that `forward` took. It gives a tuple with the
    gradient at each of the parameters that its attribute `wrt` names."""

    def __init__(self, forward: Op) -> None:
        _check_order(forward.name + GRADIENT_SUFFIX)
        self.forward, names = forward, _own_names(forward)

        def definition(**given: Any) -> tuple[object, ...]:
            cotangents, results, wanted = map(given.pop, names)
            return _differentiate(forward, given, cotangents, results, wanted)

        plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
        definition.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                *(inspect.Parameter(name, plain, annotation="Values") for name in names[:2]),
                *forward.signature.parameters.values(),
                inspect.Parameter(names[2], inspect.Parameter.KEYWORD_ONLY, annotation="Any"),
            ]
        )
        inputs = " ".join([*names[:2], *forward.inputs])
        super().__init__(forward.name + GRADIENT_SUFFIX, definition, in_full=forward.in_full, inputs=inputs)

    def kept_as_tensors(self, given: Mapping[str, object]) -> set[str]:
        """A number has no gradient, so one that needs a gradient stays a tensor: the start of a range, for one."""
        wanted, parameters = given[_own_names(self.forward)[2]], self.signature.parameters
        numbers = {name for name, each in parameters.items() if each.annotation == "Numbers"}
        varied = numbers.intersection(wanted) if isinstance(wanted, tuple | list) else set()
        return self.tensors | self.forward.kept_as_tensors(given) | varied

    def _compared(self) -> list[tuple[str, object]]:
        return [("forward", self.forward)]

    def __reduce__(self) -> tuple[Any, ...]:
        return backward_op, (self.forward,)


@functools.cache
def backward_op(forward: Op) -> BackwardOp:
    return BackwardOp(forward)


def named(name: str) -> Op:
    """The companion that has this name, as a program's text refers to it."""
    _check_order(name)
    return backward_op(get(name.removesuffix(GRADIENT_SUFFIX)))


def _check_order(name: str) -> None:
    if name.count(GRADIENT_SUFFIX) > _HIGHEST_ORDER:
        raise TVMError(f"a program can't have derivatives of an order above {_HIGHEST_ORDER}")


def _differentiate(
    forward: Op, given: Mapping[str, object], cotangents: object, results: object, wanted: Sequence[str]
) -> tuple[object, ...]:
    if not set(wanted) <= set(given):
        raise TVMError(f"wrt must name some of {list(given)}, not {list(wanted)}")
    # Copies, because two arguments may be one value, or one may be computed from another.
    varied = {name: _each_tensor(ops.copy, given[name]) for name in wanted}
    outputs, stored, seeds = map(_tensors, (forward.definition(**{**given, **varied}), results, cotangents))
    if not len(outputs) == len(stored) == len(seeds):
        raise TVMError(f"it needs {len(outputs)} results, and a gradient for each")
    inputs = _tensors(list(varied.values()))
    known = {y: same for y, same in zip(outputs, stored, strict=True) if same_shape(y.shape, same.shape)}
    found = dict(zip(inputs, gradients(outputs, seeds, inputs, known), strict=True))

    def gradient_at(argument: object) -> object:
        if isinstance(argument, tuple):
            return tuple(map(gradient_at, argument))
        return found[argument] if isinstance(argument, Value) else constant(0, outputs[0].dtype)

    return tuple(gradient_at(varied[name]) for name in wanted)


def _tensors(thing: object) -> list[Value]:
    if isinstance(thing, tuple | list):
        return [x for part in thing for x in _tensors(part)]
    return [thing] if isinstance(thing, Value) else []


def _each_tensor(function: Callable[[Value], Value], thing: object) -> object:
    if isinstance(thing, tuple):
        return tuple(_each_tensor(function, part) for part in thing)
    return function(thing) if isinstance(thing, Value) else thing


def backward(call: Call, cotangents: Expr, results: Expr, varied: Container[int]) -> dict[int, Expr]:
    """The gradients at the arguments that have the positions `varied`."""
    op, wrt = backward_op(call.op), _own_names(call.op)[2]
    if isinstance(call.op, CustomOp):  # its definition takes all arguments as one, and all attributes as another
        attrs = op.attributes({"attrs": call.attrs, wrt: ("inputs",)})
        found = TupleGetItem(Call(op, [cotangents, results, Tuple(call.args)], attrs, span=call.span), 0)
        return {n: TupleGetItem(found, n) for n in range(len(call.args)) if n in varied}
    extra = {name: at.position for name, at in call.attrs.items() if isinstance(at, Argument)}
    positions = {name: n for n, name in enumerate(call.op.inputs)} | extra
    wanted = {name: n for name, n in positions.items() if n in varied}
    given = call.attrs.given | {name: Argument(n + 2) for name, n in extra.items()} | {wrt: tuple(wanted)}
    made = Call(op, [cotangents, results, *call.args], op.attributes(given), span=call.span)
    return {n: TupleGetItem(made, place) for place, n in enumerate(wanted.values())}
