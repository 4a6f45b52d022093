"""ONNX's random operators draw new numbers at each run and turn. With a seed, the sequence of runs repeats."""

import ctypes
import os
import pickle
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilewright as tw
from deploy.test_standalone import run as run_library
from frontends.test_onnx_control import model
from nets import Net, in_onnxruntime
from tilewright.deploy.header import Status

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FOUR = model("""g () => (float[64] a, float[64] b, float[64] c, float[64] d) {
    a = RandomUniform <shape = [64], seed = 1.0> () b = RandomUniform <shape = [64], seed = 1.0> ()
    c = RandomUniform <shape = [64]> () d = RandomUniform <shape = [64]> () }""")


def runs(compiled, count=3):
    """By run, output and element."""
    return np.array([compiled.run({}) for _ in range(count)])


def assert_unrelated(draws):
    """Rows of 64 numbers of 24 bits. Two that came from one stream would share most, even if shifted."""
    assert len(np.unique(draws)) > draws.size - 32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("draws") / "four.tw"
    tw.compile(FOUR, threads=2).save(path)
    return path


def test_only_seeded_numbers_repeat_in_a_fresh_model(saved):
    first = runs(tw.load(saved))
    for fresh in (tw.compile(FOUR, threads=1), pickle.loads(pickle.dumps(tw.load(saved)))):
        second = runs(fresh)
        np.testing.assert_array_equal(first[:, :2], second[:, :2])
        assert_unrelated(np.concatenate([first, second[:, 2:]], 1))


def test_every_device_draws_the_same_sequence(saved, gpu):
    draws = runs(tw.compile(FOUR, gpu), 4)  # a CUDA graph takes over at the second run
    np.testing.assert_array_equal(draws[:, :2], runs(tw.load(saved), 4)[:, :2])
    assert_unrelated(draws)


def test_threads_never_share_numbers(saved):
    compiled = tw.load(saved)
    with ThreadPoolExecutor(4) as pool:
        assert_unrelated(np.array(list(pool.map(lambda _: runs(compiled, 5), range(4)))))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_draws_its_own(saved, tmp_path):
    compiled = tw.load(saved)
    compiled.run({})
    if (child := os.fork()) == 0:
        try:
            np.save(tmp_path / "child.npy", runs(compiled))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert_unrelated(np.array([runs(compiled), np.load(tmp_path / "child.npy")])[:, :, 2:])


def library_of(compiled, folder):
    compiled.save(folder / "model.so")
    library, instance = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
    library.model_last_error.restype = ctypes.c_char_p
    assert library.model_create(1, ctypes.byref(instance)) == Status.OK
    return library, instance


@pytest.mark.skipif(platform.system() != "Linux", reason="libraries are made for Linux")
def test_a_library_for_c_draws_as_the_model_does(saved, tmp_path, require_programs):
    require_programs("ld")
    library, instance = library_of(tw.load(saved), tmp_path)
    draws = np.array([run_library(library, instance, [], [])[1] for _ in range(3)])
    library.model_destroy(instance)
    np.testing.assert_array_equal(draws[:, :2], runs(tw.load(saved))[:, :2])
    assert_unrelated(draws)


@pytest.mark.parametrize("turns", [3, 20], ids=["written out", "a loop"])
@pytest.mark.parametrize("seed", ["", ", seed = 2.0"], ids=["unseeded", "seeded"])
def test_each_turn_draws_anew_but_what_came_before_stays(turns, seed):
    proto = model(f"""g () => (float[?, 64] inner, float[?, 64] outer, float[64] before) {{
        count = Constant <value_int = {turns}> ()
        before = RandomUniform <shape = [64]{seed}> ()
        inner, outer = Loop(count, "") <body = b (int64 i, bool c) => (bool more, float[64] x, float[64] y) {{
            more = Identity(c) x = RandomUniform <shape = [64]{seed}> () y = Neg(before) }}> }}""")
    compiled = tw.compile(proto, threads=1)
    results = [compiled.run({}) for _ in range(2)]
    assert_unrelated(np.concatenate([rows for inner, _, before in results for rows in (inner, before[None])]))
    assert all((outer == -before).all() for _, outer, before in results)
    if seed:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(compiled)).run({})[0], results[0][0])


def test_a_draw_has_one_value_for_all_its_readers_and_pieces():
    proto = model("""g () => (float[64] zero, float[?] kept, float[64] x) {
        x = RandomNormal <shape = [64]> ()
        back = Neg(x) zero = Add(x, back)
        positive = Greater(x, zero) kept = Compress(x, positive) }""")
    zero, kept, x = tw.compile(proto, threads=1).run({})
    assert not zero.any() and kept.tolist() == x[x > 0].tolist()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_uniform_number_stays_below_its_upper_end(dtype):
    net = Net(dtype=dtype, n=20_000)
    y = net.RandomUniformLike(net.input("n"), low=2.0, high=3.0, seed=0.0)
    (draws,) = tw.compile(net.model(y), threads=1).run(net.feeds())
    assert draws.dtype == dtype and 2 <= draws.min() < 2.01 and 2.99 < draws.max() < 3


DROPOUT = model("""g (float[4000] x, float ratio, bool training) => (float[4000] y, bool[4000] kept) {
    y, kept = Dropout <seed = 3> (x, ratio, training) }""")


def test_dropout_drops_only_in_training():
    compiled, x = tw.compile(DROPOUT, threads=1), np.arange(1, 4001, dtype="float32")
    y, kept = compiled(x, 0.75, True)
    assert abs(kept.mean() - 0.25) < 0.02 and (y == 4 * x * kept).all()
    with pytest.raises(tw.Error, match="ratio must be"):
        compiled(x, 1.0, True)
    y, kept = compiled(x, 0.75, False)
    assert kept.all() and (y == x).all()


@pytest.mark.skipif(platform.system() != "Linux", reason="libraries are made for Linux")
def test_a_library_for_c_reports_a_failed_assertion(tmp_path, require_programs):
    require_programs("ld")
    net = Net()
    y = net.Dropout(net.input(3), net.input(), net.input(dtype="bool"))
    library, instance = library_of(tw.compile(net.model(y), threads=1), tmp_path)
    for ratio, status, message in ((2, Status.BAD_VALUES, b"its ratio must be"), (0, Status.OK, b"")):
        inputs = [np.ones(3, "float32"), np.array(ratio, "float32"), np.array(True)]
        assert run_library(library, instance, [], inputs)[0] == status
        assert library.model_last_error(instance).startswith(message)
    library.model_destroy(instance)


def test_classes_are_drawn_fairly_from_hard_logits(target):
    net = Net()
    logits = [[-1e9, -1e9, -1e9], [1e30, -np.inf, 1e30], [np.inf, 0, np.nan]]
    source = net.model(net.Multinomial(net.feed(logits), sample_size=6000, seed=1.0))
    shares = [np.bincount(row, minlength=3) / 6000 for row in tw.compile(source, target).run(net.given)[0]]
    np.testing.assert_allclose(shares, [[1 / 3] * 3, [0.5, 0, 0.5], [0, 1, 0]], rtol=0.08)


def test_relay_needs_a_seed():
    from tvm import relay

    with pytest.raises(tw.Error, match="needs a seed"):
        relay.frontend.from_onnx(FOUR)


def test_relay_draws_the_first_runs_numbers_and_names_a_failed_check():
    import tvm
    from tvm import relay
    from tvm.contrib.graph_executor import GraphModule

    source = model("""g (float[64] x, float ratio, bool training) => (float[64] y) {
        noise = RandomNormalLike <seed = 1.0> (x) y = Dropout <seed = 2> (noise, ratio, training) }""")
    feeds = {"x": np.ones(64, "float32"), "ratio": np.array(0.5, "float32"), "training": np.array(True)}
    executor = GraphModule(relay.build(relay.frontend.from_onnx(source)[0], "llvm")["default"](tvm.cpu()))
    executor.run(**feeds)
    np.testing.assert_allclose(executor.get_output(0).numpy(), tw.compile(source).run(feeds)[0], atol=1e-5)
    with pytest.raises(tw.Error, match="its ratio must be"):
        executor.run(ratio=np.array(2, "float32"))


@pytest.mark.slow
def test_a_published_voice_of_piper():
    import huggingface_hub as hub

    try:
        path = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    except OSError as error:
        pytest.skip(f"the voice can't be downloaded: {error}")
    voice, source = tw.compile(path, threads=2), onnx.load(path)
    for length in (1, 7, 40):
        phonemes = np.random.default_rng(length).integers(1, 130, (1, length))
        feeds = {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}
        (ours,), (theirs,) = voice.run(feeds), in_onnxruntime(source, feeds)
        assert ours.shape == theirs.shape and np.linalg.norm(ours - theirs) < 2e-4 * np.linalg.norm(theirs)
    noisy = [voice.run({**feeds, "scales": np.float32([0.667, 1, 0.8])})[0] for _ in range(3)]
    assert all(np.isfinite(sound).all() for sound in noisy) and len({sound.tobytes() for sound in noisy}) == 3
