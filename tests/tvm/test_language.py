"""Expressions, operations and schedules under their classic names."""

import functools
import math

import numpy as np
import pytest

import tvm
from classic_kernels import assert_same, floats, ints, of_numpy, run
from tvm import te, tir, topi

X, UNIT, INTS, DIVISORS = (
    floats(6, 8),
    floats(9, low=0.1, high=0.9),
    ints(40),
    ints(40, low=1) * (-1) ** np.arange(40, dtype="int32"),
)
OF_FLOATS = {
    **of_numpy("abs ceil cos cosh exp exp2 floor log log1p log2 log10 round"),
    **of_numpy("sin sinh sqrt tan tanh trunc isfinite isinf isnan"),
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "asinh", "atan", "atanh")},
    **{"erf": np.vectorize(math.erf), "exp10": lambda x: 10**x, "nearbyint": np.rint, "rsqrt": lambda x: x**-0.5},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
OF_TWO_FLOATS = {"power": np.power, "fmod": np.fmod, "atan2": np.arctan2, "hypot": np.hypot, "div": np.divide}
OF_TWO_INTEGERS = {
    **dict.fromkeys(("div", "truncdiv"), lambda a, b: (a / b).astype(int)),
    **dict.fromkeys(("floordiv", "indexdiv"), np.floor_divide),
    **dict.fromkeys(("floormod", "indexmod"), np.mod),
    **{"truncmod": np.fmod, "max": np.maximum, "min": np.minimum, "sum": np.add, "bitwise_xor": np.bitwise_xor},
}


def mapped(function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(x[i] for x in tensors)))


def call(schedule, tensors, *arrays, **options):
    """The last array after a run."""
    arguments = [tvm.nd.array(x) if isinstance(x, np.ndarray) else x for x in arrays]
    tvm.build(schedule, tensors, **options)(*arguments)
    return arguments[-1].numpy()


@pytest.mark.parametrize(
    "table, arrays", [(OF_FLOATS, [UNIT]), (OF_TWO_FLOATS, [UNIT, UNIT[::-1] / 2]), (OF_TWO_INTEGERS, [INTS, DIVISORS])]
)
def test_functions(table, arrays):
    assert all(getattr(tvm, name) is getattr(te, name) is getattr(tir, name) for name in table)
    results = run(lambda *x: [mapped(getattr(tir, name), *x) for name in table], *arrays)
    for (name, reference), actual in zip(table.items(), results, strict=True):
        assert_same([actual], reference(*arrays), name)


def test_conditions_casts_and_calls():
    cases = [
        (lambda x: tir.Select(tvm.all(x > -3, x < 4), x, 0), np.where((INTS > -3) & (INTS < 4), INTS, 0)),
        (lambda x: te.if_then_else(te.any(x.equal(1), x == 2), 7, x), np.where(np.isin(INTS, (1, 2)), 7, INTS)),
        (lambda x: tvm.expr.Cast("float32", x) * tir.FloatImm("float32", 0.5), INTS / 2),
        (lambda x: tir.Sub(tvm.expr.IntImm("int32", 3), x), 3 - INTS),
        (lambda x: tvm.popcount(x & 15), [bin(x & 15).count("1") for x in INTS]),
        (lambda x: tvm.call_intrin("float32", "tir.tanh", x.astype("float32")), np.tanh(INTS)),
        (lambda x: tvm.call_pure_extern("float32", "cbrtf", x.astype("float32")), np.cbrt(INTS)),
        (lambda x: tvm.call_extern("int32", "abs", x), np.abs(INTS)),
    ]
    assert_same(run(lambda x: [mapped(f, x) for f, _ in cases], INTS), [expected for _, expected in cases])


def test_what_tensors_and_axes_tell():
    n = te.var("n")
    a, k = te.placeholder((n, 8), name="A"), te.reduce_axis((2, 8), name="k")
    b = te.compute((n,), lambda row: te.sum(a[row][k], axis=k), name="B", tag="total", attrs={"note": 1})
    assert a.shape[0].same_as(n) and (a.shape[1].value, int(a.shape[1]), a.shape[1].dtype) == (8, 8, "int32")
    assert (b.name, b.dtype, b.op.tag, b.op.attrs["note"], b.op.input_tensors) == ("B", tvm.float32, "total", 1, [a])
    (row,) = b.op.axis
    assert (row.var.name, row.var.dtype, row.dom.extent, k.dom.min.value, k.dom.extent.value) == (
        "row",
        "int32",
        n,
        2,
        6,
    )
    assert b.op.reduce_axis[0].same_as(k) and {b: 1}[b.op.output(0)] == 1 and a(0, 1).same_as(a[0, 1])
    assert (
        isinstance(b, te.tensor.Tensor)
        and isinstance(b.op, te.ComputeOp)
        and isinstance(a.op, tvm.tensor.PlaceholderOp)
    )
    assert isinstance(n, tir.Var) and isinstance(a.shape[1], tir.IntImm) and isinstance(n + row, tir.PrimExpr)
    assert not isinstance(n, tir.IntImm)
    assert [x.dtype for x in tvm.runtime.convert([1, 1.0, True])] == ["int32", "float32", "bool"]
    assert (te.min_value("int8").value, tvm.min_value("float32").value) == (-128, np.finfo("float32").min)
    assert te.compute((tir.IntImm("int64", 4),), lambda i: i).dtype == "int64"
    assert topi.utils.get_const_tuple(a.shape) == (n, 8) and topi.utils.get_const_int(a.shape[1] * 2) == 16
    assert topi.utils.nchw_pack_layout("NCHW4n8c") and not topi.utils.nchw_pack_layout("NCHW8c")
    assert topi.tag.is_injective(topi.nn.relu(a).op.tag) and not topi.tag.is_injective(topi.sum(a).op.tag)
    assert topi.add(n, 1).same_as(n + 1) and te.reduce_axis(tvm.ir.Range(2, 5)).dom.extent.value == 3
    gain = te.placeholder(())
    assert te.compute((n,), lambda i: b[i] * gain).op.input_tensors == [b, gain]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda a: te.compute((4, 4), lambda i: i), "2 axes, but its function takes 1"),
        (lambda a: te.compute((4,), lambda i: a[i] + 1), "2 axes, but got 1"),
        (lambda a: te.compute((4,), lambda i: a[i / 2, 0]), "ambiguous"),
        (lambda a: te.compute((4,), lambda i: i > 0 and i < 3), "no truth value"),
        (lambda a: te.reduce_axis(4), "pair"),
        (lambda a: topi.add(a, te.placeholder((5,))), "don't broadcast"),
        (lambda a: topi.nn.conv2d_nchw(a, a, 1, 0, 1), "don't have the layouts"),
        (lambda a: tvm.call_intrin("float32", "tir.unheard_of"), "no intrinsic"),
        (lambda a: topi.nn.dense(a, X), "NumPy array"),
        (lambda a: topi.concatenate(a), "concatenate can't take"),
        (lambda a: topi.nn.upsampling(a, 2, 2), "layout NCHW"),
        (lambda a: topi.nn.upsampling(te.placeholder((1, 1, 2, 2)), 2, 2, output_shape=(1, 2, 5, 5)), "output_shape"),
        (lambda a: te.extern((4,), a, print), "list of tensors"),
        (lambda a: te.extern((16,), [a], lambda ins, _: tir.decl_buffer((16,), data=ins[0].data)), "can't share"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tvm.TVMError, match=message):
        mistake(te.placeholder((4, 4)))


def test_reductions():
    first_largest = te.comm_reducer(
        lambda x, y: (tir.Select(x[1] >= y[1], x[0], y[0]), tvm.max(x[1], y[1])),
        lambda index, value: (tvm.const(-1, index), te.min_value(value)),
    )

    def define(x):
        k = te.reduce_axis((0, 8), "k")
        where = functools.partial(te.compute, (6,))
        return [
            where(lambda i: te.max(x[i, k], axis=k)),
            where(lambda i: tvm.min(x[i, k], axis=[k], where=k > 3)),
            where(lambda i: te.sum(x[i, k], axis=k, init=10.0)),
            *where(lambda i: first_largest((k.var, x[i, k]), axis=k)),
        ]

    assert_same(run(define, X), [X.max(1), X[:, 4:].min(1), X.sum(1) + 10, X.argmax(1), X.max(1)])


def test_scan():
    def define(x):
        state = te.placeholder(x.shape)
        first = te.compute((1, 8), lambda _, i: x[0, i])
        return tvm.scan(first, te.compute(x.shape, lambda t, i: state[t - 1, i] + x[t, i]), state, inputs=[x])

    assert_same(run(define, X), X.cumsum(0))


def test_extern_calls_python():
    @tvm.register_func("tests.scaled", override=True)
    def scaled(x, factor, y):
        y.copyfrom(x.numpy() * factor)

    def define(x):
        return te.extern(x.shape, [x + 1], lambda ins, outs: tvm.call_packed("tests.scaled", ins[0], 2.5, outs[0]))

    assert_same(run(define, X), (X + 1) * 2.5)


@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_extern_with_the_builder(target, require_gpu):
    def statements(ins, outs):
        ib = tir.ir_builder.create()
        x, y, thread = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]), te.thread_axis("threadIdx.x")

        def positive_sum(row):
            total = ib.allocate("float32", (1,), scope="local")
            total[0] = 0
            with ib.for_range(1, ins[0].shape[1]) as column, ib.if_scope(x[row, column] > 0):
                total[0] += x[row * 8 + column]
            y[row] = total[0]

        if target == "llvm":
            with ib.for_range(0, 6, kind="parallel") as row:
                positive_sum(row)
        else:
            ib.scope_attr(thread, "thread_extent", 6)
            positive_sum(thread)
        return ib.get()

    actual = run(
        lambda x: te.extern((6,), [x], statements), X, target=target if target == "llvm" else require_gpu(target)
    )
    assert_same(actual, np.maximum(X[:, 1:], 0).sum(1))


def test_trace(capsys):
    seen = []
    tvm.register_func("tests.watch", lambda *args: seen.append(args), override=True)

    def define(x):
        return te.compute((3,), lambda i: tvm.trace(["at", i, x[i]], "tests.watch") + tvm.trace([i * 5]))

    assert_same(run(define, np.int32([7, 8, 9])), [[7, 13, 19]])
    assert seen == [("at", 0, 7), ("at", 1, 8), ("at", 2, 9)] and capsys.readouterr().out.split() == ["0", "5", "10"]


def test_scalar_arguments_and_broadcasting_buffers():
    m, n, rows, gain = te.var("m"), te.var("n"), te.var("rows"), te.var("gain", "float32")
    a = te.placeholder((m, n), name="a")
    b = te.compute((m, n), lambda i, j: a[i, j] * gain)
    binds = {a: tvm.decl_buffer((rows, n), a.dtype, "a", buffer_type="auto_broadcast")}
    actual = call(te.create_schedule(b.op), [a, gain, b], X[:1], 3.0, np.zeros_like(X), binds=binds)
    assert_same([actual], np.broadcast_to(X[:1] * 3, X.shape))


def product():
    a, b, k = te.placeholder((6, 8), name="a"), te.placeholder((8, 6), name="b"), te.reduce_axis((0, 8), "k")
    doubled = te.compute(a.shape, lambda i, j: a[i, j] * 2, name="doubled")
    return a, b, doubled, te.compute((6, 6), lambda i, j: te.sum(doubled[i, k] * b[k, j], axis=k), name="c")


def test_a_cpu_schedule():
    a, b, doubled, c = product()
    s = te.create_schedule([c.op]).normalize()
    te.schedule.AutoInlineInjective(s)
    assert "doubled" not in str(tvm.lower(s, [a, b, c], simple_mode=True))
    s[doubled].compute_root()
    assert "doubled" in tvm.lower(s, [a, b]).astext()
    s[doubled].compute_inline()
    local = s.cache_write(c, "local")
    io, jo, ii, ji = s[c].tile(*c.op.axis, x_factor=4, y_factor=4)
    tiles = s[c].fuse(io, jo)
    s[c].parallel(tiles)
    s[c].unroll(ii)
    s[c].vectorize(ji)
    s[c].pragma(tiles, "auto_unroll_max_step", 16)
    s[local].compute_at(s[c], tiles)
    s[local].reorder(*s[local].op.reduce_axis, *s[local].op.axis)
    assert s[c].op != c.op == s[c].origin_op and s[c] in s.stages and len(s[c].leaf_iter_vars) == 3
    assert_same([call(s, [a, b, c], X, X.T.copy(), np.zeros((6, 6), "float32"))], 2 * X @ X.T)
    with pytest.raises(ValueError, match="factor or nparts"):
        s[local].split(s[local].op.axis[0])


def test_a_gpu_schedule(gpu):
    def define(a, b):
        k = te.reduce_axis((0, 8), "k")
        return te.compute((6, 6), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))

    def schedule(outputs):
        (c,), thread = outputs, te.thread_axis((0, 6), "threadIdx.x")
        s = te.create_schedule(c.op)
        shared = s.cache_read(c.op.input_tensors[0], "shared", [c])
        s[c].bind(c.op.axis[0], te.thread_axis("blockIdx.x"))
        s[c].bind(c.op.axis[1], thread)
        s[shared].compute_at(s[c], s[c].split(c.op.reduce_axis[0], factor=6)[0])
        s[shared].bind(s[shared].op.axis[1], thread)
        s[shared].double_buffer()
        return s

    assert_same(run(define, X, X.T.copy(), target=gpu, schedule=schedule), X @ X.T)


def test_tensorize():
    row = te.placeholder((4,), name="row")
    copy = te.compute((4,), lambda i: row[i], name="copy")
    binds = {x: tir.decl_buffer(x.shape, x.dtype, x.name, offset_factor=1) for x in (row, copy)}

    def memcpy(ins, outs):
        ib = tir.ir_builder.create()
        ib.emit(
            tir.call_extern("handle", "memcpy", outs[0].access_ptr("w"), ins[0].access_ptr("r"), tir.const(16, "int64"))
        )
        return ib.get()

    def schedule(outputs):
        s = te.create_schedule(outputs[0].op)
        s[outputs[0]].tensorize(
            s[outputs[0]].split(outputs[0].op.axis[1], 4)[1], te.decl_tensor_intrin(copy.op, memcpy, binds=binds)
        )
        return s

    assert_same(run(lambda x: mapped(lambda value: value, x), X, schedule=schedule), X)


def test_topi_gives_the_stages_that_classic_schedules_expect():
    x, w = te.placeholder((1, 6, 6, 2)), te.placeholder((3, 3, 2, 4))
    y = topi.nn.conv2d_nhwc(x, w, 1, 1, 1)
    padded, weights = y.op.input_tensors
    assert "pad" in padded.op.tag and padded.op.input_tensors == [x] and weights == w
    assert (len(y.op.axis), len(y.op.reduce_axis), y.op.tag) == (4, 3, "conv2d_nhwc")


def test_topi_with_symbolic_sizes():
    x = te.placeholder((te.size_var("m"), te.size_var("n")))
    y = topi.nn.softmax(topi.matmul(x, topi.transpose(x)) / 8)
    actual = call(topi.x86.schedule_softmax(y), [x, y], X, np.zeros((6, 6), "float32"))
    assert_same([actual], topi.testing.softmax_python(X @ X.T / 8))


def test_topi_keeps_fractions_and_sums_until_the_end():
    pixels, fractions = ints(1, 2, 4, 4, low=100, high=256, dtype="uint8"), np.float32([[[[0.9, 2.9]]]])
    box, first = np.float32([[0, 0.25, 0, 0.75]]), np.int32([0])

    def define(pixels, fractions, box, first):
        return [
            topi.nn.pool2d(pixels, 2, 2, 1, 0, "avg"),
            topi.nn.adaptive_pool(pixels, 2, "avg"),
            topi.image.resize2d(fractions, None, (1, 5), "NCHW", "linear", "align_corners", out_dtype="int32"),
            topi.image.crop_and_resize(fractions, box, first, (1, 5), out_dtype="int32"),
            topi.arange(0.5, 4, 1.5, "int32"),
        ]

    means = pixels.reshape(1, 2, 2, 2, 2, 2).mean((3, 5)).astype("uint8")
    resized, cropped = (np.linspace(*ends, 5).astype("int32").reshape(1, 1, 1, 5) for ends in ((0.9, 2.9), (1.4, 2.4)))
    assert_same(run(define, pixels, fractions, box, first), [means, means, resized, cropped, np.int32([0, 2, 3])])


def test_topi_takes_the_arguments_of_late_releases():
    line, taps, image, kernel = floats(1, 4, 5), floats(2, 2, 2), floats(1, 3, 3, 2), floats(2, 2, 2, 3)

    def define(line, taps, image, kernel):
        return [
            topi.nn.conv1d(line, taps, 1, 0, 1, 2, "NCW"),
            topi.nn.conv1d(line, taps, groups=2),
            topi.nn.depthwise_conv2d_nhwc(image, kernel, 1, 0, 1, "HWOI"),
            topi.nn.depthwise_conv2d_nhwc(image, topi.transpose(kernel, (0, 1, 3, 2)), 1, 0, 1, kernel_layout="HWIO"),
            topi.nn.depthwise_conv2d_nhwc(image, kernel, 1, 0, 1, "float32"),
        ]

    grouped = topi.testing.conv2d_nchw_python(line[:, :, None], taps[:, :, None], 1, 0, groups=2)[:, :, 0]
    depthwise = topi.testing.depthwise_conv2d_python_nhwc(image, kernel, 1, 0)
    assert_same(run(define, line, taps, image, kernel), [grouped] * 2 + [depthwise] * 3)
    x = te.placeholder((2, 2, 3))
    assert topi.nn.conv1d_transpose_ncw(x, x, stride=2, padding=0).shape == [2, 2, 7]
    assert topi.nn.dilate(x, (1, 1, 2), name="spread").name == "spread"
    assert topi.nn.upsampling(te.placeholder((1, 1, 3, 5)), 1.5, 1.5).shape == [1, 1, 4, 8]  # halves go to even
