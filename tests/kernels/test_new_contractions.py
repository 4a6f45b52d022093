"""An operator that describes its contraction gets every device's GEMM kernels, though no kernel knows of it."""

import dataclasses

import numpy as np
import pytest

from tilewright import ir, ops, te
from tilewright.compiler.model import compile_graph
from tilewright.graph import Graph, constant, graph_input
from tilewright.model import Model
from tilewright.ops.products import Contraction, Index, IndexMap
from tilewright.ops.properties import Properties
from tilewright.ops.windows import Slide
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement

BLOCK = 8


def not_by_definition(shape, x):
    """A definition that gives only the shape and the type, so that right values can only come from a GEMM."""
    return te.compute(shape, lambda *_: ir.const(np.nan, x.dtype))


def describe_interleaved(call):
    group, column, inner = map(Index, call.operands[1].shape)
    row = Index(call.operands[0].shape[0])
    return Contraction(
        batch=[group],
        rows=[row],
        column=column,
        inner=inner,
        left=IndexMap(row, (inner, group)),
        right=IndexMap(group, column, inner),
        result=IndexMap((column, group), row),
    )


@ops.operator(ops.Kind.HEAVY, Properties(contraction=describe_interleaved))
def interleaved(x, w):
    """A dense layer in groups, whose features take turns, with its result transposed."""
    return not_by_definition((w.shape[1] * w.shape[0], x.shape[0]), x)


def unpacked(x, words, scales):
    def weight(column, k):
        nibble = ir.cast(words[column, k // 2], "int32") >> ir.cast(k % 2 * 4, "int32") & 15
        return ir.cast(nibble - 8, x.dtype) * scales[column, k // BLOCK]

    return x, te.compute((words.shape[0], x.shape[1]), weight)


def describe_packed(call):
    (row, column), inner = map(Index, call.output.shape), Index(call.operands[0].shape[1])
    left, right, result = IndexMap(row, inner), IndexMap(column, inner), IndexMap(row, column)
    return Contraction(rows=[row], column=column, inner=inner, left=left, right=right, result=result, decode=unpacked)


@ops.operator(ops.Kind.HEAVY, Properties(contraction=describe_packed))
def packed(x, words, scales):
    """A dense layer with two weights in each byte, and a scale for each block of them."""
    return not_by_definition((x.shape[0], words.shape[0]), x)


def describe_temporal(call):
    (position, column), (tap, inner, _) = map(Index, call.output.shape), map(Index, call.operands[1].shape)
    return Contraction(
        rows=[position],
        column=column,
        inner=inner,
        left=IndexMap(position, inner),
        right=IndexMap(tap, inner, column),
        result=IndexMap(position, column),
        window=[Slide(tap.extent, before=tap.extent - 1)],
        taps=[tap],
    )


@ops.operator(ops.Kind.HEAVY, Properties(contraction=describe_temporal))
def temporal(x, w):
    """A causal convolution of one sequence of shape (time, channels), with no batch and no groups."""
    return not_by_definition((x.shape[0], w.shape[2]), x)


def interleaved_case(rng, dtype):
    x, w = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((19, 3 * 10), (3, 21, 10)))
    return interleaved, x, [w], np.einsum("rkg,gck->cgr", x.reshape(19, 10, 3), w).reshape(-1, 19)


def packed_case(rng, dtype):
    x, words = rng.integers(-3, 4, (19, 24)).astype(dtype), rng.integers(0, 256, (21, 12), np.uint8)
    scales = rng.choice([0.5, 1, -1], (21, 24 // BLOCK)).astype(dtype)
    nibbles = np.stack([words & 15, words >> 4], -1).reshape(21, 24).astype(dtype)
    return packed, x, [words, scales], x @ ((nibbles - 8) * scales.repeat(BLOCK, 1)).T


def temporal_case(rng, dtype, channels=5):
    x, w = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((19, channels), (3, channels, 21)))
    past = np.pad(x, [(2, 0), (0, 0)])
    return temporal, x, [w], sum(past[tap : tap + 19] @ w[tap] for tap in range(3))


def temporal_case_in_chunks(rng, dtype):
    return temporal_case(rng, dtype, channels=8)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(target, dtype, cases, *, live=False):
    """All of the sums are small enough to be exact. The addition is an epilogue."""
    rng, feeds, inputs, outputs, expected = np.random.default_rng(0), {}, [], [], []

    def fed(array):
        inputs.append(graph_input(f"x{len(inputs)}", array.dtype, array.shape))
        feeds[inputs[-1].name] = array
        return inputs[-1]

    for op, x, weights, result in (case(rng, dtype) for case in cases):
        outputs.append((f"y{len(outputs)}", ops.add(op(fed(x), *map(fed if live else constant, weights)), 1)))
        expected.append(result + 1)
    plan = compile_graph(Graph(inputs, outputs), Options(Placement.on(target), 1))
    assert [step.name for step in plan.steps] == [y.node.operands[0].node.op.name for _, y in outputs]
    for ours, theirs in zip(Model(plan, 1).run(feeds), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return plan


CASES = (interleaved_case, packed_case, temporal_case)


@pytest.mark.parametrize("live", [False, True])
def test_on_the_cpu(live):
    check(parse_target("cpu"), "float32", CASES, live=live)


@pytest.mark.parametrize(("kind", "cases"), [("opencl", CASES[:1]), slow("opencl", CASES[1:]), slow("cuda", CASES)])
def test_on_the_portable_kernels(kind, cases, require_gpu):
    check(parse_target(require_gpu(kind)), "float32", cases)


@pytest.mark.parametrize(
    ("cases", "live"), [(CASES[1:2], False), slow(CASES, False), slow([*CASES, temporal_case_in_chunks], True)]
)
def test_on_tensor_cores(cases, live, require_gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda")
    target = dataclasses.replace(parse_target(require_gpu("cuda")), arch="sm_80")
    plan = check(target, "float16", cases, live=live)
    assert all(b"mma.sync" in plan.kernels[step.launches[-1].kernel].source for step in plan.steps)


@pytest.mark.parametrize("kind", ["cpu", slow("opencl")])
def test_zero_points_are_subtracted_where_factors_are_read(kind, require_gpu):
    """At level 0, no pass takes them out first."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (1, 5, 9), np.uint8), rng.integers(-128, 128, (9, 5, 1), np.int8)
    a, three, zeros = graph_input("a", "uint8", x.shape), constant(3, "uint8"), w[:, :1]
    dense = ops.integer_matmul(a, constant(w[..., 0]), three, constant(zeros[..., 0]))
    padded = ops.integer_conv(a, constant(w), three, constant(zeros), window=(Slide(1, before=1),))
    target = parse_target(kind if kind == "cpu" else require_gpu(kind))
    plan = compile_graph(Graph([a], [("y", dense), ("z", padded)]), Options(Placement.on(target), 1, level=0))
    assert [step.name for step in plan.steps] == ["integer_matmul", "integer_conv"]
    left, right = x.astype(np.int32) - 3, (w.astype(np.int32) - zeros)[..., 0]
    y, z = Model(plan, 1).run({"a": x})
    np.testing.assert_array_equal(y, left @ right)
    np.testing.assert_array_equal(z, right @ np.pad(left, [(0, 0), (0, 0), (1, 0)]))
