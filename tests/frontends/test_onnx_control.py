"""Control flow, sequences, and sizes that depend on data, beside ONNX Runtime."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import parser

import tilewright as tw
from nets import assert_close, in_onnxruntime

RNG = np.random.default_rng(0)


def model(text, **weights):
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return proto


def floats(*shape):
    return RNG.standard_normal(shape).astype("float32")


def ints(values):
    return np.array(values, "int64")


def agree(proto, *feeds, target="cpu"):
    compiled = tw.compile(proto, target, threads=2)
    for each in feeds:
        assert_close(compiled.run(each), in_onnxruntime(proto, each))
    return compiled


GROWING = model(
    """net (float[n, 8] x, int64 most, float limit) => (float[?, 8] rows, float[?] sums) {
        yes = Constant <value = bool {1}> ()
        first = Tanh(x)
        rows, sums = Loop(most, yes, first) <body = body (int64 i, bool c, float[?, 8] held)
                => (bool more, float[?, 8] next, float total) {
            two = Constant <value_int = 2> ()
            rest = Mod(i, two)
            odd = Cast <to = 9> (rest)
            new = If(odd) <
                then_branch = a () => (float[?, 8] y) { y = MatMul(first, w) },
                else_branch = b () => (float[?, 8] z) { z = ReduceMean(held, axis) }
            >
            next = Concat <axis = 0> (held, new)
            size = Abs(next)
            total = ReduceSum <keepdims = 0> (size)
            more = Less(total, limit)
        }>
    }""",
    w=floats(8, 8),
    axis=ints([0]),
)
GROWING_FEEDS = [
    {"x": floats(n, 8), "most": ints(most), "limit": np.array(limit, "float32")}
    for n, most, limit in [(3, 5, 1e9), (2, 100, 90), (1, 1, 0), (4, 0, 0)]
]

DETECTOR = model(
    """net (float[b, n, 4] boxes, float[b, 3, n] logits, float[1] least) => (int64[?, 3] kept, float[?] best) {
        scores = Sigmoid(logits)
        kept = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least)
        best = GatherND(scores, kept)
    }""",
    most=ints([20]),
    overlap=np.array([0.3], "float32"),
)
DETECTOR_FEEDS = [
    {"boxes": RNG.uniform(1, 9, (b, n, 4)).astype("float32"), "logits": floats(b, 3, n), "least": np.float32([least])}
    for b, n, least in [(2, 300, 0.6), (1, 17, 0), (1, 40, 2)]
]


def test_a_loop_whose_state_grows_saves_and_loads(tmp_path):
    compiled = agree(GROWING, *GROWING_FEEDS)
    assert [spec.shape for spec in compiled.outputs] == [("?", 8), ("?",)]
    compiled.save(tmp_path / "loop.tw")
    for copy in (tw.load(tmp_path / "loop.tw"), pickle.loads(pickle.dumps(compiled))):
        assert_close(copy.run(GROWING_FEEDS[1]), in_onnxruntime(GROWING, GROWING_FEEDS[1]))


def test_suppression():
    agree(DETECTOR, *DETECTOR_FEEDS)


@pytest.mark.slow
def test_a_loop_on_a_gpu(gpu):
    agree(GROWING, *GROWING_FEEDS, target=gpu)


def test_what_is_known_while_compiling_leaves_one_plan():
    proto = model(
        """net (float[n, 6] x) => (float[3, n, 2] y, float[n, 2] last) {
            parts = SplitToSequence <axis = 1> (x, two)
            count = SequenceLength(parts)
            start = SequenceAt(parts, back)
            last, y = Loop(count, , start) <body = body (int64 i, bool c, float[n, 2] held)
                    => (bool more, float[n, 2] next, float[n, 2] out) {
                more = Identity(c)
                part = SequenceAt(parts, i)
                is_first = Less(i, two)
                next = If(is_first) <
                    then_branch = a () => (float[n, 2] p) { p = Mul(held, part) },
                    else_branch = b () => (float[n, 2] q) { q = Sub(held, part) }
                >
                out = Exp(next)
            }>
        }""",
        two=ints(2),
        back=ints(-1),
    )
    assert agree(proto, {"x": floats(5, 6)})._plan.is_straight


def test_loops_within_loops_are_not_all_written_out():
    def nested(depth):
        inner = "u0 = Sin(s0) t0 = Add(u0, x)" if depth == 1 else nested(depth - 1)
        return f"""t{depth} = Loop(sixteen, , s{depth}) <body = b (int64 i{depth}, bool c{depth}, float[2] s{depth - 1})
            => (bool m{depth}, float[2] t{depth - 1}) {{ m{depth} = Identity(c{depth}) {inner} }}>"""

    proto = model(f"net (float[2] s3, float[2] x) => (float[2] t3) {{ {nested(3)} }}", sixteen=ints(16))
    compiled = agree(proto, {"s3": floats(2), "x": np.float32([0.5, -1])})
    assert sum(len(step.nodes) for step in compiled._plan.steps) < 600


def test_the_turns_of_an_unrolled_loop_share_their_weights():
    proto = model(
        """net (float[2, 64] x) => (float[2, 64] y) {
            y = Loop(ten, , x) <body = b (int64 i, bool c, float[2, 64] h) => (bool more, float[2, 64] next) {
                more = Identity(c)
                product = MatMul(h, w)
                next = Tanh(product)
            }>
        }""",
        ten=ints(10),
    )
    weights = floats(64, 64) / 8
    proto.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    assert agree(proto, {"x": floats(2, 64)})._plan.constants.nbytes < 2 * weights.nbytes


def test_branches_share_the_weights_that_they_pack_alike():
    proto = parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        net (float[2, 64] x, bool flag) => (float[2, 64] y) {
            y = If(flag) <
                then_branch = a () => (float[2, 64] p) { q = MatMul(x, w)  p = Tanh(q) },
                else_branch = b () => (float[2, 64] r) { s = MatMul(x, w)  t = MatMul(s, v)  r = Neg(t) }
            >
        }"""
    )
    weights = {"w": floats(64, 64) / 8, "v": floats(64, 64)[::-1] / 8}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    for flag in (True, False):
        compiled = agree(proto, {"x": floats(2, 64), "flag": np.array(flag)})
        assert compiled._plan.constants.nbytes < 2.5 * weights["w"].nbytes


def test_a_state_that_starts_as_less_than_it_becomes():
    """A sum of one element, an empty sequence that the body reads, and a turn and a condition that are vectors."""
    proto = model(
        """net (float[3] x, int64[1] most) => (float[?] sum, float[?, 3] rows, int64[?, 1] turns) {
            none = SequenceEmpty()
            sum, all, turns = Loop(most, , zero, none) <body = b (int64[1] i, bool[1] c, float[?] s, seq(float[3]) q)
                    => (bool[1] more, float[?] s2, seq(float[3]) q2, int64[1] turn) {
                more = Identity(c)
                turn = Identity(i)
                s2 = Add(s, x)
                later = Cast <to = 9> (i)
                row = If(later) <
                    then_branch = a () => (float[3] p) { last = SequenceAt(q, back) p = Mul(last, x) },
                    else_branch = b () => (float[3] r) { r = Neg(x) }
                >
                q2 = SequenceInsert(q, row)
            }>
            rows = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        }""",
        zero=np.zeros(1, "float32"),
        back=ints(-1),
    )
    agree(proto, *({"x": floats(3), "most": ints([most])} for most in (1, 4)))


def test_sizes_from_data_broadcast():
    proto = model(
        """net (float[3, 2] x, bool[3] p, bool[3] q) => (float[?, 2] y) {
            a = Compress <axis = 0> (x, p)
            b = Compress <axis = 0> (x, q)
            y = Sub(a, b)
        }"""
    )
    masks = [np.arange(3) >= 3 - count for count in range(4)]
    pairs = [(1, 3), (2, 1), (2, 2), (0, 1), (1, 0)]
    compiled = agree(proto, *({"x": floats(3, 2), "p": masks[p], "q": masks[q][::-1].copy()} for p, q in pairs))
    with pytest.raises(tw.Error, match=r"don't broadcast.*'y'"):
        compiled(floats(3, 2), masks[2], masks[3])


def test_a_split_by_lengths_from_data_stays_in_its_tensor():
    proto = model(
        """net (float[7] x, int64[2] a, int64[2] b, int64 c) => (float[?] y, float[?] z, seq(float[?]) parts) {
            y, unused = Split(x, a)
            both = SplitToSequence(x, b)
            z = SequenceAt(both, zero)
            parts = SplitToSequence(x, c)
        }""",
        zero=ints(0),
    )
    compiled, x = tw.compile(proto), floats(7)
    y, z, parts = compiled(x, [7, 0], [2, 5], 4)
    assert_close([y, z, *parts], [x, x[:2], x[:4], x[4:]])
    for lengths in (([9, -2], [2, 5], 4), ([7, 0], [9, -2], 4), ([7, 0], [2, 5], 0)):
        with pytest.raises(tw.Error, match="negative size"):
            compiled(x, *lengths)


def test_an_optional_that_holds_nothing_needs_no_shape():
    proto = model(
        """net (float[3] x, bool c) => (optional(float[3]) y) { y = If(c) <
            then_branch = a () => (optional(float[3]) p) { p = Optional(x) },
            else_branch = b () => (optional(float[]) q) { q = Optional <type = float[]> () } > }"""
    )
    compiled, x = tw.compile(proto), floats(3)
    assert_close([compiled(x, True)], [x])
    assert compiled(x, False) is None


def test_only_the_branch_that_is_taken_runs():
    proto = model(
        """net (float[4] x, int64 i) => (float y) {
            inside = Less(i, four)
            y = If(inside) <
                then_branch = a () => (float p) { p = Gather(x, i) },
                else_branch = b () => (float q) { q = ReduceMax <keepdims = 0> (x) }
            >
        }""",
        four=ints(4),
    )
    agree(proto, *({"x": floats(4), "i": ints(i)} for i in (2, 1000)))


def test_sizes_from_values_keep_what_is_fixed():
    proto = model(
        """net (float[n, 4] x, int64[1] rows, int64[1] start)
                => (float[?, ?, 2] y, float[?, 4] tail, float[?, ?] wide) {
            shape = Concat <axis = 0> (rows, others)
            cut = Reshape(x, shape)
            y = MatMul(cut, w)
            tail = Slice(x, start, end)
            size = Concat <axis = 0> (rows, one)
            row = ReduceSum(x, zero)
            wide = Expand(row, size)
        }""",
        others=ints([-1, 4]),
        w=floats(4, 2),
        end=ints([2**63 - 1]),
        one=ints([1]),
        zero=ints([0]),
    )
    cases = [(6, 3, 1), (6, 0, -2), (4, 1, -(2**63)), (2, 2, 2**63 - 1)]
    compiled = agree(proto, *({"x": floats(n, 4), "rows": ints([r]), "start": ints([s])} for n, r, s in cases))
    assert [spec.shape for spec in compiled.outputs] == [("?", "?", 2), ("?", 4), ("?", 4)]
    for rows in (4, -7):
        with pytest.raises(tw.Error, match=r"reshape|negative size"):
            compiled(floats(6, 4), [rows], [0])


def test_sizes_from_arithmetic_on_any_integers():
    proto = model(
        """net (float[n] x, int64[1] early, int64[1] late, uint8[1] byte, int64[3] keys)
                => (float[?] a, float[?] b, int64[?] times, float[?] c, float[?] d) {
            day = Mod(early, seven)
            a = Slice(x, zero, day)
            gap = Sub(late, early)
            b = Slice(x, zero, gap)
            first = Squeeze(early)
            last = Squeeze(late)
            times = Range(first, last, one)
            wrapped = Add(byte, byte)
            wide = Cast <to = 7> (wrapped)
            c = Slice(x, zero, wide)
            picked = Gather(keys, gap)
            d = Slice(x, zero, picked)
        }""",
        seven=ints([7]),
        zero=ints([0]),
        one=ints(1),
    )
    given = {"x": floats(9), "byte": np.uint8([130]), "keys": ints([1, 5, 3])}
    compiled = agree(proto, given | {"early": ints([5]), "late": ints([6])})
    now = 1_700_000_000_000_000_123
    a, b, times, _, _ = compiled(early=[now], late=[now + 2], **given)
    assert (len(a), len(b), times.tolist()) == (now % 7, 2, [now, now + 1])


def test_an_integer_that_is_a_size_in_one_branch_may_be_negative_in_the_other():
    proto = model(
        """net (float[6] x, int64[1] k, bool c) => (float[?] y) { y = If(c) <
            then_branch = a () => (float[?] p) { p, places = TopK(x, k) },
            else_branch = b () => (float[?] q) { q = Slice(x, k, end) } > }""",
        end=ints([99]),
    )
    compiled = agree(proto, *({"x": floats(6), "k": ints([k]), "c": np.array(k > 0)} for k in (2, -2)))
    with pytest.raises(tw.Error, match="can't take -2 elements"):
        compiled(floats(6), [-2], True)


def test_a_size_that_wraps():
    proto = model(
        """net (float[6] x, int64[1] wide) => (float[?] y) {
            narrow = Cast <to = 6> (wide)
            end = Cast <to = 7> (narrow)
            y = Slice(x, zero, end)
        }""",
        zero=ints([0]),
    )
    agree(proto, *({"x": floats(6), "wide": ints([n])} for n in (3, 2**32 + 2, 2**32 - 1)))


def test_a_size_that_passes_through_floats():
    proto = model(
        """net (float[n] x) => (float[?] y) {
            size = Shape(x)
            real = Cast <to = 1> (size)
            scaled = Mul(real, share)
            end = Cast <to = 7> (scaled)
            y = Slice(x, zero, end)
        }""",
        share=np.float32([0.7]),
        zero=ints([0]),
    )
    agree(proto, *({"x": floats(n)} for n in (10, 33, 1)))


def test_counting_operators():
    proto = model(
        """net (int32[a, b] x)
                => (int64[2, ?] at, int32[?] picked, int32[?] u, int64[?] i, int64[?] v, int64[?] c, int32[?, b] rows) {
            at = NonZero(x)
            pairs = Transpose(at)
            picked = GatherND(x, pairs)
            u, i, v, c = Unique <sorted = 0> (x)
            wide = Cast <to = 7> (x)
            distinct = Unique <axis = 0> (wide)
            rows = Cast <to = 6> (distinct)
        }"""
    )
    compiled = tw.compile(proto, threads=2)
    for x in (RNG.integers(-1, 2, (40, 3)), RNG.integers(0, 50, (9, 111)), np.zeros((2, 5)), np.zeros((0, 3))):
        at, picked, values, firsts, inverse, counts, rows = compiled(x.astype("int32"))
        order = np.argsort(np.unique(x, return_index=True)[1])
        expected = [each[order] for each in np.unique(x, return_index=True, return_counts=True)]
        assert_close([at, picked, values, firsts, counts], [np.array(np.nonzero(x)), x[x != 0], *expected])
        assert_close([values[inverse], rows], [x.reshape(-1), np.unique(x, axis=0)])


def test_sequences_are_lists_and_optionals_may_be_left_out():
    proto = model(
        """net (seq(float[2, ?]) parts, int64 at, optional(float[2, 1]) extra)
                => (float[2, ?] y, seq(float[2, ?]) rest) {
            given = OptionalHasElement(extra)
            all = If(given) <
                then_branch = a () => (seq(float[2, ?]) p) {
                    last = OptionalGetElement(extra)
                    p = SequenceInsert(parts, last)
                },
                else_branch = b () => (seq(float[2, ?]) q) { q = Identity(parts) }
            >
            y = ConcatFromSequence <axis = 1> (all)
            rest = SequenceErase(parts, at)
        }"""
    )
    compiled, parts, extra = tw.compile(proto), [floats(2, 3), floats(2, 0), floats(2, 5)], floats(2, 1)
    assert [(spec.sequence, spec.optional) for spec in compiled.inputs] == [
        (True, False),
        (False, False),
        (False, True),
    ]
    y, rest = compiled(parts, -2)
    assert_close([y, *rest], [np.hstack(parts), parts[0], parts[2]])
    assert not np.shares_memory(rest[0], parts[0])
    assert_close([compiled(parts, 0, extra)[0]], [np.hstack([*parts, extra])])
    with pytest.raises(tw.Error, match="node 'rest': there is no position 3 in a sequence of 3"):
        compiled(parts, 3)
    with pytest.raises(tw.Error, match="takes a list"):
        compiled(parts[0], 0)
    with pytest.raises(tw.Error, match=r"shape \(3, 1\)"):
        compiled([floats(3, 1)], 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            """net (float[n, 1] x, bool c) => (float y) { y = If(c) <
                then_branch = a () => (float[n] p) { p = ReduceMax <keepdims = 0> (x) },
                else_branch = b () => (float[n, 1] q) { q = Identity(x) } > }""",
            r"node 'y' \(If\).*rank must be fixed",
        ),
        ("net (float[3, 2] x, int64[1] axes) => (float y) { y = ReduceSum(x, axes) }", "constant.*input 'axes'"),
        ("net (seq(float[3]) s) => (float y) { y = Relu(s) }", "must be a tensor, but is a sequence of float32"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(model(text))


def test_a_shape_that_depends_on_data_is_checked_although_its_tensor_is_never_made():
    proto = model(
        "g (bool[N] k, float[M] w) => (int64[2] y) { a = NonZero(k) f = Cast<to=1>(a) b = Add(f, w) y = Shape(b) }"
    )
    agree(proto, {"k": np.ones(3, bool), "w": floats(3)}, {"k": np.arange(3) == 1, "w": floats(4)})
    with pytest.raises(tw.Error, match="don't broadcast"):
        tw.compile(proto).run({"k": np.ones(3, bool), "w": floats(2)})


WRITTEN_OUT = {
    "a shape": """yes = Constant <value = bool {1}> () s = If(yes) <
        then_branch = t () => (int64[1] r) { a = Add(x, w) r = Shape(a) },
        else_branch = e () => (int64[1] r) { r = Shape(x) } >""",
    "a constant": """yes = Constant <value = bool {1}> () s = If(yes) <
        then_branch = t () => (int64[1] r) { a = Add(x, w) all = Shape(a) r = Shape(all) },
        else_branch = e () => (int64[1] r) { r = Shape(x) } >""",
    "beside an unused result": """yes = Constant <value = bool {1}> () s, unused = If(yes) <
        then_branch = t () => (int64[1] r, float[?] a) { a = Add(x, w) r = Shape(a) },
        else_branch = e () => (int64[1] r, float[?] a) { r = Shape(x) a = Neg(x) } >""",
    "a loop": """two = Constant <value_int = 2> () first = Shape(x) s = Loop(two, "", first) <
        body = b (int64 i, bool c, int64[1] held) => (bool more, int64[1] r) {
            more = Identity(c) a = Add(x, w) r = Shape(a) } >""",
    "a constant in a branch that stays": """total = ReduceMax <keepdims = 0> (x) yes = Equal(total, total) s = If(yes) <
        then_branch = t () => (int64[1] r) { a = Add(x, w) all = Shape(a) r = Shape(all) },
        else_branch = e () => (int64[1] r) { r = Shape(x) } >""",
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_subgraph_s_condition_outlives_its_result(name):
    proto = model(f"g (float[N] x, float[M] w) => (float[?] y) {{ {WRITTEN_OUT[name]} y = ConstantOfShape(s) }}")
    compiled = agree(proto, {"x": floats(3), "w": floats(3)})
    with pytest.raises(tw.Error, match=r"broadcast|expand"):
        compiled(floats(2), floats(3))


def test_a_shape_in_a_branch_is_checked_only_if_that_is_taken():
    proto = model("""g (bool c, float[N] x, float[M] w) => (int64[1] y) { y = If(c) <
        then_branch = t () => (int64[1] s) { a = Add(x, w) s = Shape(a) },
        else_branch = e () => (int64[1] s) { s = Shape(w) } > }""")
    taken, not_taken = ({"c": np.array(c), "x": floats(2), "w": floats(3)} for c in (True, False))
    agree(proto, not_taken, {**taken, "x": floats(3)}, {**taken, "x": floats(1)})
    with pytest.raises(tw.Error, match="don't broadcast"):
        tw.compile(proto).run(taken)
