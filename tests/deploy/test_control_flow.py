"""Models with branches, loops and sizes from data, run from C by the manual's example program."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

import tilewright as tw
from nets import Net, assert_close, in_onnxruntime

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_model.c"
pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="libraries are made for Linux")


def link(program, folder):
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    command = ["cc", *strict, program, "-I.", "model.so", "-Wl,-rpath,$ORIGIN", "-o", "run_model"]
    subprocess.run(command, cwd=folder, check=True)


class Program:
    """The example, linked with a model's library."""

    def __init__(self, source, folder):
        self.model, self._folder = tw.compile(source, threads=2), folder
        self.model.save(folder / "model.so")
        link(EXAMPLE, folder)
        self._size_names = re.findall(r"<(\w+)>", self._start().stderr)  # from its usage

    def _start(self, *arguments):
        return subprocess.run(["./run_model", *arguments], cwd=self._folder, capture_output=True, text=True)

    def attempt(self, feeds):
        sizes = {}
        for n, spec in enumerate(self.model.inputs):
            feeds[spec.name].tofile(self._folder / f"in{n}")
            sizes.update(zip(spec.shape, feeds[spec.name].shape, strict=True))
        files = [*(f"in{n}" for n in range(len(feeds))), *(f"out{n}" for n in range(len(self.model.outputs)))]
        return self._start(*(str(sizes[name]) for name in self._size_names), *files)

    def check(self, feeds):
        """That C gets the shapes and the bits that Python does. Gives those outputs."""
        ended, expected = self.attempt(feeds), self.model.run(feeds)
        assert ended.returncode == 0, ended.stderr
        described = re.findall(r"^output .*: (\w+) (\[.*\])$", ended.stdout, re.MULTILINE)
        assert described == [(y.dtype.name, str(list(y.shape))) for y in expected]
        for n, y in enumerate(expected):
            assert (self._folder / f"out{n}").read_bytes() == y.tobytes(), f"output {n}"
        return expected


@pytest.fixture
def build(tmp_path, require_programs):
    require_programs("cc", "ld")
    return lambda source: Program(source, tmp_path)


def parsed(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def test_a_branch_runs_only_the_side_that_is_taken(build):
    source = parsed(
        """net (float[n] x, int64 at, bool picks) => (float[?] y) {
            y = If(picks) <
                then_branch = a () => (float[?] p) {
                    axes = Constant <value_ints = [0]> () where = Unsqueeze(at, axes) p = Gather(x, where)
                },
                else_branch = b () => (float[?] q) { q = Concat <axis = 0> (x, x) }
            >
        }"""
    )
    program, x = build(source), np.float32([3, 1, 4])
    for at, picks, expected in [(2, True, [4]), (99, False, [3, 1, 4, 3, 1, 4])]:
        (y,) = program.check({"x": x, "at": np.array(at), "picks": np.array(picks)})
        assert y.tolist() == expected
    failed = program.attempt({"x": x, "at": np.array(99), "picks": np.array(True)})
    assert failed.returncode == 1 and "out of range" in failed.stderr


def test_a_loop_with_scan_outputs(build):
    source = parsed(
        """net (float[n] x, int64 most, float limit) => (float[n] last, float[?, n] all) {
            yes = Constant <value = bool {1}> ()
            last, all = Loop(most, yes, x) <body = b (int64 i, bool c, float[n] held)
                    => (bool more, float[n] next, float[n] row) {
                next = Add(held, x)
                row = Neg(held)
                total = ReduceSum <keepdims = 0> (next)
                more = Less(total, limit)
            }>
        }"""
    )
    program, x = build(source), np.float32([1, 2])
    for most, limit, turns in [(5, 1e9, 5), (10**12, 3000, 999), (0, 1e9, 0)]:
        last, rows = program.check({"x": x, "most": np.array(most), "limit": np.array(limit, "float32")})
        assert last.tolist() == (x * (turns + 1)).tolist()
        np.testing.assert_array_equal(rows, -x * np.arange(1, turns + 1, dtype="float32")[:, None], strict=True)


def test_sizes_from_data(build):
    net = Net()
    x, shape = net.input("n", name="x"), net.input(2, dtype="int64", name="shape")
    program = build(net.model(net.NonZero(x), net.Neg(x), net.Reshape(x, shape)))
    for values in ([0, 5, 0, -1, 2, 0], [0, 0]):
        data = np.float32(values)
        outputs = program.check({x: data, shape: np.int64([2, -1])})
        assert_close(outputs, [np.array(np.nonzero(data)), -data, data.reshape(2, -1)])
    failed = program.attempt({x: np.zeros(5, "float32"), shape: np.int64([2, -1])})
    assert failed.returncode == 1 and "can't reshape" in failed.stderr


RESULTS = """
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(void) {
    model_instance *instance;
    model_tensor tensor;
    const void *data;
    assert(model_create(0, &instance) == MODEL_OK);
    assert(model_result(instance, 0, &tensor, &data) == MODEL_BAD_ARGUMENT);
    const int64_t lengths[] = {3, 100000, 0, 4};
    for (int run = 0; run < 8; run++) {
        int64_t n = lengths[run / 2];
        _Bool stays = run % 2;
        float *x = malloc(4 * n + 1);
        for (int at = 0; at < n; at++) x[at] = (float)at + 1;
        const void *inputs[] = {x, &stays};
        assert(model_output(0, &n, &tensor) == MODEL_OK && tensor.bytes == -1 && tensor.shape[0] == -1);
        assert(model_run(instance, &n, inputs, NULL) == MODEL_OK);
        memset(x, 0, 4 * n);
        assert(model_result(instance, 0, &tensor, &data) == MODEL_OK);
        assert(tensor.rank == 1 && tensor.shape[0] == (stays ? n : 2 * n) && tensor.bytes == 4 * tensor.shape[0]);
        for (int at = 0; at < tensor.shape[0]; at++) assert(((const float *)data)[at] == at % n + 1);
        free(x);
    }
    assert(model_run(instance, lengths, NULL, NULL) == MODEL_BAD_ARGUMENT);
    assert(model_result(instance, 0, &tensor, &data) == MODEL_BAD_ARGUMENT);
    model_destroy(instance);
    return 0;
}
"""


def test_an_instance_owns_its_results_even_if_they_are_an_input(tmp_path, require_programs):
    require_programs("cc", "ld")
    source = parsed(
        """net (float[n] x, bool stays) => (float[?] y) {
            y = If(stays) <
                then_branch = a () => (float[?] p) { p = Identity(x) },
                else_branch = b () => (float[?] q) { q = Concat <axis = 0> (x, x) }
            >
        }"""
    )
    tw.compile(source, threads=2).save(tmp_path / "model.so")
    (tmp_path / "results.c").write_text(RESULTS)
    link("results.c", tmp_path)
    subprocess.run(["./run_model"], cwd=tmp_path, check=True)


def detector(classes=3, cells=8):
    """Like YOLO: each cell of a feature map proposes a box. It gives the boxes, scores and classes that are kept."""
    net = Net()
    x = net.input("batch", 3, 4 * cells, 4 * cells, name="image")
    for outputs, inputs in [(16, 3), (16, 16)]:
        x = net.Relu(net.Conv(x, net.random(outputs, inputs, 3, 3) / (3 * inputs**0.5), strides=[2, 2], pads=[1] * 4))
    head = net.Sigmoid(net.Reshape(net.Conv(x, net.random(4 + classes, 16, 1, 1) / 2), [0, 4 + classes, -1]))
    offsets, extents, scores = net.Split(head, [2, 2, classes], axis=1, outputs=3)
    grid = np.indices((cells, cells), "float32").reshape(2, -1)
    boxes = net.Transpose(net.Concat(net.Add(offsets, grid), net.Mul(extents, 6.0), axis=1), perm=[0, 2, 1])
    least = net.input(1, name="least")
    picks = net.NonMaxSuppression(boxes, scores, [10], [0.3], least, center_point_box=1)
    kept = net.GatherND(boxes, net.Gather(picks, [0, 2], axis=1))
    return net, net.model(kept, net.GatherND(scores, picks), picks)


@pytest.mark.slow
def test_a_detector(build):
    net, source = detector()
    program, counts = build(source), []
    for batch, least in [(1, 0.5), (3, 0.7), (2, 1.0)]:
        feeds = {"image": net.random(batch, 3, 32, 32), "least": np.float32([least])}
        outputs = program.check(feeds)
        assert_close(outputs, in_onnxruntime(source, feeds))
        counts.append(len(outputs[0]))
    assert counts[0] > 0 and counts[1] > 0 and counts[2] == 0


@pytest.mark.slow
def test_a_published_voice_of_piper(build):
    import huggingface_hub as hub

    try:
        path = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    except OSError as error:
        pytest.skip(f"the voice can't be downloaded: {error}")
    program, lengths = build(path), set()
    for length in (1, 7, 40):
        phonemes = np.random.default_rng(length).integers(1, 130, (1, length))
        without_noise = np.float32([0, 1, 0])
        (sound,) = program.check({"input": phonemes, "input_lengths": np.array([length]), "scales": without_noise})
        assert np.abs(sound).max() > 0
        lengths.add(sound.size)
    assert len(lengths) == 3
