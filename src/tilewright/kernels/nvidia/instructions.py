"""The PTX instructions that the kernels use. The emulator knows each by its name.

A fragment is one thread's share of a small matrix: 32-bit registers, laid out as the instruction that takes it says.
"""

from __future__ import annotations

import numpy as np

from tilewright.dtype import FLOAT32, INT32, VOID, DType, as_dtype
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Expr, ExprLike, as_index, cast, ramp
from tilewright.ir.expr import call, load
from tilewright.ir.gpu import Instruction, shuffle
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.target import GpuTarget

WARP = 32
WARP_GROUP = 128
CHUNK = 16
"""The bytes that one thread copies at once, which are also one row of the 8-row matrices that tensor cores read."""
LINE = 128
"""The bytes of depth that one step of a product covers."""
WORD = as_dtype("uint32")

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def _do(b: Builder, name: str, ptx: str, *operands: ExprLike) -> None:
    b.evaluate(call(Instruction(name, ptx=ptx), VOID, *operands))


def _int(value: ExprLike) -> Expr:
    return cast(value, INT32)


# Dependent launch: a kernel may start while the one before it still runs


def let_next_kernel_start(b: Builder) -> None:
    _do(b, "nothing", "griddepcontrol.launch_dependents;")


def wait_for_earlier_kernels(b: Builder) -> None:
    """Until then, a thread may touch no global memory but constants."""
    _do(b, "nothing", "griddepcontrol.wait;")


# Copies that a thread starts, and waits for later


def copy_chunk(b: Builder, destination: Expr, source: Expr, nbytes: ExprLike = CHUNK, *, reused: bool = False) -> None:
    """From global to shared memory: `nbytes` of a chunk, then zeros. What is `reused` also stays in the L1 cache."""
    ptx = f"cp.async.{'ca' if reused else 'cg'}.shared.global [$0], [$1], {CHUNK}, $2;"
    _do(b, "copy_chunk", ptx, destination, source, _int(nbytes))


def commit_copies(b: Builder) -> None:
    """Makes a batch of the thread's copies since the last one."""
    _do(b, "commit_copies", "cp.async.commit_group;")


def wait_for_copies(b: Builder, pending: int) -> None:
    """Waits for all of the thread's batches but the latest `pending`."""
    _do(b, "wait_for_copies", "cp.async.wait_group $0;", pending)


def copy_bulk(b: Builder, destination: Expr, source: Expr, nbytes: int, signal: Expr) -> None:
    """One thread has the copy engine fill shared memory. It counts as one arrival at `signal`, once it is done."""
    ptx = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], $2; "
    ptx += "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    _do(b, "copy_bulk", ptx, destination, source, nbytes, signal)


def prefetch_line(b: Builder, source: Expr) -> None:
    _do(b, "nothing", "prefetch.global.L2 [$0];", source)


def prefetch_bulk(b: Builder, source: Expr, nbytes: int) -> None:
    _do(b, "prefetch_bulk", "cp.async.bulk.prefetch.L2.global [$0], $1;", source, nbytes)


# Signals are barriers in shared memory that pass to their next phase after a set number of arrivals


def start_signal(b: Builder, signal: Expr, arrivals: ExprLike) -> None:
    _do(b, "start_signal", "mbarrier.init.shared::cta.b64 [$0], $1;", signal, _int(arrivals))


def arrive(b: Builder, signal: Expr) -> None:
    _do(b, "arrive", "mbarrier.arrive.shared::cta.b64 _, [$0];", signal)


def arrive_after_copies(b: Builder, signal: Expr) -> None:
    """Arrives once the chunks that this thread has started to copy are in."""
    _do(b, "arrive_after_copies", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", signal)


def wait_for_phase(b: Builder, signal: Expr, phase: ExprLike) -> None:
    """Waits until that phase is over. Only its parity counts, and at the start phase 1 is taken to be over."""
    ptx = "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1; @!over bra again; }"
    _do(b, "wait_for_phase", ptx, signal, _int(phase) & 1)


def publish_to_engines(b: Builder) -> None:
    """Has the copy engine see what this thread wrote to shared memory."""
    _do(b, "nothing", "fence.proxy.async.shared::cta;")


# Clusters of blocks, which reach each other's shared memory


def expect_bytes(b: Builder, signal: Expr, nbytes: ExprLike) -> None:
    """Arrives once that many bytes have been sent, and has the cluster see the signal after its barrier."""
    ptx = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; fence.mbarrier_init.release.cluster;"
    _do(b, "expect_bytes", ptx, signal, _int(nbytes))


def arrive_at_cluster(b: Builder) -> None:
    _do(b, "arrive_at_cluster", "barrier.cluster.arrive.relaxed;")


def wait_for_cluster(b: Builder) -> None:
    _do(b, "wait_for_cluster", "barrier.cluster.wait;")


def send_to_block(b: Builder, rank: ExprLike, destination: Expr, values: Expr, signal: Expr) -> None:
    """Writes four words where `destination` lies in a block of the cluster, and tells that block's `signal`."""
    ptx = "{ .reg .b32 there, signal; mapa.shared::cluster.u32 there, $1, $0; mapa.shared::cluster.u32 signal, $3, $0; "
    ptx += f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.{'f32' if values.dtype.is_float else 's32'} "
    ptx += "[there], {$2}, [signal]; }"
    _do(b, "send_to_block", ptx, _int(rank), destination, values, signal)


# Tensor cores, a warp at a time


def load_matrices(row: Expr, *, transposed: bool = False) -> Expr:
    """Four matrices of 8 chunks each from shared memory. Each lane names one chunk, and gets a word of each matrix."""
    ptx = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$r}}, [$0];"
    return call(Instruction(f"load_matrices{'_transposed' * transposed}", ptx=ptx, threads=WARP), "uint32x4", row)


def find_multiply(target: GpuTarget, dtype: DType, threads: int) -> MatrixInstruction | None:
    """The target's instruction for a left factor of this type, by a warp or by a warp group."""
    fitting = (each for each in target.matrix_instructions if each.left is dtype)
    return next((each for each in fitting if each.lanes == threads), None)


def round_to_tf32(word: Expr) -> Expr:
    """Tensor cores would cut a float32's last 13 bits off, which shrinks every product."""
    ptx = "cvt.rna.tf32.f32 $r, $0;"
    return call(Instruction("round_to_tf32", ptx=ptx, has_effects=False), WORD, word)


def pack_pair(dtype: DType, low: Expr, high: Expr) -> Expr:
    kind = _PTX_TYPES[dtype]
    return call(Instruction(f"pack_{kind}", ptx=f"cvt.rn.{kind}x2.f32 $r, $1, $0;", has_effects=False), WORD, low, high)


def permute_bytes(low: Expr, high: Expr, order: ExprLike) -> Expr:
    """Four of the eight bytes of two words. Each of the lowest four hexadecimal digits of `order` picks one."""
    instruction = Instruction("permute_bytes", ptx="prmt.b32 $r, $0, $1, $2;", has_effects=False)
    return call(instruction, WORD, low, high, cast(order, WORD))


def subtract_pairs(dtype: DType, a: Expr, b: Expr) -> Expr:
    """Of words that each hold two 16-bit floats. Before sm_90, bfloat16 has only a multiply-add."""
    kind, minus_one = _PTX_TYPES[dtype], int(np.array(-1, dtype.numpy).view("uint16")) * 0x10001
    ptx = f"{{ .reg .b32 b, sign; mov.b32 b, $1; mov.b32 sign, {minus_one}; fma.rn.{kind}x2 $r, b, sign, $0; }}"
    return call(Instruction(f"subtract_{kind}", ptx=ptx, has_effects=False), WORD, a, b)


def quick_exp2(x: Expr) -> Expr:
    """Within two units in the last place; denormal results are zero."""
    return call(
        Instruction("quick_exp2", ptx="ex2.approx.ftz.f32 $r, $0;", has_effects=False, lanewise=True), FLOAT32, x
    )


# Tensor cores, a group of four warps at a time. They read shared memory themselves, while the warps go on.


def own_group(b: Builder, thread: Expr) -> Expr:
    """After a shuffle, the compiler knows that it is the same across a warp, as descriptors must be."""
    return b.let(as_index(shuffle(_int(thread // WARP_GROUP), 0) & 3), "group")


def _descriptor(name: str, address: str, layout: str) -> str:
    return f"bfe.u32 start, {address}, 4, 14; cvt.u64.u32 {name}, start; or.b64 {name}, {name}, {layout};"


def _layout(chunk_step: int, swizzled: bool) -> int:
    """A descriptor but for its address: the steps to the next chunk and to the next 8 rows, and the swizzle."""
    return chunk_step // CHUNK << 16 | 8 * LINE // CHUNK << 32 | swizzled << 62


def start_group_multiply(b: Builder, instruction: MatrixInstruction, sums: Expr, left: Expr, right: Expr) -> None:
    """Starts to add to 64 rows of sums a product that is two chunks deep.

    `left` has rows of one line, with chunk c of row r at c ^ r % 8. `right` has each 8 columns' chunks side by side.
    """
    ptx = "{ .reg .b32 start; .reg .b64 left, right; .reg .pred add; setp.eq.u32 add, 0, 0; "
    ptx += f"{_descriptor('left', '$1', '$2')} {_descriptor('right', '$3', '$4')} "
    ptx += instruction.spelling.format(columns=sums.dtype.lanes * instruction.lanes // instruction.rows)
    # Only floats take signs for the factors, and whether to transpose them.
    ptx += " {$r}, left, right, add, 1, 1, 0, 0; }" if instruction.sums.is_float else " {$r}, left, right, add; }"
    start = Instruction(instruction.name, ptx=ptx, threads=instruction.lanes, updates=0)
    b.store(sums, call(start, sums.dtype, sums, left, _layout(CHUNK, True), right, _layout(8 * CHUNK, False)))


def open_group_multiplies(b: Builder) -> None:
    _do(b, "nothing", "wgmma.fence.sync.aligned;")


def commit_group_multiplies(b: Builder) -> None:
    _do(b, "nothing", "wgmma.commit_group.sync.aligned;")


def wait_for_group_multiplies(b: Builder, pending: int) -> None:
    _do(b, "meet_warp", "wgmma.wait_group.sync.aligned $0;", pending)


def pin(b: Builder, registers: Buffer) -> None:
    """Keeps the compiler from moving uses of the registers across the instructions around this one."""
    with b.unroll(typical(registers.span) // 4) as n:
        four = load(registers, ramp(n * 4, 1, 4))
        b.store(four, call(Instruction("pin", ptx="// pinned", updates=0), four.dtype, four))


def resize_registers(b: Builder, count: int, *, more: bool) -> None:
    """A warp group gives registers up, or waits for those that others gave."""
    _do(b, "nothing", f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 $0;", count)
