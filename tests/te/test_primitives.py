"""Each schedule primitive does what it says, keeps the result, and refuses what would change it."""

import itertools

import numpy as np
import pytest

from schedules import Matmul, check, numbers, row_reduction
from tilewright import Error, te
from tilewright.compiler.build import build, lower
from tilewright.ir import Builder
from tilewright.ir.intrinsics import call_extern
from tilewright.te import ScheduleError
from tilewright.te.schedule import inline_injective


def text(case):
    return str(lower(case.s, [case.A, case.B, case.C]))


def blur(n=20):
    A = te.placeholder((n + 2,), name="A")
    B = te.compute((n + 2,), lambda i: A[i] * 2, "B")
    C = te.compute((n,), lambda i: B[i] + B[i + 2], "C")
    a = numbers(n + 2)
    return te.create_schedule(C), A, B, C, {A: a}, {C: a[:-2] * 2 + a[2:] * 2}


def test_lowering_prints_loops():
    s, A, B, C, *_ = blur()
    outer, inner = s[C].split(C.op.axis[0], 4)
    s[B].compute_at(s[C], outer)
    s[C].vectorize(inner)
    assert str(lower(s, [A, C])).splitlines() == [
        "def main(A: float32[22], C: float32[20]):",
        "    for i.outer in range(5):",
        "        B: float32[6] = allocate(local)",
        "        for i in range(6):",
        "            B[i] = A[i.outer * 4 + i] * 2.0",
        "        for i.inner in vectorized(4):",
        "            C[i.outer * 4 + i.inner] = B[i.inner] + B[i.inner + 2]",
    ]


def test_a_blocked_matmul_with_remainders():
    case = Matmul(21, 19, 13)
    s, stage = case.s, case.stage
    cache = s.cache_write(case.C, "local")
    io, jo, _, ji = stage.tile(case.i, case.j, 4, 8)
    tile = stage.fuse(io, jo)
    stage.parallel(tile)
    stage.vectorize(ji)
    s[cache].compute_at(stage, tile)
    ko, ki = s[cache].split(s[cache].op.reduce_axis[0], nparts=4)
    s[cache].reorder(ko, ki, *s[cache].op.axis)
    s[cache].unroll(ki)
    s[cache].vectorize(s[cache].op.axis[1])
    s[s.cache_read(case.B, "local", [cache])].compute_at(s[cache], ko)
    for part in ("parallel(18)", "C.local: float32[4, 8]", "B.local: float32[4, 8]", "unrolled(4)", "vectorized(8)"):
        assert part in text(case)
    assert case.check().plan.kernels[0].grid == (18,)


@pytest.mark.parametrize("order", list(itertools.permutations(["split", "fuse", "rfactor", "compute_at"]))[::2])
def test_calls_may_come_in_any_order(order):
    A, r, c = te.placeholder((5, 3, 7)), te.reduce_axis(3, "r"), te.reduce_axis(7, "c")
    B = te.compute(A.shape, lambda *i: A[i] + 1, "B")
    C = te.compute((5,), lambda i: te.sum(B[i, r, c], [r, c]), "C")
    s, reader, a = te.create_schedule(C), C, numbers(5, 3, 7)
    for call in order:
        stage = s[reader]
        if call == "split":
            stage.split(stage.leaves[-1], 2)
        elif call == "fuse":
            stage.fuse(*[leaf for leaf in stage.leaves if leaf.is_reduction][:2])
        elif call == "rfactor":
            reader = s.rfactor(C, stage.leaves[-1])
            s[reader].compute_at(s[C], s[C].op.axis[0])
        else:
            s[B].compute_at(stage, stage.op.axis[-1])
    check(s, {A: a}, {C: (a + 1).sum((1, 2))})


@pytest.mark.parametrize("inline", [False, True])
def test_an_argument_is_complete_wherever_its_stage_is(inline):
    s, A, B, C, inputs, outputs = blur()
    s[B].compute_inline() if inline else s[B].compute_at(s[C], C.op.axis[0])
    check(s, inputs, {**outputs, B: inputs[A] * 2})


def test_inlining_and_compute_root():
    s, A, B, C, *values = blur()
    inline_injective(s)
    assert "B" not in str(lower(s, [A, C]))
    check(s, *values)
    s[B].compute_root()
    assert "B: float32[22] = allocate(global)" in str(lower(s, [A, C]))


def test_only_what_is_read_is_computed():
    A = te.placeholder((10,), name="A")
    B = te.compute((1000,), lambda i: A[i - 3] * 2, "B")
    C = te.compute((10,), lambda i: B[i + 3] + 1, "C")
    assert "B: float32[10] = allocate(global)" in str(lower(te.create_schedule(C), [A, C]))
    check(te.create_schedule(C), {A: numbers(10)}, {C: numbers(10) * 2 + 1})


def test_a_group_moves_together():
    s, A, B, C, *values = blur()
    s.cache_read(A, "local", [B])
    s.create_group(B, A).compute_at(s[C], C.op.axis[0])
    assert str(lower(s, [A, C])).count("float32[3] = allocate(local)") == 2
    check(s, *values)


@pytest.mark.parametrize("packed", [False, True])
def test_an_inner_parallel_loop_runs_as_tasks(packed):
    case = Matmul(5, 70, 6)
    case.stage.reorder(case.k, case.i, case.j)
    case.stage.parallel(case.j)
    if packed:
        case.s[case.s.cache_read(case.B, "global", [case.C])].compute_at(case.stage, case.k)
    function = case.check()
    assert sum(kernel.grid != (1,) for kernel in function.plan.kernels) == (3 if packed else 1)
    function.threads = 3
    a, b, c = numbers(5, 6), numbers(6, 70), np.zeros((5, 70), "float32")
    function(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_hints_change_the_loops_but_not_the_result():
    case = Matmul(6, 40, 8)
    cache = case.s.cache_read(case.A, "local", [case.C])
    outer, _ = case.stage.split(case.i, 3)
    case.s[cache].compute_at(case.stage, outer)
    case.s[cache].storage_align(cache.op.axis[0], 8, 1)
    case.stage.prefetch(case.B, case.j, 2)
    case.stage.pragma(case.j, "auto_unroll_max_step", 16)
    case.stage.pragma(outer, "parallel_launch_point")
    for part in ("A.local[i.inner * 9 + k]", "prefetch(&B[j + line0 * 40 + 2]", "k in unrolled(8)", "j in range(40)"):
        assert part in text(case)
    case.check()


def test_a_store_predicate_leaves_the_other_elements():
    s, A, B, _ = row_reduction(te.sum, (4, 3))
    s[B].set_store_predicate(B.op.axis[0] > 1)
    check(s, {A: np.ones((4, 3), "float32")}, {B: [99, 99, 3, 3]})


def matrix_vector(rows, depth, parts=3, strided=True, combine=lambda x, y: x * y):
    a, x, k = te.placeholder((depth,)), te.placeholder((depth, rows)), te.reduce_axis(depth)
    y = te.compute((rows,), lambda j: te.sum(combine(a[k], x[k, j]), k))

    def statements(ins, outs):
        reset, update = Builder(), Builder()
        with reset.loop(rows, "intrinsic") as j:
            reset.store(outs[0][j], 0)
        with update.loop(depth, "intrinsic") as k, update.vectorize(rows) as j:
            update.store(outs[0][j], outs[0][j] + ins[0][k] * ins[1][k, j])
        body = reset.block() + update.block()
        return [[body], None, [body, None, update], [body, reset, update]][parts if parts > 1 else 0]

    binds = {x: te.decl_buffer(x.shape, strides=[te.var("stride"), 1], elem_offset=te.var("offset"))} if strided else {}
    return te.decl_tensor_intrin(y.op, statements, "gemv", binds)


def tensorized(shape, intrinsic, depth):
    case = Matmul(*shape)
    _, _, ji, _ = case.stage.tile(case.j, case.k, 4, depth)
    case.stage.tensorize(ji, intrinsic)
    return case


@pytest.mark.parametrize(("depth", "parts"), [(6, 1), (6, 3), (2, 3), (3, 2)])
def test_tensorize(depth, parts):
    case = tensorized((3, 8, 6), matrix_vector(4, depth, parts), depth)
    assert "intrinsic" in text(case)
    case.check()


def test_an_intrinsic_calls_imported_llvm_code():
    source = """
    define i32 @negate(ptr %result, ptr %source) {
      %x = load <4 x float>, ptr %source, align 4
      %y = fneg <4 x float> %x
      store <4 x float> %y, ptr %result, align 4
      ret i32 0
    }"""
    x, A = te.placeholder((4,)), te.placeholder((12,))
    y, B = (te.compute(each.shape, lambda i, each=each: -each[i]) for each in (x, A))
    s = te.create_schedule(B)
    outer, inner = s[B].split(B.op.axis[0], 4)
    negate = te.decl_tensor_intrin(
        y, lambda ins, outs: call_extern("negate", "int32", outs[0].address(), ins[0].address())
    )
    s[B].tensorize(inner, negate)
    with pytest.raises(Error, match="a function that this process lacks"):
        check(s, {A: numbers(12)}, {B: -numbers(12)})
    s[B].pragma(outer, "import_llvm", source)
    check(s, {A: numbers(12)}, {B: -numbers(12)})
    s[B].pragma(outer, "import_llvm", "nonsense")
    with pytest.raises(Error, match="can't import this LLVM code"):
        build(s, [A, B])


def test_a_factor_may_be_a_variable():
    s, A, _, C, inputs, outputs = blur()
    factor = te.var("factor")
    s[C].split(C.op.axis[0], factor)
    function = check(s, {**inputs, factor: 3}, outputs)
    with pytest.raises(Error, match="the factor that splits 'i' of 'C' must be positive"):
        function(inputs[A], 0, numbers(20))


@pytest.mark.parametrize(
    ("shape", "intrinsic", "message"),
    [
        ((3, 9, 6), matrix_vector(4, 3), "reach past the end"),
        ((3, 8, 6), matrix_vector(4, 3, parts=1), r"must give \(body, reset, update\)"),
        ((3, 8, 6), matrix_vector(2, 3), r"needs \(3, 2\), not \(3, 4\)"),
        ((3, 8, 6), matrix_vector(4, 3, strided=False), "variables as strides"),
        ((3, 8, 6), matrix_vector(4, 3, combine=lambda x, y: x + y), "which these loops don't"),
    ],
)
def test_tensorize_refuses_what_does_not_match(shape, intrinsic, message):
    with pytest.raises(ScheduleError, match=message):
        text(tensorized(shape, intrinsic, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda c: c.stage.vectorize(c.k),
            "can't vectorize axis 'k' of stage 'C': it is a reduction axis. Use s.rfactor",
        ),
        (lambda c: c.stage.parallel(c.stage.split(c.k, 2)[0]), "'k.outer' of stage 'C': it is a reduction axis"),
        (lambda c: c.stage.split(c.i), "either factor or nparts"),
        (lambda c: c.stage.split(c.i, 0), "positive integer"),
        (lambda c: c.stage.split(c.i, 2.5), "positive integer"),
        (lambda c: [c.stage.split(c.i, 2) for _ in "12"], "The loops are 'i.outer', 'i.inner', 'j', 'k'"),
        (lambda c: c.stage.fuse(c.i, c.k), "not adjacent"),
        (lambda c: c.stage.fuse(c.j, c.k), "only be fused with other reduction axes"),
        (lambda c: c.stage.reorder(c.i, c.i), "named twice"),
        (lambda c: c.stage.compute_inline(), "it is a reduction"),
        (lambda c: c.stage.vectorize(c.i), "its extent, n, is not a constant"),
        (lambda c: c.stage.pragma(c.i, "faster"), "The pragmas are auto_unroll_max_step"),
        (lambda c: c.stage.set_scope("register"), "global, shared, warp, local"),
        (lambda c: c.stage.bind(c.k, te.thread_axis("blockIdx.x")), "can't run on blockIdx.x"),
        (lambda c: [c.stage.bind(x, te.thread_axis("threadIdx.x")) for x in (c.i, c.j)], "taken by 'i'"),
        (lambda c: c.stage.bind(c.j, te.thread_axis("threadIdx.x")), "a CPU has no threadIdx.x"),
        (lambda c: te.thread_axis("threadIdx.w"), "no thread axis"),
        (lambda c: c.s.rfactor(c.C, c.j), "The reduction loops are 'k'"),
        (lambda c: c.s.cache_read(c.A, "local", [c.B]), r"its readers are \['C'\]"),
        (lambda c: c.s.cache_write(c.A, "local"), "it is a placeholder"),
        (lambda c: c.s[te.placeholder((1,), name="D")], "'D' is not in this schedule"),
    ],
)
def test_illegal_calls_are_explained(call, message):
    case = Matmul(te.var("n"), 8, 128)
    with pytest.raises(ScheduleError, match=message):
        call(case)
        build(case.s, [case.A, case.B, case.C])


def test_a_reducer_that_depends_on_grouping_or_order_keeps_them():
    squares = te.comm_reducer(lambda x, y: x + y * y, lambda dtype: 0)
    s, A, B, k = row_reduction(squares, (2, 8))
    outer, inner = s[B].split(k, 3)
    for regroup in (lambda: s.rfactor(B, inner), lambda: s[B].bind(inner, te.thread_axis("threadIdx.x"))):
        with pytest.raises(ScheduleError, match="regrouped"):
            regroup()
    s[B].reorder(inner, outer)
    check(s, {A: numbers(2, 8)}, {B: (numbers(2, 8) ** 2).sum(1)})
    s, A, B, k = row_reduction(te.comm_reducer(lambda x, y: x * 2 + y, lambda dtype: 0), (2, 8))
    with pytest.raises(ScheduleError, match="regrouped"):
        s[B].reorder(*s[B].split(k, 3)[::-1])


def test_a_bad_place_lists_the_legal_ones():
    s, A, B, C, *_ = blur()
    outer, inner = s[C].split(C.op.axis[0], 4)
    cache = s.cache_read(A, "local", [B])
    s[B].compute_at(s[C], outer)
    s[cache].compute_at(s[C], inner)
    with pytest.raises(ScheduleError) as raised:
        lower(s, [A, C])
    assert str(raised.value) == (
        "can't compute stage 'A.local' at axis 'i.inner' of 'C': 'B' reads it outside that loop. "
        "The legal places are compute_root(), compute_at(s[C], i.outer), compute_at(s[B], i)"
    )


@pytest.mark.parametrize("rows", [9, 70])
def test_a_parallel_loop_inside_the_reduction(rows):
    case = Matmul(rows, 5, 6)
    case.stage.reorder(case.k, case.i, case.j)
    case.stage.parallel(case.i)
    case.check()


def test_a_lowered_function_keeps_its_schedule_as_it_was():
    s, A, B, C, inputs, outputs = blur()
    s[B].compute_at(s[C], C.op.axis[0])
    lowered = lower(s, [A, C])
    s[C].bind(s[C].split(C.op.axis[0], 4)[0], te.thread_axis("blockIdx.x"))
    s.cache_read(A, "shared", [B])
    assert str(lower(lowered.schedule, [A, C])) == str(lowered)
    check(lowered, inputs, outputs)
