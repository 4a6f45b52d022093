"""Fragments: small matrices that the 32 threads of a warp hold together, for tensor cores.

These calls only say what happens to them. `kernels/nvidia/fragments.py` gives each thread its share for a target.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tilewright.dtype import VOID
from tilewright.errors import Error
from tilewright.ir import Expr, ExprLike, as_expr, as_index
from tilewright.ir.expr import Address, Call, Intrinsic, call
from tilewright.ir.stmt import Block
from tilewright.ir.traverse import block_nodes

WARP_SIZE = 32
SCOPES = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16), (16, 16, 8), (8, 8, 32))

Shape = tuple[int, int, int]
"""The m, n and k of the product that a fragment is for."""
Fragment = tuple[Expr, ExprLike]
"""An address in a buffer of fragments, and how many fragments further on this one is."""


class Action(enum.Enum):
    FILL = "fill_fragment"
    LOAD = "load_fragment"
    STORE = "store_fragment"
    MULTIPLY = "multiply_fragments"


@dataclass(frozen=True)
class FragmentCall(Intrinsic):
    """Its operands begin with an address and a number for each fragment."""

    lanewise: bool = False
    has_effects: bool = True
    shape: Shape | None = None
    column_major: bool = False

    @property
    def action(self) -> Action:
        return Action(self.name)


def fill(fragment: Fragment, shape: Shape, value: ExprLike) -> Expr:
    return call(FragmentCall(Action.FILL.value, shape=_checked(shape)), VOID, *_operands(fragment), as_expr(value))


def transfer(action: Action, fragment: Fragment, shape: Shape, matrix: Expr, stride: ExprLike, layout: str) -> Expr:
    """Loads or stores the matrix at an address. `stride` counts the elements from one row, or column, to the next."""
    if layout not in ("row_major", "col_major"):
        raise Error(f"a matrix's layout is 'row_major' or 'col_major', not {layout!r}")
    if not isinstance(matrix, Address):
        raise Error(f"a fragment is loaded from and stored to a buffer's access_ptr, not {matrix}")
    intrinsic = FragmentCall(action.value, shape=_checked(shape), column_major=layout == "col_major")
    return call(intrinsic, VOID, *_operands(fragment), matrix, as_index(stride))


def multiply(result: Fragment, left: Fragment, right: Fragment, sums: Fragment) -> Expr:
    """result = left @ right + sums"""
    operands = [operand for fragment in (result, left, right, sums) for operand in _operands(fragment)]
    return call(FragmentCall(Action.MULTIPLY.value), VOID, *operands)


def calls_in(block: Block) -> list[Call]:
    return [node for node in block_nodes(block) if isinstance(node, Call) and isinstance(node.intrinsic, FragmentCall)]


def _operands(fragment: Fragment) -> tuple[Expr, Expr]:
    data, number = fragment
    if not isinstance(data, Address):
        raise Error(f"a fragment is named by its buffer's data, not by {data}")
    return data, as_index(number)


def _checked(shape: Shape) -> Shape:
    if shape not in SHAPES:
        raise Error(f"tensor cores have no fragments for (m, n, k) = {shape}; they have {', '.join(map(str, SHAPES))}")
    return shape
