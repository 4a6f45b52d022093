"""Block-quantised matrices of random codes, each with the floats that it stands for."""

import ml_dtypes
import numpy as np
import pytest

from tilewright.compiler.model import compile_graph
from tilewright.graph import Graph, constant
from tilewright.graph.constants import constant_array
from tilewright.graph.packed import PackedMatrix
from tilewright.ops.gguf import BLOCK_FORMATS, dequantize_blocks
from tilewright.options import Options
from tilewright.target import host_cpu, parse_target
from tilewright.target.placement import Placement

HALVES = {
    **dict.fromkeys(["q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs"], (0,)),
    **dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], (0, 2)),
    **{"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,)},
}
"""Where each block type has its float16 scales."""
CODES = {
    "int4": (4, 32, "float32", None, 2),
    "int4 with zero points": (4, 16, "float16", "uint8", 2),
    "int2 with float zero points": (2, 64, "float32", "float32", 4),
    "int8 by row": (8, 1000, ml_dtypes.bfloat16, "uint8", 1),
    "int7": (7, 128, "float16", None, 1),
}
"""Bits, block, the types of scales and of zero points, and how many codes a byte holds."""
KINDS = [*HALVES, *CODES]


def gguf_bytes(name, rows, columns, rng):
    stored = BLOCK_FORMATS[name]
    blocks = rng.integers(0, 256, (rows * columns // stored.elements, stored.nbytes), np.uint8)
    for at in HALVES[name]:
        blocks[:, at : at + 2] = (rng.standard_normal((len(blocks), 1)) / 256).astype("float16").view("uint8")
    return blocks


def matrix_of(kind, rows=37, columns=None, seed=0):
    """By default, its sizes are as awkward as the kind allows."""
    rng = np.random.default_rng(seed)
    if kind in HALVES:
        blocks = gguf_bytes(kind, rows, columns or max(2 * BLOCK_FORMATS[kind].elements, 96), rng)
        floats = constant_array(dequantize_blocks(constant(blocks), name=kind)).reshape(rows, -1)
        return PackedMatrix.from_gguf(constant(blocks.reshape(rows, -1)), kind), floats
    (bits, block, scale_type, zero_type, per_byte), columns = CODES[kind], columns or 140
    codes, shape = rng.integers(0, 1 << bits, (rows, columns), np.uint8), (rows, -(-columns // block))
    scales = (rng.standard_normal(shape) / 64).astype(scale_type)
    zeros = (rng.random(shape) * (1 << bits)).astype(zero_type) if zero_type else np.full(shape, 1 << bits - 1)
    scale, zero = (each.astype("float32").repeat(block, 1)[:, :columns] for each in (scales, zeros))
    data = sum(codes[:, n::per_byte] << n * bits for n in range(per_byte))
    matrix = PackedMatrix.from_codes(
        constant(data),
        constant(scales),
        constant(zeros) if zero_type else 1 << bits - 1,
        bits=bits,
        block=block,
        columns=columns,
        per_byte=per_byte,
    )
    return matrix, (codes - zero) * scale


def require_cpu(target):
    """It is this processor, or one for x86 whose instructions this one has."""
    is_foreign = target != "cpu" and host_cpu().architecture != "x86_64"
    if is_foreign or not parse_target(target).features <= host_cpu().features:
        pytest.skip(f"this processor can't run {target}")
    return target


def plan_of(inputs, outputs, target="cpu", threads=2):
    graph = Graph(inputs, [(f"y{n}", y) for n, y in enumerate(outputs)])
    return compile_graph(graph, Options(Placement.on(parse_target(target)), threads))


def assert_product(ours, x, floats):
    """Each sum is within a few roundings of its terms' size. A weight may be the difference of two large ones."""
    x, floats = x.astype("float64"), floats.astype("float64")
    assert ours.shape == (*x.shape[:-1], len(floats))
    assert (
        abs(ours - x @ floats.T)
        <= (1e-6 + np.finfo(ours.dtype).eps) * np.outer(abs(x).sum(-1), abs(floats).max(1)).reshape(ours.shape)
    ).all()


def rounded(x):
    """Each 32 activations as int8 times a scale."""
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)])
    units = padded.reshape(-1, 32)
    peaks = abs(units).max(1, keepdims=True)
    steps = np.rint(units / np.where(peaks > 0, peaks, 1) * 127)
    return (steps * (peaks / 127)).reshape(padded.shape)[:, : x.shape[1]]
