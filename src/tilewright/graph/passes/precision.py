"""Makes a float32 model use a 16-bit type for the factors of its products, and for what kernels pass to each other.

Sums, norms, softmax and all arithmetic within a kernel stay in float32, as do the model's inputs and outputs. So does
any value whose range is in doubt, such as a mask, a power, or a coordinate that was computed from the inputs alone.
A product stays float32 if the 16-bit type can't hold its weights, and so do those that take its result.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT32, DType
from tilewright.graph.constants import constant_array
from tilewright.graph.dependence import in_order
from tilewright.graph.fusion import fuse
from tilewright.graph.nodes import Graph, Node, Value, typical
from tilewright.graph.passes.matching import New, made_by
from tilewright.graph.statements import Statement
from tilewright.ir.shapes import is_empty, product
from tilewright.ops.properties import Magnitude

_LARGEST_CONSTANT = 1024.0
_TABLE = 1 << 16
"""A constant with so many elements is taken to hold weights."""


def lower_precision(graph: Graph, narrow: DType, *, keeps_residuals: bool = False) -> Graph:
    """If it `keeps_residuals`, a transformer's running sum stays float32, which spares it a rounding in each layer."""
    stored = {y for group in fuse(graph) for y in group.outputs} - set(graph.outputs)
    if keeps_residuals:
        stored -= _residual_stream(graph)
    unfit = _unfit_values(graph, narrow)
    moderate = _moderate_values(graph) - unfit

    @functools.cache
    def convert(x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else ops.cast(x, dtype=dtype)

    def rule(node: Node, new: New) -> list[Value]:
        floats = [x for x in node.operands if x.dtype is FLOAT32]
        wanted, attrs = dict.fromkeys(floats, FLOAT32), node.attrs
        properties = node.op.properties
        is_product = (
            properties.magnitude is Magnitude.PRODUCT and node.output.dtype is node.operands[0].dtype is FLOAT32
        )
        if is_product and node.output not in unfit:
            wanted = {x: narrow if x in _factors(node) else new(x).dtype for x in floats}
            attrs = {**attrs, "out_dtype": FLOAT32} if properties.keeps_wide_sums else attrs
        elif _only_moves(node) and all(new(x).dtype is narrow or _is_moderate_constant(x) for x in floats):
            wanted = dict.fromkeys(floats, narrow) if node.output in moderate else wanted
        inputs = [x and (convert(new(x), wanted[x]) if x in wanted else new(x)) for x in node.inputs]
        unchanged = attrs is node.attrs and all(a is b for a, b in zip(inputs, node.inputs, strict=True))
        results = node.outputs if unchanged else Node(node.op, inputs, attrs).outputs
        pairs = zip(node.outputs, results, strict=True)
        return [convert(y, narrow) if old in stored and old in moderate else y for old, y in pairs]

    lowered = graph.rewrite(rule)
    outputs = [convert(y, old.dtype) for y, old in zip(lowered.outputs, graph.outputs, strict=True)]
    return Graph(graph.inputs, list(zip(graph.output_names, outputs, strict=True)), lowered.requires)


def factors_fit(graph: Graph, weights: Collection[Value], narrow: DType) -> Value | None:
    """For `weights` that are inputs, a scalar that tells at each run what `_unfit_values` sees of constants.

    None if they surely fit.
    """
    steady, factors = set(weights), dict[Value, None]()
    for node in in_order(graph.outputs, set()):
        if isinstance(node, Statement):  # its regions may multiply by anything that they are given
            factors.update(dict.fromkeys(x for x in (*node.inputs, *node.captured) if x in steady))
        elif all(x.is_constant or x in steady for x in node.operands):
            steady.update(node.outputs)
        else:
            factors.update(dict.fromkeys(x for x in _factors(node) if x in steady))
    sizes = [ops.reduce_max(ops.absolute(x)) for x in factors if x.dtype is FLOAT32 and not is_empty(x.shape)]
    if not sizes or narrow is BFLOAT16:
        return None
    least, most = _normal_range(narrow)
    largest = ops.concatenate(*(ops.reshape(x, shape=(1,)) for x in sizes), axis=0)
    is_normal = ops.bitwise_or(ops.equal(largest, 0.0), ops.less_equal(least, largest))
    return ops.reduce_min(ops.bitwise_and(is_normal, ops.less_equal(largest, most)))


def _normal_range(narrow: DType) -> tuple[float, float]:
    import ml_dtypes  # here, since importing it can take a second

    limits = ml_dtypes.finfo(narrow.numpy)
    return float(limits.tiny), float(limits.max)


def _residual_stream(graph: Graph) -> set[Value]:
    """The sums that norms take, and their terms."""
    stream: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op.properties.magnitude is Magnitude.NORMALISED:
            stream.update(x for x in node.operands[:1] if made_by(x, ops.add))
        elif node.op is ops.add and node.output in stream:
            stream.update(node.operands)
    return stream


def _factors(node: Node) -> tuple[Value, ...]:
    return node.operands[: node.op.properties.factors]


def _is_code(x: Value) -> bool:
    """Whether it is an integer or a float of 8 bits, as it is or widened."""
    widening = made_by(x, ops.cast)
    return x.dtype.is_integer or (widening.operands[0] if widening else x).dtype.bits == 8


def _only_moves(node: Node) -> bool:
    return node.op.kind is ops.Kind.MOVEMENT or node.op.properties.selects


def _is_table(x: Value) -> bool:
    return x.is_constant and typical(product(x.shape)) >= _TABLE


def _is_moderate_constant(x: Value) -> bool:
    return x.is_constant and (x.is_late or bool(np.abs(constant_array(x)).max(initial=0) <= _LARGEST_CONSTANT))


def _largest(x: Value) -> float:
    array = constant_array(x)
    return float(max(array.max(initial=0), -array.min(initial=0)))


def _unfit_values(graph: Graph, narrow: DType) -> set[Value]:
    """What follows from a factor or a table out of the type's range, until a norm or the like brings it back."""
    least, most = _normal_range(narrow)
    huge: set[Value] = set()
    tiny: set[Value] = set()
    sums = _unscaled_sums(graph)
    for node in graph.nodes:
        if node.op.properties.magnitude in (Magnitude.NORMALISED, Magnitude.BOUNDED) or _scales(node, sums):
            continue
        results = [y for y in node.outputs if y.dtype is FLOAT32]
        factors = _factors(node)
        sizes = [_largest(x) for x in factors if x.dtype is FLOAT32 and x.is_constant and not x.is_late]
        if any(size > most for size in sizes) or not huge.isdisjoint(factors or node.operands):
            huge.update(results)
        terms = [x for x in node.operands if x.dtype is FLOAT32 and not x.is_constant]
        follows = not tiny.isdisjoint(factors) if factors else bool(terms) and tiny.issuperset(terms)
        if any(0 < size < least for size in sizes) or follows:
            tiny.update(results)
    return huge | tiny


def _unscaled_sums(graph: Graph) -> set[Value]:
    """Those of quantised products. They are huge, until a tiny scale makes them activations."""
    sums: set[Value] = set()
    for node in graph.nodes:
        is_quantised = node.op.properties.magnitude is Magnitude.PRODUCT and _is_code(node.operands[0])
        if is_quantised or (node.op in (ops.cast, ops.subtract) and node.operands[0] in sums):
            sums.add(node.output)
    return sums


def _scales(node: Node, sums: set[Value]) -> bool:
    return node.op is ops.multiply and not sums.isdisjoint(node.operands)


def _moderate_values(graph: Graph) -> set[Value]:
    """Activations: the float32 results of products, norms and embeddings, and what follows from those alone."""
    moderate: set[Value] = set()
    sums = _unscaled_sums(graph)
    for node in graph.nodes:
        floats = [x for x in node.operands if x.dtype is FLOAT32]
        magnitude = node.op.properties.magnitude
        begins = magnitude in (Magnitude.PRODUCT, Magnitude.NORMALISED) or _scales(node, sums)
        follows = any(x in moderate or (magnitude is Magnitude.EMBEDDING and _is_table(x)) for x in floats)
        follows = follows and magnitude is not Magnitude.GROWS
        follows = follows and all(x in moderate or _is_moderate_constant(x) for x in floats)
        if begins or follows:
            moderate.update(y for y in node.outputs if y.dtype is FLOAT32 and y not in sums)
    return moderate
