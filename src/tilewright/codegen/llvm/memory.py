"""Loads and stores, each by the cheapest instructions that its index allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.codegen.llvm.writer import Value, Writer, index_vector, memory_type, overload, register_type
from tilewright.dtype import BOOL, INT64, UINT8, DType
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Binary, Broadcast, Const, Expr, Pack, Ramp, cast, constant_value


def _constant_offsets(index: Expr) -> tuple[Expr | None, list[int]] | None:
    """A vector index as a scalar base, if there is one, plus a constant for each lane."""
    if isinstance(index, Broadcast):
        return index.value, [0] * index.dtype.lanes
    if isinstance(index, Ramp) and isinstance(index.stride, Const):
        return index.base, [lane * index.stride.value for lane in range(index.dtype.lanes)]
    if isinstance(index, Pack) and all(isinstance(lane, Const) for lane in index.operands):
        return None, [constant_value(lane) for lane in index.operands]
    if isinstance(index, Binary) and index.op == "add" and isinstance(index.a, Broadcast):
        rest = _constant_offsets(index.b)
        if rest is not None:
            return (index.a.value if rest[0] is None else index.a.value + rest[0]), rest[1]
    return None


def _windows(offsets: Sequence[int], width: int) -> list[range]:
    """Few short ranges that cover the offsets. Each starts and ends at one, so that all of it may be read."""
    windows: list[range] = []
    for offset in sorted(set(offsets)):
        if windows and offset - windows[-1].start < width:
            windows[-1] = range(windows[-1].start, offset + 1)
        else:
            windows.append(range(offset, offset + 1))
    return windows


class Memory:
    def __init__(self, out: Writer, value: Callable[[Expr], Value]) -> None:
        self.out, self.value = out, value
        self.pointers: dict[Buffer, Value] = {}

    def address(self, buffer: Buffer, index: Expr | None) -> Value:
        if index is None:
            return self.pointers[buffer]
        # LLVM pads vector types to a power of two, and buffers don't.
        wide = cast(index, INT64) * buffer.dtype.lanes
        return self._advance(self.pointers[buffer], buffer.dtype, self.value(wide), register_type(wide.dtype))

    def _advance(self, pointer: Value, dtype: DType, count: Value, count_type: str = "i64") -> Value:
        if count == 0:
            return pointer
        return self.out.pure(f"getelementptr {memory_type(dtype.scalar)}, ptr {pointer}, {count_type} {count}")

    def load(self, buffer: Buffer, index: Expr, mask: Value | None) -> Value:
        """`mask` marks the lanes that may be touched. At least one may."""
        dtype = buffer.dtype.with_lanes(buffer.dtype.lanes * index.dtype.lanes)
        stored = UINT8.with_lanes(dtype.lanes) if dtype.is_bool else dtype
        loaded = self._load(buffer, index, stored, mask)
        return self.out.pure(f"icmp ne {memory_type(dtype)} {loaded}, zeroinitializer") if dtype.is_bool else loaded

    def _load(self, buffer: Buffer, index: Expr, dtype: DType, mask: Value | None) -> Value:
        if index.dtype.lanes == 1:
            return self._read(self.address(buffer, index), dtype)
        pattern = _constant_offsets(index)
        if pattern is not None and (mask is None or not any(pattern[1])):
            return self._shuffled(self.address(buffer, pattern[0]), pattern[1], dtype)
        vector, lanes = register_type(dtype), dtype.lanes
        active = (register_type(BOOL.with_lanes(lanes)), mask or "splat (i1 1)")
        tail = [("i32", dtype.scalar.bytes), active, (vector, "zeroinitializer")]
        if pattern is not None and pattern[1] == list(range(lanes)):
            start = ("ptr", self.address(buffer, pattern[0]))
            return self.out.call(f"llvm.masked.load.{overload(dtype)}.p0", vector, [start, *tail])
        places = (f"<{lanes} x ptr>", self.address(buffer, index))
        return self.out.call(f"llvm.masked.gather.{overload(dtype)}.v{lanes}p0", vector, [places, *tail])

    def _read(self, pointer: Value, dtype: DType) -> str:
        return self.out.effect(f"load {register_type(dtype)}, ptr {pointer}, align {dtype.scalar.bytes}")

    def _shuffled(self, base: Value, offsets: Sequence[int], dtype: DType) -> Value:
        """The elements at constant offsets from `base`, by a few contiguous loads and shuffles."""
        out, vector, lanes = self.out, register_type(dtype), dtype.lanes
        result: Value = "poison"
        for window in _windows(offsets, lanes):
            part = dtype.with_lanes(len(window))
            loaded = self._read(self._advance(base, dtype, window.start), part)
            picks = [offset - window.start if offset in window else None for offset in offsets]
            if len(window) == 1 and picks.count(0) == 1:
                result = out.pure(
                    f"insertelement {vector} {result}, {register_type(part)} {loaded}, i32 {picks.index(0)}"
                )
                continue
            if len(window) == 1:
                loaded = out.splat(loaded, dtype)
            elif picks != list(range(lanes)):
                source = register_type(part)
                loaded = out.pure(f"shufflevector {source} {loaded}, {source} poison, {index_vector(picks)}")
            if result != "poison":
                merge = index_vector([lane if pick is None else lanes + lane for lane, pick in enumerate(picks)])
                loaded = out.pure(f"shufflevector {vector} {result}, {vector} {loaded}, {merge}")
            result = loaded
        return result

    def store(self, buffer: Buffer, index: Expr, value: Value, dtype: DType) -> None:
        out, stored = self.out, memory_type(dtype)
        if dtype.is_bool:
            value = out.pure(f"zext {register_type(dtype)} {value} to {stored}")
        alignment = f"align {dtype.scalar.bytes}"
        pattern = (index, list(range(dtype.lanes))) if index.dtype.lanes == 1 else _constant_offsets(index)
        if pattern is not None and pattern[1] == list(range(dtype.lanes)):
            out.line(f"store {stored} {value}, ptr {self.address(buffer, pattern[0])}, {alignment}")
            return
        for lane in range(dtype.lanes):
            if pattern is not None:
                place = self._advance(self.address(buffer, pattern[0]), dtype, pattern[1][lane])
            elif isinstance(index, Ramp):
                place = self.address(buffer, index.base + index.stride * lane)
            else:
                place = out.pure(f"extractelement <{dtype.lanes} x ptr> {self.address(buffer, index)}, i32 {lane}")
            element = out.pure(f"extractelement {stored} {value}, i32 {lane}")
            out.line(f"store {memory_type(dtype.scalar)} {element}, ptr {place}, {alignment}")
