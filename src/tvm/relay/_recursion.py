"""Finds which calls are recursive, and lowers their functions to procedures of `tilewright.graph.recursion`.

A call is recursive if the same closure is being evaluated already, with the same functions and references among its
arguments and tensors of the same ranks. Any other call is written out in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tilewright.graph import Value, recursion
from tilewright.graph.statements import Opaque, Type, type_of
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._values import (
    Cell,
    Closure,
    Path,
    Result,
    Signal,
    Steps,
    Unshaped,
    Unsupported,
    settled,
    tensors,
    with_tensors,
)
from tvm.relay.expr import Function

if TYPE_CHECKING:
    from tvm.relay._lower import Lowering

_DEEPEST_IN_PLACE = 64


class Diverges(Signal):
    """A call's result has no type yet, since no way out of its recursion has been met."""


class _Restart(Signal):
    """The function must be lowered again: it has turned out to be recursive, or to change more references."""

    def __init__(self, entry: _Entry) -> None:
        self.entry = entry


@dataclass(eq=False)
class _Entry:
    """A function that is being evaluated. As a procedure, it also takes and gives the contents of `cells`."""

    closure: Closure
    args: Sequence[Result]
    store: dict[Cell, Result]
    procedure: recursion.Procedure | None = None
    cells: list[Cell] = field(default_factory=list)
    known: set[Value] = field(default_factory=set)
    """The values whose sizes its types may mention."""
    parameter_types: list[Type] = field(default_factory=list)
    result: Result = None
    """One that it may give, which shows its tuples."""
    is_open: bool = False
    """Whether it calls a procedure that it lies in, and so must share that one's loop."""
    is_settled: bool = True
    """Whether the types held all that the latest lowering met."""


def _form(result: Result) -> Hashable:
    """All that is fixed when a function is compiled."""
    if isinstance(result, tuple):
        return tuple(map(_form, result))
    if isinstance(result, Unshaped) and result.value is not None:
        return _form(result.value)
    return (result.dtype, result.ndim, Value) if isinstance(result, Value) else result


def _is_data(result: Result) -> bool:
    return all(map(_is_data, result)) if isinstance(result, tuple) else isinstance(result, Value)


def _loosened(kinds: Iterable[Type], results: Iterable[Result], declared: Iterable[ty.Type | None]) -> list[Type]:
    """With any size where `Any` is declared."""

    def dims(result: Result, kind: ty.Type | None) -> list[Sequence[object]]:
        if isinstance(result, tuple) and isinstance(kind, ty.TupleType):
            return [each for pair in zip(result, kind.fields, strict=False) for each in dims(*pair)]
        return [getattr(kind, "dims", ())] * len(list(tensors(result)))

    wanted = iter([each for pair in zip(results, declared, strict=False) for each in dims(*pair)])
    loose = []
    for kind in kinds:
        is_any = {axis for axis, size in enumerate(next(wanted, ())) if isinstance(size, ty.Any)}
        loose.append(replace(kind, shape=tuple(None if n in is_any else x for n, x in enumerate(kind.shape or ()))))
    return loose


class Calls:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._entered: defaultdict[Function, list[_Entry]] = defaultdict(list)
        self._procedures: list[_Entry] = []

    @property
    def is_in_procedure(self) -> bool:
        return bool(self._procedures)

    def enter(self, closure: Closure, args: Sequence[Result]) -> Steps:
        lowering, entered = self._lowering, self._entered[closure.function]
        for entry in entered:
            if entry.closure is closure and _form(tuple(entry.args)) == _form(tuple(args)):
                if entry.procedure is None:
                    raise _Restart(entry)
                return self._call(entry, args)
        if len(entered) >= _DEEPEST_IN_PLACE:
            raise Unsupported(
                "a recursion that passes on a new function, reference or type of tensor at each call is written out "
                f"when it is compiled, so constants must end it within {_DEEPEST_IN_PLACE} calls"
            )
        path, entry = lowering.path, _Entry(closure, args, lowering.path.store)
        event_count = len(path.events)
        entered.append(entry)
        try:
            try:
                return (yield from lowering.body(closure, args))
            except _Restart as restart:
                if restart.entry is not entry:
                    raise
            path.store = entry.store
            del path.events[event_count:]
            return (yield from self._recursive(entry))
        finally:
            entered.pop()

    def _recursive(self, entry: _Entry) -> Steps:
        lowering, path = self._lowering, self._lowering.path
        lowering.require_control_flow("recursion")
        entry.args = settled(tuple(entry.args))
        entry.procedure = recursion.Procedure(self._procedures[-1].procedure if self._procedures else None)
        entry.known = path.computed | set(tensors((entry.args, *path.store.values())))
        self._start_types(entry)
        self._procedures.append(entry)
        try:
            yield from self._settle(entry)
        finally:
            self._procedures.pop()
            lowering.path = path
        if entry.is_open:
            return self._call(entry, entry.args)
        if lowering.finds_only_types:
            return self._returned(entry, list(map(Opaque, entry.procedure.result_types)))
        return self._returned(entry, recursion.run(entry.procedure, self._arguments(entry, entry.args), path.computed))

    def _start_types(self, entry: _Entry) -> None:
        contents = tuple(entry.store[cell] for cell in entry.cells)
        if not _is_data(contents := settled(contents)):
            raise Unsupported("a recursive function can change only those references that hold tensors")
        entry.parameter_types = [type_of(x).outside(entry.known) for x in tensors((entry.args, contents))]
        entry.result = None

    def _settle(self, entry: _Entry) -> Steps:
        """Lowers the body until its types hold all that its calls pass and give."""
        declared, is_loose = [param.type_annotation for param in entry.closure.function.params], False
        while True:
            entry.is_settled = True
            try:
                yield from self._lower(entry)
            except _Restart as restart:
                if restart.entry is not entry:
                    raise
                self._start_types(entry)
            except Diverges:
                if not entry.is_settled:  # the first sizes may have hidden the way out
                    continue
                if entry.is_open:
                    raise
                self._assume_declared_result(entry)
            except TVMError as error:
                # A branch may fit only the sizes that later calls have.
                if is_loose or isinstance(error, Unsupported):
                    raise
                entry.parameter_types, is_loose = _loosened(entry.parameter_types, entry.args, declared), True
            else:
                if entry.is_settled:
                    return

    def _lower(self, entry: _Entry) -> Steps:
        lowering, procedure = self._lowering, entry.procedure
        assert procedure
        procedure.parameters = list(map(recursion.Register, entry.parameter_types))
        values = [register.value for register in procedure.parameters]
        args, contents = with_tensors((entry.args, settled(tuple(map(entry.store.get, entry.cells)))), iter(values))
        around = lowering.path
        path = lowering.path = Path(
            {*around.computed, *values}, entry.store | dict(zip(entry.cells, contents, strict=True))
        )
        try:
            result = settled((yield from lowering.body(entry.closure, args)))
            self._require_carried(entry)
            self._gives(entry, (result, self._contents(entry)))
            procedure.body = recursion.Block(path.events, list(tensors((result, self._contents(entry)))))
        finally:
            lowering.path = around

    def _gives(self, entry: _Entry, result: Result) -> None:
        assert entry.procedure
        if not _is_data(result):
            raise Unsupported(
                "a recursive function can give tensors and tuples of them, but not functions or references"
            )
        types = [type_of(y).outside(entry.known) for y in tensors(result)]
        if entry.result is None:
            entry.result, entry.procedure.result_types, entry.is_settled = result, types, False
        elif _form(result) != _form(entry.result):
            kinds = (self._lowering.type_of(each[0]) for each in (entry.result, result))
            raise TVMError("a recursive function gives both {} and {}".format(*kinds))
        else:
            entry.procedure.result_types = self._widened(entry, entry.procedure.result_types, types)

    def _assume_declared_result(self, entry: _Entry) -> None:
        declared = entry.closure.function.ret_type
        if declared is None or entry.result is not None:
            raise Unsupported("a recursive function never returns; give it a branch that does, or a result type")
        contents = settled(tuple(map(entry.store.get, entry.cells)))
        self._gives(entry, (settled(self._lowering.inputs("result", declared)), contents))

    def _widened(self, entry: _Entry, types: Sequence[Type], met: Iterable[Type]) -> list[Type]:
        joined = [kind.join(other) for kind, other in zip(types, met, strict=True)]
        entry.is_settled &= all(new is old for new, old in zip(joined, types, strict=True))
        return joined

    def _contents(self, entry: _Entry) -> Result:
        return settled(tuple(self._lowering.path.store[cell] for cell in entry.cells))

    def _arguments(self, entry: _Entry, args: Sequence[Result]) -> list[Value]:
        contents, first = self._contents(entry), tuple(map(entry.store.get, entry.cells))
        if _form(contents) != _form(first):
            raise Unsupported("a recursive function must leave each reference with the type that it had")
        return list(tensors((settled(tuple(args)), contents)))

    def _require_carried(self, entry: _Entry) -> None:
        store = self._lowering.path.store
        changed = [cell for cell, held in entry.store.items() if store[cell] is not held and cell not in entry.cells]
        if changed:
            entry.cells += changed
            raise _Restart(entry)

    def _call(self, entry: _Entry, args: Sequence[Result]) -> Result:
        assert entry.procedure
        if entry in self._procedures:
            for inner in self._procedures[self._procedures.index(entry) + 1 :]:
                self._open(inner, entry)
        self._require_carried(entry)
        arguments = self._arguments(entry, args)
        entry.parameter_types = self._widened(entry, entry.parameter_types, map(type_of, arguments))
        if entry.result is None:
            raise Diverges
        results = list(map(recursion.Register, entry.procedure.result_types))
        self._lowering.path.events.append(recursion.Call(entry.procedure, arguments, results))
        return self._returned(entry, [register.value for register in results])

    def _open(self, inner: _Entry, outer: _Entry) -> None:
        """Its registers will outlast the calls that it lies in, so their types can't depend on those."""
        assert inner.procedure
        inner.is_open = True
        if not inner.known <= outer.known:
            inner.known, inner.is_settled = outer.known, False
            inner.parameter_types = [kind.outside(outer.known) for kind in inner.parameter_types]
            inner.procedure.result_types = [kind.outside(outer.known) for kind in inner.procedure.result_types]

    def _returned(self, entry: _Entry, values: Sequence[Value]) -> Result:
        result, contents = with_tensors(entry.result, iter(values))
        path = self._lowering.path
        path.store = path.store | dict(zip(entry.cells, contents, strict=True))
        path.computed.update(values)
        return result
