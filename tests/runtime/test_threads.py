"""The thread pool under many callers, across fork, and at exit."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw
from nets import assert_close


def test_eight_callers_of_one_model(dense):
    model = tw.compile(dense.model, threads=2)
    examples = [dense.example(n=n) for n in (1, 70, 300, 0, 9)] * 40
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(model.run, [feeds for feeds, _ in examples]))
    for outputs, (_, expected) in zip(results, examples, strict=True):
        assert_close(outputs, expected)


def test_compiling_from_several_threads(dense):
    def compile_and_run(feeds):
        return tw.compile(dense.model, shapes={"x0": feeds["x0"].shape}).run(feeds)

    examples = [dense.example(n=n) for n in (1, 2, 3, 3)]
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(compile_and_run, [feeds for feeds, _ in examples])
    for outputs, (_, expected) in zip(results, examples, strict=True):
        assert_close(outputs, expected)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
def test_models_share_their_workers(dense):
    feeds, counts = dense.example()[0], []
    for _ in range(3):
        tw.compile(dense.model, threads=3).run(feeds)
        counts.append(len(os.listdir("/proc/self/task")))
    assert counts[-1] <= counts[0]


def test_fork_and_exit_while_other_threads_run(dense, python, tmp_path):
    tw.compile(dense.model, threads=3).save(tmp_path / "dense.tw")
    script = """
        import os, threading
        model, x = tw.load("dense.tw", threads=3), np.ones((300, 64), "float32")
        expected = model(x)

        def keep_running():
            while True:
                model(x)

        threading.Thread(target=keep_running, daemon=True).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                os._exit(not (np.array_equal(model(x), expected) and np.array_equal(tw.load("dense.tw")(x), expected)))
            print(os.waitpid(child, 0)[1], end=" ")
        print(np.array_equal(model(x), expected))
    """
    assert python(script) == ["0 0 0 True"]
