"""A call of each Relay operator, with random shapes, types and attributes.

Floats are small multiples of an eighth, so that ties are common and sums are exact in any order.
"""

import math

import numpy as np

from classic_cases.runner import pack

INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
FLOATS = ["float32", "float32", "float64", "float16"]
WIDE = ["float32", "float32", "float64"]
SIGNED = ["int8", "int32", "int64", *FLOATS]
NUMBERS = INTEGERS + FLOATS
WRITERS = []
"""Pairs of an operator's name and the function that writes a call of it. One with many attributes is there often."""


class Text(str):
    """Part of a program, which is written without quotes."""

    def __repr__(self):
        return str(self)


class Draw:
    def __init__(self, random, name):
        self.random, self.name, self.inputs = random, name, {}
        self.between = random.randint

    def pick(self, *choices):
        return self.random.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def shape(self, least=1, most=3, low=1, high=4):
        return [self.between(low, high) for _ in range(self.between(least, most))]

    def each(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        return [n - rank * self.flag() for n in self.random.sample(range(rank), self.between(1, rank))]

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(n, n, 1) for n in shape[self.between(0, len(shape)) * self.flag() :]]

    def given(self, values, dtype, shape=None):
        name = "abcdefgh"[len(self.inputs)]
        self.inputs[name] = pack(np.array(values, dtype).reshape(np.shape(values) if shape is None else shape))
        return Text(name)

    def tensor(self, shape, dtype="float32", low=None, high=None, special=(), without=()):
        """Integers of up to 16 bits span their type, unless bounds are given."""
        kind = np.dtype(dtype)
        steps = 8 if kind.kind == "f" else 1
        if kind.kind in "iu":
            least, most = max(np.iinfo(kind).min, -30000), min(np.iinfo(kind).max, 30000)
        else:
            least, most = (-4, 4) if kind.kind == "f" else (0, 1)
        low = least if low is None else max(low, least) if kind.kind in "ub" else low
        high = most if high is None or kind.kind == "b" else high
        values = []
        while len(values) < math.prod(shape):
            value = self.between(round(low * steps), round(high * steps)) / steps
            if special and kind.kind == "f" and self.random.random() < 0.3:
                value = self.pick(*special)
            values += [] if value in without else [value]
        return self.given(values, dtype, shape)

    def any(self, shape):
        return self.tensor(shape, self.pick(*NUMBERS))

    def call(self, *operands, function=None, **attrs):
        arguments = [*map(repr, operands), *(f"{name}={value!r}" for name, value in attrs.items())]
        return Text(f"relay.{function or self.name}({', '.join(arguments)})")


def constant(value, dtype):
    return Text(f"C({value!r}, {dtype!r})")


def writes(names, times=1):
    def register(writer):
        WRITERS.extend((name, writer) for name in names.split() * times)
        return writer

    return register


def ranks(pattern):
    return " ".join(name.replace("#", str(rank)) for name in pattern.split() for rank in (1, 2, 3))


def laid_out(shape, standard, layout):
    return [shape[standard.index(axis)] for axis in layout]


def image_layout(d, rank):
    """The layout with channels first, and the one to use."""
    axes = "DHW"[-rank:]
    return f"NC{axes}", d.pick(f"NC{axes}", f"N{axes}C")


ODD = (math.nan, math.inf, -math.inf, -0.0)


@writes("exp log log2 log10 sqrt rsqrt sin cos tan sinh cosh tanh sigmoid erf atan asinh asin acos atanh acosh")
def _maths(d):
    bounds = {"asin": (-1, 1), "acos": (-1, 1), "atanh": (-1, 1), "acosh": (1, 9)}.get(d.name, (-4, 4))
    return d.call(d.tensor(d.shape(), d.pick(*WIDE), *bounds, special=(math.nan, 0.0)))


@writes("ceil floor round trunc abs negative sign isnan isinf isfinite copy zeros_like ones_like nn.relu")
@writes("annotation.stop_fusion annotation.checkpoint nn.dropout")
def _unary(d):
    return d.call(d.tensor(d.shape(), d.pick(*SIGNED), special=ODD))


@writes("logical_not bitwise_not")
def _not(d):
    return d.call(d.tensor(d.shape(), "bool" if d.name == "logical_not" else d.pick(*INTEGERS)))


@writes("add subtract multiply maximum minimum equal not_equal less greater less_equal greater_equal")
@writes("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor")
def _binary(d):
    shape = d.shape()
    dtype = "bool" if "logical" in d.name else d.pick(*(INTEGERS if "bitwise" in d.name else NUMBERS))
    special = ODD[d.name == "not_equal" :]  # TVM's CPUs and GPUs disagree on NaN != x
    return d.call(*(d.tensor(d.narrowed(shape), dtype, special=special) for _ in range(2)))


@writes("divide floor_divide mod floor_mod", 2)
def _division(d):
    shape, dtype = d.shape(), d.pick(*INTEGERS, *WIDE)
    return d.call(d.tensor(shape, dtype, without=[-128]), d.tensor(d.narrowed(shape), dtype, -7, 7, without=[0]))


@writes("left_shift right_shift")
def _shift(d):
    shape, dtype = d.shape(), d.pick(*INTEGERS)
    return d.call(d.tensor(shape, dtype), d.tensor(d.narrowed(shape), dtype, 0, 7))


@writes("power")
def _power(d):
    shape, dtype = d.shape(), d.pick(*WIDE)
    return d.call(d.tensor(shape, dtype, -1, 4), d.tensor(d.narrowed(shape), dtype, -2, 2))


@writes("clip", 2)
def _clip(d):
    dtype = d.pick(*NUMBERS)
    bounds = d.pick(0, 1, 2.5, -1.5 * (dtype != "uint8")), d.pick(0.5, 3, 6.0, 100)
    return d.call(d.tensor(d.shape(), dtype, special=ODD), *bounds)


@writes("cast cast_like", 2)
def _cast(d):
    source, dtype = d.pick(*NUMBERS, "bool"), d.pick(*NUMBERS, "bool")
    if (source, dtype) == ("float64", "float16"):  # for which our build of TVM gives garbage
        source = "float32"
    x = d.tensor(d.shape(), source, 0 if dtype == "uint8" and "float" in source else None)
    return d.call(x, dtype if d.name == "cast" else d.tensor([2], dtype))


@writes("reinterpret")
def _reinterpret(d):
    source, dtype = d.pick(("float32", "int32"), ("int8", "uint8"), ("float64", "int64"), ("float16", "uint16"))
    return d.call(d.tensor(d.shape(), source), dtype)


@writes("where")
def _where(d):
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    condition = d.tensor(d.narrowed(shape), d.pick("bool", "int32", "float32"), -1, 1)
    return d.call(condition, d.tensor(d.narrowed(shape), dtype), d.tensor(shape, dtype))


@writes("fixed_point_multiply", 2)
def _fixed_point(d):
    return d.call(d.tensor([12], "int32"), d.pick(2**30, 3 << 29, d.between(2**30, 2**31 - 1)), d.between(-9, 4))


@writes("zeros ones full full_like")
def _filled(d):
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    if d.name in ("zeros", "ones"):
        return d.call(shape, dtype)
    fill = d.tensor([], d.pick("float32", "int32"), 0, 9)
    return d.call(fill, shape, d.pick(dtype, "")) if d.name == "full" else d.call(d.tensor(shape, dtype), fill)


@writes("arange", 2)
def _arange(d):
    dtype = d.pick("float32", "int32", "int64", "float64")
    step = d.pick(1, 2, -3, *[0.1, -0.3, 0.25] * ("float" in dtype))
    start = d.between(-3, 3)
    stop = round(start + step * d.between(1, 9), 3) + (1 if step > 0 else -1) * d.flag()
    return d.call(*(constant(x, dtype) for x in (start, stop, step)), dtype=dtype)


@writes("shape_of ndarray_size")
def _sizes(d):
    return d.call(d.any(d.shape()), d.pick("int32", "int64"))


@writes("sum prod max min mean all any argmax argmin variance std logsumexp", 2)
@writes("mean_variance mean_std")
def _reduction(d):
    shape = d.shape(1, 3, high=3)
    types = {"all": ["bool"], "any": ["bool"], "prod": ["int8", "uint8", *WIDE], "mean": ["int32", "int64", *WIDE]}
    is_plain = d.name in ("sum", "max", "min", "argmax", "argmin")
    dtype = d.pick(*types.get(d.name, NUMBERS if is_plain else WIDE))
    attrs = {"axis": d.pick(None, d.axis(len(shape)), d.axes(len(shape))), "keepdims": d.flag()}
    if d.name != "logsumexp":
        attrs["exclude"] = isinstance(attrs["axis"], list) and len(attrs["axis"]) < len(shape) and d.flag()
    if d.name in ("variance", "std", "mean_variance"):
        shape, attrs["unbiased"] = [n + 1 for n in shape], d.flag()
    if "arg" in d.name:
        return d.call(d.tensor(shape, dtype, 0, 1), select_last_index=d.flag(), **attrs)
    special = {"max": [-math.inf], "min": [math.inf]}.get(d.name, ())
    return d.call(d.tensor(shape, dtype, special=special), **attrs)


@writes("cumsum cumprod")
def _running(d):
    shape = d.shape(1, 2, high=3)
    x = d.tensor(shape, d.pick("int8", "int32", *WIDE), -3, 3)
    return d.call(x, d.pick(None, d.axis(len(shape))), d.pick(None, "int64", "float32"), d.pick(None, True, False))


@writes("collapse_sum_like collapse_sum_to broadcast_to broadcast_to_like")
def _broadcast(d):
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    shapes = [d.narrowed(shape) or [1], shape][:: 1 if "broadcast" in d.name else -1]
    return d.call(d.tensor(shapes[0], dtype), d.tensor(shapes[1], dtype) if "like" in d.name else shapes[1])


@writes("einsum")
def _einsum(d):
    equation = d.pick("ij,jk->ik", "ij,kj", "ii->i", "ii", "bij,bjk->bki", "i,j->ji", "...j,j->...", "ji", "ij,ij->")
    extent, dtype = {letter: d.between(1, 3) for letter in "bijk."}, d.pick("float32", "int32")
    terms = equation.replace("...", ".").split("->")[0].split(",")
    return d.call([d.tensor([extent[letter] for letter in term], dtype, -4, 4) for term in terms], equation)


@writes("sort argsort topk topk")
def _sort(d):
    shape = d.shape(high=5)
    x, attrs = d.tensor(shape, d.pick("int32", "int64", *WIDE), -1, 1), {"axis": d.axis(len(shape))}
    if d.name != "sort":
        attrs["dtype"] = d.pick("int32", "int64", "float32")
    if d.name == "topk":
        attrs |= {"k": d.between(0, shape[attrs["axis"]]), "ret_type": d.pick("both", "values", "indices")}
    return d.call(x, is_ascend=d.flag(), **attrs)


@writes("searchsorted")
def _searchsorted(d):
    rows, dtype = d.shape(0, 1), d.pick("float32", "int32")
    ordered = np.sort(np.reshape(d.each(math.prod(rows) * 5, -3, 3), (*rows, 5)))
    return d.call(d.given(ordered, dtype), d.tensor([*rows, 4], dtype, -4, 4), d.flag(), d.pick("int32", "int64"))


@writes("unique")
def _unique(d):
    """What lies after the distinct elements is undefined."""
    values, with_counts = d.each(8, -2, 3), d.flag()
    call = d.call(d.given(values, d.pick("int32", "float32")), d.flag(), with_counts)
    parts = [f"relay.strided_slice(u[{n}], [0], [{len(set(values))}])" for n in (0, 4)[: 1 + with_counts]]
    return f"(lambda u: [{', '.join(parts)}, u[2], u[3]])({call})"


@writes("segment_sum")
def _segment_sum(d):
    shape = d.shape()
    return d.call(d.tensor(shape), d.tensor(shape[:1], d.pick("int32", "int64"), 0, 2), d.between(3, 4))


@writes("reshape reverse_reshape", 2)
def _reshape(d):
    codes = [[0, -1], [-1, 0], [-1], [0, 0, -1], [2, -1, 0]]
    if d.name == "reshape":
        codes = [*codes[:4], [-2], [0, -2, 1], [-3, 0], [0, -3], [-4, 2, -1, -2], [-4, -1, 1, -3], [1, -1, 1]]
    return d.call(d.any([d.pick(2, 4), *d.each(2, 1, 3)]), d.pick(*codes))


@writes("reshape_like")
def _reshape_like(d):
    a, b, c = d.each(3, 1, 3)
    if d.flag():
        return d.call(d.any([a, b, c]), d.any([c, a * b]))
    return d.call(d.any([a, b, c]), d.any([2, b * c, 3]), d.pick(1, -2), d.pick(None, 3), 1, d.pick(2, -1))


@writes("expand_dims squeeze transpose repeat tile reverse nn.batch_flatten")
def _rearrange(d):
    shape = d.shape(2, 3, high=3)
    rank, ones = len(shape), [n - len(shape) * d.flag() for n, size in enumerate(shape) if size == 1]
    arguments = {
        "expand_dims": [d.axis(rank + 1), d.between(0, 2)],
        "squeeze": [d.pick(None, ones[:1] or None, ones)],
        "transpose": [d.pick(None, [n - rank * d.flag() for n in d.random.sample(range(rank), rank)])],
        "repeat": [d.between(1, 3), d.axis(rank)],
        "tile": [d.shape(1, 4, high=2)],
        "reverse": [d.axis(rank)],
    }
    return d.call(d.any(shape), *arguments.get(d.name, ()))


@writes("layout_transform")
def _layout_transform(d):
    shapes = {"NCHW": [1, 4, 2, 3], "NHWC": [1, 2, 3, 4], "NCHW2c": [1, 2, 2, 3, 2], "CHWN4c": [1, 2, 3, 1, 4]}
    source, result = d.random.sample(list(shapes), 2)
    return d.call(d.any(shapes[source]), source, result)


@writes("reverse_sequence sequence_mask")
def _sequences(d):
    shape, axis = d.shape(2, 3), d.between(0, 1)
    x, lengths = d.tensor(shape, d.pick(*SIGNED)), d.tensor([shape[1 - axis]], "int32", 0, shape[axis] + 1)
    return d.call(x, lengths, *((axis, 1 - axis) if d.name == "reverse_sequence" else (d.pick(0, -2, 1.5), axis)))


@writes("concatenate stack")
def _join(d):
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    axis = d.axis(len(shape) + (d.name == "stack"))
    shapes = [list(shape) for _ in range(d.between(1, 3))]
    for each in shapes * (d.name == "concatenate"):
        each[axis] = d.between(1, 3)
    return d.call([d.tensor(each, dtype) for each in shapes], axis)


@writes("split")
def _split(d):
    shape = d.shape(high=3)
    axis = d.axis(len(shape))
    shape[axis] = 6
    return d.call(d.any(shape), d.pick(2, 3, sorted(d.random.sample(range(1, 6), d.between(1, 3)))), axis)


@writes("meshgrid")
def _meshgrid(d):
    return d.call([d.tensor(d.shape(0, 1)) for _ in range(d.between(2, 3))], d.pick("ij", "xy"))


@writes("strided_slice", 4)
def _strided_slice(d):
    shape, mode = d.shape(low=2, high=5), d.pick("end", "end", "size")
    axes = d.pick(None, d.random.sample(range(len(shape)), d.between(1, len(shape))))
    begin, end, strides = [], [], []
    for size in [shape[n] for n in axes] if axes else shape[: d.between(1, len(shape))]:
        first = d.between(0, size - 1)
        step = 1 if mode == "size" else d.pick(1, 1, 2, -1, -2, 3)
        stop = d.between(first + 1, size + 2) if step > 0 else d.between(-3, first - 1)
        begin.append(first - size * (mode == "end" and d.flag()))
        end.append(d.pick(-1, d.between(1, size - first)) if mode == "size" else stop - size * (stop < 0))
        strides.append(step)
    return d.call(d.any(shape), begin, end, strides, axes, mode)


@writes("slice_like")
def _slice_like(d):
    shape = d.shape(low=2)
    return d.call(d.any(shape), d.any([d.between(1, n) for n in shape]), d.pick(None, d.axes(len(shape))))


@writes("strided_set")
def _strided_set(d):
    begin, counts, strides = d.each(2, 0, 1), d.each(2, 1, 2), d.each(2, 1, 2)
    end = [first + (count - 1) * step + 1 for first, count, step in zip(begin, counts, strides, strict=True)]
    return d.call(d.tensor([4, 5]), d.tensor(counts), *(constant(x, "int32") for x in (begin, end, strides)))


@writes("take", 3)
def _take(d):
    shape, mode = d.shape(), d.pick("clip", "wrap", "fast")
    axis = d.pick(None, d.axis(len(shape)), d.axis(len(shape)))
    batch = d.between(0, axis % len(shape)) if axis is not None else 0
    bounds = (0, (math.prod(shape) if axis is None else shape[axis]) - 1) if mode == "fast" else (-9, 9)
    indices = d.tensor(shape[:batch] + d.shape(batch > 0, 2, high=2), d.pick("int32", "int64"), *bounds)
    return d.call(d.any(shape), indices, axis, batch, mode)


@writes("gather scatter_elements scatter_elements")
def _along_axis(d):
    shape, dtype = d.shape(), d.pick("int32", *WIDE)
    axis, picks = d.axis(len(shape)), list(shape)
    picks[axis] = d.between(1, 4)
    x = d.tensor(shape, dtype, -4, 4)
    indices = d.tensor(picks, d.pick("int32", "int64"), -shape[axis] * (d.name != "gather"), shape[axis] - 1)
    if d.name == "gather":
        return d.call(x, axis, indices)
    return d.call(x, indices, d.tensor(picks, dtype, -4, 4), axis, d.pick("update", "add", "mul", "min", "max"))


@writes("gather_nd adv_index scatter_nd")
def _by_positions(d):
    shape, picks = d.shape(2, 3, low=2), d.shape(1, 2, high=2)
    x, depth = d.tensor(shape), d.between(1, len(shape))
    if d.name == "adv_index":
        return d.call([x, *(d.tensor(d.narrowed(picks) or [1], "int64", 0, 1) for _ in range(depth))])
    if d.name == "gather_nd":
        batch = d.between(0, depth < len(shape))
        return d.call(x, d.tensor([depth, *shape[:batch], *picks], d.pick("int32", "int64"), 0, 1), batch)
    indices, updates = d.tensor([depth, *picks], "int64", 0, 1), d.tensor(picks + shape[depth:])
    return d.call(x, indices, updates, d.pick("update", "add", "mul", "min", "max"))


@writes("sparse_to_dense")
def _sparse_to_dense(d):
    shape, dtype = d.shape(1, 2, low=2), d.pick("float32", "int32")
    places = np.transpose(np.unravel_index(d.random.sample(range(math.prod(shape)), 2), shape))
    indices = d.given(places if len(shape) > 1 else places[:, 0], "int32")
    return d.call(indices, shape, d.tensor([2], dtype), constant(d.between(-2, 2), dtype))


@writes("one_hot")
def _one_hot(d):
    shape, dtype = d.shape(1, 2), d.pick("float32", "int32", "int64")
    values = constant(d.between(1, 5), dtype), constant(d.between(-2, 0), dtype)
    return d.call(d.tensor(shape, "int32", -2, 4), *values, d.between(1, 4), d.between(-1, len(shape)), dtype)


@writes("unravel_index")
def _unravel_index(d):
    shape, dtype = d.shape(), d.pick("int32", "int64")
    return d.call(d.tensor(d.shape(0, 1), dtype, 0, math.prod(shape) - 1), d.given(shape, dtype))


@writes("matrix_set_diag", 2)
def _matrix_set_diag(d):
    batch, (rows, columns) = d.shape(0, 1, high=2), d.each(2, 3, 4)
    low, high = sorted(d.each(2, -2, 2))
    diagonals = [*batch, *[high - low + 1] * (high > low), min(rows + min(high, 0), columns - max(low, 0))]
    align = d.pick("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT")
    return d.call(d.tensor([*batch, rows, columns]), d.tensor(diagonals), (low, high), align)


@writes("trilu")
def _trilu(d):
    return d.call(d.any(d.shape(2, 3)), constant(d.between(-3, 3), "int32"), d.flag())


def _product_types(d):
    """The operands' type, and the result's."""
    return d.pick(("float32", ""), ("float32", ""), ("float64", ""), ("int8", "int32"), ("float16", "float32"))


@writes("nn.dense nn.matmul nn.batch_matmul", 2)
def _product(d):
    (m, n, k), (dtype, out_dtype) = d.each(3, 1, 4), _product_types(d)
    flips = {} if d.name == "nn.dense" else {"transpose_a": d.flag(), "transpose_b": d.flag()}
    a, b = [m, k][:: -1 if flips.get("transpose_a") else 1], [k, n][:: -1 if flips.get("transpose_b", True) else 1]
    if d.name == "nn.batch_matmul":
        a, b = [d.pick(1, 2), *a], [d.pick(1, 2), *b]
    return d.call(d.tensor(a, dtype), d.tensor(b, dtype), out_dtype=out_dtype, **flips)


@writes("nn.bias_add nn.prelu")
def _channelwise(d):
    shape, dtype = d.shape(2, 3), d.pick(*FLOATS)
    axis = d.axis(len(shape)) if d.name == "nn.bias_add" else d.between(0, len(shape) - 1)
    return d.call(d.tensor(shape, dtype), d.tensor([shape[axis]], dtype), axis)


@writes("nn.leaky_relu")
def _leaky_relu(d):
    return d.call(d.tensor(d.shape(), d.pick(*FLOATS), special=ODD[:1]), d.pick(0.1, 2.0, -0.5, 0.0))


@writes("nn.softmax nn.log_softmax nn.fast_softmax")
def _softmax(d):
    shape = d.shape()
    return d.call(d.tensor(shape, "float32" if "fast" in d.name else d.pick(*WIDE)), d.axis(len(shape)))


@writes("nn.batch_norm nn.layer_norm nn.instance_norm nn.group_norm", 2)
def _norm(d):
    shape, dtype = d.shape(3, 4, low=2, high=3), d.pick(*WIDE)
    axis = d.axis(len(shape)) if d.name == "nn.layer_norm" else d.pick(1, 1, -1, 2)
    attrs = {"axis": axis, "epsilon": d.pick(1e-5, 0.1), "center": d.flag(), "scale": d.flag()}
    if d.name == "nn.group_norm":
        shape[axis], attrs["num_groups"] = 4, d.pick(1, 2, 4)
    x, vectors = d.tensor(shape, dtype), [d.tensor([shape[axis]], dtype) for _ in range(2)]
    if d.name == "nn.batch_norm":
        return d.call(x, *vectors, *(d.tensor([shape[axis]], dtype, 0.5, 3) for _ in range(2)), **attrs) + "[0]"
    return d.call(x, *vectors, **attrs)


@writes("nn.lrn")
def _lrn(d):
    x = d.tensor(d.shape(4, 4))
    return d.call(x, d.pick(1, 3, 5), d.pick(1, 3), d.pick(1, 2.5), d.pick(1e-4, 0.5), d.pick(0.75, 0.5))


@writes("nn.l2_normalize")
def _l2_normalize(d):
    shape = d.shape()
    return d.call(d.tensor(shape), d.pick(1e-6, 4.0), d.axes(len(shape)))


@writes("nn.pad", 3)
@writes("nn.mirror_pad")
def _pad(d):
    shape = d.shape(low=3, high=4) if d.name == "nn.pad" else d.each(4, 3, 3)
    x, mode = d.tensor(shape, d.pick(*SIGNED)), d.pick("constant", "constant", "edge", "reflect")
    if d.name == "nn.mirror_pad":
        return d.call(x, [[0, 0], [0, 0], d.each(2, 0, 2), d.each(2, 0, 2)], d.pick("SYMMETRIC", "REFLECT"))
    return d.call(x, [d.each(2, -(mode == "constant"), 2) for _ in shape], d.pick(0, -3, 1.5), mode)


@writes("nn.dilate")
def _dilate(d):
    shape = d.shape(high=3)
    return d.call(d.tensor(shape, d.pick(*SIGNED)), d.each(len(shape), 1, 2), d.pick(0.0, -2.0, 1.5))


@writes("nn.depth_to_space nn.space_to_depth")
def _blocks(d):
    standard, layout = image_layout(d, 2)
    if d.name == "nn.space_to_depth":
        return d.call(d.any(laid_out([1, 2, 4, 2], standard, layout)), 2, layout)
    return d.call(d.any(laid_out([1, 8, 1, 2], standard, layout)), 2, layout, d.pick("DCR", "CDR"))


@writes("nn.space_to_batch_nd nn.batch_to_space_nd")
def _batches(d):
    block = d.shape(1, 2, high=2)
    edges = [d.each(2, 0, 1) for _ in block]
    if d.name == "nn.batch_to_space_nd":
        return d.call(d.any([math.prod(block) * d.pick(1, 2), *[3] * len(block), 2]), block, edges)
    inner = [3 * size - sum(edge) for size, edge in zip(block, edges, strict=True)]
    return d.call(d.tensor([d.pick(1, 2), *inner, 2]), block, edges, d.pick(0, 2))


@writes("nn.nll_loss")
def _nll_loss(d):
    more = d.shape(0, 1)
    operands = d.tensor([5, 3, *more]), d.tensor([5, *more], d.pick("int32", "int64"), 0, 2), d.tensor([3], low=0.5)
    return d.call(*operands, d.pick("mean", "sum", "none"), d.pick(-100, 1))


def _rank(d):
    return next(int(letter) for letter in d.name if letter.isdigit())


def _window(d, rank):
    """The input's extents, the window's, and the attributes that move it."""
    kernel, dilation = d.each(rank, 1, 3 - (rank == 3)), [d.pick(1, 1, 2) for _ in range(rank)]
    extents = [(size - 1) * step + d.between(1, 5 - rank) for size, step in zip(kernel, dilation, strict=True)]
    padding = d.each(rank * d.between(1, 2), 0, 2 - (rank == 3))
    return extents, kernel, {"strides": d.each(rank, 1, 3), "padding": padding, "dilation": dilation}


@writes(ranks("nn.conv#d") + " nn.conv2d", 2)
def _convolution(d):
    rank, (dtype, out_dtype) = _rank(d), _product_types(d)
    (extents, kernel, attrs), (standard, layout) = _window(d, rank), image_layout(d, rank)
    groups, inputs, outputs = d.pick(1, 1, 2) if layout == standard or rank == 2 else 1, *d.each(2, 1, 2)
    axes = standard[2:]
    kernel_layout = f"OI{axes}" if layout == standard else f"{axes}IO"
    weight = [groups * outputs, inputs, *kernel]
    if groups > 1 and inputs == 1 and rank == 2 and (layout != standard or d.flag()):
        weight, kernel_layout = [groups, outputs, *kernel], kernel_layout.replace("IO", "OI")
    x = d.tensor(laid_out([d.pick(1, 2), groups * inputs, *extents], standard, layout), dtype)
    w = d.tensor(laid_out(weight, f"OI{axes}", kernel_layout), dtype)
    attrs |= {"groups": groups, "channels": groups * outputs, "kernel_size": kernel}
    return d.call(x, w, data_layout=layout, kernel_layout=kernel_layout, out_dtype=out_dtype, **attrs)


@writes(ranks("nn.conv#d_transpose"), 3)
def _transposed_convolution(d):
    rank = _rank(d)
    axes, kernel, strides = "DHW"[-rank:], d.each(rank, 2, 3 - (rank == 3)), d.each(rank, 1, 2)
    groups, inputs = d.pick(1, 1, 1 + (rank < 3)), d.between(1, 3)
    attrs = {"strides": strides, "padding": d.each(rank, 0, 1), "groups": groups}
    attrs["output_padding"] = [d.between(0, step - 1) for step in strides]
    weight, order = [groups * inputs, d.pick(inputs, 2), *kernel], d.pick("", "IO", "OI")
    if order:
        attrs["kernel_layout"] = order + axes
    if order == "OI" and rank == 3:  # TVM checks the shape by the layout's letters, and then reads it the other way
        weight[1] = inputs
    if groups > 1:
        attrs |= {"channels": groups * weight[1], "kernel_size": kernel}
    if order == "OI" and rank == 2:
        weight[:2] = weight[1::-1]
    return d.call(d.tensor([1, groups * inputs, *d.each(rank, 2, 3)]), d.tensor(weight), **attrs)


@writes("nn.deformable_conv2d")
def _deformable(d):
    step, pad, shares = d.between(1, 2), d.between(0, 1), d.between(1, 2)
    size = (4 + 2 * pad - 2) // step + 1
    operands = d.tensor([1, 2, 4, 4]), d.tensor([1, 8 * shares, size, size], low=-2, high=2), d.tensor([2, 2, 2, 2])
    return d.call(*operands, (step, step), (pad, pad), deformable_groups=shares, channels=2, kernel_size=(2, 2))


@writes("image.dilation2d")
def _dilation(d):
    (extents, kernel, attrs), (standard, layout) = _window(d, 2), image_layout(d, 2)
    kernel_layout = "IHW" if layout == standard else "HWI"
    x, w = laid_out([1, 2, *extents], standard, layout), laid_out([2, *kernel], "IHW", kernel_layout)
    return d.call(d.tensor(x), d.tensor(w), *attrs.values(), layout, kernel_layout)


@writes(ranks("nn.max_pool#d nn.avg_pool#d") + " nn.avg_pool2d", 2)
def _pool(d):
    (extents, kernel, attrs), (standard, layout) = _window(d, _rank(d)), image_layout(d, _rank(d))
    dtype = d.pick("float32", "float32", "int32", *["uint8", "int8", "float16"] * ("max" in d.name))
    if "avg" in d.name:
        attrs["count_include_pad"] = d.flag()
    x = d.tensor(laid_out([1, d.between(1, 2), *extents], standard, layout), dtype)
    # A window that starts after the padding counts nothing, and TVM divides by zero.
    reaches = [(size - 1) * step + 1 for size, step in zip(kernel, attrs["dilation"], strict=True)]
    may_leave = any(step > reach for step, reach in zip(attrs["strides"], reaches, strict=True))
    ceil_mode = d.flag() and not (may_leave and attrs.get("count_include_pad"))
    return d.call(x, kernel, layout=layout, ceil_mode=ceil_mode, **attrs)


@writes(ranks("nn.adaptive_max_pool#d nn.adaptive_avg_pool#d nn.global_max_pool#d nn.global_avg_pool#d"))
def _whole_pool(d):
    rank = _rank(d)
    standard, layout = image_layout(d, rank)
    x = d.tensor(laid_out([1, 2, *d.each(rank, 1, 7 - rank)], standard, layout), d.pick("float32", "float32", "int32"))
    return d.call(x, *[d.pick(d.each(rank, 1, 4), [2], None)] * ("adaptive" in d.name), layout=layout)


@writes(ranks("image.resize#d") + " image.resize1d image.resize2d", 3)
def _resize(d):
    rank = _rank(d)
    standard, layout = image_layout(d, rank)
    method = d.pick("nearest_neighbor", "nearest_neighbor", "linear", "cubic" if rank < 3 else "linear")
    modes = "half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"
    attrs = {"method": method, "coordinate_transformation_mode": d.pick(*modes, "tf_crop_and_resize")}
    if method == "nearest_neighbor":
        attrs["rounding_method"] = d.pick("", "round", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if method == "cubic":
        attrs |= {"cubic_alpha": d.pick(-0.5, -0.75), "cubic_exclude": d.between(0, 1)}
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        attrs["roi"] = [d.pick(0.0, 0.25, -0.25) for _ in range(rank)] + [d.pick(0.75, 1.25) for _ in range(rank)]
        attrs["extrapolation_value"] = d.pick(0.0, 9.0)
    dtype = d.pick("float32", "float32", "uint8")
    is_cut = dtype == "uint8" and method != "nearest_neighbor"
    if is_cut and method == "linear" and attrs["coordinate_transformation_mode"] in modes[::2]:
        x = d.tensor(laid_out([1, 1, *[2] * rank], standard, layout), dtype)
        return d.call(x, [d.pick(4, 8 // rank // 2 * 2) for _ in range(rank)], layout=layout, **attrs)
    if is_cut:  # unless the weights are exact, a mix that is nearly whole could be cut either way
        attrs["out_dtype"] = "float32"
    most = {1: 14, 2: 6, 3: 3}[rank]
    x = d.tensor(laid_out([1, d.between(1, 2), *d.each(rank, 1, most)], standard, layout), dtype)
    least = 1 + (attrs["coordinate_transformation_mode"] in ("align_corners", "tf_crop_and_resize"))
    return d.call(x, d.each(rank, least, most + 1), layout=layout, **attrs)


@writes("nn.upsampling nn.upsampling3d", 2)
def _upsampling(d):
    rank = 3 if "3d" in d.name else 2
    standard, layout = image_layout(d, rank)
    x = d.tensor(laid_out([1, 1, *d.each(rank, 2, 7 - 2 * rank + 2)], standard, layout))
    scales = [d.pick(1, 2, 1.5, 2.5, 1.25) for _ in range(rank)]
    method = d.pick("nearest_neighbor", "bilinear" if rank == 2 else "trilinear")
    return d.call(x, *scales, layout, method, d.flag() if rank == 2 else d.pick("half_pixel", "asymmetric"))


@writes("image.crop_and_resize", 2)
def _crop_and_resize(d):
    standard, layout = image_layout(d, 2)
    operands = d.tensor(laid_out([2, 1, 5, 4], standard, layout)), d.tensor([2, 4], low=-0.25, high=1.25)
    size, method = [d.pick(2, 3, 5), d.pick(2, 3)], d.pick("bilinear", "nearest_neighbor")
    return d.call(*operands, d.tensor([2], "int32", 0, 1), size, layout, method, d.pick(0, 9.0))


@writes("image.affine_grid")
def _affine_grid(d):
    return d.call(d.tensor([d.between(1, 2), 2, 3]), d.each(2, 2, 4))


@writes("image.grid_sample", 3)
def _grid_sample(d):
    rank = d.pick(2, 2, 3)
    x, grid = d.tensor([1, 1, *d.each(rank, 2, 4)]), d.tensor([1, rank, *[5 - rank] * rank], low=-1.5, high=1.5)
    method = d.pick("bilinear", "nearest", "bicubic" if rank == 2 else "bilinear")
    return d.call(x, grid, method, "NC" + "DHW"[-rank:], d.pick("zeros", "border", "reflection"), d.flag())


@writes("vision.roi_align vision.roi_pool", 2)
def _regions(d):
    corners = [[d.between(-4, 16) / 4 for _ in range(2)] for _ in range(2)]
    regions = [[d.between(0, 1), x, y, x + d.between(0, 20) / 4, y + d.between(0, 20) / 4] for x, y in corners]
    standard, layout = image_layout(d, 2) if d.name == "vision.roi_align" else ("NCHW", "NCHW")
    operands = d.tensor(laid_out([2, 1, 5, 6], standard, layout)), d.given(regions, "float32")
    more = [d.pick(-1, 1, 2), layout, d.pick("avg", "max")] * (d.name == "vision.roi_align")
    return d.call(*operands, [d.pick(1, 2, 4), d.pick(1, 2)], d.pick(1.0, 0.5), *more)


@writes("vision.yolo_reorg")
def _yolo_reorg(d):
    return d.call(d.tensor([1, d.pick(4, 8), 2, d.pick(2, 4)]), 2)


@writes("vision.multibox_prior")
def _multibox_prior(d):
    sizes, ratios = d.pick((1.0,), (0.5, 0.25)), d.pick((1.0,), (1.0, 2.0), (2.0, 0.5))
    steps, offsets = d.pick((-1.0, -1.0), (0.25, 0.5)), d.pick((0.5, 0.5), (0.25, 0.0))
    return d.call(d.tensor([1, 1, *d.each(2, 1, 2)]), sizes, ratios, steps, offsets, d.flag())


def _boxes(d, count):
    corners = [[d.between(0, 4) / 8 for _ in range(2)] for _ in range(count)]
    return [[x, y, x + d.between(1, 4) / 8, y + d.between(1, 4) / 8] for x, y in corners]


def _first_rows(rows, count, length, dtype="float32"):
    """Those after the first `count` are undefined, and become zeros."""
    kept = f"relay.less(C({[[n] for n in range(length)]}, 'int32'), relay.cast({count}, 'int32'))"
    return f"[relay.where({kept}, {rows}, C(0, {dtype!r})), {count}]"


@writes("vision.multibox_transform_loc")
def _multibox_transform_loc(d):
    operands = d.tensor([1, 3, 4], low=0, high=1), d.tensor([1, 16]), d.given([_boxes(d, 4)], "float32")
    call = d.call(*operands, d.flag(), d.pick(0.01, 0.5, 0.7), d.pick((0.1, 0.1, 0.2, 0.2), (0.2, 0.1, 0.1, 0.3)))
    return f"(lambda r: {_first_rows('r[0]', 'r[1]', 4)})({call})"


@writes("vision.get_valid_counts vision.non_max_suppression vision.non_max_suppression vision.non_max_suppression")
def _suppression(d):
    id_index, scores = d.pick(0, -1), d.random.sample(range(1, 16), 6)
    rows = [[d.between(-1, 1), score / 16, *box] for score, box in zip(scores, _boxes(d, 6), strict=True)]
    x = d.given([rows], "float32")
    valid = d.call(x, d.pick(0.0, 0.25, 0.5), id_index, 1, function="vision.get_valid_counts")
    if d.name == "vision.get_valid_counts":
        return valid
    attrs = {"max_output_size": d.pick(-1, -1, 2), "iou_threshold": d.pick(0.1, 0.25, 0.5), "force_suppress": d.flag()}
    attrs |= {"top_k": d.pick(-1, -1, 3), "id_index": id_index, "return_indices": d.flag()}
    call = d.call(Text("v[1], v[0], v[2]"), invalid_to_bottom=d.flag(), **attrs)
    return f"(lambda v: {call})({valid})"


@writes("vision.all_class_non_max_suppression")
def _all_class_suppression(d):
    scores = [[[score / 16 for score in d.random.sample(range(1, 16), 4)] for _ in range(2)]]
    limits = constant(d.pick(1, 2, 9), "int32"), *(constant(d.pick(0.1, 0.25, 0.5), "float32") for _ in range(2))
    call = d.call(d.given([_boxes(d, 4)], "float32"), d.given(scores, "float32"), *limits)
    return f"(lambda r: {_first_rows('r[0]', 'r[1]', 8, 'int64')})({call})"


SCALES = (1.0, 0.5, 0.25, 0.1, 0.2, 0.3, 0.6, 0.05, 2.0, 3.0, 6.0, 10.0)


def _steps(d, dtype, count=None):
    """A scale and a zero point, or `count` of each."""
    low, high = (0, 140) if dtype == "uint8" else (-20, 20)
    if count is None:
        return constant(d.pick(*SCALES), "float32"), constant(d.pick(0, d.between(low, high)), "int32")
    zeros = d.pick(d.each(count, low, high), d.between(low, high))
    return constant([d.pick(*SCALES) for _ in range(count)], "float32"), constant(zeros, "int32")


@writes("qnn.quantize qnn.dequantize", 2)
def _quantize(d):
    shape, dtype = d.shape(2, 2, low=2), d.pick("int8", "uint8", "int16", "int32")
    axis = d.axis(2)
    steps = _steps(d, dtype, d.pick(None, shape[axis]))
    if d.name == "qnn.quantize":
        return d.call(d.tensor(shape, low=-20, high=20), *steps, axis, dtype)
    return d.call(d.tensor(shape, dtype), *steps, axis)


@writes("qnn.requantize", 10)
def _requantize(d):
    shape, axis = d.each(2, 4, 5), d.axis(2)
    source, dtype = d.pick("int8", "uint8", "int32"), d.pick("int8", "uint8", "int16", "int32")
    x, steps = d.tensor(shape, source, -120, 120), (*_steps(d, source, d.pick(None, shape[axis])), *_steps(d, dtype))
    modes = d.pick("None", "UPWARD", "TONEAREST"), d.pick("None", "None", "int64", "float32", "float64")
    return d.call(x, *steps, axis, *modes, dtype)


@writes("qnn.add qnn.subtract qnn.mul", 3)
def _quantized_binary(d):
    shape, dtype = d.each(2, 3, 5), d.pick("int8", "uint8", "int32")
    bounds, axis = (-12, 12) if d.name == "qnn.mul" else (-120, 120), d.between(0, 1)
    count = d.pick(None, None, shape[axis])
    operands = d.tensor(shape, dtype, *bounds), d.tensor(shape if count else d.narrowed(shape), dtype, *bounds)
    steps = *_steps(d, dtype, count), *_steps(d, dtype, count), *_steps(d, dtype)
    return d.call(*operands, *steps, *[axis, axis] * bool(count))


@writes("qnn.concatenate", 2)
def _quantized_join(d):
    dtype = d.pick("int8", "uint8")
    scales, zeros = zip(_steps(d, dtype), _steps(d, dtype), strict=True)
    return d.call([d.tensor([3, 4], dtype) for _ in scales], scales, zeros, *_steps(d, dtype), d.axis(2))


@writes("qnn.dense qnn.batch_matmul qnn.conv2d qnn.conv2d", 2)
def _quantized_product(d):
    dtype = d.pick("int8", "uint8")
    (scale, zero), (weight_scale, weight_zero) = _steps(d, dtype), _steps(d, dtype)
    steps, (m, n, k) = (zero, weight_zero, scale, weight_scale), d.each(3, 1, 3)
    if d.name == "qnn.dense":
        return d.call(d.tensor([m, k], dtype), d.tensor([n, k], dtype), *steps, n)
    if d.name == "qnn.batch_matmul":
        return d.call(d.tensor([2, m, k], dtype), d.tensor([2, n, k], dtype), *steps)
    (extents, kernel, attrs), (standard, layout) = _window(d, 2), image_layout(d, 2)
    groups, kernel_layout = (d.pick(1, 2), "OIHW") if layout == standard else (1, "HWIO")
    x = d.tensor(laid_out([1, groups * k, *extents], standard, layout), dtype)
    w = d.tensor(laid_out([groups * n, k, *kernel], "OIHW", kernel_layout), dtype)
    attrs |= {"groups": groups, "data_layout": layout, "kernel_layout": kernel_layout}
    return d.call(x, w, *steps, kernel, groups * n, **attrs)


@writes("trunc_divide trunc_mod", 2)
def _truncating(d):
    return _division(d)


@writes("sliding_window", 2)
def _sliding_window(d):
    shape = d.shape(low=3, high=5)
    axis = d.between(0, len(shape) - 1)
    return d.call(d.any(shape), axis, d.each(len(shape) - axis, 1, 3), d.each(len(shape) - axis, 1, 3))


@writes("invert_permutation")
def _invert(d):
    return d.call(d.given(d.random.sample(range(7), 7), d.pick("int32", "int64")))


@writes("nn.fifo_buffer")
def _fifo(d):
    shape, dtype = d.shape(low=2), d.pick(*NUMBERS)
    axis = d.between(0, len(shape) - 1)
    pushed = [d.between(1, size) if n == axis else size for n, size in enumerate(shape)]
    return d.call(d.tensor(pushed, dtype), d.tensor(shape, dtype), axis)


@writes("stft", 3)
def _stft(d):
    size = d.between(4, 6)
    length = d.pick(size, d.between(2, size))
    return d.call(d.tensor([2, 9]), size, d.between(1, 3), length, d.tensor([length]), d.flag(), d.flag())


@writes("dft", 2)
def _dft(d):
    shape = d.shape(high=6)
    return d.call(d.tensor(shape), d.tensor(shape), d.flag())


@writes("nn.correlation", 3)
def _correlation(d):
    shape, reach = [1, d.between(1, 3), *d.each(2, 7, 8)], d.between(0, 2)
    steps = d.pick(1, 3), reach, d.between(1, 3), d.between(1, 2), d.each(2, 0, 1)
    return d.call(d.tensor(shape), d.tensor(shape), *steps, d.flag(), "NCHW")


def _sparse(d, rows, columns, block=()):
    """With rows that are empty, and columns in any order."""
    taken = [d.random.sample(range(columns), d.between(n == 0, columns)) for n in range(rows)]
    indices = [column for row in taken for column in row]
    starts = np.cumsum([0, *map(len, taken)])
    return d.tensor([len(indices), *block]), d.given(indices, "int32"), d.given(starts, "int32")


@writes("nn.sparse_dense", 4)
def _sparse_dense(d):
    (rows, columns), block = d.each(2, 2, 4), d.pick((), d.each(2, 1, 3))
    dense = d.tensor([d.between(1, 3), columns * (block[1] if block else 1)])
    return d.call(dense, _sparse(d, rows, columns, block), d.flag())


@writes("nn.sparse_add nn.sparse_transpose")
def _sparse_square(d):
    matrix = _sparse(d, 4, 4)
    return d.call(d.tensor([4, 4]), matrix) if d.name == "nn.sparse_add" else d.call(matrix)


@writes("sparse_reshape sparse_fill_empty_rows", 2)
def _coordinates(d):
    shape = [6, *d.each(d.between(1, 2), 2, 4)]
    places = [0, *sorted(d.random.sample(range(1, math.prod(shape)), 3))]  # TVM misses empty rows at the start
    indices = d.given(np.transpose(np.unravel_index(places, shape)), "int64")
    if d.name == "sparse_reshape":
        return d.call(indices, d.given(shape, "int64"), d.given(d.pick([-1, 2], [3, -1, 1], [-1]), "int64"))
    values, default = (d.tensor([n], "int64") for n in (4, 1))  # TVM cuts off fractions
    call = d.call(indices, values, d.given(shape, "int64"), default)
    return f"list({call}.fields)"


@writes("nn.bitpack", 3)
def _bitpack(d):
    shape, axis, bits = d.shape(2, 3, high=2), d.between(0, 1), d.pick(8, 16, 32)
    shape[axis] *= bits
    return d.call(d.tensor(shape, "int16", 0, 9), d.between(1, 3), axis, d.between(0, len(shape)), f"uint{bits}")


@writes("nn.bitserial_dense nn.bitserial_conv2d", 2)
def _bitserial(d):
    bits = d.each(2, 1, 2)
    if d.name == "nn.bitserial_dense":
        return d.call(d.tensor([2, 32], "int16", 0, 5), d.tensor([8, 32], "int16", 0, 5), 8, *bits, unipolar=d.flag())
    layouts = d.pick(("NCHW", "OIHW"), ("NHWC", "HWIO"))
    shapes = laid_out([1, 32, 3, 3], "NCHW", layouts[0]), laid_out([2, 32, 2, 2], "OIHW", layouts[1])
    x, w = (d.tensor(shape, "int16", 0, 5) for shape in shapes)
    unipolar = layouts[0] == "NHWC" and d.flag()  # in NCHW, TVM's kernels for that disagree with each other
    return d.call(x, w, d.each(2, 1, 2), [d.between(0, 1)] * 2, 2, [2, 2], *bits, *layouts, unipolar=unipolar)


@writes("nn.contrib_conv2d_winograd_weight_transform nn.contrib_conv3d_winograd_weight_transform", 2)
def _winograd(d):
    kernel = [d.pick(3, 5)] * 2 if "2d" in d.name else [d.pick(1, 3), 3, 3]
    return d.call(d.tensor([2, 1, *kernel]), d.between(2, 4))


@writes("nn.contrib_dense_pack")
def _dense_pack(d):
    return d.call(d.tensor([2, 3]), d.tensor([2, 3, 4]), "NC4n")


@writes("nn.contrib_conv2d_nchwc nn.contrib_depthwise_conv2d_nchwc")
def _blocked(d):
    groups, inputs = (4, [1, 1]) if "depthwise" in d.name else (1, [2, 2])
    x, w = d.tensor([1, 2, 3, 4, 2]), d.tensor([2, inputs[0], 2, 2, inputs[1], 2])
    layouts = "NCHW2c", f"OIHW{inputs[1]}i2o", "NCHW2c"
    return d.call(x, w, d.each(2, 1, 2), d.each(2, 0, 1), [1, 1], groups, 4, [2, 2], *layouts)


@writes("vision.proposal", 3)
def _proposal(d):
    """Of one image: for a second, TVM gives other regions than it does for that image alone."""
    scores = d.given(np.array(d.random.sample(range(48), 48)) / 48, "float32", [1, 8, 2, 3])
    moves, images = (
        d.tensor([1, 16, 2, 3], low=-0.5, high=0.5),
        d.given([d.pick([33, 49, 1], [32, 33, 1.5])], "float32"),
    )
    limits = d.pick(0.3, 0.7), d.pick(-1, 12), d.pick(3, 9), d.pick(1, 9)
    return d.call(scores, moves, images, (0.5, 1.0), (0.5, 2.0), 16, *limits, d.flag())


@writes("vision.regular_non_max_suppression vision.all_class_non_max_suppression", 2)
def _by_class(d):
    corners = np.reshape(d.each(24, 0, 3), (2, 6, 2))
    boxes = d.given(np.concatenate([corners, corners + np.reshape(d.each(24, 2, 4), (2, 6, 2))], -1), "float32")
    scores, limits = np.array(d.random.sample(range(36), 36)) / 32, (d.pick(0.25, 0.5), d.pick(0.125, 0.5))
    if "regular" in d.name:
        return d.call(
            boxes, d.given(scores, "float32", [2, 6, 3]), d.between(1, 4), d.between(2, 9), d.pick(2, 3), *limits
        )
    return d.call(boxes, d.given(scores, "float32", [2, 3, 6]), d.between(1, 4), *limits, "tensorflow")


@writes("random.threefry_generate random.threefry_split random.uniform random.normal random.multinomial", 2)
def _random(d):
    words = [d.random.getrandbits(64) for _ in range(7)]
    key = d.given([*words, d.pick(8, 2**64 - 2), d.pick(1, 2**40, 0 if "split" in d.name else 2), 0], "uint64")
    if d.name == "random.threefry_split":
        call = d.call(key)
    elif d.name == "random.multinomial":
        call = d.call(key, d.tensor([2, 5], low=-0.5), d.between(1, 5))
    else:
        options = () if "generate" in d.name else (d.pick(*WIDE), d.pick(0.0, -2.0), d.pick(1.0, 3.5))
        call = d.call(key, d.shape(), *options)
    return Text(f"relay.TupleWrapper({call}, 2)")


@writes("qnn.abs qnn.erf qnn.exp qnn.hardswish qnn.log qnn.rsqrt qnn.sigmoid qnn.sqrt qnn.tanh")
@writes("qnn.leaky_relu qnn.softmax qnn.avg_pool2d", 3)
def _quantized_function(d):
    dtype = "int8" if d.name == "qnn.softmax" else d.pick("int8", "uint8")
    scales = (d.pick(0.02, 0.05, 0.11), d.pick(1 / 256, 0.02, 0.07))
    steps = [x for scale in scales for x in (constant(scale, "float32"), constant(d.between(0, 20), "int32"))]
    if d.name == "qnn.avg_pool2d":
        window = d.each(2, 1, 3), d.each(2, 1, 2), d.each(2, 0, 1), [1, 1]
        return d.call(d.tensor([1, 4, 5, 2], dtype, -40, 60), *steps, *window, False, d.flag())
    x = d.tensor([3, 6], dtype, *((-40, 40) if d.name == "qnn.softmax" else ()))
    if d.name == "qnn.leaky_relu":
        return d.call(x, d.pick(0.1, 0.25, 0.9), *steps)
    return d.call(x, *steps, *[d.axis(2)] * (d.name == "qnn.softmax"))


@writes("qnn.conv2d_transpose", 2)
def _quantized_transposed(d):
    dtype = d.pick("int8", "uint8")
    (scale, zero), (weight_scale, weight_zero) = _steps(d, dtype), _steps(d, dtype)
    x, w = d.tensor([1, 2, 3, 3], dtype), d.tensor([2, 3, 2, 3], dtype)
    window = d.each(2, 1, 2), d.each(2, 0, 1)
    return d.call(x, w, zero, weight_zero, scale, weight_scale, *window, channels=3, kernel_size=[2, 3])


@writes("qnn.simulated_quantize qnn.simulated_dequantize", 2)
def _simulated(d):
    steps = _steps(d, "int8", d.pick(None, 3))
    return d.call(d.tensor([3, 4], low=-90, high=90), *steps, 0, d.pick("int8", "uint8", "int32", "disable"))


@writes("scatter_elements")
def _scatter_means(d):
    shape, indices = [3, 2], d.tensor([5, 2], "int32", -3, 2)
    return d.call(d.tensor(shape), indices, d.tensor([5, 2]), 0, "mean")


@writes("nn.cross_entropy nn.cross_entropy_with_logits")
def _cross_entropy(d):
    shape = d.shape(2, 2)
    return d.call(d.tensor(shape, low=0.125), d.tensor(shape, low=0, high=1))


@writes("nn.avg_pool2d_grad nn.max_pool2d_grad")
def _pool_gradient(d):
    image = d.given(d.random.sample(range(40), 40), "float32", [1, 2, 4, 5])
    return d.call(d.tensor([1, 2, 2, 4]), image, (2, 2), (2, 1))


@writes("nn.conv2d_backward_weight")
def _weight_gradient(d):
    options = {"channels": 3, "kernel_size": (2, 2), "padding": (1, 0)}
    return d.call(d.tensor([2, 3, 4, 3]), d.tensor([2, 2, 3, 4]), **options)


def operator_case(random, turn):
    """The operators take turns."""
    name, writer = WRITERS[turn % len(WRITERS)]
    draw = Draw(random, name)
    return {"kind": "relay", "name": name, "program": str(writer(draw)), "inputs": draw.inputs}
