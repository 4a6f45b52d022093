"""Runs Relay as a Python function, by compiling it for the types of what it is given."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.compiler.flow import compile_model
from tilewright.dtype import as_dtype
from tilewright.graph import graph_input
from tilewright.graph.dependence import is_straight
from tilewright.options import Options
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.executor import Executor as PlanExecutor
from tvm._graph.build import placement_for
from tvm._postproc import registered_callbacks
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay import ty
from tvm.relay._lower import Lowering, Purpose, as_graph, leaves
from tvm.relay._operator import refused
from tvm.relay.expr import Constant, Expr, Function, GlobalVar, Tuple, TupleWrapper, Var, as_function, bind, const
from tvm.runtime.container import ADT, tuple_object
from tvm.runtime.devices import Device, device
from tvm.runtime.ndarray import NDArray, array
from tvm.runtime.threads import requested_threads
from tvm.transform import PassContext

ConstructorValue = refused("algebraic data types are")
RefValue = refused("references are")
TupleValue = ADT

_PROGRAMS_KEPT = 64


@dataclass(frozen=True)
class _Program:
    executor: PlanExecutor
    names: tuple[str, ...]
    device: Device
    form: Any
    """The result's tuples, with None for each tensor."""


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
        program_for = functools.lru_cache(_PROGRAMS_KEPT)(functools.partial(self._compile, function))

        def call(*positional: Any, **named: Any) -> Any:
            given = _in_order(function.params, positional, named)
            args = tuple(_argument(x, param.type_annotation) for x, param in zip(given, function.params, strict=True))
            types = _each_leaf(lambda x: ty.TensorType(x.shape, x.dtype), args)
            program = program_for(types)
            outputs = program.executor.run(dict(zip(program.names, _flat(args), strict=True)), on_device=False)
            results = (array(output, program.device) for output in outputs)
            return _each_leaf(lambda _: next(results), program.form, tuple_object)

        return call

    def _compile(self, function: Function, types: Sequence[Any]) -> _Program:
        lowering, numbers = Lowering(self.mod.by_name, Purpose.EXECUTOR), itertools.count()
        args = _each_leaf(lambda kind: graph_input(f"input {next(numbers)}", kind.dtype, kind.dims), types)
        result = lowering.apply(function, args)
        placement = placement_for(self.target, None, lowering.placement, self._context.fallback_device)
        home = self.device or device(placement.fallback)
        if home.native.kind not in placement.targets:
            raise TVMError(f"the device {home} can't run code for the target {self.target}")
        threads = thread_count(requested_threads())
        graph = as_graph(args, result)
        # Between the pieces of a graph with statements, what looks like a weight may change at every run.
        options = Options(placement, threads, self._context.opt_level, late_weights=is_straight(graph))
        with registered_callbacks():
            plan = compile_model(graph, options)
        executor = PlanExecutor(plan, threads, [home.native])
        return _Program(executor, tuple(x.name for x in leaves(args)), home, _each_leaf(lambda _: None, result))


def _in_order(params: Sequence[Var], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    rest = [param.name_hint for param in params[len(positional) :]]
    problems = [f"{name!r} is missing" for name in rest if name not in named]
    problems += [f"{name!r} is not a parameter, or is given twice" for name in named if name not in rest]
    if problems or len(positional) > len(params):
        reason = "; ".join(problems[:3]) or f"{len(positional)} arguments were given"
        raise TVMError(f"the function has {len(params)} parameters, but {reason}")
    return [*positional, *(named[name] for name in rest)]


def _argument(value: Any, declared: ty.Type | None) -> Any:
    """An array, or a tuple of them. Python's numbers and NumPy's 64-bit ones take the declared type."""
    if isinstance(value, Tuple | tuple) or (isinstance(value, list) and isinstance(declared, ty.TupleType)):
        fields = value.fields if isinstance(value, Tuple) else value
        kinds = itertools.chain(getattr(declared, "fields", ()), itertools.repeat(None))
        return tuple(map(_argument, fields, kinds))
    value = value.data if isinstance(value, Constant) else value
    if isinstance(value, NDArray):
        return value.native
    data = np.asarray(value)
    if not isinstance(declared, ty.TensorType):
        return const(data).data.native
    narrows = data.dtype.name in ("int64", "float64") and as_dtype(data.dtype).is_float == declared.dtype.is_float
    return data.astype(declared.dtype.numpy) if narrows or isinstance(value, int) else data


def _each_leaf(function: Callable[[Any], Any], tree: Any, make: Callable[[Any], Any] = tuple) -> Any:
    return make([_each_leaf(function, field, make) for field in tree]) if isinstance(tree, tuple) else function(tree)


def _flat(tree: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(_flat, tree)) if isinstance(tree, tuple) else iter([tree])
