"""Shows an imported graph as Relay, so that each importer is written once.

A node that has a plain classic spelling gets it. Any other is a call of `tilewright.<operator>`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright import ops
from tilewright.graph import Graph, Node, Value
from tilewright.graph.constants import constant_array
from tilewright.graph.dependence import require_straight, where_it_branches
from tilewright.graph.effects import draws, keys_of_first_run, random_keys
from tilewright.graph.nodes import producers
from tilewright.graph.statements import is_tensor, type_of
from tilewright.ir.shapes import is_static, same_size
from tvm.error import TVMError
from tvm.ir import IRModule, SourceName, Span
from tvm.relay import op
from tvm.relay._native import OnnxOp, native_op
from tvm.relay._operator import get
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, TupleGetItem, Var
from tvm.relay.ty import TensorType
from tvm.runtime.ndarray import NDArray, array
from tvm.topi.nn.pooling import empty_windows

if TYPE_CHECKING:
    import onnx


def module_of(graph: Graph, *, freeze: bool = False) -> tuple[IRModule, dict[str, NDArray]]:
    """Weights become parameters of "main", after the inputs, unless they are to be frozen as constants."""
    require_straight(graph, "unlike tilewright.compile, a model for Relay")
    keys = keys_of_first_run(graph)
    if len(keys) < len(random_keys(graph)):
        raise TVMError(
            "a model for Relay draws the same random numbers at every run, so it needs a seed for them; "
            "set one, make the numbers an input, or use tilewright.compile"
        )
    exprs: dict[Value, Expr] = {x: Var(x.name, TensorType(x.shape, x.dtype)) for x in graph.inputs}
    variables, weights = list(exprs.values()), {}
    exprs |= {key: Constant(words) for key, words in keys.items()}

    def expr_of(value: Value) -> Expr:
        if value not in exprs and (freeze or not value.name or value.name in weights):
            exprs[value] = Constant(value)
        elif value not in exprs:
            exprs[value] = Var(value.name, TensorType(value.shape, value.dtype))
            variables.append(exprs[value])
            weights[value.name] = array(constant_array(value))
        return exprs[value]

    for node in producers(graph.outputs):
        call = _call(node, [expr_of(x) for x in node.operands])
        call.span = Span(SourceName(node.origin[0]), 0, 0, 0, 0) if node.origin else None
        exprs.update((y, TupleGetItem(call, y.index) if node.definition.gives_tuple else call) for y in node.outputs)
    results = [expr_of(y) for y in graph.outputs]
    return IRModule.from_expr(Function(variables, results[0] if len(results) == 1 else Tuple(results))), weights  # type: ignore[arg-type]


def module_of_one_call(graph: Graph, model: onnx.ModelProto) -> IRModule:
    """For a graph with statements, which Relay's expressions can't all show. It came from `model`."""
    for label, value in (*((x.name, x) for x in graph.inputs), *zip(graph.output_names, graph.outputs, strict=True)):
        if not is_tensor(value):
            raise TVMError(f"a model for Relay takes and gives only tensors, but {label!r} is {type_of(value)}")
    if draws(graph):
        problem = f"a model for Relay can't have both random operators and control flow{where_it_branches(graph)}"
        raise TVMError(f"{problem}; use tilewright.compile")
    variables = [Var(x.name, TensorType(x.shape, x.dtype)) for x in graph.inputs]
    return IRModule.from_expr(Function(variables, OnnxOp(model, [x.name for x in graph.inputs]).call(variables)))


def _call(node: Node, args: list[Expr]) -> Call:
    one_type = all(x.dtype == node.output.dtype for x in node.operands)
    classic = _CLASSIC[node.op](node, *args) if one_type and node.op in _CLASSIC else None
    return classic or native_op(node.op, tuple(x is not None for x in node.inputs), tuple(node.attrs)).call(
        *args, **node.attrs
    )


def _sliding(name: str, node: Node, *args: Expr, size: str, **more: Any) -> Any:
    slides = node.attrs["window"]
    padding = (*(s.before for s in slides), *(s.after for s in slides))
    if not (1 <= len(slides) <= 3 and is_static(padding) and len({s.ceil for s in slides}) == 1):
        return None
    if not all(same_size(count, 0) for count in empty_windows(node.operands[0], slides)):
        return None  # the classic operator would give a longer result
    window: dict[str, Any] = {size: [s.size for s in slides], "strides": [s.stride for s in slides], "padding": padding}
    window |= {"dilation": [s.dilation for s in slides]} | ({"ceil_mode": True} if slides[0].ceil else {})
    return get(f"nn.{name}{len(slides)}d").call(*args, **window, **more)


def _conv(node: Node, x: Expr, w: Expr) -> Any:
    options = {"groups": node.attrs.get("groups", 1), "channels": node.output.shape[1]}
    return _sliding("conv", node, x, w, size="kernel_size", **options)


def _average_pool(node: Node, x: Expr) -> Any:
    return _sliding("avg_pool", node, x, size="pool_size", count_include_pad=node.attrs.get("count_padding", False))


def _by_name(name: str) -> Callable[..., Any]:
    return lambda node, *args: get(name).call(*args, **node.attrs)


_CLASSIC: dict[ops.Operator, Callable[..., Any]] = {
    **{getattr(ops, name): _by_name(name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{getattr(ops, name): _by_name(name) for name in ("erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")},
    **{getattr(ops, name): _by_name(f"nn.{name}") for name in ("relu", "softmax", "log_softmax")},
    ops.transpose: _by_name("transpose"),
    ops.conv: _conv,
    ops.max_pool: lambda node, x: _sliding("max_pool", node, x, size="pool_size"),
    ops.average_pool: _average_pool,
    ops.matmul: lambda node, a, b: op.nn.matmul(a, b),
    ops.reshape: lambda node, x: op.reshape(x, node.attrs["shape"], allowzero=True),
    ops.concatenate: lambda node, *parts: op.concatenate(parts, node.attrs["axis"]),
}
