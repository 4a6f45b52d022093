"""The table of matrix instructions: who has which, and that each entry means what the hardware does."""

import dataclasses

import numpy as np
import pytest

from gpu_kernels import interpreted, launch, prepare
from tilewright.ir import Buffer, Builder
from tilewright.ir.dot_products import dot_product
from tilewright.ir.gpu import multiply_fragments, run_of
from tilewright.matrix_instructions import INSTRUCTIONS
from tilewright.target import parse_target

NAMED = {instruction.name: instruction for instruction in INSTRUCTIONS}


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64", "pmaddwd multiply"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=alderlake", "vpdpbusd pmaddwd fma multiply"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53", "fmla multiply"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", "sdot fmla multiply"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v2", "smmla bfmmla fmlal sdot fmla multiply"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4", "vdpbf16ps vpdpbusd pmaddwd fma multiply"),
        ("llvm -mtriple=riscv64-linux-gnu", "multiply"),
        ("cuda -arch=sm_75", ""),
        ("cuda -arch=sm_90", "multiply_e4m3 multiply_u8 multiply_s8 multiply_f16 multiply_bf16"),
        (
            "cuda -arch=sm_90a",
            "group_multiply_f16 group_multiply_bf16 group_multiply_u8 group_multiply_s8 group_multiply_e4m3 "
            "multiply_e4m3 multiply_u8 multiply_s8 multiply_f16 multiply_bf16",
        ),
        ("cuda -arch=sm_100a", "multiply_e4m3 multiply_u8 multiply_s8 multiply_f16 multiply_bf16"),
        ("rocm -mcpu=gfx906", ""),
        ("rocm -mcpu=gfx90a", "mfma_f32_16x16x16bf16_1k mfma_f32_16x16x4f32"),
        ("rocm -mcpu=gfx942", "mfma_f32_16x16x16f16 mfma_f32_16x16x16bf16_1k mfma_f32_16x16x4f32"),
        ("rocm -mcpu=gfx1100", "wmma_f32_16x16x16_f16_w32 wmma_f32_16x16x16_bf16_w32"),
        ("rocm -mcpu=gfx1201", "wmma_f32_16x16x16_f16_w32_gfx12 wmma_f32_16x16x16_bf16_w32_gfx12"),
    ],
)
def test_what_targets_list(target, names):
    assert list(dict.fromkeys(each.name for each in parse_target(target).matrix_instructions)) == names.split()


def test_tf32_is_listed_only_when_it_is_allowed():
    assert dataclasses.replace(parse_target("cuda -arch=sm_86"), tf32=True).matrix_instructions[-1].ignored_bits == 13


@pytest.mark.parametrize("each", NAMED.values(), ids=NAMED)
def test_the_shares_cover_each_matrix_once(each):
    shapes = [(each.rows, each.columns), (each.rows, each.depth), (each.depth, each.columns)]
    for share, shape in zip([each.sums_share, *(each.factor_shares or ())], shapes, strict=False):
        copies = 2 if "rdna3" in each.needs and share is not each.sums_share else 1
        assert (share.lanes, share.elements) == (each.lanes, copies * np.prod(shape) // each.lanes)
        assert np.bincount(np.ravel_multi_index(share.places, shape).flat).tolist() == [copies] * np.prod(shape)


@pytest.mark.parametrize(
    ("name", "depth_of", "row_of"),
    [
        ("mfma_f32_16x16x4f32", lambda group, n: group + n, lambda group, n: 4 * group + n),
        ("mfma_f32_16x16x16f16", lambda group, n: 4 * group + n, lambda group, n: 4 * group + n),
        ("wmma_f32_16x16x16_f16_w32", lambda group, n: 0 * group + n, lambda group, n: 2 * n + group),
        ("wmma_f32_16x16x16_f16_w32_gfx12", lambda group, n: 8 * group + n, lambda group, n: 8 * group + n),
    ],
)
def test_amds_lanes_hold_what_its_samples_load_and_store(name, depth_of, row_of):
    each = NAMED[name]
    group, member = np.divmod(np.arange(each.lanes)[:, None], 16)
    left, right = each.factor_shares
    depth, row = depth_of(group, np.arange(left.elements)), row_of(group, np.arange(each.sums_share.elements))
    for share, places in [(left, (member, depth)), (right, (depth, member)), (each.sums_share, (row, member))]:
        np.testing.assert_array_equal(share.places, np.broadcast_arrays(*places))


@pytest.mark.parametrize("name", ["vpdpbusd", "sdot", "pmaddwd"])
def test_the_interpreter_sums_the_parts_of_words(name):
    each, b = NAMED[name], Builder()
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 8), np.int32)
    words[:, 0] = -(2**31) + 2**15  # the largest products of int16, whose sum wraps
    given = Buffer("words", "int32", words.shape)
    with b.loop(8) as n:
        b.store(given[0, n], dot_product(each, given[0, n], given[1, n], given[2, n]))
    products = words[1].view(each.left.numpy).astype(np.int64) * words[2].view(each.right.numpy)
    expected = (words[0] + products.reshape(8, -1).sum(1)).astype(np.int32)
    np.testing.assert_array_equal(interpreted(b.function("dot", [given]), words)[0][0], expected)


def fragments(name, a, b, c):
    """Each lane's elements of the three matrices, as the PTX manual places them."""
    group, member, n = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4, np.arange(8)
    if name == "multiply_tf32":
        left, right = a[group + n[:4] % 2 * 8, member + n[:4] // 2 * 4], b[member + n[:2] * 4, group]
    elif name == "multiply_s8":
        n = np.arange(16)
        left = a[group + n // 4 % 2 * 8, member * 4 + n % 4 + n // 8 * 16]
        right = b[member * 4 + n[:8] % 4 + n[:8] // 4 * 16, group]
    else:
        left = a[group + n // 2 % 2 * 8, member * 2 + n % 2 + n // 4 * 8]
        right = b[member * 2 + n[:4] % 2 + n[:4] // 2 * 8, group]
    return left.copy(), right.copy(), c[group + n[:4] // 2 * 8, member * 2 + n[:4] % 2].copy()


@pytest.mark.parametrize("name", ["multiply_f16", "multiply_bf16", "multiply_tf32", "multiply_s8"])
@pytest.mark.parametrize("where", ["interpreter", pytest.param("emulator", marks=pytest.mark.slow)])
def test_a_warp_multiplies_its_fragments(name, where, monkeypatch, require_compiler):
    each, rng = NAMED[name], np.random.default_rng(0)
    x, w, start = (rng.integers(-9, 10, shape) for shape in [(16, each.depth), (each.depth, 8), (16, 8)])
    left, right, sums = fragments(
        name, x.astype(each.left.numpy), w.astype(each.right.numpy), start.astype(each.sums.numpy)
    )
    arrays = [sums, *(factor.view(np.uint32) | (1 << each.ignored_bits) - 1 for factor in (left, right))]
    buffers = [Buffer(f"x{n}", array.dtype, array.shape) for n, array in enumerate(arrays)]
    with launch(1, 32) as (b, _, lane):
        multiply_fragments(b, each, *(run_of(buffer, lane, 0, count=buffer.shape[1]) for buffer in buffers))
    function = b.function("multiply", buffers)
    if where == "interpreter":
        result = interpreted(function, *arrays)[0]
    else:
        require_compiler("cuda")
        monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda")
        job, placed = prepare(function, "cuda", arrays, "cuda -arch=sm_80")
        assert job.run() is None
        result = placed[0].numpy()
    np.testing.assert_array_equal(result, fragments(name, x, w, x @ w + start)[2])
