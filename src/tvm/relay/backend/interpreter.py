"""Runs Relay as a Python function, by compiling it for the types of what it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm._vm.program import LoadedProgram, Signature
from tvm._vm.values import Form, Tensors, as_tensors, each_leaf, flat
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay import ty
from tvm.relay.backend._compile import compile_function
from tvm.relay.expr import Constant, Expr, Function, GlobalVar, Tuple, TupleWrapper, Var, as_function, bind, const
from tvm.relay.transform import before_build
from tvm.runtime.container import ADT
from tvm.runtime.devices import Device, device
from tvm.transform import PassContext

TupleValue = ADT

_PROGRAMS_KEPT = 64


class Executor:
    def __init__(self, mod: IRModule, device: Device | None, target: Any) -> None:
        self.mod, self.device, self.target = mod, device, target
        self._context = PassContext.current()

    def evaluate(self, expr: Any = None, binds: Mapping[Var, Any] | None = None) -> Any:
        """A Python function for a Relay function, "main" by default, and the value of any other expression."""
        expr = expr.astuple() if isinstance(expr, TupleWrapper) else expr
        if expr is None or isinstance(expr, GlobalVar):
            expr = self.mod[expr or "main"]
        if binds:
            expr = bind(expr, {var: x if isinstance(x, Expr) else const(x) for var, x in binds.items()})
        function = as_function(expr)
        if function is not expr and function.params:
            raise TVMError(f"can't evaluate an expression with the free variable {function.params[0].name_hint!r}")
        call = self._callable(function)
        return call if function is expr else call()

    def _callable(self, function: Function) -> Callable[..., Any]:
        names = self.mod.by_name
        name = next((name for name in names if names[name] is function), "_".join(["evaluated", *names]))
        mod = before_build(self.mod.with_functions({**names, name: function}), self.target)
        program_for = functools.lru_cache(_PROGRAMS_KEPT)(functools.partial(self._compile, mod, mod[name]))

        def call(*positional: Any, **named: Any) -> Any:
            args = tuple(map(_argument, _in_order(function.params, positional, named), function.params))
            types = each_leaf(lambda x: ty.TensorType(x.shape, x.dtype), args, ty.TupleType)
            program, signature = program_for(types.fields)
            return signature.grouped(program.run(flat(args)))

        return call

    def _compile(self, mod: IRModule, function: Function, types: Sequence[ty.Type]) -> tuple[LoadedProgram, Signature]:
        compiled = compile_function(mod, function, types, self._context, self.target)
        home = self.device or device(compiled.placement.fallback)
        if home.native.kind not in compiled.placement.targets:
            raise TVMError(f"the device {home} can't run code for the target {self.target}")
        return LoadedProgram(compiled.plan, [home]), compiled.signature


Interpreter = Executor


def _in_order(params: Sequence[Var], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    rest = [param.name_hint for param in params[len(positional) :]]
    problems = [f"{name!r} is missing" for name in rest if name not in named]
    problems += [f"{name!r} is not a parameter, or is given twice" for name in named if name not in rest]
    if problems or len(positional) > len(params):
        reason = "; ".join(problems[:3]) or f"{len(positional)} arguments were given"
        raise TVMError(f"the function has {len(params)} parameters, but {reason}")
    return [*positional, *(named[name] for name in rest)]


def _argument(value: object, param: Var) -> Tensors:
    return as_tensors(_unwrapped(value), _form(param.type_annotation), param.name_hint)


def _unwrapped(value: object) -> object:
    if isinstance(value, Tuple | tuple):
        return tuple(map(_unwrapped, value.fields if isinstance(value, Tuple) else value))
    return value.data if isinstance(value, Constant) else value


def _form(declared: ty.Type | None) -> Form:
    if isinstance(declared, ty.TupleType):
        return tuple(map(_form, declared.fields))
    return declared.dtype if isinstance(declared, ty.TensorType) else None
