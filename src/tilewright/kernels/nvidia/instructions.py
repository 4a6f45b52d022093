"""The PTX instructions that the kernels use. The emulator knows each by its name.

A fragment is one thread's share of a small matrix: 32-bit registers, laid out as the instruction that takes it says.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtype import FLOAT32, INT32, VOID, DType, as_dtype
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, ExprLike, as_index, cast, ramp
from tilewright.ir.expr import call, load
from tilewright.ir.gpu import Instruction, shuffle
from tilewright.ir.shapes import same_size
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.runtime.plan import TensorMap
from tilewright.target import GpuTarget

WARP = 32
WARP_GROUP = 128
CHUNK = 16
"""The bytes that one thread copies at once, which are also one row of the 8-row matrices that tensor cores read."""
LINE = 128
"""The bytes of depth that one step of a product covers."""
FRAGMENT_ROWS = 16
PANEL = 32
"""So many columns are packed in the order that gives each thread the sums of 8 neighbours."""
WORD = as_dtype("uint32")

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def _do(b: Builder, name: str, ptx: str, *operands: ExprLike, tensor_map: TensorMap | None = None) -> None:
    b.evaluate(call(Instruction(name, ptx=ptx, tensor_map=tensor_map), VOID, *operands))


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


def prefetch_line(b: Builder, source: Expr, cache: str = "L2") -> None:
    _do(b, "nothing", f"prefetch.global.{cache} [$0];", source)


def prefetch_bulk(b: Builder, source: Expr, nbytes: int) -> None:
    _do(b, "prefetch_bulk", "cp.async.bulk.prefetch.L2.global [$0], $1;", source, nbytes)


# TMA's boxes. A map has as many rows as one box, and its last two coordinates lead from its origin to `matrix`.

_ADDRESS_PARTS = (
    ".reg .b64 distance; .reg .b32 low, high; sub.u64 distance, $1, $o; mov.b64 {low, high}, distance; "
    "shf.r.wrap.b32 low, low, high, 4; and.b32 low, low, 0x3fffffff; shr.u32 high, high, 2;"
)


def load_box(
    b: Builder,
    layout: TensorMap,
    shared: Expr,
    matrix: Expr,
    column: ExprLike,
    row: ExprLike,
    signal: Expr,
    blocks: int,
) -> None:
    """Sends its bytes to `signal`, which must expect them. With several `blocks`, all of the cluster's get the box."""
    multicast, mask = (".multicast::cluster", ", mask") if blocks > 1 else ("", "")
    ptx = f"{{ {_ADDRESS_PARTS} .reg .b16 mask; mov.b16 mask, {2**blocks - 1}; "
    ptx += f"cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} "
    ptx += f"[$0], [$m, {{$2, $3, low, high}}], [$4]{mask}; }}"
    _do(b, "load_box", ptx, shared, matrix, _int(column), _int(row), signal, blocks, tensor_map=layout)


def store_box(b: Builder, layout: TensorMap, shared: Expr, matrix: Expr, column: ExprLike, row: ExprLike) -> None:
    ptx = (
        f"{{ {_ADDRESS_PARTS} cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$m, {{$2, $3, low, high}}], [$0]; "
    )
    ptx += "cp.async.bulk.commit_group; }"
    _do(b, "store_box", ptx, shared, matrix, _int(column), _int(row), tensor_map=layout)


def wait_for_stores(b: Builder, pending: int) -> None:
    """Until all of the thread's boxes but the latest `pending` have left shared memory."""
    _do(b, "wait_for_stores", "cp.async.bulk.wait_group.read $0;", pending)


def prefetch_map(b: Builder, layout: TensorMap) -> None:
    _do(b, "prefetch_map", "prefetch.tensormap [$m];", tensor_map=layout)


def meet_warp(b: Builder) -> None:
    _do(b, "meet_warp", "bar.warp.sync $0;", -1)


# Signals are barriers in shared memory that pass to their next phase after a set number of arrivals


def start_signal(b: Builder, signal: Expr, arrivals: ExprLike) -> None:
    _do(b, "start_signal", "mbarrier.init.shared::cta.b64 [$0], $1;", signal, _int(arrivals))


def arrive(b: Builder, signal: Expr) -> None:
    _do(b, "arrive", "mbarrier.arrive.shared::cta.b64 _, [$0];", signal)


def expect_bytes(b: Builder, signal: Expr, nbytes: ExprLike) -> None:
    """Arrives, and keeps the phase from ending until that many bytes have been sent."""
    _do(b, "expect_bytes", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", signal, _int(nbytes))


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


def publish_to_cluster(b: Builder) -> None:
    """Has the cluster see the signals that this thread started, after its barrier."""
    _do(b, "nothing", "fence.mbarrier_init.release.cluster;")


def arrive_in_block(b: Builder, rank: ExprLike, signal: Expr) -> None:
    ptx = "{ .reg .b32 there; mapa.shared::cluster.u32 there, $1, $0; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
    _do(b, "arrive_in_block", ptx, _int(rank), signal)


def multicast_bulk(b: Builder, destination: Expr, source: Expr, nbytes: int, signal: Expr, blocks: int) -> None:
    """To the same place in all the `blocks` of the cluster, whose signals must expect the bytes."""
    ptx = f"{{ .reg .b16 mask; mov.b16 mask, {2**blocks - 1}; "
    ptx += "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
    ptx += "[$0], [$1], $2, [$3], mask; }"
    _do(b, "multicast_bulk", ptx, destination, source, nbytes, signal, blocks)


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


def any_in_warp(condition: Expr) -> Expr:
    ptx = "{ .reg .pred own; setp.ne.s32 own, $0, 0; vote.sync.any.pred own, own, -1; selp.s32 $r, 1, 0, own; }"
    return call(Instruction("any_in_warp", ptx=ptx, threads=WARP), INT32, _int(condition)) > 0


def quick_reciprocal(x: Expr) -> Expr:
    """Within one unit in the last place; denormals are zero."""
    ptx = "rcp.approx.ftz.f32 $r, $0;"
    return call(Instruction("quick_reciprocal", ptx=ptx, has_effects=False, lanewise=True), FLOAT32, x)


def quick_exp2(x: Expr) -> Expr:
    """Within two units in the last place; denormal results are zero."""
    return call(
        Instruction("quick_exp2", ptx="ex2.approx.ftz.f32 $r, $0;", has_effects=False, lanewise=True), FLOAT32, x
    )


# Tensor cores, a group of four warps at a time. They read shared memory themselves, while the warps go on.


def own_group(b: Builder, thread: Expr) -> Expr:
    """After a shuffle, the compiler knows that it is the same across a warp, as descriptors must be."""
    return b.let(as_index(shuffle(_int(thread // WARP_GROUP), 0) & 3), "group")


@dataclass(frozen=True)
class SharedMatrix:
    """A factor in shared memory. By default its rows are lines of depth, with chunk c of row r at c ^ r % 8."""

    stage: Expr
    offset: ExprLike
    """In elements. It is apart from the address so that, where it is a constant, a descriptor costs one addition."""
    is_packed: bool = False
    """Each 8 rows' chunks are side by side instead, with no swizzle."""
    box_bytes: int = 0
    """If not zero, it is transposed: a line has neighbouring columns, and the next such columns are so far on."""

    @property
    def layout(self) -> int:
        """A descriptor but for its address: the steps to the next chunk or box and the next 8 rows; the swizzle."""
        leading = self.box_bytes or (8 * CHUNK if self.is_packed else CHUNK)
        return leading // CHUNK << 16 | 8 * LINE // CHUNK << 32 | (not self.is_packed) << 62


def _descriptor(name: str, first: int) -> str:
    """From three operands: the stage, the chunks from there, and the layout."""
    ptx = f"mov.b64 {name}, ${first + 2}; mov.b64 {{low, high}}, {name}; add.u32 low, low, ${first + 1}; "
    return ptx + f"bfe.u32 start, ${first}, 4, 14; add.u32 low, low, start; mov.b64 {name}, {{low, high}}; "


def start_group_multiply(
    b: Builder,
    instruction: MatrixInstruction,
    sums: Expr,
    left: SharedMatrix | Expr,
    right: SharedMatrix,
    adds: Dim = 1,
) -> None:
    """Starts a product of 64 rows that is two chunks deep, and `adds` it to the sums or replaces them.

    `left` may be a fragment, as a warp's multiply takes it.
    """

    def described(matrix: SharedMatrix) -> list[ExprLike]:
        return [matrix.stage, _int(as_index(matrix.offset) // (CHUNK // instruction.left.bytes)), matrix.layout]

    ptx = "{ .reg .b32 start, low, high; .reg .b64 left, right; .reg .pred add; setp.ne.s32 add, $4, 0; "
    ptx += _descriptor("right", 0)
    operands = [*described(right), int(right.box_bytes > 0), _int(adds)]
    if isinstance(left, SharedMatrix):
        ptx += _descriptor("left", 5)
        operands, factor, transposes = [*operands, *described(left)], "left", "0, $3"
    else:
        operands, factor, transposes = [*operands, left], "{$5}", "$3"
    ptx += instruction.spelling.format(columns=sums.dtype.lanes * instruction.lanes // instruction.rows)
    ptx += f" {{$r}}, {factor}, right, add"
    # Only floats take signs for the factors, and only those of 16 bits can be transposed.
    if instruction.sums.is_float:
        ptx += f", 1, 1, {transposes}" if instruction.left.bits == 16 else ", 1, 1"
    # If the old sums are surely not read, the compiler must be told, or it keeps them and may run out of registers.
    start = Instruction(instruction.name, ptx=ptx + "; }", threads=instruction.lanes)
    if not same_size(adds, 0):
        start, operands = replace(start, updates=len(operands)), [*operands, sums]
    b.store(sums, call(start, sums.dtype, *operands))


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
