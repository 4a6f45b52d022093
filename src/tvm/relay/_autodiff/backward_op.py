"""Each operator has a companion, such as `nn.dense.grad`, whose definition differentiates that operator's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container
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


@functools.cache
def backward_op(forward: Op) -> Op:
    """It takes the gradients at the results, the results, and all that `forward` took. It gives a tuple with the
    gradient at each of the parameters that its attribute `wrt` names."""
    names = _own_names(forward)

    def definition(**given: Any) -> tuple[Any, ...]:
        cotangents, results, wanted = map(given.pop, names)
        if not set(wanted) <= set(given):
            raise TVMError(f"wrt must name some of {list(given)}, not {list(wanted)}")
        # Copies, because two arguments may be one value, or one may be computed from another.
        given |= {name: _each_tensor(ops.copy, given[name]) for name in wanted}
        outputs, results, cotangents = map(_tensors, (forward.definition(**given), results, cotangents))
        if not len(outputs) == len(results) == len(cotangents):
            raise TVMError(f"it needs {len(outputs)} results, and a gradient for each")
        inputs = _tensors([given[name] for name in wanted])
        known = {y: same for y, same in zip(outputs, results, strict=True) if same_shape(y.shape, same.shape)}
        found = dict(zip(inputs, gradients(outputs, cotangents, inputs, known), strict=True))

        def gradient_at(argument: object) -> object:
            if isinstance(argument, tuple):
                return tuple(map(gradient_at, argument))
            return found[argument] if isinstance(argument, Value) else constant(0, outputs[0].dtype)

        return tuple(gradient_at(given[name]) for name in wanted)

    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    definition.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *(inspect.Parameter(name, plain, annotation="Values") for name in names[:2]),
            *forward.signature.parameters.values(),
            inspect.Parameter(names[2], inspect.Parameter.KEYWORD_ONLY, annotation="Any"),
        ]
    )
    inputs = " ".join([*names[:2], *forward.inputs])
    return Op(forward.name + GRADIENT_SUFFIX, definition, in_full=forward.in_full, inputs=inputs)


def named(name: str) -> Op:
    """The companion that has this name, as a saved program refers to it."""
    order = name.count(GRADIENT_SUFFIX)
    if order > _HIGHEST_ORDER:
        raise TVMError(f"a saved program can't have derivatives of an order above {_HIGHEST_ORDER}")
    return backward_op(get(name.removesuffix(GRADIENT_SUFFIX)))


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
