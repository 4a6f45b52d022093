"""Recurrent layers, with ONNX's shapes and orders of gates.

`x` is (time, batch, inputs), `w` is (directions, gates * units, inputs) and `r` is (directions, gates * units, units).
`bias` holds the input's biases and then the recurrent ones. States are (directions, batch, units). The results are
every step's output, as (time, batch, directions, units), and the last states.

Past its length, a sequence keeps its states and gives zeros. Backwards, it begins at its own end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir, te
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import format_shape, product
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.linear import matmul
from tilewright.ops.movement import pad, reshape, slice_axis, split, swap_last_axes
from tilewright.ops.properties import Properties, TensorLike
from tilewright.ops.rules import Requirements, accumulator, one_of, widen
from tilewright.te import Tensor, compute
from tilewright.te.recurrence import scan

__all__ = ["Activation", "gru", "lstm", "rnn"]

_FORMULAS: dict[str, Callable[[Expr, float, float], Expr]] = {
    "relu": lambda x, alpha, beta: ir.maximum(x, 0),
    "tanh": lambda x, alpha, beta: intrinsics.tanh(x),
    "sigmoid": lambda x, alpha, beta: intrinsics.sigmoid(x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha, beta: ir.select(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha, beta: ir.select(x < alpha, 0, x),
    "scaledtanh": lambda x, alpha, beta: intrinsics.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: ir.clamp(x * alpha + beta, 0, 1),
    "elu": lambda x, alpha, beta: ir.select(x < 0, intrinsics.expm1(x) * alpha, x),
    "softsign": lambda x, alpha, beta: x / (1 + intrinsics.absolute(x)),
    "softplus": lambda x, alpha, beta: ir.maximum(x, 0) + intrinsics.log1p(intrinsics.exp(-intrinsics.absolute(x))),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL = {"rnn": ("tanh",), "gru": ("sigmoid", "tanh"), "lstm": ("sigmoid", "tanh", "tanh")}
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 1.0
    beta: float = 0.0

    def __call__(self, x: Expr) -> Expr:
        one_of(self.name, list(_FORMULAS), "activation")
        return _FORMULAS[self.name](x, self.alpha, self.beta)


@dataclass(frozen=True)
class Cell:
    """What a step does to one unit. `activations` are those of one direction after those of the other."""

    kind: str
    backwards: tuple[bool, ...]
    activations: tuple[Activation, ...]
    clip: float | None = None
    linear_before_reset: bool = False
    input_forget: bool = False

    @property
    def phases(self) -> list[range]:
        """The gates whose products can be computed together. Each phase multiplies the first of the states."""
        waits = self.kind == "gru" and not self.linear_before_reset
        return [range(2), range(2, 3)] if waits else [range(_GATES[self.kind])]

    def time(self, direction: Expr, step: Expr, steps: Dim) -> Expr:
        return _by_direction(direction, [steps - 1 - step if back else step for back in self.backwards])

    def advance(
        self,
        gates: range,
        direction: Expr,
        states: Sequence[Expr],
        given: Sequence[Expr],
        sums: Sequence[Expr],
        extra: Callable[[int], Expr] | None,
        active: Expr,
    ) -> list[Expr]:
        """The states after a phase, from the input's and the state's parts of its gates.

        `extra` gives an LSTM's peepholes, or the bias under a GRU's reset gate.
        """

        def activate(number: int, x: Expr, clipped: bool = True) -> Expr:
            x = ir.clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x
            return _by_direction(direction, [each(x) for each in self.activations[number :: len(_USUAL[self.kind])]])

        def peeping(gate: int, memory: Expr) -> Expr:
            return activate(0, totals[gate] + extra(gate) * memory if extra else totals[gate])

        totals = [a + b for a, b in zip(given, sums, strict=True)]
        if self.kind == "rnn":
            new = [activate(0, totals[0])]
        elif self.kind == "lstm":
            admitted = peeping(0, states[1])
            kept = 1 - admitted if self.input_forget else peeping(2, states[1])
            memory = kept * states[1] + admitted * activate(1, totals[3])
            new = [peeping(1, memory) * activate(2, memory, clipped=False), memory]
        elif self.linear_before_reset:
            kept, recalled = activate(0, totals[0]), sums[2] + extra(0) if extra else sums[2]
            new = [(1 - kept) * activate(1, given[2] + activate(0, totals[1]) * recalled) + kept * states[0]]
        elif gates.start == 0:
            return [activate(0, totals[1]) * states[0], activate(0, totals[0]), states[0]]
        else:
            _, kept, *states = states
            new = [(1 - kept) * activate(1, totals[0]) + kept * states[0]]
        return [ir.select(active, after, before) for after, before in zip(new, states, strict=False)]


def _by_direction(direction: Expr, values: Sequence[Expr]) -> Expr:
    return values[0] if values[0] is values[-1] else ir.select(direction.equal(0), values[0], values[1])


def is_active(lengths: Any, row: Expr, time: Expr, steps: Dim) -> Expr:
    return ir.const(True) if lengths is None else time < intrinsics.checked_index(lengths[(row,)], steps + 1)


@operator(Kind.HEAVY, Properties(flops=lambda call: 2 * product(call.output.shape) * call.operands[1].shape[1]))
def recur(
    given: Tensor,
    r: Tensor,
    hidden: Tensor | None,
    memory: Tensor | None,
    lengths: Tensor | None,
    extras: Tensor | None,
    *,
    cell: Cell,
) -> tuple[Tensor, ...]:
    """`given` is the input's part of each gate, as (time, batch, directions, gates * units)."""
    (steps, batch, directions, _), units, requires = given.shape, r.shape[-1], Requirements()
    shape, starts = (directions, batch, units), [hidden, memory][: 1 + (cell.kind == "lstm")]
    for state in starts:
        _require_shape(requires, state, shape, "an initial state")
    _require_shape(requires, lengths, (batch,), "the lengths")

    def phase(gates: range, before: Sequence[Tensor], lag: int) -> Sequence[Tensor]:
        def element(step: Expr, d: Expr, row: Expr, unit: Expr) -> list[Expr]:
            def product(gate: int) -> Expr:
                k = te.reduce_axis(units)
                return te.sum(before[0][step - lag, d, row, k] * widen(r[d, gate * units + unit, k]), k)

            time, states = cell.time(d, step - 1, steps), [state[step - lag, d, row, unit] for state in before]
            parts = [given[time, row, d, gate * units + unit] for gate in gates]
            extra = None if extras is None else lambda n: widen(extras[d, n * units + unit])
            active = is_active(lengths, row, time, steps)
            return cell.advance(gates, d, states, parts, list(map(product, gates)), extra, active)

        results = compute((steps + 1, *shape), element, cell.kind)
        return [results] if isinstance(results, Tensor) else results

    def first(start: Tensor | None) -> Tensor:
        return compute((1, *shape), lambda *i: ir.cast(0 if start is None else start[i[1:]], given.dtype), "first")

    seen = [te.placeholder((steps + 1, *shape), given.dtype, "state") for _ in starts]
    updates: Sequence[Tensor] = seen
    for gates in cell.phases:
        updates = phase(gates, updates, lag=int(gates.start == 0))
    history = scan(list(map(first, starts)), updates, seen, name=cell.kind)
    history = [history] if isinstance(history, Tensor) else history

    def output(time: Expr, row: Expr, d: Expr, unit: Expr) -> Expr:
        value = history[0][cell.time(d, time, steps) + 1, d, row, unit]
        return ir.cast(ir.select(is_active(lengths, row, time, steps), value, 0), r.dtype)

    def last(state: Tensor) -> Tensor:
        return compute(shape, lambda *i: ir.cast(state[(steps, *i)], r.dtype), "last")

    return compute((steps, batch, directions, units), output, "outputs", requires), *map(last, history)


def _require_shape(requires: Requirements, x: TensorLike | None, shape: Sequence[Dim], what: str) -> None:
    if x is not None:
        message = f"{what} must have the shape {format_shape(shape)}, not {format_shape(x.shape)}"
        requires.that(x.ndim == len(shape), message)
        requires.that(ir.all_of(*map(ir.equal, x.shape, shape)), message)


def _layer(
    kind: str,
    x: AnyTensor,
    w: AnyTensor,
    r: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    hidden: AnyTensor | None = None,
    memory: AnyTensor | None = None,
    lengths: AnyTensor | None = None,
    peepholes: AnyTensor | None = None,
    direction: str = "forward",
    activations: Sequence[Activation] | None = None,
    **options: Any,
) -> tuple[AnyTensor, ...]:
    one_of(direction, list(_DIRECTIONS), "direction")
    directions = len(_DIRECTIONS[direction])
    usual = [Activation(name) for name in _USUAL[kind]] * directions
    cell = Cell(kind, _DIRECTIONS[direction], tuple(activations or usual), **options)
    if len(cell.activations) != len(usual):
        raise Error(f"a {direction} {kind.upper()} takes {len(usual)} activations, not {len(cell.activations)}")
    weights = [each for each in (w, r, bias, peepholes) if each is not None]
    if not x.dtype.is_float or any(
        each is not None and each.dtype is not x.dtype for each in (*weights, hidden, memory)
    ):
        raise Error("the input, the weights and the states of a recurrent layer must have one floating-point type")
    if x.ndim != 3 or r.ndim != 3 or not all(isinstance(n, int) and n for each in weights for n in each.shape):
        shapes = ", ".join(format_shape(each.shape) for each in (x, *weights))
        raise Error(f"a recurrent layer needs an input with 3 axes and weights of known sizes, not the shapes {shapes}")
    units, wide = r.shape[2], accumulator(x.dtype)
    width, known = _GATES[kind] * units, Requirements()
    _require_shape(known, w, (directions, width, w.shape[-1]), "the input's weights")
    _require_shape(known, r, (directions, width, units), "the recurrent weights")
    _require_shape(known, bias, (directions, 2 * width), "the biases")
    _require_shape(known, peepholes, (directions, 3 * units), "the peepholes")

    given, extras = matmul(x, swap_last_axes(reshape(w, shape=(directions * width, -1))), out_dtype=wide), peepholes
    if bias is not None:
        outer, inner = split(pw.cast(bias, dtype=wide), 1, [width, width])
        if cell.linear_before_reset:
            extras = slice_axis(inner, 1, 2 * units, None)
            inner = pad(slice_axis(inner, 1, 0, 2 * units), widths=((0, 0), (0, units)))
        given = pw.add(given, reshape(pw.add(outer, inner), shape=(-1,)))
    given = reshape(given, shape=(*x.shape[:2], directions, width))
    return recur(given, r, hidden, memory, lengths, extras, cell=cell)


def rnn(
    x: AnyTensor, w: AnyTensor, r: AnyTensor, bias: AnyTensor | None = None, **options: Any
) -> tuple[AnyTensor, ...]:
    """The options are `hidden`, `lengths`, `direction`, `activations` and `clip`."""
    return _layer("rnn", x, w, r, bias, **options)


def gru(
    x: AnyTensor, w: AnyTensor, r: AnyTensor, bias: AnyTensor | None = None, **options: Any
) -> tuple[AnyTensor, ...]:
    """The gates are update, reset and new. Beside an RNN's options, it has `linear_before_reset`."""
    return _layer("gru", x, w, r, bias, **options)


def lstm(
    x: AnyTensor, w: AnyTensor, r: AnyTensor, bias: AnyTensor | None = None, **options: Any
) -> tuple[AnyTensor, ...]:
    """The gates are input, output, forget and new. It also has `memory`, `peepholes` and `input_forget`."""
    return _layer("lstm", x, w, r, bias, **options)
