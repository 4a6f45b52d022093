"""How passes over Relay's functions are made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm.ir import IRModule
from tvm.relay._infer import infer_function
from tvm.relay._normal_forms import sequenced
from tvm.relay._rewriting import with_types
from tvm.relay.expr import Expr, Function, require_function
from tvm.relay.ty import Type
from tvm.transform import ModulePass, Pass, PassContext, PassInfo, Trace, make_pass
from tvm.transform import module_pass as module_pass


class FunctionPass(Pass):
    """`transform(function, module, context)` gives each new function. Types are inferred afterwards."""

    def __init__(self, transform: Callable[[Function, IRModule, PassContext], Function], info: PassInfo) -> None:
        def run(mod: IRModule, context: PassContext) -> IRModule:
            results = {
                name: require_function(transform(function, mod, context), "what a function pass returns")
                for name, function in list(mod.by_name.items())
                if is_open_to_passes(require_function(function, repr(name)))
            }
            return InferType()(mod.with_functions(mod.by_name | results))

        super().__init__(run, info)


def is_open_to_passes(function: Function) -> bool:
    return not any(function.attrs.get(key) for key in ("SkipOptimization", "Compiler", "Extern"))


def function_pass(
    pass_func: Any = None, opt_level: int | None = None, name: str | None = None, required: Sequence[str] | None = None
) -> Any:
    """Marks a function `(function, module, context)`, or a class with such a method `transform_function`."""
    if pass_func is None:
        return functools.partial(function_pass, opt_level=opt_level, name=name, required=required)
    info = PassInfo(opt_level or 0, name or pass_func.__name__, required)
    return make_pass(FunctionPass, "transform_function", pass_func, info)


def rewriting(name: str, level: int, change: Callable[[Function], Function], *required: str) -> Pass:
    """A pass whose `change` gets each function with its types, and with no effects in operands."""

    def transform(function: Function, mod: IRModule, context: PassContext) -> Function:
        return change(with_types(sequenced(function, mod), mod.by_name))

    return FunctionPass(transform, PassInfo(level, name, ["InferType", *required]))


def typed(mod: IRModule) -> IRModule:
    functions = {name: require_function(function, repr(name)) for name, function in mod.by_name.items()}
    # A function's own types stay true, but those that it has from other functions may not.
    infer = with_types if len(functions) == 1 else infer_function
    return mod.with_functions({name: infer(function, functions) for name, function in functions.items()})


def InferType() -> Pass:
    return ModulePass(lambda mod, _: typed(mod), PassInfo(0, "InferType"))


def InferTypeLocal(expr: Expr) -> Type:
    """The type of an expression, which then also has it as `checked_type`."""
    kind = with_types(expr).checked_type
    if not isinstance(expr, Function):  # a function with a type has one for each of its parts
        expr._checked_type_ = kind
    return kind


def build_config(
    opt_level: int = 2,
    required_pass: Iterable[str] | None = None,
    disabled_pass: Iterable[str] | None = None,
    trace: Trace | None = None,
    *,
    fallback_device: Any = None,
) -> PassContext:
    if required_pass is not None and not isinstance(required_pass, list | tuple | set):
        fallback_device, required_pass = required_pass, None  # which came second in 0.6
        required_pass, disabled_pass, trace = disabled_pass, trace, None  # type: ignore[assignment]
    return PassContext(opt_level, required_pass, disabled_pass, trace=trace, fallback_device=fallback_device)


def mangle_module_name(mod_name: str) -> str:
    return f"tvmgen_{mod_name}" if mod_name else "tvmgen"
