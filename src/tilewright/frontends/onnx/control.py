"""Converters for control flow, sequences, optionals, and operators whose sizes depend on values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, declared_type, known_sizes
from tilewright.graph import Value, apply, constant, containers, flow, varying
from tilewright.graph.measuring import measure_size, named
from tilewright.graph.statements import is_tensor
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import ceil_div, smaller
from tilewright.ops.rules import normal_axis, replaced

TAKE_OPTIONALS = frozenset(["Identity", "Loop", "OptionalHasElement"])
"""All other operators are given what an optional holds."""
TAKE_SEQUENCES = TAKE_OPTIONALS | {"ConcatFromSequence", "Optional", "OptionalGetElement"}
TAKE_SEQUENCES |= {"SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap"}
BROADCAST = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where", "And", "Or", "Xor"}
BROADCAST |= {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
BROADCAST |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
"""The operators that broadcast all their inputs against each other."""
_MOST_PARTS = 1024

CONVERTERS.update(
    Compress=lambda node, x, keep: varying.compress(x, keep, node.attr("axis", None)),
    If=lambda node, condition: flow.branch(condition, node.graph("then_branch"), node.graph("else_branch"), node.outer),
    NonZero=lambda node, x: varying.nonzero(x),
    Optional=lambda node, x=None: _optional(x, node.attr("type", None)),
    OptionalGetElement=lambda node, x: x,
    OptionalHasElement=lambda node, x=None: containers.is_present(x) if x else constant(False),
    SequenceAt=lambda node, sequence, position: containers.element(sequence, position),
    SequenceConstruct=lambda node, *tensors: flow.sequence_of(tensors, tensors[0].dtype),
    SequenceEmpty=lambda node: flow.sequence_of([], element_type(node.attr("dtype", 1), "the sequence")),
    SequenceErase=lambda node, sequence, position=None: containers.erase(sequence, position),
    SequenceInsert=lambda node, sequence, tensor, position=None: containers.insert(sequence, tensor, position),
    SequenceLength=lambda node, sequence: containers.length(sequence),
    Unique=lambda node, x: varying.distinct(x, node.attr("axis", None), ordered=bool(node.attr("sorted", 1))),
)


def _optional(x: Value | None, declared: Any) -> Value:
    return containers.optional(x) if x else containers.nothing(declared_type(declared, "its type"))


def _number(size: Dim) -> Value:
    return ops.reshape(apply(ops.sizes, values=(size,)), shape=())


@converts("Loop")
def _loop(node: OnnxNode, count: Value | None = None, start: Value | None = None, *state: Value) -> list[Value]:
    if count is None and start is None:
        raise Error("it has neither a number of turns nor a condition, so it would never end")
    graph, declared = node.graph("body"), [x.type for x in node.attr("body").input]
    # The body may take the turn and the condition as vectors of one element.
    shapes = [(1,) * len(kind.tensor_type.shape.dim) for kind in declared[:2]]

    def body(turn: Value, held: Sequence[Value]) -> tuple[Value | None, Sequence[Value]]:
        steering = zip((turn, constant(True)), shapes, strict=True)
        goes_on, *results = graph(*(ops.reshape(x, shape=shape) if shape else x for x, shape in steering), *held)
        return goes_on if start else None, results

    first = list(state)
    for n, kind in enumerate(declared[2 : 2 + len(state)]):
        if kind.sequence_type.elem_type.tensor_type.HasField("shape"):
            first[n] = containers.expecting(state[n], declared_type(kind, "the body's input").shape)
    results = flow.loop(body, first, count, start, node.outer)
    return [*results[: len(state)], *map(containers.stack, results[len(state) :])]


@converts("Scan")
def _scan(node: OnnxNode, *inputs: Any) -> Sequence[Value]:
    if node.opset >= 9:
        return _scanned(node, inputs, node.attr("scan_input_directions", ()))
    lengths, *batches = inputs
    if lengths:
        raise Error("sequences of different lengths are not supported")

    def each(turn: Value, _: Sequence[Value]) -> tuple[None, Sequence[Value]]:
        return None, _scanned(node, [ops.take(x, turn) for x in batches], node.attr("directions", ()))

    return list(map(containers.stack, flow.loop(each, [], _number(batches[0].shape[0]), None, [*node.outer, *batches])))


def _scanned(node: OnnxNode, inputs: Sequence[Value], backwards: Sequence[int]) -> list[Value]:
    graph, carried = node.graph("body"), len(inputs) - node.attr("num_scan_inputs")
    state, given = inputs[:carried], inputs[carried:]
    axes = [normal_axis(a, x.ndim) for a, x in zip(node.attr("scan_input_axes", [0] * len(given)), given, strict=True)]
    count = given[0].shape[axes[0]]
    # The reshape changes nothing, but requires equal lengths.
    scanned = [ops.reshape(x, shape=replaced(x.shape, axis, count)) for x, axis in zip(given, axes, strict=True)]

    def body(turn: Value, held: Sequence[Value]) -> tuple[None, Sequence[Value]]:
        from_end = ops.subtract(-1, turn)
        places = [from_end if flipped else turn for flipped in backwards or [0] * len(given)]
        return None, graph(*held, *(ops.take(x, at, axis=a) for x, at, a in zip(scanned, places, axes, strict=True)))

    results = flow.loop(body, state, _number(count), None, [*node.outer, *given])
    gathered = results[carried:]
    ways = (node.attr(f"scan_output_{what}", [0] * len(gathered)) for what in ("axes", "directions"))
    outputs = list(results[:carried])
    for sequence, axis, flipped in zip(gathered, *ways, strict=True):
        y = containers.stack(sequence, axis)
        y = ops.reshape(y, shape=replaced(y.shape, normal_axis(axis, y.ndim), count))
        outputs.append(ops.flip(y, axis) if flipped else y)
    return outputs


@converts("SequenceMap")
def _sequence_map(node: OnnxNode, *inputs: Value) -> Sequence[Value]:
    graph = node.graph("body")

    def body(turn: Value, _: Sequence[Value]) -> tuple[None, Sequence[Value]]:
        return None, graph(*(x if is_tensor(x) else containers.element(x, turn) for x in inputs))

    return flow.loop(body, [], containers.length(inputs[0]), None, [*node.outer, *inputs])


@converts("ConcatFromSequence")
def _concat_from_sequence(node: OnnxNode, sequence: Value) -> Value:
    return (containers.stack if node.attr("new_axis", 0) else containers.concatenate)(sequence, node.attr("axis"))


@converts("SplitToSequence")
def _split_to_sequence(node: OnnxNode, x: Value, lengths: Value | None = None) -> Value:
    axis, keeps_axis = normal_axis(node.attr("axis", 0), x.ndim), node.attr("keepdims", 1) or lengths
    if lengths and lengths.ndim:
        return flow.sequence_of(ops.split(x, axis, list(map(named, known_sizes(lengths, "split")))), x.dtype)
    (step,), size = known_sizes(lengths, "split") if lengths else (1,), x.shape[axis]
    if isinstance(step, int) and step < 1:
        raise Error(f"the length of its parts must be positive, not {step}")
    step = as_dim(named(step - 1) + 1)  # requires that of a length from data

    def part(number: Dim) -> Value:
        extent = 1 if lengths is None else smaller(step, as_dim(size - number * step))
        piece = ops.strided_view(x, axis=axis, start=as_dim(number * step), size=extent)
        return piece if keeps_axis else ops.squeeze(piece, [axis])

    count = ceil_div(size, step)
    if isinstance(count, int) and count <= _MOST_PARTS:
        return flow.sequence_of(list(map(part, range(count))), x.dtype)
    captured = [x, _number(step)]
    return flow.loop(lambda turn, _: (None, [part(measure_size(turn))]), [], _number(count), None, captured)[0]


@converts("NonMaxSuppression")
def _non_max_suppression(node: OnnxNode, boxes: Value, scores: Value, *limits: Value | None) -> Value:
    most, overlap, least_score = (*limits, None, None, None)[:3]
    sizes = known_sizes(most, "max_output_boxes_per_class") if most else (0,)
    if len(sizes) != 1:
        raise Error(f"its input 'max_output_boxes_per_class' must be one number, not {len(sizes)}")
    centred = bool(node.attr("center_point_box", 0))
    return varying.suppress(boxes, scores, sizes[0], overlap or constant(0, "float32"), least_score, centred=centred)
