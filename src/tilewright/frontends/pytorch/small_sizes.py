"""Makes a traced program right for the sizes 0 and 1, which PyTorch never traces an open size for.

Where the program asks something whose answer would differ at such a size, it is traced again with that size fixed. If
it then makes the same calls, the one graph serves. Otherwise the graph branches on the size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from tilewright import ir, ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.comparison import is_special_case
from tilewright.frontends.pytorch.questions import Question, implied_questions
from tilewright.frontends.pytorch.sizes import SYMBOLIC, as_tensor, sizes_of
from tilewright.graph import Graph, Symbol, Value, flow
from tilewright.graph.measuring import comes_from_data
from tilewright.ir import Expr
from tilewright.te.tensor import Requirement

_MOST_TRACES = 16
_Numbers: TypeAlias = Mapping[sympy.Symbol, sympy.Integer]


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    examples: Sequence[torch.Tensor]
    """PyTorch's stand-ins for the inputs."""
    questions: Sequence[Question] = ()
    sets_seed: bool = False
    """Whether it called `torch.manual_seed`, which leaves nothing in the program."""


@dataclass(frozen=True)
class _Case:
    """Some sizes fixed, in our terms and in PyTorch's, and shapes with which to trace that."""

    fixed: Mapping[Symbol, int]
    numbers: _Numbers
    shapes: Sequence[Sequence[int]]
    is_wanted: bool

    @property
    def condition(self) -> Expr:
        return ir.all_of(*(ir.equal(symbol, size) for symbol, size in self.fixed.items()))


@dataclass(frozen=True)
class Tracer:
    trace: Callable[[Sequence[Value], Sequence[Sequence[int]]], Trace]
    """For inputs, with examples of these shapes."""
    build: Callable[[Trace, Sequence[Value]], Graph]


def for_all_sizes(graph: Graph, trace: Trace, tracer: Tracer) -> Graph:
    """`graph` is what the trace has given."""
    return _Explorer(tracer).explore(trace, graph.inputs).applied(graph, tracer)


@dataclass
class _Findings:
    """What must be added to a trace's own graph."""

    trace: Trace
    inputs: Sequence[Value]
    requires: list[Requirement]
    branches: list[tuple[Expr, _Findings]]

    def applied(self, graph: Graph, tracer: Tracer) -> Graph:
        requires = list(self.requires)
        for condition, special in self.branches:
            try:
                other = special.applied(tracer.build(special.trace, special.inputs), tracer)
                graph = _either(condition, other, graph)
            except Error as error:
                requires.append(_refusal(condition, error))
        outputs = list(zip(graph.output_names, graph.outputs, strict=True))
        return Graph(graph.inputs, outputs, [*requires, *graph.requires]) if requires else graph


class _Explorer:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[tuple[Any, ...], Trace] = {}

    def explore(self, trace: Trace, inputs: Sequence[Value]) -> _Findings:
        findings = _Findings(trace, inputs, [], [])
        for case in _cases(trace, inputs):
            if not case.is_wanted:
                findings.requires.append(_refusal(case.condition, "it takes an element or a slice of an empty axis"))
                continue
            narrowed = [_narrowed(x, case.fixed) for x in inputs]
            try:
                special = self.explore(self._trace(narrowed, case.shapes), narrowed)
                if special.branches or not is_special_case(special.trace.program, trace.program, case.numbers):
                    findings.branches.append((case.condition, special))
                    continue
                guards = sizes_of(special.trace.examples, narrowed).requires
                findings.requires += _only_if(case.condition, [*special.requires, *guards])
            except Error as error:
                findings.requires.append(_refusal(case.condition, error))
        return findings

    def _trace(self, inputs: Sequence[Value], shapes: Sequence[Sequence[int]]) -> Trace:
        key = tuple(size if isinstance(size, int) else None for x in inputs for size in x.shape)
        if key not in self._traces:
            if len(self._traces) >= _MOST_TRACES:
                raise Error("it has too many such cases to trace; fix some sizes in `shapes`")
            self._traces[key] = self._tracer.trace(inputs, shapes)
        return self._traces[key]


def _refusal(condition: Expr, reason: Error | str) -> Requirement:
    message = f"the model treats a size of 0 or 1 apart, and can't be compiled for this one: {reason}"
    return Requirement(ir.logical_not(condition), message)


def _narrowed(x: Value, fixed: Mapping[Symbol, int]) -> Value:
    name = x.name
    for axis, size in enumerate(x.shape):
        if isinstance(size, Symbol) and size in fixed:
            x = ops.strided_view(x, axis=axis, start=0, size=fixed[size])
            x.name = name
    return x


def _either(condition: Expr, special: Graph, general: Graph) -> Graph:
    """The conditions of each hold only where it is taken."""
    if special.output_names != general.output_names:
        raise Error(f"its outputs are then {', '.join(special.output_names)}")
    outputs = flow.either_of(as_tensor(condition), special.outputs, general.outputs, general.inputs)
    requires = [*_only_if(condition, special.requires), *_only_if(ir.logical_not(condition), general.requires)]
    return Graph(general.inputs, list(zip(general.output_names, outputs, strict=True)), requires)


def _only_if(condition: Expr, requires: Iterable[Requirement]) -> list[Requirement]:
    given = [each for each in requires if not comes_from_data(each.condition)]
    return [Requirement(ir.logical_not(condition) | each.condition, each.message) for each in given]


def _formula(number: Any) -> Any:
    if isinstance(number, SYMBOLIC):
        return number.node.expr
    return sympy.Integer(number) if isinstance(number, int) else sympy.Float(number)


def _cases(trace: Trace, inputs: Sequence[Value]) -> list[_Case]:
    pairs: list[tuple[Any, Any]] = [
        pair
        for x, example in zip(inputs, trace.examples, strict=True)
        for pair in zip(x.shape, example.shape, strict=True)
    ]
    axes = [(ours, theirs) for ours, theirs in pairs if isinstance(ours, Symbol) and isinstance(theirs, torch.SymInt)]
    if not axes:
        return []
    environment: Any = axes[0][1].node.shape_env
    hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    # PyTorch has several symbols for one of ours if nothing has shown it that they are equal.
    twins: dict[Symbol, set[sympy.Symbol]] = {}
    for ours, theirs in axes:
        twins.setdefault(ours, set()).update([_formula(theirs)] if _formula(theirs).is_Symbol else [])
    asked = dict.fromkeys(
        question._replace(operands=tuple(map(_formula, question.operands)))
        for question in (*trace.questions, *implied_questions(trace.program.graph_module))
        if all(isinstance(x, torch.SymInt | torch.SymFloat | int | float) for x in question.operands)
    )
    answers = [(x, numbers) for x in asked for numbers in _other_answers(x, list(twins.values()), hints)]
    cases: dict[frozenset[Any], _Case] = {}
    for question, numbers in sorted(answers, key=lambda pair: pair[0].refuses_zero):
        sizes = {ours: _formula(theirs).xreplace(numbers) for ours, theirs in axes}
        fixed = {ours: int(size) for ours, size in sizes.items() if not size.free_symbols}
        shapes = [[int(_formula(size).xreplace({**hints, **numbers})) for size in x.shape] for x in trace.examples]
        is_refused_anyway = any(_value(guard, {**hints, **numbers}) is sympy.false for guard in guards)
        if not is_refused_anyway:
            is_wanted = not question.refuses_zero or all(numbers.values())
            cases.setdefault(frozenset(fixed.items()), _Case(fixed, numbers, shapes, is_wanted))
    return list(cases.values())


def _other_answers(question: Question, twins: Sequence[set[sympy.Symbol]], hints: _Numbers) -> list[_Numbers]:
    """The least sets of sizes of 0 and 1 for which the answer is not the one that was traced."""

    def answer(numbers: _Numbers) -> bool | None:
        values = [_value(x, {**hints, **numbers}) for x in question.operands]
        if None in values:
            return None
        return bool(question.relation(*(int(x) if x.is_Integer else float(x) for x in values)))

    symbols = set().union(*(x.free_symbols for x in question.operands))
    if not symbols <= hints.keys():  # PyTorch assumes nothing of a size that comes from data
        return []
    involved, traced = [each for each in twins if each & symbols], answer({})
    found: list[_Numbers] = []
    for count in range(1, len(involved) + 1):
        for chosen in itertools.combinations(involved, count):
            for sizes in itertools.product((1, 0), repeat=count):
                numbers = {x: sympy.Integer(size) for each, size in zip(chosen, sizes, strict=True) for x in each}
                if answer(numbers) != traced and not any(fewer.items() <= numbers.items() for fewer in found):
                    found.append(numbers)
    return found


def _value(formula: Any, numbers: _Numbers) -> Any:
    """None if it divides by zero."""
    try:
        return formula.xreplace(numbers)
    except ZeroDivisionError:
        return None
