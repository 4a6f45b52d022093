"""Buffers, as `extern`, `binds` and tensor intrinsics see them."""

from __future__ import annotations

from typing import Any

from tilewright import ir, te
from tilewright.ir.expr import Address, address, load
from tilewright.ir.stmt import Store
from tvm._views import View, native, size_expr, sizes
from tvm.error import TVMError
from tvm.tir.arithmetic import PrimExpr


class Buffer(View, of=ir.Buffer):
    READ, WRITE = 1, 2
    span: object = None
    forwarded = ("dtype", "name")

    @property
    def shape(self) -> list[PrimExpr]:
        return list(map(size_expr, self.native.shape))

    @property
    def strides(self) -> list[PrimExpr]:
        return list(map(size_expr, self.native.strides))

    @property
    def elem_offset(self) -> PrimExpr:
        offset = getattr(self.native, "elem_offset", None)
        return PrimExpr(ir.const(0) if offset is None else offset)

    @property
    def data(self) -> ir.Expr:
        return self.native.address()

    def access_ptr(
        self, access_mask: Any, ptr_type: str = "handle", content_lanes: int = 1, offset: Any = 0, extent: Any = None
    ) -> ir.Expr:
        """`offset` counts vectors of `content_lanes` elements. The mask and the extent only describe the access."""
        return address(self.native, ir.as_index(offset) * content_lanes)

    def _index(self, begin: Any, dtype: Any) -> ir.Expr:
        """One index for each lane that `dtype` has beyond the buffer's own."""
        return ir.ramp(self.native.offset(sizes(begin)), 1, ir.const(0, dtype).dtype.lanes // self.native.dtype.lanes)

    def vload(self, begin: Any, dtype: Any = None) -> PrimExpr:
        return PrimExpr(load(self.native, self._index(begin, dtype or self.dtype)))

    def vstore(self, begin: Any, value: Any) -> Store:
        stored = ir.cast(ir.as_expr(value, self.dtype), self.dtype)
        return Store(self.native, self._index(begin, stored.dtype), stored)

    def __getitem__(self, indices: Any) -> PrimExpr:
        return self.vload(indices)


def decl_buffer(
    shape: Any,
    dtype: Any = None,
    name: str = "buffer",
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: Any = None,
    span: object = None,
) -> Buffer:
    """Alignments come from the schedule, and memory has one axis, so those and separators change nothing."""
    if isinstance(data, Address):
        raise TVMError(f"buffer {name!r} can't share the data of {data.buffer.name!r}; index that buffer itself")
    broadcast = buffer_type == "auto_broadcast"
    buffer = Buffer(
        te.decl_buffer(sizes(shape), dtype or "float32", name, native(strides), native(elem_offset), scope, broadcast)
    )
    buffer.span = span
    return buffer
