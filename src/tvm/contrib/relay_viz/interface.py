"""What parsers and plotters have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from tvm.ir import TensorType
from tvm.relay._operator import Op
from tvm.relay.expr import Call, Constant, Expr, Function, GlobalVar, TupleGetItem, Var

UNKNOWN_TYPE = "unknown"


class VizNode:
    def __init__(self, node_id: str, node_type: str, node_detail: str) -> None:
        self.identity, self.type_name, self.detail = node_id, node_type, node_detail


class VizEdge:
    def __init__(self, start_node: str, end_node: str) -> None:
        self.start, self.end = start_node, end_node


Parsed = tuple[VizNode | None, list[VizEdge]]


class VizParser(abc.ABC):
    @abc.abstractmethod
    def get_node_edges(self, node: Expr, relay_param: Mapping[str, object], node_to_id: Mapping[Expr, str]) -> Parsed:
        """What to draw for an expression, if anything, and the edges into it."""


class VizGraph(abc.ABC):
    @abc.abstractmethod
    def node(self, viz_node: VizNode) -> None:
        """Nodes come after those that they use."""

    @abc.abstractmethod
    def edge(self, viz_edge: VizEdge) -> None: ...


class Plotter(abc.ABC):
    @abc.abstractmethod
    def create_graph(self, name: str) -> VizGraph: ...

    @abc.abstractmethod
    def render(self, filename: str | None) -> None: ...


class DefaultVizParser(VizParser):
    """A call's node names what it calls, so operators and global names have none."""

    def get_node_edges(self, node: Expr, relay_param: Mapping[str, object], node_to_id: Mapping[Expr, str]) -> Parsed:
        if isinstance(node, Op | GlobalVar):
            return None, []
        sources = [node.body] if isinstance(node, Function) else node.children
        edges = [VizEdge(node_to_id[x], node_to_id[node]) for x in sources if not isinstance(x, Op | GlobalVar)]
        return VizNode(node_to_id[node], *_described(node, relay_param)), edges


def _described(node: Expr, params: Mapping[str, object]) -> tuple[str, str]:
    match node:
        case Var():
            kind, lines = node.type_annotation, [f"name_hint: {node.name_hint}"]
            if isinstance(kind, TensorType):
                lines += [f"shape: {tuple(kind.dims)}", f"dtype: {kind.dtype}"]
            elif kind is not None:
                lines.append(f"type_annotation: {kind}")
            return "Var(Param)" if node.name_hint in params else "Var(Input)", "\n".join(lines)
        case Constant():
            return "Const", f"shape: {node.data.shape}, dtype: {node.data.dtype}"
        case Call() if isinstance(node.op, Op):
            return f"Call {node.op.name}", _lines(node.attrs)
        case Call() if isinstance(node.op, GlobalVar):
            return "Call GlobalVar", f"GlobalVar.name_hint: {node.op.name_hint}"
        case Function():
            return f"Func {node.attrs.get('Composite', '') if node.attrs else ''}", _lines(node.attrs)
        case TupleGetItem():
            return "TupleGetItem", f"idx: {node.index}"
    return type(node).__name__, ""


def _lines(attrs: Mapping[str, object] | None) -> str:
    return "\n".join(f"{name}: {value}" for name, value in (attrs or {}).items())
