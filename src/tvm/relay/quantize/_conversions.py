"""Splits a quantized function into the conversion of its inputs, its core, and the conversion of its results."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._operator import Op
from tvm.relay.expr import Call, Constant, Expr, Function, GlobalVar, Tuple, TupleGetItem, Var, post_order, rewrite
from tvm.relay.transform import InferType, ToGraphNormalForm
from tvm.relay.ty import TensorType

_CONVERTING = ("add", "multiply", "right_shift", "clip", "round", "floor", "cast", "annotation.stop_fusion")


def partition_conversions(mod: IRModule, quantized_dtypes: Collection[str], ensure_fully_integral: bool) -> IRModule:
    """A module of `quantize_inputs`, `quantized_main`, `dequantize_outputs`, and a `main` that calls them in turn."""
    if list(mod.by_name) != ["main"]:
        raise TVMError("partition_conversions takes a module whose only function is 'main'")
    main = InferType()(ToGraphNormalForm()(mod))["main"]

    def is_quantized(expr: Expr) -> bool:
        return not isinstance(expr.checked_type, TensorType) or expr.checked_type.dtype in quantized_dtypes

    def converted(expr: Expr) -> Expr | None:
        """Its one operand that is not a constant, if it is a step of a conversion."""
        if not (isinstance(expr, Call) and isinstance(expr.op, Op) and expr.op.name in _CONVERTING):
            return None
        sources = [arg for arg in expr.args if not isinstance(arg, Constant)]
        return sources[0] if len(sources) == 1 else None

    result = main.body
    while not is_quantized(result) and (source := converted(result)) is not None:
        result = source
    early: set[Expr] = set(main.params)
    for part in post_order(result):
        if (source := converted(part)) is not None and source in early and not is_quantized(source):
            early.add(part)
    core = [part for part in post_order(result) if part not in early]
    entering = list(dict.fromkeys(x for x in (*(x for part in core for x in part.children), result) if x in early))
    wide = {
        part.op.name for part in core if isinstance(part, Call) and isinstance(part.op, Op) and not is_quantized(part)
    }
    if ensure_fully_integral and wide:
        raise TVMError(
            f"partition_conversions='fully_integral' can't be met: {', '.join(sorted(wide))} are computed in floats, "
            "as is all between the quantized layers; use 'enabled'"
        )

    def function(body: Expr, inputs: Mapping[Expr, str]) -> Function:
        params = {x: Var(name, x.checked_type) for x, name in inputs.items()}
        return Function(params.values(), rewrite(body, params.get))

    names = {x: x.name_hint if isinstance(x, Var) else f"x{n}" for n, x in enumerate(entering)}
    inputs = GlobalVar("quantize_inputs")(*main.params)
    outputs = GlobalVar("quantized_main")(*(TupleGetItem(inputs, n) for n in range(len(entering))))
    functions = {
        "quantize_inputs": function(Tuple(entering), {x: x.name_hint for x in main.params}),
        "quantized_main": function(result, names),
        "dequantize_outputs": function(main.body, {result: "input"}),
        "main": Function(main.params, GlobalVar("dequantize_outputs")(outputs)),
    }
    return InferType()(IRModule(functions))
