"""Recursive procedures as one loop.

The loop carries registers: a program counter, and each procedure's parameters, result, and the results of its calls.
A tail call sets the parameters and the counter. Any other call first pushes the caller's registers on sequences. Its
return pops them and runs the caller from its start again, but past the calls whose results are there by now. Values
are pure, and computed only where they are needed, so that repeats only those that both sides of a call use.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilewright import ops
from tilewright.dtype import BOOL, INT32, INT64
from tilewright.graph.dependence import used_from
from tilewright.graph.effects import checked
from tilewright.graph.nodes import Value, constant
from tilewright.graph.statements import Opaque, Region, Statement, Type

DEEPEST = 100_000
"""How many calls may wait for their results at once."""
_RETURN = -1
"""The program counter once a result is ready. It also lies at the bottom of the stack."""


class Register:
    def __init__(self, kind: Type) -> None:
        self.kind = kind
        self.value = Opaque(kind)
        """What it holds at the start of an iteration."""


@dataclass(eq=False)
class Call:
    callee: Procedure
    arguments: Sequence[Value]
    results: Sequence[Register]


@dataclass(eq=False)
class Fork:
    """A branch that has calls in it. The `outputs` are its statement's, and `known` are the values before it."""

    condition: Value
    then: Block
    otherwise: Block
    outputs: Sequence[Value]
    known: set[Value]


Event: TypeAlias = Call | Fork


@dataclass(eq=False)
class Block:
    events: Sequence[Event] = ()
    results: Sequence[Value] = ()


@dataclass(eq=False)
class Procedure:
    """Its body may use the values of its `parent`'s, as a nested function does."""

    parent: Procedure | None
    parameters: Sequence[Register] = ()
    result_types: Sequence[Type] = ()
    body: Block = field(default_factory=Block)


def run(root: Procedure, arguments: Sequence[Value], outer: set[Value]) -> Sequence[Value]:
    """The results of a call. The `outer` values are computed once, before it."""
    return _Machine(root, outer).call(root, arguments)


_Writes: TypeAlias = dict[Register, Value]
"""What some registers hold next. The others keep their values."""


def _calls(events: Sequence[Event]) -> Iterator[Call]:
    for event in events:
        if isinstance(event, Call):
            yield event
        else:
            yield from _calls([*event.then.events, *event.otherwise.events])


def _tail_arms(fork: Fork, results: Sequence[Value]) -> list[Block] | None:
    """If the results need no work after the fork, its arms with those as their own."""
    if not all(y in fork.outputs or y in fork.known or y.is_constant for y in results):
        return None
    arms = [(arm, dict(zip(fork.outputs, arm.results, strict=True))) for arm in (fork.then, fork.otherwise)]
    return [Block(arm.events, [own.get(y, y) for y in results]) for arm, own in arms]


def _result_key(procedure: Procedure) -> tuple[object, ...]:
    return tuple((kind.dtype, kind.shape) for kind in procedure.result_types)


def _statement(kind: str, inputs: Sequence[Value], result: Type) -> Value:
    return Statement(kind, inputs, [result]).outputs[0]


def _empty(kind: Type) -> Value:
    """What a register holds until it is first written. Nothing computes with it."""
    if kind.sequence:
        return _statement("sequence", [], kind)
    return constant(np.zeros([0] * len(kind.shape or ()), kind.dtype.numpy))


class _Machine:
    def __init__(self, root: Procedure, outer: set[Value]) -> None:
        self._outer = outer
        self._counter, self._depth = Register(Type(INT32, ())), Register(Type(INT32, ()))
        self._has_called = Register(Type(BOOL, ()))
        """Whether a fork stopped at a call. It lasts for less than an iteration."""
        self._results: dict[tuple[object, ...], list[Register]] = {}
        """Procedures of one type share theirs, so that the result of a tail call is in place."""
        self._addresses: dict[Procedure | Call, int] = {}
        """A procedure's start, followed by the places after its calls."""
        self._frames: dict[Call, list[Register]] = {}
        """What each call saves, but for those in tail position."""
        self._procedures = [root]
        for procedure in self._procedures:
            self._add(procedure)
        saved = dict.fromkeys(register for frame in self._frames.values() for register in frame)
        self._stacks = {
            register: Register(replace(register.kind, sequence=True))
            for register in ([self._counter, *saved] if self._frames else [])
        }
        own = [register for procedure in self._procedures for register in procedure.parameters]
        own += [register for call in self._frames for register in call.results]
        own += [register for results in self._results.values() for register in results]
        self._registers = [self._counter, *own, *self._stacks.values(), *([self._depth] if self._frames else [])]
        self._known = outer | {register.value for register in self._registers}

    def _add(self, procedure: Procedure) -> None:
        self._addresses[procedure] = len(self._addresses)
        self._results.setdefault(_result_key(procedure), list(map(Register, procedure.result_types)))
        frame, tails = list(procedure.parameters), set(self._tail_calls(procedure, procedure.body))
        parent = procedure.parent
        while parent in self._addresses:
            frame += parent.parameters
            frame += [each for call in _calls(parent.body.events) if call in self._frames for each in call.results]
            parent = parent.parent
        for call in _calls(procedure.body.events):
            if call.callee not in self._procedures:
                self._procedures.append(call.callee)
            if call not in tails:
                self._addresses[call], self._frames[call] = len(self._addresses), list(frame)
                frame += call.results

    def _tail_calls(self, caller: Procedure, block: Block) -> Iterator[Call]:
        last = block.events[-1] if block.events else None
        if isinstance(last, Fork):
            for arm in _tail_arms(last, block.results) or ():
                yield from self._tail_calls(caller, arm)
        elif last:
            gives_its_results = [register.value for register in last.results] == list(block.results)
            if gives_its_results and _result_key(last.callee) == _result_key(caller):
                yield last

    def call(self, root: Procedure, arguments: Sequence[Value]) -> Sequence[Value]:
        first = {register: _empty(register.kind) for register in self._registers} | self._jump(root, arguments)
        writes = self._dispatch(self._procedures)
        if self._frames:
            stack = self._stacks[self._counter]
            first[stack] = _statement("sequence", [constant(_RETURN, INT32)], stack.kind)
            returns = ops.equal(self._counter.value, _RETURN)
            writes = self._choose(returns, self._return(), writes)
            is_done = ops.equal(ops.maximum(self._counter.value, writes[self._counter]), _RETURN)
        else:
            is_done = ops.equal(writes[self._counter], _RETURN)
        results = (ops.logical_not(is_done), *(writes.get(each, each.value) for each in self._registers))
        region = Region((Opaque(Type(INT64, ())), *(each.value for each in self._registers)), results)
        loop = Statement(
            "loop",
            [constant(2**63 - 1, INT64), constant(True), *first.values()],
            [register.kind for register in self._registers],
            regions=[region],
            captured=used_from(self._outer, results),
        )
        last = dict(zip(self._registers, loop.outputs, strict=True))
        return [last[register] for register in self._results[_result_key(root)]]

    def _choose(self, condition: Value, then: _Writes, otherwise: _Writes, known: set[Value] | None = None) -> _Writes:
        registers = list(then | otherwise)
        arms = [tuple(arm.get(each, each.value) for each in registers) for arm in (then, otherwise)]
        branch = Statement(
            "branch",
            [condition],
            [register.kind for register in registers],
            regions=[Region((), arm) for arm in arms],
            captured=used_from(self._known | (known or set()), [*arms[0], *arms[1]]),
        )
        return dict(zip(registers, branch.outputs, strict=True))

    def _is_before(self, place: Procedure | Call) -> Value:
        return ops.less(self._counter.value, self._addresses[place])

    def _dispatch(self, procedures: Sequence[Procedure]) -> _Writes:
        if len(procedures) == 1:
            return self._finish(procedures[0], procedures[0].body)
        low, high = procedures[: len(procedures) // 2], procedures[len(procedures) // 2 :]
        return self._choose(self._is_before(high[0]), self._dispatch(low), self._dispatch(high))

    def _finish(self, procedure: Procedure, block: Block) -> _Writes:
        """Goes on to the block's next call, or to the procedure's return."""
        events, last = list(block.events), block.events[-1] if block.events else None
        if isinstance(last, Fork) and (arms := _tail_arms(last, block.results)):
            then, otherwise = (self._finish(procedure, arm) for arm in arms)
            return self._after(events[:-1], self._choose(last.condition, then, otherwise, last.known))
        if isinstance(last, Call) and last not in self._frames:
            return self._after(events[:-1], self._jump(last.callee, last.arguments))
        results = dict(zip(self._results[_result_key(procedure)], block.results, strict=True))
        return self._after(events, {self._counter: constant(_RETURN, INT32), **results})

    def _after(self, events: Sequence[Event], rest: _Writes) -> _Writes:
        """The first of the events' calls that has no result yet, or if there is none, the rest."""
        for event in reversed(events):
            flag = {self._has_called: constant(True)} if self._has_called in rest else {}
            if isinstance(event, Call):
                rest = self._choose(self._is_before(event), self._push(event) | flag, rest)
            else:
                none = {self._has_called: constant(False)}
                then, otherwise = (self._after(arm.events, none) for arm in (event.then, event.otherwise))
                inner = self._choose(event.condition, then, otherwise, event.known)
                rest = self._choose(inner.pop(self._has_called), inner | flag, rest)
        return rest

    def _jump(self, callee: Procedure, arguments: Sequence[Value]) -> _Writes:
        start = constant(self._addresses[callee], INT32)
        return {self._counter: start, **dict(zip(callee.parameters, arguments, strict=True))}

    def _push(self, call: Call) -> _Writes:
        depth = ops.add(self._depth.value, 1)
        message = f"the recursion is more than {DEEPEST:,} calls deep; only a tail call may go deeper"
        writes = {self._depth: checked(depth, ops.less_equal(depth, DEEPEST), message)}
        saved = {self._counter: constant(self._addresses[call], INT32)}
        for register, value in (saved | {each: each.value for each in self._frames[call]}).items():
            stack = self._stacks[register]
            writes[stack] = _statement("insert", [stack.value, value], stack.kind)
        return writes | self._jump(call.callee, call.arguments)

    def _pop(self, registers: Sequence[Register]) -> _Writes:
        writes = {}
        for register in registers:
            stack = self._stacks[register]
            writes[register] = _statement("element", [stack.value], register.kind)
            writes[stack] = _statement("erase", [stack.value], stack.kind)
        return writes

    def _return(self) -> _Writes:
        popped = self._pop([self._counter])
        writes: _Writes = {}
        for call, frame in self._frames.items():
            results = (register.value for register in self._results[_result_key(call.callee)])
            resumed = self._pop(frame) | dict(zip(call.results, results, strict=True))
            writes = self._choose(ops.equal(popped[self._counter], self._addresses[call]), resumed, writes)
        return writes | popped | {self._depth: ops.subtract(self._depth.value, 1)}
