"""A part of the image that a group computes, restated as another operator so that it gets that one's family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.graph import Node, Value
from tilewright.graph.layout import channels_last
from tilewright.ir import Buffer, Builder, Expr, as_index
from tilewright.kernels.fused import Fused, Operand
from tilewright.ops import Operator


class Rearranged(Operand):
    """What some operators make of an operand. It is constant if that is."""

    def __init__(self, source: Operand, operators: Callable[[Any], Any]) -> None:
        result = source.through(operators)
        super().__init__(result.dtype, result.shape, result.__getitem__, operators(source.value))
        self.source, self.operators = source, operators


class Part(Fused):
    """Its launches are those of the `whole`, and `store` puts each result in its place there.

    A group has one choice to tune, so only one of its parts `is_tuned`.
    """

    def __init__(
        self,
        whole: Fused,
        op: Operator,
        operands: Sequence[Operand],
        attrs: Mapping[str, Any],
        store: Callable[[Builder, Sequence[Expr], Expr], None],
        is_tuned: bool = False,
    ) -> None:
        vars(self).update(vars(whole))
        self.anchor = Node(op, [x.value for x in operands], attrs)
        self.op, self.attrs, self.operands, self.shape = op, dict(attrs), list(operands), self.anchor.output.shape
        self.order = channels_last(len(self.shape))
        self._orders = [self.order]
        self.choose, self._store = whole.choose if is_tuned else lambda candidates: candidates[0], store

    def store(self, b: Builder, indices: Sequence[Any], value: Expr, result: int = 0) -> None:
        self._store(b, list(map(as_index, indices)), value)

    def prepared(self, operand: Operand, prepare: Callable[[Value], Value], name: str = "weights") -> Buffer:
        if not isinstance(operand, Rearranged):
            return super().prepared(operand, prepare, name)
        return self.prepared(operand.source, lambda value: prepare(operand.operators(value)), name)

    def bare_result(self) -> None:
        return None
