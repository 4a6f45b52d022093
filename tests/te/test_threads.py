"""Schedules for GPUs."""

import numpy as np
import pytest

from schedules import Matmul, argmax, check, numbers, row_reduction
from tilewright import Error, te
from tilewright.compiler.build import lower
from tilewright.ir import Builder

bx, by, tx, ty = map(te.thread_axis, ["blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y"])


def bind(stage, axes, threads):
    for axis, thread in zip(axes, threads, strict=True):
        stage.bind(axis, thread)


def test_unbound_stages_are_mapped_to_threads(gpu):
    (kernel,) = Matmul(37, 20, 5).check(gpu).plan.kernels
    assert (kernel.grid[0], kernel.block[0]) == (3, 256)


@pytest.mark.parametrize(("rows", "columns", "lanes"), [(1024, 11, 16), (16, 26, 26), (35, 100, 7)])
def test_idle_threads_hold_the_identity(gpu, rows, columns, lanes):
    s, A, B, k = row_reduction(te.max, (rows, columns))
    s[B].bind(s[B].split(k, lanes)[1], tx)
    bind(s[B], s[B].split(B.op.axis[0], 16), (bx, ty))
    a = numbers(rows, columns, low=-999, high=0)
    check(s, {A: a}, {B: a.max(1)}, gpu)


@pytest.mark.parametrize("columns", [0, 77])
def test_rfactor_across_threads_with_symbolic_sizes(gpu, columns):
    s, A, B, k = row_reduction(te.sum, (te.var("n"), te.var("m")))
    partial = s.rfactor(B, s[B].split(k, 16)[1])
    bind(s[B], [*s[B].split(s[B].op.axis[0], 4), *s[B].op.reduce_axis], (bx, ty, tx))
    s[partial].compute_at(s[B], s[B].op.reduce_axis[0])
    s[B].set_store_predicate(tx.equal(0))
    check(s, {A: numbers(9, columns)}, {B: numbers(9, columns).sum(1)}, gpu)


def test_a_reduction_of_tuples_in_a_loop_over_a_symbolic_block(gpu):
    A = te.placeholder((5, te.var("m")))
    k, a = te.reduce_axis(A.shape[1]), numbers(5, 45)
    place, top = te.compute((5,), lambda i: argmax((k, A[i, k]), k))
    s = te.create_schedule(top)
    s[top].bind(k, tx)
    check(s, {A: a}, {place: a.argmax(1), top: a.max(1)}, gpu)


def test_all_threads_see_what_they_reduced(gpu):
    s, A, top, k = row_reduction(te.max, (6, 50))
    B, a = te.compute(A.shape, lambda i, j: A[i, j] - top[i]), numbers(6, 50)
    s = te.create_schedule(B)
    outer, row = s[B].split(B.op.axis[0], 3)
    bind(s[B], (outer, s[B].split(B.op.axis[1], 20)[1]), (bx, tx))
    s[top].compute_at(s[B], row)
    s[top].bind(s[top].split(k, 32)[1], tx)
    check(s, {A: a}, {B: a - a.max(1, keepdims=True)}, gpu)


def tiled_matmul(scope="shared", double=False):
    case = Matmul(40, 35, 19)
    s, stage = case.s, case.stage
    shared = [s.cache_read(tensor, scope, [case.C]) for tensor in (case.A, case.B)]
    local = [s.cache_read(tensor, "local", [case.C]) for tensor in shared]
    total = s.cache_write(case.C, "local")
    parts = []
    for axis, threads in ((case.i, (by, ty)), (case.j, (bx, tx))):
        block, rest = stage.split(axis, 16)
        virtual, rest = stage.split(rest, nparts=2)
        parts.append((block, virtual, *stage.split(rest, nparts=4)))
        bind(stage, parts[-1][:3], (threads[0], te.thread_axis("vthread"), threads[1]))
    stage.reorder(*(axis for pair in zip(*parts, strict=True) for axis in pair))
    s[total].compute_at(stage, parts[1][2])
    ko, ki = s[total].split(case.k, 4)
    s[total].reorder(ko, ki, *total.op.axis)
    for tile, registers in zip(shared, local, strict=True):
        s[tile].compute_at(s[total], ko)
        s[registers].compute_at(s[total], ki)
        rest, lanes = s[tile].split(s[tile].fuse(*tile.op.axis), 4)
        s[tile].vectorize(lanes)
        bind(s[tile], s[tile].split(rest, 4), (ty, tx))
        if double:
            s[tile].double_buffer()
    return case


@pytest.mark.parametrize(("scope", "double"), [("shared", False), ("warp", True)])
def test_a_matmul_through_shared_memory_with_virtual_threads(gpu, scope, double):
    tiled_matmul(scope, double).check(gpu)


@pytest.mark.parametrize(("double", "barriers", "tile"), [(False, 2, "[16, 4]"), (True, 1, "[2, 16, 4]")])
def test_storage_and_barriers_are_no_more_than_needed(double, barriers, tile):
    case = tiled_matmul(double=double)
    text = str(lower(case.s, [case.A, case.B, case.C]))
    assert text.count("barrier()") == barriers
    assert f"A.shared: float32{tile} = allocate(shared)" in text
    assert "C.local: float32[2, 2, 2, 2] = allocate(local)" in text
    assert "A.shared.local: float32[2, 2, 1] = allocate(local)" in text


@pytest.mark.parametrize("symbolic", [False, True])
def test_empty_tensors(gpu, symbolic):
    for shape in [(4, 0), (0, 3)]:
        s, A, B, _ = row_reduction(te.sum, [te.var() for _ in shape] if symbolic else shape)
        cache = s.cache_read(A, "shared", [B])
        s[cache].compute_at(s[B], B.op.axis[0])
        fused = s[cache].fuse(*cache.op.axis)
        check(s, {A: numbers(*shape)}, {B: np.zeros(shape[0])})
        s[cache].bind(fused, tx)
        check(s, {A: numbers(*shape)}, {B: np.zeros(shape[0])}, gpu)


def test_a_launch_beyond_the_device_is_refused(gpu):
    s, A, B, _ = row_reduction(te.sum, (te.var("n"), 1))
    s[B].bind(B.op.axis[0], tx)
    with pytest.raises(Error, match="100,000 threads"):
        check(s, {A: numbers(100_000, 1)}, {B: np.zeros(100_000)}, gpu)


def test_an_inner_stage_stays_in_its_block():
    case = Matmul(4, 4, 4)
    cache = case.s.cache_read(case.A, "shared", [case.C])
    case.s[cache].compute_at(case.stage, case.i)
    case.s[cache].bind(cache.op.axis[1], bx)
    with pytest.raises(te.ScheduleError, match="it lies inside 'C', so within one block"):
        lower(case.s, [case.A, case.B, case.C])


def test_extern_statements_may_bind_threads_anywhere(gpu):
    def body(ins, outs):
        b = Builder()
        for first, count in ((0, 3), (3, 5)):
            with b.threads(count, "threadIdx.x") as i:
                b.store(outs[0][first + i], ins[0][first + i] + count)
        return b

    A = te.placeholder((8,))
    (B,) = te.extern([(8,)], [A], body)
    check(te.create_schedule(B), {A: numbers(8)}, {B: numbers(8) + np.repeat([3, 5], [3, 5])}, gpu)
