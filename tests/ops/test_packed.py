"""Block-quantised matrices keep their values and their size, on every device."""

import math

import numpy as np
import pytest

import tilewright as tw
from packed_cases import HALVES, KINDS, assert_product, gguf_bytes, matrix_of, plan_of
from tilewright.graph import constant, graph_input
from tilewright.graph.constants import constant_array
from tilewright.graph.packed import PackedMatrix
from tilewright.model import Model
from tilewright.ops import repacking


@pytest.mark.parametrize("kind", KINDS)
def test_packing_loses_nothing(kind, monkeypatch):
    monkeypatch.setattr(repacking, "_ELEMENTS_AT_ONCE", 4096)
    matrix, floats = matrix_of(kind)
    np.testing.assert_array_equal(constant_array(matrix.unpacked()), floats)


@pytest.mark.parametrize("name", HALVES)
def test_blocks_mean_what_the_gguf_package_says_and_hardly_grow(name):
    gguf = pytest.importorskip("gguf")
    data = gguf_bytes(name, 32, 512, np.random.default_rng(0)).reshape(32, -1)
    matrix = PackedMatrix.from_gguf(constant(data), name)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(constant_array(matrix.unpacked()), expected)
    assert 4 * math.prod(matrix.words.shape) <= 1.02 * data.nbytes


def check_tied(kind, target, dtype="float32"):
    matrix, floats = matrix_of(kind)
    ids, x = np.array([[36, 0, -1, 17]]), np.random.default_rng(1).standard_normal((2, 3, matrix.columns)).astype(dtype)
    inputs = [graph_input("ids", "int64", ids.shape), graph_input("x", dtype, x.shape)]
    plan = plan_of(inputs, [matrix.take(inputs[0]), matrix.linear(inputs[1], may_quantise=False)], target)
    assert plan.constants.nbytes < 4 * math.prod(matrix.words.shape) + 256
    model = Model(plan, 2)
    rows, y = model(ids, x)
    np.testing.assert_array_equal(rows, floats[ids])
    assert y.dtype == dtype
    assert_product(y, x, floats)
    with pytest.raises(tw.Error, match="out of range"):
        model(ids + 1, x)  # into the padding of the last panel


@pytest.mark.parametrize(("kind", "dtype"), [("q4_k", "float32"), ("int4", "float16"), ("q8_0", "float64")])
def test_an_embedding_and_a_layer_share_one_packed_matrix(kind, dtype):
    check_tied(kind, "cpu", dtype)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q5_k", "iq4_nl"])
def test_on_gpus(gpu, kind):
    check_tied(kind, gpu, "float16" if kind == "iq4_nl" and gpu == "cuda" else "float32")


def test_every_float16_scale_keeps_its_value():
    scales = np.arange(1 << 16, dtype="uint16").view("float16").reshape(-1, 1)
    codes = constant(np.ones(scales.shape, "uint8"))
    matrix = PackedMatrix.from_codes(codes, constant(scales), 0, bits=1, block=32, columns=1)
    np.testing.assert_array_equal(constant_array(matrix.unpacked()), scales)


BYTES, SCALES = constant(np.zeros((3, 64), "uint8")), constant(np.ones((3, 2), "float32"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PackedMatrix.from_gguf(BYTES, "q4_0"), "whole q4_0 blocks"),
        (lambda: PackedMatrix.from_gguf(BYTES, "tq1_0"), "'tq1_0' can't stay packed"),
        (lambda: PackedMatrix.from_gguf(graph_input("w", "uint8", (3, 18)), "q4_0"), "only a constant"),
        (lambda: PackedMatrix.from_codes(BYTES, SCALES, 8, bits=4, block=40, columns=64), "blocks of 40"),
        (lambda: PackedMatrix.from_codes(BYTES, SCALES, 8, bits=4, block=16, columns=64), r"shape .3, 4."),
        (lambda: PackedMatrix.from_codes(BYTES, SCALES, 8, bits=4, block=64, columns=128), "rows of 128 codes"),
        (lambda: matrix_of("q4_0")[0].linear(graph_input("x", "float32", (2, 5)), may_quantise=True), "96 features"),
    ],
)
def test_what_does_not_fit_is_refused(make, message):
    with pytest.raises(tw.Error, match=message):
        make()
