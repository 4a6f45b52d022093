"""Layouts such as NCHW16c, where 16c is a block that has been split from C, and indices and shapes between two."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright import ir
from tilewright.ops.rearrange import layout_axes
from tvm._views import Object
from tvm.error import InvalidValue
from tvm.tir.arithmetic import PrimExpr, const, operand

_Numbers = Sequence[PrimExpr | int]


class Layout(Object):
    def __init__(self, name: str, dtype: str = "int32") -> None:
        self.name, self._dtype, self._blocks = name, dtype, layout_axes(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> str:
        return list(self)[index]

    def index_of(self, axis: str) -> int:
        return list(self).index(axis) if axis in self else -1

    def factor_of(self, axis: str) -> int:
        """The size of the axis's block, or -1."""
        return self._blocks.get(axis.lower(), -1)

    def _block(self, axis: str) -> PrimExpr:
        return const(abs(self.factor_of(axis)), self._dtype)

    def _by_axis(self, numbers: _Numbers) -> dict[str, PrimExpr]:
        if len(numbers) != len(self):
            raise InvalidValue(f"the layout {self.name} has {len(self)} axes, not {len(numbers)}")
        return dict(zip(self, map(operand, numbers), strict=True))

    def __repr__(self) -> str:
        return f"Layout({self.name})"


def _simple(value: PrimExpr) -> PrimExpr:
    return PrimExpr(ir.simplify(value.native))


def _index(index: _Numbers, old: Layout, new: Layout) -> list[PrimExpr]:
    given = old._by_axis(index)
    whole = {axis: given[axis] * old._block(axis) + given.get(axis.lower(), 0) for axis in old if axis.isupper()}
    return [_simple(whole[x] // new._block(x) if x.isupper() else whole[x.upper()] % new._block(x)) for x in new]


def _shape(shape: _Numbers, old: Layout, new: Layout) -> list[PrimExpr]:
    """A last block that is not full counts as one."""
    given = old._by_axis(shape)
    blocks = {x: (given[x] * old._block(x) + (new._block(x) - 1)) // new._block(x) for x in old if x.isupper()}
    return [_simple(blocks[x]) if x.isupper() else new._block(x) for x in new]


class BijectiveLayout(Object):
    def __init__(self, src_layout: Layout, dst_layout: Layout) -> None:
        self.src_layout, self.dst_layout = src_layout, dst_layout

    def forward_index(self, index: _Numbers) -> list[PrimExpr]:
        return _index(index, self.src_layout, self.dst_layout)

    def backward_index(self, index: _Numbers) -> list[PrimExpr]:
        return _index(index, self.dst_layout, self.src_layout)

    def forward_shape(self, shape: _Numbers) -> list[PrimExpr]:
        return _shape(shape, self.src_layout, self.dst_layout)

    def backward_shape(self, shape: _Numbers) -> list[PrimExpr]:
        return _shape(shape, self.dst_layout, self.src_layout)

    def __repr__(self) -> str:
        return f"BijectiveLayout({self.src_layout.name}->{self.dst_layout.name})"


def layout(layout_str: str, dtype: str = "int32") -> Layout:
    return Layout(layout_str, dtype)


def bijective_layout(src_layout: str | Layout, dst_layout: str | Layout) -> BijectiveLayout | None:
    """None if the two don't have the same axes."""
    old, new = (Layout(each) if isinstance(each, str) else each for each in (src_layout, dst_layout))
    return BijectiveLayout(old, new) if set(map(str.upper, old)) == set(map(str.upper, new)) else None
