"""A GPU's kernels for a decoder: products with few rows or packed weights, and attention with few queries."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from packed_cases import assert_product, matrix_of
from tilewright import ops
from tilewright.compiler.model import compile_graph
from tilewright.graph import Graph, Symbol, constant, graph_input
from tilewright.kernels.nvidia import streamed
from tilewright.kernels.nvidia.streamed import layer
from tilewright.kernels.nvidia.streamed.tiles import Tile
from tilewright.model import Model
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement

slow = pytest.mark.slow
BFLOAT16 = ml_dtypes.bfloat16


@pytest.fixture
def compiled(require_gpu, require_compiler):
    """With few multiprocessors, so that small problems take the tiles of large ones."""

    def build(inputs, outputs, target="cuda -arch=sm_90a", multiprocessors=2, **options):
        kind, arch = target.split()[0], target.partition(" -arch=")[2]
        require_gpu(kind, arch or None)
        if arch:
            require_compiler("cuda")
        small = dataclasses.replace(parse_target(target), multiprocessors=multiprocessors)
        graph = Graph(inputs, [(f"y{n}", y) for n, y in enumerate(outputs)])
        return Model(compile_graph(graph, Options(Placement.on(small), 1, **options)), 1)

    return build


def uses_tensor_cores(model):
    return any(b"mma.sync" in kernel.source for kernel in model._plan.kernels)


def activations(*shape, dtype="float32"):
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * np.exp(rng.normal(0, 1, shape[-1]))).astype(dtype)


def narrowed(x, dtype=BFLOAT16):
    return x.astype(dtype).astype("float64")


@slow
@pytest.mark.parametrize("kind", ["q5_1", "q8_0", "q4_k", "q6_k", "iq4_xs", "int4 with zero points"])
def test_packed_formats_are_exact_on_tensor_cores(kind, compiled):
    matrix, floats = matrix_of(kind, columns=None if "_" in kind else 136)
    x = graph_input("x", "float32", (3, matrix.columns))
    model, given = compiled([x], [matrix.linear(x, may_quantise=True)], "cuda -arch=sm_80"), activations(*x.shape)
    assert uses_tensor_cores(model)
    assert_product(model(given), narrowed(given), floats)


@slow
def test_float16_by_packed_weights_for_any_number_of_rows(compiled):
    """As `MatMulNBits` has them. An infinity stays one, and reaches no other row."""
    matrix, floats = matrix_of("int4 with zero points", columns=136)
    x = graph_input("x", "float16", (Symbol("rows", 128), matrix.columns))
    model = compiled([x], [matrix.linear(x, may_quantise=False)])
    assert uses_tensor_cores(model)
    for rows in (0, 1, 2, 16, 17, 70):
        given = activations(rows, matrix.columns, dtype="float16")
        assert_product(model(given), given, floats)
    given[3, 135] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(model(given)[3], np.inf * floats[:, 135])
    assert np.isfinite(np.delete(model(given), 3, 0)).all()


@slow
def test_rows_that_live_on_the_device_choose_their_kernel_there(compiled):
    matrix, floats = matrix_of("q8_0")
    x = graph_input("x", "float16", (Symbol("rows", 8), matrix.columns))
    model = compiled([x], [matrix.linear(x, may_quantise=False)], max_sizes=(("rows", 20),))
    assert all(b"sizes" in kernel.source for kernel in model._plan.kernels)
    for rows in (1, 5, 20):
        given = activations(rows, matrix.columns, dtype="float16")
        assert_product(model(given), given, floats)


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("opencl", "q4_0"),
        pytest.param("vulkan", "q6_k", marks=slow),
        pytest.param("opencl -device=mali", "int8 by row", marks=slow),
    ],
)
def test_portable_products_with_packed_weights(target, kind, compiled):
    matrix, floats = matrix_of(kind, columns=141 if kind == "int8 by row" else None)
    x = graph_input("x", "float32", (Symbol("rows", 8), matrix.columns))
    model = compiled([x], [matrix.linear(x, may_quantise=False)], target)
    for rows in (1, 6, 17):
        given = activations(rows, matrix.columns)
        assert_product(model(given), given, floats)


WIDTH, HEAD = 328, 32


def normalised(x, scale):
    return narrowed((x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5))) * scale)


def dense_layer(x, scale, weights, bias):
    normal = ops.multiply(ops.standardize(x, axes=-1, epsilon=1e-5, center=False), constant(scale))
    product = ops.matmul(
        ops.cast(normal, dtype="bfloat16"), ops.transpose(constant(weights), axes=(1, 0)), out_dtype="float32"
    )
    return ops.add(product, constant(bias))


def parameters(columns):
    rng = np.random.default_rng(0)
    weights = (rng.standard_normal((columns, WIDTH)) / 16).astype(BFLOAT16)
    return rng.standard_normal(WIDTH, "float32"), weights, rng.standard_normal(columns, "float32")


def assert_near(ours, expected):
    """But for activations that round the other way."""
    np.testing.assert_allclose(ours.astype("float64"), expected, atol=2e-3 * abs(expected).max())


def test_a_norm_a_product_and_a_gate_are_one_step(compiled, monkeypatch):
    """The tiles have more steps than stages, and the last block has spare columns."""
    monkeypatch.setattr(streamed, "choose_tile", lambda _, rows, *a, **k: Tile(rows, 2, 1, 2, 2, stages=3))
    x, (scale, weights, bias) = graph_input("x", "float32", (Symbol("batch", 1), 1, WIDTH)), parameters(96)
    gate, up = ops.split(dense_layer(x, scale, weights, bias), -1, [48, 48])
    model = compiled([x], [ops.multiply(ops.multiply(gate, ops.sigmoid(gate)), up)])
    assert len(model._plan.steps) == 1
    for batch in (1, 9, 18):
        given = activations(batch, 1, WIDTH)
        gate, up = np.split(normalised(given, scale) @ narrowed(weights).T + bias, 2, -1)
        assert_near(model(given), gate / (1 + np.exp(-gate)) * up)


@slow
@pytest.mark.parametrize(("interleaved", "angles", "steps"), [(True, 12, 1), (False, 12, 2)])
def test_rotated_heads_are_stored_by_their_product(interleaved, angles, steps, compiled, monkeypatch):
    """Unless the two of a pair may lie in different blocks."""
    monkeypatch.setattr(layer, "_FEWEST_WEIGHTS", 0)
    rows, counts, (scale, weights, bias) = 5, (3, 1, 1), parameters(5 * HEAD)
    x, cos, sin = (
        graph_input(name, "float32", (rows, *shape))
        for name, shape in (("x", [WIDTH]), ("cos", [1, angles]), ("sin", [1, angles]))
    )
    parts = ops.split(dense_layer(x, scale, weights, bias), -1, [count * HEAD for count in counts])
    heads = [ops.reshape(part, shape=(rows, count, HEAD)) for part, count in zip(parts, counts, strict=True)]
    heads[:2] = (ops.rotate_pairs(each, cos, sin, interleaved=interleaved) for each in heads[:2])
    model = compiled([x, cos, sin], [ops.transpose(ops.negative(each), axes=(1, 0, 2)) for each in heads])
    assert len(model._plan.steps) == steps
    given, turn = activations(rows, WIDTH), activations(rows, 1, angles)
    y = (normalised(given, scale) @ narrowed(weights).T + bias).reshape(rows, 5, HEAD)
    first = 2 * np.arange(angles) if interleaved else np.arange(angles)
    second = first + (1 if interleaved else angles)
    turned = (y[:, :4, first] + 1j * y[:, :4, second]) * np.exp(1j * turn)
    y[:, :4, first], y[:, :4, second] = turned.real, turned.imag
    assert_near(np.concatenate(model(given, np.cos(turn), np.sin(turn))), -y.swapaxes(0, 1))


def test_a_tied_table_is_held_once(compiled):
    table = (np.random.default_rng(0).standard_normal((1024, 64)) / 8).astype(BFLOAT16)
    ids, held = graph_input("ids", "int32", (Symbol("rows", 1),)), constant(table)
    model = compiled([ids], [ops.matmul(ops.take(held, ids), ops.transpose(held, axes=(1, 0)), out_dtype="float32")])
    assert model._plan.constants.nbytes < 1.1 * table.nbytes
    np.testing.assert_allclose(model(np.int32([7]))[0], narrowed(table) @ narrowed(table[7]), atol=1e-5)


@slow
def test_blocks_split_the_keys_of_grouped_heads(compiled):
    """Among the splits are some whose keys are all hidden, and one that has none."""
    batch, length, count = Symbol("batch", 1), Symbol("length", 1), Symbol("keys", 1024)
    shapes = {"q": (batch, 2, 3, length, 16), "k": (batch, 2, 1, count, 16), "v": (batch, 2, 1, count, 16)}
    q, k, v = (graph_input(name, "float16", shape) for name, shape in shapes.items())
    seen = graph_input("seen", "bool", (batch, 1, 1, length, count))
    y = ops.attention(q, ops.swap_last_axes(k), v, seen, None, scale=0.5)
    model, rng = compiled([q, k, v, seen], [y], multiprocessors=8), np.random.default_rng(0)
    for batch, length, count in ((1, 1, 600), (2, 5, 130), (3, 1, 40), (1, 6, 70)):
        q, k, v = (
            rng.standard_normal((batch, 2, *each, 16)).astype("float16") for each in [(3, length), *[(1, count)] * 2]
        )
        seen = (rng.random((batch, 1, 1, length, count)) < 0.8) & (np.arange(count) > count // 2)
        weights = np.exp(q.astype("float64") @ k.swapaxes(-1, -2) * 0.5) * seen
        np.testing.assert_allclose(model(q, k, v, seen), weights / weights.sum(-1, keepdims=True) @ v, atol=3e-3)
