"""Sessions, beside ONNX Runtime with the state passed in and out by hand."""

import copy
import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, parser

import tilewright as tw
from nets import Net, assert_close, in_onnxruntime
from tilewright.deploy.header import Status
from tilewright.runtime.sizes import evaluate_size

HEADS, SIZE, BOUND = 4, 16, 24
FORMS = ("separate", "transposed", "repeated", "stacked", "all stacked", "flat heads", "operator")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def parsed(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def decoder(form):
    """Two layers of attention with their caches as some exporter writes them, and the ties."""
    net, groups = Net(opset=23), HEADS // 2 if form in ("repeated", "operator") else HEADS
    x, mask = net.input("batch", "length", HEADS * SIZE, name="x"), net.input("batch", 1, 1, "total", name="mask")
    shape, presents = ("batch", groups, "past", SIZE), {}

    def heads(count):
        projected = net.MatMul(x, net.random(HEADS * SIZE, count * SIZE) / 8)
        return net.Transpose(net.Reshape(projected, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])

    def cached(name, new, shape=shape, axis=-2):
        presents[name] = net.Concat(net.input(*shape, name=name), new, axis=axis, name=f"next {name}")
        return presents[name]

    def stack(parts, **name):
        return net.Concat(*(net.Unsqueeze(part, [0]) for part in parts), axis=0, **name)

    def repeated(cache):
        expanded = net.Expand(net.Unsqueeze(cache, [2]), [1, 1, HEADS // groups, 1, 1])
        return net.Reshape(expanded, net.Concat(net.Shape(x, end=1), [HEADS], net.Shape(cache, start=2), axis=0))

    layers = []
    for n in range(2):
        q, k, v = heads(HEADS), heads(groups), heads(groups)
        if form == "operator":
            pasts = [net.input(*shape, name=f"{kind}{n}") for kind in "kv"]
            wide = net.Expand(mask, net.Concat([1, 1], net.Shape(x, start=1, end=2), [1], axis=0))
            y, *following = net.Attention(q, k, v, wide, *pasts, outputs=3)
            presents.update(zip(pasts, following, strict=True))
        else:
            if form == "transposed":
                k = cached(f"k{n}", net.Transpose(k, perm=[0, 1, 3, 2]), ("batch", HEADS, SIZE, "past"), axis=-1)
                v = cached(f"v{n}", v)
            elif form == "stacked":
                old = net.Split(net.input(2, *shape, name=f"kv{n}"), axis=0, num_outputs=2, outputs=2)
                k, v = (net.Concat(net.Squeeze(part, [0]), new, axis=2) for part, new in zip(old, (k, v), strict=True))
                presents[f"kv{n}"] = stack([k, v], name=f"next kv{n}")
            elif form == "all stacked":
                old = net.Gather(net.input(2, 2, *shape, name="kv"), np.array(n))
                k, v = (net.Concat(net.Gather(old, np.array(m)), new, axis=2) for m, new in enumerate((k, v)))
                layers.append(stack([k, v]))
            elif form == "flat heads":
                q, k, v = (net.Reshape(y, net.Concat([-1], net.Shape(y, start=2), axis=0)) for y in (q, k, v))
                k, v = (cached(f"{kind}{n}", y, ("rows", "past", SIZE)) for kind, y in zip("kv", (k, v), strict=True))
                q, k, v = (net.Reshape(y, net.Concat([-1, HEADS], net.Shape(y, start=1), axis=0)) for y in (q, k, v))
            else:
                k, v = cached(f"k{n}", k), cached(f"v{n}", v)
                k, v = (repeated(k), repeated(v)) if form == "repeated" else (k, v)
            scores = net.Mul(net.MatMul(q, k if form == "transposed" else net.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
            y = net.MatMul(net.Softmax(net.Add(scores, mask), axis=-1), v)
        x = net.Add(x, net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]))
    if layers:
        presents["kv"] = stack(layers, name="next kv")
    return net.model(x, *presents.values()), presents


def empty_caches(proto, batch):
    sizes = {"batch": batch, "rows": batch * HEADS, "past": 0}
    return {
        x.name: np.zeros([sizes.get(n.dim_param, n.dim_value) for n in x.type.tensor_type.shape.dim], "float32")
        for x in proto.graph.input[2:]
    }


def tokens(batch, *lengths, seed=0):
    totals = np.cumsum(lengths).tolist()
    return [
        {"x": floats(batch, length, HEADS * SIZE, seed=seed + total), "mask": floats(batch, 1, 1, total)}
        for length, total in zip(lengths, totals, strict=True)
    ]


def follow(session, proto, ties, state, feeds, compare=assert_close):
    """Checks each run of a session whose state is `state`, and gives the last state."""
    names = [y.name for y in proto.graph.output]
    for feed in feeds:
        expected = dict(zip(names, in_onnxruntime(proto, feed | state), strict=True))
        state = {name: expected[output] for name, output in ties.items()}
        compare(session.run(feed), [expected[name] for name in names if name not in ties.values()])
        held = session.read()
        compare([held[name] for name in state], list(state.values()))
    return state


def appended(model):
    return [state.current.name for state in model._plan.states if state.next.storage == state.current.storage]


def assert_no_cache_is_copied(model):
    """No temporary grows with the past by as much as one head of one cache does."""

    def sizes(past):
        symbols = {"batch": 1, "rows": HEADS, "length": 1, "past": past, "total": past + 1}
        return [evaluate_size(each.nbytes, symbols) for each in model._plan.storages if each.kind == "temporary"]

    assert np.max(np.subtract(sizes(20), sizes(10))) < 10 * SIZE * 2


def check_decoder(form, target, precision="float32", compare=assert_close):
    proto, ties = decoder(form)
    model = tw.compile(proto, target, threads=2, precision=precision, state=ties, max_sizes={"past": BOUND})
    assert appended(model) == list(ties)
    assert_no_cache_is_copied(model)
    session, (spoilt,) = model.session(), tokens(2, BOUND)
    session.run(spoilt | {"x": spoilt["x"] * np.nan})  # what lies beyond the length must never count
    session.reset()
    state = follow(session, proto, ties, empty_caches(proto, 2), tokens(2, 7, 1, 3), compare)
    follow(model.session(state), proto, ties, state, tokens(2, 11, 1, BOUND - 12)[1:], compare)
    return model


@pytest.mark.parametrize("form", [pytest.param(x, marks=[pytest.mark.slow] * (x != "repeated")) for x in FORMS])
def test_a_cache_is_appended_to_and_read_in_place(form):
    check_decoder(form, "cpu")


def roughly(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype == "float32"
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=4e-3 * np.abs(theirs).max())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("opencl", "all stacked"), ("cuda", "repeated"), ("vulkan", "transposed")])
def test_a_cache_on_a_gpu(require_gpu, kind, form):
    check_decoder(form, require_gpu(kind))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("cpu", "stacked"), ("cuda", "transposed"), ("cuda", "repeated")])
def test_a_cache_is_held_in_float16(require_gpu, kind, form):
    model = check_decoder(form, kind if kind == "cpu" else require_gpu(kind), "float16", roughly)
    assert {state.current.dtype for state in model._plan.states} == {"float16"}
    assert {x.dtype for x in (*model.inputs, *model.outputs)} == {"float32"}


LOG = parsed(
    """net (float[batch, past, 2] log, int64[batch, length] words)
        => (float[batch, total, 2] longer, float[batch] sum) {
        table = Constant <value = float[3, 2] {1, 2, 4, 8, 16, 32}> ()
        axes = Constant <value = int64[2] {1, 2}> ()
        rows = Gather(table, words)
        longer = Concat <axis = 1> (log, rows)
        sum = ReduceSum <keepdims = 0> (longer, axes)
    }"""
)


@pytest.fixture(scope="module", params=["in place", "replaced"])
def log(request):
    """It sums 3, 12 or 48 for each word so far, of which there may be four."""
    proto = copy.deepcopy(LOG)
    if request.param == "replaced":
        proto.graph.node[3].input[:] = ["rows", "log"]
    model = tw.compile(proto, threads=2, state={"log": "longer"}, max_sizes={"past": 4})
    assert appended(model) == ["log"] * (request.param == "in place")
    return model


def test_a_session_takes_and_gives_only_the_rest(log):
    session = log.session()
    assert isinstance(session, tw.Session)
    assert session.inputs == (tw.TensorSpec("words", "int64", ("batch", "length")),)
    assert session.outputs == (tw.TensorSpec("sum", "float32", ("batch",)),)
    assert repr(session) == "<tilewright.Session 'words' (int64[batch, length]) -> 'sum' (float32[batch])>"
    assert [session([[0]]).tolist(), session(words=[[1, 2]]).tolist()] == [[3], [63]]
    with pytest.raises(tw.Error, match="'log' is state, which the session holds"):
        session(words=[[0]], log=np.zeros((1, 0, 2), "float32"))
    with pytest.raises(TypeError, match=r"model.session\(session.read\(\)\)"):
        copy.copy(session)


def test_an_error_leaves_the_state_as_it_was(log):
    session = log.session()
    with pytest.raises(tw.Error, match="out of range"):
        session([[7], [0], [0]])
    assert session([[0, 0], [1, 1]]).tolist() == [6, 24]
    for words, message in (
        ([[0, 0, 0], [0, 0, 0]], "'log' is full: max_sizes allows 'past' to be at most 4"),
        ([[2, 2], [2, 3]], "out of range"),
        ([[2]], "'batch' is 2 in the state 'log', but 1 in the inputs"),
        ([2], "was given an array of shape"),
    ):
        with pytest.raises(tw.Error, match=message):
            session(words)
        assert session.read()["log"].shape == (2, 2, 2)
    assert session([[0, 1], [0, 0]]).tolist() == [21, 30]
    assert session(np.zeros((2, 0), "int64")).tolist() == [21, 30]


def test_reset_starts_again_from_what_the_session_started_with(log):
    first = np.full((1, 3, 2), 100, "float32")
    given, empty = log.session({"log": first}), log.session()
    first[:] = 0
    for batch in (1, 3):
        assert given([[0]]).tolist() == [603]
        assert empty([[1]] * batch).tolist() == [12] * batch
        given.reset()
        empty.reset()


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ([1], "initial must be a dictionary"),
        ({"words": [[0]]}, "'words', which is no state of the model: its state is 'log'"),
        ({"log": np.zeros((1, 1, 2))}, "was given float64 values"),
        ({"log": np.zeros((1, 1, 3), "float32")}, r"an array of shape \(1, 1, 3\)"),
    ],
)
def test_a_bad_first_value_is_refused(log, initial, message):
    with pytest.raises(tw.Error, match=message):
        log.session(initial)


def test_a_first_value_beyond_the_bound_is_refused(log):
    with pytest.raises(tw.Error, match=r"max_sizes allows.* at most 4"):
        log.session({"log": np.zeros((1, 5, 2), "float32")})([[0]])


def test_the_model_itself_takes_and_gives_everything(log):
    assert [x.name for x in (*log.inputs, *log.outputs)] == ["log", "words", "longer", "sum"]
    assert log.outputs[0].shape == ("batch", "past + length", 2)
    for _ in range(2):
        longer, total = log(np.ones((1, 1, 2), "float32"), [[1]])
        assert sorted(longer[0].tolist()) == [[1, 1], [4, 8]]
        assert total.tolist() == [14]
    with pytest.raises(tw.Error, match=r"'log' is state.*model.session\(\)"):
        log(words=[[1]])


def test_saved_and_pickled_models_keep_their_state(log, tmp_path):
    log.save(tmp_path / "log.tw")
    for model in (tw.load(tmp_path / "log.tw"), pickle.loads(pickle.dumps(log))):
        session = model.session()
        assert model.inputs == log.inputs
        assert [session([[n]]).item() for n in range(3)] == [3, 15, 63]


def test_a_library_for_c_holds_the_state(log, tmp_path, require_programs):
    require_programs("ld")
    log.save(tmp_path / "log.so")
    library, first, second = ctypes.CDLL(str(tmp_path / "log.so")), ctypes.c_void_p(), ctypes.c_void_p()

    def run(instance, words):
        words, total = np.array(words, "int64"), np.zeros(len(words), "float32")
        arguments = (words.shape, [words.ctypes.data], [total.ctypes.data])
        status = library.log_run(instance, *((ctypes.c_int64 * len(each))(*each) for each in arguments))
        return total.tolist() if status == Status.OK else Status(status)

    for instance in (first, second):
        assert library.log_create(1, ctypes.byref(instance)) == Status.OK
    assert [run(first, [[0, 1]]), run(second, [[2], [1]]), run(first, [[2]])] == [[15], [48, 12], [63]]
    assert [run(first, words) for words in ([[0, 0]], [[3]], [[0]])] == [Status.BAD_SIZES, Status.BAD_INDEX, [66]]
    assert library.log_reset(first) == Status.OK
    assert [run(first, [[0], [1], [2]]), run(second, [[0], [0]])] == [[3, 12, 48], [51, 15]]
    for instance in (first, second):
        library.log_destroy(instance)


def test_sessions_are_independent_and_one_may_be_shared():
    model = tw.compile(LOG, threads=1, state={"log": "longer"}, max_sizes={"past": 200})
    shared = model.session()

    def count(word):
        own = model.session()
        return [(own([[word]]).item(), shared([[0]]).item()) for _ in range(60)]

    with ThreadPoolExecutor(3) as pool:
        results = np.array(list(pool.map(count, range(3))))
    np.testing.assert_array_equal(results[..., 0], np.outer([3, 12, 48], range(1, 61)))
    assert sorted(results[..., 1].ravel()) == list(range(3, 543, 3))


def test_a_recurrent_layer_takes_an_unnamed_batch_from_the_feed():
    net = Net()
    x, h, c = net.input(None, None, 3, name="x"), net.input(1, None, 4, name="h"), net.input(1, None, 4, name="c")
    y, *following = net.LSTM(x, net.random(1, 16, 3), net.random(1, 16, 4), None, None, h, c, hidden_size=4, outputs=3)
    proto, ties = net.model(y, *following), dict(zip("hc", following, strict=True))
    model, zeros = tw.compile(proto, threads=2, state=ties), np.zeros((1, 2, 4), "float32")
    feeds = [{"x": floats(length, 2, 3)} for length in (3, 1)]
    follow(model.session(), proto, ties, {"h": zeros, "c": zeros}, feeds)
    follow(model.session({"c": zeros + 1}), proto, ties, {"h": zeros, "c": zeros + 1}, feeds)


MIXED = parsed(
    """net (float[n, 2] x, float[w, 2] window, float[2] a, float[2] b, float[m, 2] last, float[k] kept, float[p, 2] all)
        => (float[?, 2] slid, float[2] to_a, float[2] to_b, float[?, 2] given, float[k] same, float[?, 2] more,
            float[?, 2] again, float[?, 2] y) {
        zero = Constant <value = int64[1] {0}> ()
        back = Constant <value = int64[1] {-3}> ()
        end = Constant <value = int64[1] {9223372036854775807}> ()
        joined = Concat <axis = 0> (window, x)
        slid = Slice(joined, back, end, zero)
        sum = ReduceSum <keepdims = 0> (slid, zero)
        to_a = Add(b, sum)
        to_b = Identity(a)
        given = Identity(x)
        same = Identity(kept)
        before = ReduceSum(all, zero)
        more = Concat <axis = 0> (all, x, before)
        again = Identity(more)
        scale = ReduceSum(kept)
        parts = Concat <axis = 0> (last, more, slid)
        y = Mul(parts, scale)
    }"""
)
MIXED_TIES = {"window": "slid", "a": "to_a", "b": "to_b", "last": "given", "kept": "same", "all": "more"}


def check_mixed(target="cpu", **options):
    """A sliding window, a swap, an input that is kept, state that never changes, and a cache that is also returned."""
    model = tw.compile(MIXED, target, threads=2, state=MIXED_TIES, **options)
    kept, none = floats(5), floats(0, 2)
    state = {"window": none, "a": np.zeros(2, "float32"), "b": floats(2), "last": none, "kept": kept, "all": none}
    session = model.session({"kept": kept, "b": state["b"]})
    for length in (1, 3, 0, 2):
        x = floats(length, 2)
        state = follow(session, MIXED, MIXED_TIES, state, [{"x": x}])
        x[:] = np.nan
    with pytest.raises(tw.Error, match=r"'kept'.* needs a first value"):
        model.session()
    return model


def test_state_of_every_kind():
    assert appended(check_mixed(max_sizes={"p": 10, "w": 3})) == ["kept", "all"]


@pytest.mark.slow
def test_growth_without_a_bound():
    assert appended(check_mixed()) == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("placement", [{}, {"Concat": "cpu"}], ids=["whole", "placed"])
def test_state_of_every_kind_on_a_gpu(require_gpu, placement):
    check_mixed(require_gpu("opencl"), max_sizes={"p": 10}, placement=placement)


MERGED = parsed(
    """net (float[n] x, bool use_cache, float[past] keys, float[past] values, float[n] last)
        => (float[?] y, float[?] more_keys, float[?] more_values, float[n] given) {
        more_keys, more_values = If(use_cache) <
            then_branch = cached () => (float[?] a, float[?] b) {
                a = Concat <axis = 0> (keys, x)
                negated = Neg(x)
                b = Concat <axis = 0> (values, negated)
            },
            else_branch = first () => (float[?] c, float[?] d) {
                c = Identity(x)
                d = Neg(x)
            }>
        product = Mul(more_keys, more_values)
        y = Concat <axis = 0> (product, last)
        given = Identity(x)
    }"""
)


def test_state_passes_through_a_branch():
    ties = {"keys": "more_keys", "values": "more_values", "last": "given"}
    model = tw.compile(MERGED, threads=2, state=ties, max_sizes={"past": 6})
    assert model.outputs[1] == tw.TensorSpec("more_keys", "float32", ("?",))
    session, state = model.session(), {"keys": floats(0), "values": floats(0), "last": np.zeros(2, "float32")}
    feeds = [{"x": floats(2, seed=n), "use_cache": np.array(n != 1)} for n in range(4)]
    state = follow(session, MERGED, ties, state, feeds)
    with pytest.raises(tw.Error, match="'keys' is full"):
        session.run(feeds[0])
    follow(session, MERGED, ties, state, feeds[1:3])
    follow(
        model.session({"keys": floats(3)}),
        MERGED,
        ties,
        state | {"keys": floats(3), "values": np.zeros(3, "float32"), "last": np.zeros(2, "float32")},
        feeds[:1],
    )


def test_a_bound_on_one_cache_is_one_on_those_of_the_same_length():
    proto = parsed(
        """net (float[n] x, float[k] a, float[v] b) => (float[?] y, float[?] c, float[?] d) {
            c = Concat <axis = 0> (a, x)
            d = Concat <axis = 0> (b, x)
            y = MatMul(c, d)
        }"""
    )
    model = tw.compile(proto, threads=1, state={"a": "c", "b": "d"}, max_sizes={"k": 3})
    session = model.session()
    assert appended(model) == ["a", "b"]
    assert [session([1, 2]).item(), session([3]).item()] == [5, 14]


def test_a_length_that_is_fed_must_be_the_states():
    proto = parsed(
        """net (float[n] x, float[past] mask, float[past] old) => (float[?] y, float[?] new) {
            new = Concat <axis = 0> (old, x)
            y = Mul(old, mask)
        }"""
    )
    model = tw.compile(proto, threads=1, state={"old": "new"}, max_sizes={"past": 5})
    session = model.session()
    assert appended(model) == ["old"]
    assert [session([1, 2], []).tolist(), session([3], [2, 2]).tolist()] == [[], [2, 4]]
    with pytest.raises(tw.Error, match="'past' is 3 in the state 'old', but 1 in the inputs"):
        session([1], [1])
    session.reset()
    assert [session([5], [1, 1]).tolist(), session([6], [1, 1, 1]).tolist()] == [[0, 0], [0, 0, 5]]


def test_a_bound_on_the_mask_is_one_on_the_cache():
    proto = parsed(
        """net (float[n] x, float[total] mask, float[?] old) => (float[?] y, float[?] new) {
            new = Concat <axis = 0> (old, x)
            y = MatMul(new, mask)
        }"""
    )
    model = tw.compile(proto, threads=1, state={"old": "new"}, max_sizes={"total": 3})
    session = model.session()
    assert appended(model) == ["old"]
    assert [session([1, 2], [1, 1]).item(), session([4], [1, 0, 1]).item()] == [3, 5]
    with pytest.raises(tw.Error, match="max_sizes allows 'total' to be at most 3"):
        session([8], [1, 1, 1, 1])


@pytest.mark.parametrize("parts", ["upper, lower", "lower, upper"])
def test_parts_that_change_places_are_not_appended_to(parts):
    proto = parsed(
        f"""net (float[1, n] x, float[2, past] old) => (float[2, ?] new) {{
            first, second = Split <axis = 0, num_outputs = 2> (old)
            negated = Neg(x)
            upper = Concat <axis = 1> (first, x)
            lower = Concat <axis = 1> (second, negated)
            new = Concat <axis = 0> ({parts})
        }}"""
    )
    model = tw.compile(proto, threads=1, state={"old": "new"}, max_sizes={"past": 8})
    assert appended(model) == ["old"] * parts.startswith("upper")
    follow(model.session(), proto, {"old": "new"}, {"old": floats(2, 0)}, [{"x": floats(1, n)} for n in (2, 1, 3)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"c": "twice"}}, "the input 'c', but the model's inputs are 'a', 'b', 'open', 'also'"),
        ({"state": {"twice": "a"}}, r"write \{'a': 'twice'\}"),
        ({"state": {"a": "c"}}, "the output 'c', but the model's outputs are 'twice', "),
        ({"state": {"a": "twice", "b": "twice"}}, "ties the output 'twice' to both 'a' and 'b'"),
        ({"state": {"a": "whole"}}, r"'whole', int32\(2,\), can't replace the state 'a', float32\(2,\): their types"),
        ({"state": {"a": "sum"}}, "their ranks differ"),
        ({"state": {"a": "joined"}}, "axis 0 must stay 2 long"),
        ({"state": {"a": "list"}}, "state must be a tensor"),
        ({"state": {"open": "twice", "also": "joined"}}, "'n' must be the same as in the output 'twice'"),
        (
            {"state": {"open": "joined"}, "max_sizes": {"n": 3}},
            r"at most 3, but the output 'joined' has the shape \(4,",
        ),
        ({"max_sizes": {"m": 3}}, "max_sizes names 'm', .* open sizes are 'n'"),
    ],
)
def test_a_bad_tie_is_refused(options, message):
    net = Net()
    a, b, _, _ = (net.input(size, name=name) for name, size in {"a": 2, "b": 2, "open": "n", "also": "n"}.items())
    outputs = [
        net.Add(a, a, name="twice"),
        net.Cast(a, to=TensorProto.INT32, name="whole"),
        net.ReduceSum(a, keepdims=0, name="sum"),
        net.Concat(a, b, axis=0, name="joined"),
        net.SequenceConstruct(a, name="list"),
    ]
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(*outputs), **options)


def test_a_size_that_must_stay_is_checked_at_each_run():
    proto = parsed("net (float[n] x, float[2] old) => (float[2] y, float[n] new) { y = Neg(old) new = Neg(x) }")
    session = tw.compile(proto, threads=1, state={"old": "new"}).session()
    session([1, 2])
    with pytest.raises(tw.Error, match="'new' can't replace the state 'old': axis 0 must stay 2 long"):
        session([1, 2, 3])
    assert session([0, 0]).tolist() == [1, 2]


def test_a_bound_needs_no_state():
    model = tw.compile(parsed("net (float[n] x) => (float[n] y) { y = Neg(x) }"), threads=1, max_sizes={"n": 2})
    assert model([1, 2]).tolist() == model.session()([1, 2]).tolist() == [-1, -2]
    with pytest.raises(tw.Error, match="n = 3: max_sizes allows 'n' to be at most 2"):
        model([1, 2, 3])


def test_an_optional_in_a_session_holds_all_of_its_tensor():
    source = parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        net (float[n] x, float[1] held, bool flips) => (float[?] y, float[1] next) {
            next = Neg(held)
            maybe = If(flips) <
                then_branch = a () => (optional(float[?]) p) { flipped = Neg(x) p = Optional(flipped) },
                else_branch = b () => (optional(float[?]) q) { q = Optional(x) }
            >
            y = OptionalGetElement(maybe)
        }"""
    )
    session, x = tw.compile(source, threads=1, state={"held": "next"}).session(), np.arange(300_000, dtype="float32")
    np.testing.assert_array_equal([session(x, True), session(x, False)], [-x, x])


def test_an_input_with_a_default_becomes_state_once_it_is_an_input():
    source = parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        net (float[2] x, float[2] total = {5, 6}) => (float[2] next) { next = Add(x, total) }"""
    )
    with pytest.raises(tw.Error, match=r"'total' has a default.*name it in `shapes`"):
        tw.compile(source, state={"total": "next"})
    session = tw.compile(source, state={"total": "next"}, shapes={"total": (2,)}).session({"total": [5, 6]})
    session([1, 2])
    assert session.read()["total"].tolist() == [6, 8]
