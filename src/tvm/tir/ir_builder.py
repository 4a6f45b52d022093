"""Statements written by hand, for `extern` and tensor intrinsics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tilewright import ir
from tilewright.ir.expr import Address, load
from tilewright.ir.stmt import Block
from tilewright.ops.rules import one_of
from tilewright.te.external import as_block
from tvm._views import View, native, sizes
from tvm.error import TVMError
from tvm.tir.expr import IterVar, PrimExpr

_LOOPS = {
    "serial": ir.Loop.SERIAL,
    "parallel": ir.Loop.PARALLEL,
    "vectorize": ir.Loop.VECTORIZED,
    "unroll": ir.Loop.UNROLLED,
}


def native_body(body: Any) -> Any:
    """Calls and statements, in whatever lists and tuples they came."""
    if isinstance(body, list | tuple):
        return type(body)(map(native_body, body))
    return native(body)


class BufferVar(View):
    """A buffer that can be assigned to, by an index for each axis or by one flat index."""

    forwarded = ("dtype",)

    def __init__(self, buffer: ir.Buffer, builder: ir.Builder) -> None:
        self.native, self._builder = buffer, builder

    def __getitem__(self, index: Any) -> PrimExpr:
        is_flat = not isinstance(index, tuple)
        return PrimExpr(load(self.native, ir.as_index(index)) if is_flat else self.native[native(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._builder.store(self[index].native, ir.cast(value, self.dtype))


class IRBuilder:
    def __init__(self) -> None:
        self._builder = ir.Builder()
        self._scopes = [contextlib.ExitStack()]
        """For each open block, the thread loops that last to its end."""

    def emit(self, stmt: Any) -> None:
        self._builder.emit(*as_block(native_body(stmt)))

    def get(self) -> Block:
        self._scopes[0].close()
        return self._builder.block()

    @contextlib.contextmanager
    def _inside(self, block: contextlib.AbstractContextManager[Any]) -> Iterator[Any]:
        with block as value, contextlib.ExitStack() as scope:
            self._scopes.append(scope)
            try:
                yield value
            finally:
                self._scopes.pop()

    @contextlib.contextmanager
    def for_range(
        self, begin: Any, end: Any, name: str = "i", dtype: str = "int32", kind: str = "serial", for_type: str = ""
    ) -> Iterator[PrimExpr]:
        one_of(for_type or kind, list(_LOOPS), "kind of loop")
        with self._inside(self._builder.loop(native(end - begin), name, _LOOPS[for_type or kind])) as count:
            yield PrimExpr(ir.cast(count + native(begin), dtype))

    def while_loop(self, condition: Any) -> contextlib.AbstractContextManager[None]:
        return self._inside(self._builder.while_(native(condition)))

    def if_scope(self, cond: Any) -> contextlib.AbstractContextManager[None]:
        return self._inside(self._builder.if_(native(cond)))

    def else_scope(self) -> contextlib.AbstractContextManager[None]:
        return self._inside(self._builder.else_())

    def new_scope(self) -> contextlib.AbstractContextManager[None]:
        return self._inside(contextlib.nullcontext())

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        """Launches `value` threads along a thread axis, around the rest of the block."""
        if attr_key != "thread_extent" or not (isinstance(node, IterVar) and node.thread_tag):
            raise TVMError(f"scope_attr takes only a thread axis with 'thread_extent', not {node} with {attr_key!r}")
        index = self._scopes[-1].enter_context(self._builder.threads(native(value), node.thread_tag))
        self._builder.emit(ir.stmt.Let(node.native, ir.cast(index, node.dtype)))

    def let(self, var_name: str, value: Any) -> PrimExpr:
        return PrimExpr(self._builder.let(native(value), var_name))

    def allocate(self, dtype: Any, shape: Any, name: str = "buf", scope: str | None = None) -> BufferVar:
        where = ir.Scope.SHARED if (scope or "").startswith("shared") else ir.Scope.LOCAL
        return BufferVar(self._builder.allocate(name, dtype, list(map(ir.as_dim, sizes(shape))), where), self._builder)

    def buffer_ptr(self, buf: Any) -> BufferVar:
        return BufferVar(buf.buffer if isinstance(buf, Address) else buf.native, self._builder)

    def likely(self, expr: Any) -> Any:
        return expr


create = IRBuilder
