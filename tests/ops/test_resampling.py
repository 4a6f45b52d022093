"""Resizing and sampling, against ONNX's reference evaluator."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tilewright import ir, ops, te
from tilewright.ops.resampling import ROUNDINGS
from tilewright.te.evaluate import evaluate_tensors

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(size=(1, 2, 7, 6)).astype("float32")
MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def defined(operator, *arrays, **attrs):
    inputs = {te.placeholder(array.shape, array.dtype): array for array in arrays}
    return evaluate_tensors([operator(*inputs, **attrs)], inputs)[0]


def check(actual, name, *arrays, **attrs):
    names = ["" if array is None else f"x{n}" for n, array in enumerate(arrays)]
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if name}
    (expected,) = ReferenceEvaluator(helper.make_node(name, names, ["y"], **attrs)).run(None, feeds)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_interpolation(method, mode):
    # Older releases of the reference align the corners to a length that is not rounded down.
    scales = np.array([1, 1, 2, 0.5] if mode == "align_corners" else [1, 1, 0.6, 1.75], "float32")
    for flags in ({}, {"exclude_outside": 1}, {"antialias": 1}):
        ours = {"method": method, "coordinates": mode, **flags}
        theirs = {"mode": method, "coordinate_transformation_mode": mode, **flags}
        check(defined(ops.resize, IMAGE, scales=scales.tolist(), **ours), "Resize", IMAGE, None, scales, **theirs)
        sizes = np.array([1, 2, 9, 2])
        check(defined(ops.resize, IMAGE, shape=sizes.tolist(), **ours), "Resize", IMAGE, None, None, sizes, **theirs)


@pytest.mark.parametrize("mode, rounding", list(itertools.product(MODES, ROUNDINGS)))
def test_nearest(mode, rounding):
    scales = np.array([1, 1, 2, 0.5], "float32")
    actual = defined(ops.resize, IMAGE, scales=scales.tolist(), coordinates=mode, rounding=rounding)
    check(actual, "Resize", IMAGE, None, scales, coordinate_transformation_mode=mode, nearest_mode=rounding)


@pytest.mark.parametrize("height", [1, 4])
def test_cropping_extrapolates(height):
    roi, sizes = np.array([[0, 0, 0.4, -0.25], [1, 1, 0.9, 1.5]], "float32"), np.array([1, 2, height, 5])
    ours = {"method": "linear", "coordinates": "tf_crop_and_resize", "extrapolation": 9}
    theirs = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    actual = defined(ops.resize, IMAGE, shape=sizes.tolist(), roi=roi.T.tolist(), **ours)
    check(actual, "Resize", IMAGE, roi.ravel(), None, sizes, **theirs)


def test_a_symbolic_size_resizes_like_a_known_one():
    height = ir.Var("height", is_size=True)
    x = te.placeholder((1, 2, height, 6))
    options = {"scales": (1, 1, 1.5, 2), "method": "linear", "coordinates": "align_corners"}
    (actual,) = evaluate_tensors([ops.resize(x, **options)], {x: IMAGE}, {height: 7})
    np.testing.assert_allclose(actual, defined(ops.resize, IMAGE, **options), atol=1e-6)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_grid_sample(method, padding, corners):
    # Far beyond a border, ONNX clamps a cubic's centre too; we clamp only its taps, as PyTorch does.
    reach = 0.8 if (method, padding) == ("cubic", "border") else 1.6
    grid = np.random.default_rng(1).uniform(-reach, reach, (1, 4, 5, 2)).astype("float32")
    actual = defined(ops.grid_sample, IMAGE, grid, method=method, padding=padding, align_corners=bool(corners))
    check(actual, "GridSample", IMAGE, grid, mode=method, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [(3, 4), (2, 3, 4)])
def test_affine_grid(size, corners):
    theta = RANDOM.normal(size=(2, len(size), len(size) + 1)).astype("float32")
    actual = defined(ops.affine_grid, theta, size=size, align_corners=bool(corners))
    check(actual, "AffineGrid", theta, np.array([2, 1, *size]), align_corners=corners)


def test_an_unknown_mode_is_refused():
    with pytest.raises(tw.Error, match="unknown coordinate mode 'centre'"):
        ops.resize(te.placeholder((4,)), shape=(8,), coordinates="centre")
