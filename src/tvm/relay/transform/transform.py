"""Passes over Relay modules.

Only those that change what a program looks like to its author rewrite Relay. Fusion, layouts and the like are decided
on Tilewright's graph in every build, so the passes that ask for them check types and leave the module as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from tilewright.graph import Value
from tvm._config import require_known
from tvm.error import InvalidValue, refuse_options
from tvm.ir import IRModule
from tvm.relay import op
from tvm.relay._infer import infer_function
from tvm.relay._lower import Lowering, leaves
from tvm.relay._operator import Op
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    Tuple,
    TupleGetItem,
    const,
    post_order,
    require_function,
    rewrite,
)
from tvm.transform import ModulePass, Pass, PassContext, PassInfo, Sequential, module_pass, pass_decorator  # noqa: F401

FunctionPass = Pass


def _over_functions(transform: Callable[..., Function], mod: IRModule, context: PassContext) -> IRModule:
    functions = {name: transform(require_function(f, repr(name)), mod, context) for name, f in mod.by_name.items()}
    return _typed(
        IRModule({name: require_function(f, "what a function pass returns") for name, f in functions.items()})
    )


function_pass = pass_decorator("transform_function", _over_functions)


def _typed(mod: IRModule) -> IRModule:
    return IRModule({name: infer_function(function, mod.by_name) for name, function in mod.by_name.items()})


def _rewriting(name: str, level: int, change: Callable[[Function], Function]) -> Pass:
    return function_pass(lambda function, *_: change(function), level, name)


def _left_to_the_build(name: str, level: int, *options: str) -> Callable[..., Pass]:
    """Its `options` only tune what TVM would have made."""

    def make(*positional: Any, **named: Any) -> Pass:
        if len(positional) > len(options):
            raise InvalidValue(f"{name} takes {len(options)} options at most, not {len(positional)}")
        require_known(named, options, name)
        return _rewriting(name, level, lambda function: function)

    return make


def _inline_lets(function: Function, wanted: Callable[[Expr], bool] = lambda _: True) -> Function:
    """Also drops the bindings that nothing uses. A variable's value comes before its uses in post-order."""
    values = {part.var: part.value for part in post_order(function) if isinstance(part, Let) and wanted(part.var)}
    new: dict[Expr, Expr] = {}

    def inlined(part: Any) -> Expr:
        while part in values:
            part = values[part]
        return new.get(part, part)

    def rule(old: Expr, copy: Any) -> Expr:
        parts = [inlined(child) for child in old.children]
        new[old] = parts[-1] if isinstance(old, Let) and old.var in values else old.with_children(parts)
        return new[old]

    return rewrite(function, rule)


def _drop_unused(function: Function) -> Function:
    def rule(old: Expr, new: Any) -> Expr:
        return new.body if isinstance(new, Let) and new.var not in post_order(new.body) else new

    return rewrite(function, rule)


def _inline_single_uses(function: Function) -> Function:
    mentions = Counter(child for part in post_order(function) for child in part.children)
    return _inline_lets(function, lambda var: mentions[var] == 2)  # its binding, and one use


def _literal(result: Any) -> Expr:
    return Constant(result) if isinstance(result, Value) else Tuple(map(_literal, result))


def _folded(call: Call) -> Expr:
    """A result that takes control flow to compute is not known before the run."""
    result = Lowering({}).apply(Function([], call), [])
    return _literal(result) if all(value.is_constant for value in leaves(result)) else call


def _is_literal(expr: Expr) -> bool:
    return isinstance(expr, Constant) or (isinstance(expr, Tuple) and all(map(_is_literal, expr.fields)))


def _fold(function: Function, fold_qnn: bool) -> Function:
    def rule(old: Expr, new: Expr) -> Expr:
        if isinstance(new, TupleGetItem) and isinstance(new.tuple_value, Tuple):
            return new.tuple_value[new.index]
        if isinstance(new, If) and isinstance(new.cond, Constant):
            return new.true_branch if new.cond.data.numpy() else new.false_branch
        if isinstance(new, Call) and isinstance(new.op, Op) and new.args and all(map(_is_literal, new.args)):
            is_kept = new.op.name.startswith("qnn.") and not fold_qnn
            return new if is_kept else _folded(new)
        return new

    return rewrite(_inline_lets(function), rule)


def _simplify_inference(function: Function) -> Function:
    def rule(old: Expr, new: Expr) -> Expr:
        call = new.tuple_value if isinstance(new, TupleGetItem) and new.index == 0 else None
        if not (isinstance(old, TupleGetItem) and isinstance(call, Call) and isinstance(call.op, Op)):
            return new
        if call.op.name == "nn.dropout":
            return call.args[0]
        return _scale_and_shift(call, old.checked_type) if call.op.name == "nn.batch_norm" else new

    return rewrite(function, rule)


def _scale_and_shift(norm: Call, kind: Any) -> Expr:
    (data, gamma, beta, mean, variance), attrs = norm.args, norm.attrs
    scale = op.divide(const(1, kind.dtype), op.sqrt(op.add(variance, const(attrs.epsilon, kind.dtype))))
    scale = op.multiply(scale, gamma) if attrs.scale else scale
    shift = op.multiply(op.negative(mean), scale)
    shift = op.add(shift, beta) if attrs.center else shift
    trailing = len(kind.dims) - 1 - attrs.axis % len(kind.dims)
    scale, shift = (op.expand_dims(x, axis=1, num_newaxis=trailing) if trailing else x for x in (scale, shift))
    return op.add(op.multiply(data, scale), shift)


def _share(function: Function, fskip: Callable[[Expr], bool] | None) -> Function:
    seen: dict[Hashable, Expr] = {}

    def rule(old: Expr, new: Expr) -> Expr:
        if isinstance(new, Call) and isinstance(new.op, Op):
            if fskip is not None and fskip(old):
                return new
            return seen.setdefault((*new.children, repr(dict(new.attrs))), new)
        if isinstance(new, Constant) and not new.value.shape:
            return seen.setdefault((new.value.dtype, new.data.numpy().tobytes()), new)
        return seen.setdefault((new.tuple_value, new.index), new) if isinstance(new, TupleGetItem) else new

    return rewrite(function, rule)


def SimplifyInference() -> Pass:
    """Removes dropouts, and writes batch norms as a product and a sum."""
    simplify = _rewriting("SimplifyInference", 0, _simplify_inference)
    return module_pass(lambda mod, _: simplify(_typed(mod)), 0, "SimplifyInference")


def RemoveUnusedFunctions(entry_functions: Any = None) -> Pass:
    def run(mod: IRModule, context: PassContext) -> IRModule:
        names = list(entry_functions or ["main"])
        for name in names:
            called = {part.name_hint for part in post_order(mod[name]) if isinstance(part, GlobalVar)}
            names += sorted(called - set(names))
        return IRModule({name: mod[name] for name in names})

    return module_pass(run, 1, "RemoveUnusedFunctions")


def FoldConstant(fold_qnn: bool = False) -> Pass:
    return _rewriting("FoldConstant", 2, lambda function: _fold(function, fold_qnn))


def DeadCodeElimination(inline_once: bool = False, ignore_impurity: bool = False) -> Pass:
    """Nothing is impure, since there are no references."""
    steps = _inline_single_uses if inline_once else lambda function: function
    return _rewriting("DeadCodeElimination", 1, lambda function: steps(_drop_unused(function)))


def EliminateCommonSubexpr(fskip: Callable[[Expr], bool] | None = None) -> Pass:
    """A call for which `fskip` holds is not shared. It is given calls with their types."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        return _over_functions(lambda function, *_: _share(function, fskip), _typed(mod) if fskip else mod, context)

    return module_pass(run, 3, "EliminateCommonSubexpr")


def ToGraphNormalForm() -> Pass:
    return _rewriting("ToGraphNormalForm", 1, _inline_lets)


InferType = _left_to_the_build("InferType", 0)
AlterOpLayout = _left_to_the_build("AlterOpLayout", 3)
BackwardFoldScaleAxis = _left_to_the_build("BackwardFoldScaleAxis", 3)
CanonicalizeCast = _left_to_the_build("CanonicalizeCast", 3)
CanonicalizeOps = _left_to_the_build("CanonicalizeOps", 3)
CombineParallelBatchMatmul = _left_to_the_build("CombineParallelBatchMatmul", 4, "min_num_branches")
CombineParallelConv2D = _left_to_the_build("CombineParallelConv2d", 4, "min_num_branches")
CombineParallelDense = _left_to_the_build("CombineParallelDense", 4, "min_num_branches", "to_batch")
ConvertLayout = _left_to_the_build("ConvertLayout", 3, "desired_layouts", "desired_layout")
DynamicToStatic = _left_to_the_build("DynamicToStatic", 2)
FastMath = _left_to_the_build("FastMath", 4)
FoldExplicitPadding = _left_to_the_build("FoldExplicitPadding", 0)
FoldScaleAxis = _left_to_the_build("FoldScaleAxis", 3)
ForwardFoldScaleAxis = _left_to_the_build("ForwardFoldScaleAxis", 3)
FuseOps = _left_to_the_build("FuseOps", 0, "fuse_opt_level")
Inline = _left_to_the_build("InlineGlobals", 1)
Legalize = _left_to_the_build("Legalize", 1, "legalize_map_attr_name")
SimplifyExpr = _left_to_the_build("SimplifyExpr", 0)


def build_config(
    opt_level: int = 2,
    fallback_device: Any = None,
    required_pass: Any = None,
    disabled_pass: Any = None,
    trace: Any = None,
) -> PassContext:
    refuse_options("build_config", trace=trace)
    if isinstance(fallback_device, list | tuple | set):  # from 0.8 on, the passes came second and third
        fallback_device, required_pass, disabled_pass = None, fallback_device, required_pass
    return PassContext(opt_level, required_pass, disabled_pass, fallback_device=fallback_device)
