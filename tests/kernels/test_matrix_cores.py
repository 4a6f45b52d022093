"""AMD's matrix cores: on the emulator, and in real code objects."""

import numpy as np
import pytest

import tilewright as tw
from code_objects import ARCHITECTURES, metadata
from kernel_cases import attention, conv, matmul
from nets import Net, check, in_float64

SLOW = pytest.mark.slow


@pytest.fixture
def emulated(require_gpu, require_compiler):
    require_gpu("rocm")
    require_compiler("rocm")
    return lambda arch: f"rocm -mcpu={arch}"


def uses_matrix_cores(model):
    return [b"__builtin_amdgcn" in kernel.source for kernel in model._plan.kernels]


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("gfx942", "float16"),
        ("gfx1100", "float16"),
        pytest.param("gfx90a", "float32", marks=SLOW),
        pytest.param("gfx90a", "bfloat16", marks=SLOW),
        pytest.param("gfx1100", "bfloat16", marks=SLOW),
        pytest.param("gfx1201", "float16", marks=SLOW),
        pytest.param("gfx1201", "bfloat16", marks=SLOW),
    ],
)
def test_products_and_attention_at_awkward_sizes(emulated, arch, dtype):
    net = Net(dtype=dtype)
    outputs = [
        matmul((37, 50), (50, 70))(net),
        matmul((2, 35, 17), (2, 35, 41), constant=False, transposed="a")(net),
        conv((1, 20, 7, 5), (36, 20, 3, 3), pads=[1, 1, 1, 1])(net),
        attention((2,), 19, 45, 24, 40)(net),
    ]
    assert all(uses_matrix_cores(check(net, *outputs, target=emulated(arch))))


def test_float16_subnormals_count_where_the_instruction_would_flush_them(emulated):
    net = Net(dtype="float16")
    y = net.MatMul(net.feed(np.full((16, 16), 2.0**-20, "float16")), np.full((16, 16), 1024, "float16"))
    model = tw.compile(net.model(y), emulated("gfx90a"))
    assert b"mfma_f32_16x16x4f32" in model._plan.kernels[0].source
    np.testing.assert_array_equal(model.run(net.feeds())[0], np.full((16, 16), 2.0**-6))


def transformer_layer(net, tokens=40, width=128, heads=2):
    def dense(x, inputs, outputs):
        return net.Add(net.MatMul(x, net.random(inputs, outputs) / np.float32(inputs**0.5)), net.random(outputs))

    x = net.input(tokens, width)
    q, k, v = (
        net.Transpose(net.Reshape(dense(x, width, width), [tokens, heads, -1]), perm=order)
        for order in ([1, 0, 2], [1, 2, 0], [1, 0, 2])
    )
    causal = np.triu(np.full((tokens, tokens), -np.inf, "float32"), 1)
    mixed = net.MatMul(net.Softmax(net.Add(net.Div(net.MatMul(q, k), 8.0), causal)), v)
    joined = dense(net.Reshape(net.Transpose(mixed, perm=[1, 0, 2]), [tokens, width]), width, width)
    x = net.LayerNormalization(net.Add(x, joined), *net.random(2, width))
    return net.Add(x, dense(net.Gelu(dense(x, width, 2 * width)), 2 * width, width))


@SLOW
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_transformer_in_float16_is_right_and_spills_nothing(emulated, arch):
    net = Net()
    model = net.model(transformer_layer(net))
    compiled, feeds = tw.compile(model, emulated(arch), precision="float16"), net.feeds()
    (ours,), (exact,) = compiled.run(feeds), in_float64(model, feeds)
    assert np.linalg.norm(ours - exact) < 2e-3 * np.linalg.norm(exact)
    assert "attention" in [step.name for step in compiled._plan.steps] and any(uses_matrix_cores(compiled))
    for code in {kernel.code for kernel in compiled._plan.kernels}:
        assert not any(metadata(code, ".vgpr_spill_count") + metadata(code, ".private_segment_fixed_size"))
