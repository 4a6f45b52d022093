"""Random models with control flow give what ONNX Runtime does: from Python and from C, with state and without."""

import ctypes
import re

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from random_programs import random_feeds, random_program
from tilewright.deploy.header import Status
from tilewright.frontends.onnx import import_onnx
from tilewright.graph import Node
from tilewright.graph.dependence import everything


def reference(source):
    """A function that gives the outputs, or None if an index is out of range."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)

    def run(feed):
        try:
            return session.run(None, feed)
        except Exception as error:
            assert "out of data bounds" in str(error), error
            return None

    return run


def listed(value):
    """Adding zero takes the sign from zeros, on which a sum of nothing else may differ."""
    return (value.shape, (value + 0).tobytes()) if isinstance(value, np.ndarray) else list(map(listed, value))


def compare(source, run, feeds, has_state):
    """Every result is looked at again after all runs, since it must stay the caller's own."""
    expect, state, results = reference(source), np.zeros(0, "float32"), []
    for feed in feeds:
        given = {name: value.copy() for name, value in feed.items() if not (has_state and name == "s")}
        expected = expect(feed | {"s": state} if has_state else feed)
        try:
            outputs = run(given)
        except tw.Error as error:
            assert expected is None and "out of range" in str(error), error
            continue
        if expected is None:  # nothing needs what was looked up
            if has_state:
                break
            continue
        if has_state:
            state, *expected = expected
        for value in given.values():
            value[...] = 1
        results.append((outputs, expected))
    for outputs, expected in results:
        assert listed(outputs) == listed(expected)
    return len(results)


class Library:
    """One instance of a model that is saved for C. The shapes of these models' outputs have one axis."""

    def __init__(self, model, folder):
        model.save(folder / "program.so")
        self._library, self._instance = ctypes.CDLL(str(folder / "program.so")), ctypes.c_void_p()
        self._library.program_last_error.restype = ctypes.c_char_p
        self._outputs = int(re.search(r"_OUTPUTS (\d+)", (folder / "program.h").read_text())[1])
        assert self._library.program_create(1, ctypes.byref(self._instance)) == Status.OK

    def __call__(self, feed):
        library, tensor, data = self._library, (ctypes.c_int64 * 8)(), ctypes.POINTER(ctypes.c_float)()
        sizes, outputs = _words([x.size for x in feed.values() if x.ndim]), []
        for number in range(self._outputs):
            assert library.program_output(number, sizes, tensor) == Status.OK
            outputs.append(None if tensor[2] < 0 else np.empty(tensor[4], "float32"))
        pointers = (_words([0 if x is None else x.ctypes.data for x in each]) for each in (feed.values(), outputs))
        if library.program_run(self._instance, sizes, *pointers) != Status.OK:
            raise tw.Error(library.program_last_error(self._instance).decode())
        for number in (number for number, output in enumerate(outputs) if output is None):
            assert library.program_result(self._instance, number, tensor, ctypes.byref(data)) == Status.OK
            outputs[number] = np.float32(data[: tensor[4]])
        return outputs

    def close(self):
        self._library.program_destroy(self._instance)


def _words(values):
    return (ctypes.c_int64 * len(values))(*values)


def check(seed, target="cpu", *, folder=None, elsewhere=None, longest=40):
    """Odd seeds have state. With a folder, C is tried too. Some operators go to the device `elsewhere`."""
    source, has_state = random_program(seed, sequences=folder is None), seed % 2 == 1
    state = {"s": source.graph.output[0].name} if has_state else None
    placement = {name: elsewhere for name in computed(source) & {"Neg", "Mod", "Gather", "Less"}} if elsewhere else {}
    model = tw.compile(source, target, threads=1, state=state, placement=placement)
    run = model.session({"s": np.zeros(0, "float32")}).run if has_state else model.run
    count = compare(source, run, random_feeds(seed, 8, longest), has_state)
    if folder and all(state.start is not None for state in model._plan.states):
        library = Library(model, folder)
        count += compare(source, library, random_feeds(seed, 8, longest), has_state)
        library.close()
    return count


def computed(source):
    return {item.kind for item in everything(import_onnx(source).outputs) if isinstance(item, Node)}


@pytest.mark.parametrize("seed", [2, 5, 9, 13])
def test_on_a_cpu(seed):
    """Long results are handed over with no copy."""
    assert check(seed, longest=70_000) > 4


@pytest.mark.parametrize("seed", [3, 7])
def test_from_c(seed, tmp_path, require_programs):
    require_programs("ld")
    assert check(seed, folder=tmp_path) > 8


@pytest.mark.slow
def test_many_on_a_cpu(tmp_path_factory, require_programs):
    require_programs("ld")
    folders = [tmp_path_factory.mktemp("program") if seed % 4 > 1 else None for seed in range(24)]
    assert sum(check(seed, folder=folder) for seed, folder in enumerate(folders, 20)) > 200


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_on_a_gpu_and_on_two_devices(require_gpu, kind):
    assert all(check(seed, require_gpu(kind)) for seed in (2, 5, 7))
    assert check(6, elsewhere=kind) and check(7, kind, elsewhere="cpu")


@pytest.mark.slow
def test_cuda_graphs_follow_memory_that_moves(cuda_driver):
    """The same feeds come again, after larger ones have made blocks grow."""
    for seed in (2, 4, 6):
        source, feeds = random_program(seed), [*random_feeds(seed, 3, longest=7), *random_feeds(seed, 3, longest=900)]
        assert compare(source, tw.compile(source, "cuda").run, feeds * 3, has_state=False)
    assert cuda_driver.calls["cuGraphLaunch"]
