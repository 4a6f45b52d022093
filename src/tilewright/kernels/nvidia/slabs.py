"""Results that leave through shared memory. TMA writes them out while the warps go on to their next tile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.ir import Buffer, Builder, Dim, Expr, Scope, Var
from tilewright.ir.stmt import Block, Store
from tilewright.ir.traverse import statements
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.boxes import Corner, Pitched
from tilewright.kernels.nvidia.instructions import CHUNK, FRAGMENT_ROWS, LINE, PANEL
from tilewright.kernels.recorder import Recorder


def find_outlet(recorder: Recorder, body: Block, row: Var, rows: Dim, column: Var, columns: Dim) -> Pitched | None:
    """Where an epilogue writes, if that is one matrix of whole chunks."""
    stores = [stmt for stmt in statements(body) if isinstance(stmt, Store)]
    if len(stores) != 1 or stores[0] is not body[-1]:
        return None
    buffer = stores[0].buffer
    if recorder.alignment(buffer) % CHUNK or buffer.dtype.is_bool or PANEL * buffer.dtype.bytes > LINE:
        return None
    found = Pitched.at(buffer, stores[0].index, row, rows, column, columns)
    return found if found and found.width * buffer.dtype.bytes % CHUNK == 0 else None


def slab_bytes(outlet: Pitched) -> int:
    return FRAGMENT_ROWS * PANEL * outlet.buffer.dtype.bytes


def allocate_slabs(b: Builder, outlet: Pitched, warps: int, count: int) -> Buffer:
    return b.allocate("slabs", outlet.buffer.dtype, (warps, count, FRAGMENT_ROWS * PANEL), Scope.SHARED)


@dataclass(frozen=True)
class Slabs:
    """A warp's own. Each takes its 16 rows of one panel, and they are sent together once all are full."""

    outlet: Pitched
    memory: Buffer
    warp: Expr
    lane: Expr

    @contextlib.contextmanager
    def filling(self, b: Builder, number: Expr, total: int, corner: Callable[[Expr], Corner]) -> Iterator[None]:
        """For one of the `total` slabs of a tile. `corner` tells from a slab's number where it goes."""
        count = self.memory.shape[1]
        with b.if_((number % count).equal(0)):
            ptx.wait_for_stores(b, 0)
            ptx.meet_warp(b)
        yield
        with b.if_((number % count).equal(count - 1) | number.equal(total - 1)):
            ptx.publish_to_engines(b)
            ptx.meet_warp(b)
            with b.if_(self.lane <= number % count):
                own = self.memory.address(self.warp, self.lane, 0)
                self.outlet.boxes(FRAGMENT_ROWS, PANEL).store(b, own, corner(number // count * count + self.lane))

    def element(self, number: Expr, row: Expr, run: Expr, lane: Expr) -> Expr:
        """`run` is a column, from which the lanes stay within one chunk."""
        lanes = CHUNK // self.memory.dtype.bytes
        chunks = PANEL // lanes
        chunk = (run // lanes) ^ (row * chunks // 8 % chunks)
        return self.memory[self.warp, number % self.memory.shape[1], row * PANEL + chunk * lanes + run % lanes + lane]
