"""Symbols, and a function for each operator that makes one."""

from __future__ import annotations

import itertools
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nnvm._nodes import VARIABLE, Node, Output, as_text, in_order, parsed
from nnvm._operators import OPERATORS
from tvm._modules import missing_attribute
from tvm.error import InvalidValue, TVMError

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def _arithmetic(name: str, scalar_name: str | None = None, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Symbol):
            return _compose(f"broadcast_{name}", self, other)
        if isinstance(other, numbers.Real):
            return _compose(f"__{'r' * reflected}{scalar_name or name}_scalar__", self, scalar=other)
        return NotImplemented

    return method


class Symbol:
    """Some outputs of a graph of operators. It never changes."""

    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic to it

    def __init__(self, outputs: Iterable[Output]) -> None:
        self.outputs = tuple(outputs)

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", reflected=True)
    __lshift__, __rshift__ = _arithmetic("left_shift", "lshift"), _arithmetic("right_shift", "rshift")

    def __neg__(self) -> Symbol:
        return _compose("negative", self)

    def __call__(self) -> Symbol:
        """Lets a graph's `symbol` be a method as well as a property."""
        return self

    def __getitem__(self, index: int | str) -> Symbol:
        if isinstance(index, str):
            if index not in self.list_output_names():
                raise InvalidValue(f"the symbol has no output {index!r}; it has {self.list_output_names()}")
            index = self.list_output_names().index(index)
        return Symbol([self.outputs[index]])

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([output]) for output in self.outputs)

    def list_output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    def list_input_variables(self, option: str = "all") -> list[Symbol]:
        """The option "aux_state" gives only batch norms' statistics, and "read_only" all but those."""
        nodes = in_order(self.outputs)
        states = {x.node for node in nodes if node.op == "batch_norm" for x in node.inputs[3:]}
        wanted = {"all": (False, True), "read_only": (False,), "aux_state": (True,)}.get(option)
        if wanted is None:
            raise InvalidValue(f"the option must be 'all', 'read_only' or 'aux_state', not {option!r}")
        return [Symbol([Output(node)]) for node in nodes if node.op == VARIABLE and (node in states) in wanted]

    def list_input_names(self, option: str = "all") -> list[str]:
        return list(dict.fromkeys(variable.outputs[0].name for variable in self.list_input_variables(option)))

    def attr(self, key: str) -> str | None:
        node = self.outputs[0].node
        return {"name": node.name, "op_name": node.op}.get(key, node.attrs.get(key, node.attrs.get(f"__{key}__")))

    def list_attr(self) -> dict[str, str]:
        return dict(self.outputs[0].node.attrs)

    def get_internals(self) -> Symbol:
        return Symbol(Output(node, n) for node in in_order(self.outputs) for n in range(node.output_count))

    def get_children(self) -> Symbol | None:
        children = [x for node in dict.fromkeys(output.node for output in self.outputs) for x in node.inputs]
        return Symbol(children) if children else None

    def debug_str(self) -> str:
        lines = []
        for node in in_order(self.outputs):
            arguments = [*(x.name for x in node.inputs), *(f"{key}={text}" for key, text in node.attrs.items())]
            lines.append(f"{node.name} = {'Variable' if node.op == VARIABLE else node.op}({', '.join(arguments)})")
        return "\n".join([*lines, f"return {', '.join(self.list_output_names())}"])

    def __repr__(self) -> str:
        return f"<Symbol {', '.join(self.list_output_names())}>"


def Variable(name: str, init: Any = None, **attrs: Any) -> Symbol:
    """An input, perhaps with a `shape` and a `dtype`. `init` is an array that becomes one of the parameters."""
    if not isinstance(name, str) or isinstance(init, Symbol):
        raise InvalidValue("a variable takes a string for its name, and an array or None for `init`")
    hints = {f"__{key.strip('_')}__": as_text(value) for key, value in attrs.items() if value is not None}
    return Symbol([Output(Node(VARIABLE, name, hints, initial=init))])


def Group(symbols: Iterable[Symbol]) -> Symbol:
    members = list(symbols)
    if not all(isinstance(member, Symbol) for member in members):
        raise InvalidValue(f"a group is made of symbols, not {members}")
    return Symbol(output for member in members for output in member.outputs)


def _compose(op: str, /, *positional: Any, name: str | None = None, **named: Any) -> Symbol:
    """An input that is not given becomes a variable, named after the node."""
    name = name or f"{op}{next(_counters[op])}"
    given = {key: value for key, value in named.items() if isinstance(value, Symbol)}
    attrs = {key: as_text(value) for key, value in named.items() if key not in given and value is not None}
    if not all(isinstance(x, Symbol) and len(x.outputs) == 1 for x in (*positional, *given.values())):
        raise TVMError(f"{op} {name!r}: each input must be a symbol with one output, and each attribute have a keyword")
    inputs = list(positional)
    if not OPERATORS[op].is_variadic:
        slots = OPERATORS[op].input_names({key: parsed(key, text) for key, text in attrs.items()})
        if len(inputs) > len(slots) or not set(given) <= set(slots[len(inputs) :]):
            raise TVMError(f"{op} {name!r} takes one symbol for each of: {', '.join(slots) or 'nothing'}")
        inputs += [given.get(slot) or Variable(f"{name}_{slot}") for slot in slots[len(inputs) :]]
    elif given or not inputs:
        raise TVMError(f"{op} {name!r} takes one or more symbols, by position")
    node = Node(op, name, attrs, tuple(x.outputs[0] for x in inputs))
    return Symbol(Output(node, number) for number in range(node.output_count))


def _maker(op: str) -> Callable[..., Symbol]:
    def make(*inputs: Any, **named: Any) -> Symbol:
        return _compose(op, *inputs, **named)

    make.__name__ = make.__qualname__ = op
    make.__doc__ = OPERATORS[op].definition.__doc__
    return make


def __getattr__(name: str) -> Any:
    """The operators are found here, so that `sum`, `max` and the like still mean Python's own in this file."""
    return _maker(name) if name in OPERATORS else missing_attribute(__name__)(name)


def __dir__() -> list[str]:
    return __all__


__all__ = ["Group", "Symbol", "Variable"]
__all__ += OPERATORS
