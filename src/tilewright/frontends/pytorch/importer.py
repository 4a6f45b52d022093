"""Walks a functional FX graph of ATen operators, and builds ours."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tilewright.errors import Error
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.pytorch import (  # noqa: F401
    attention,
    backward,
    complex_pairs,
    custom,
    indexing,
    layers,
    maths,
    norms,
    ordering,
    products,
    random,
    recurrent,
    resizing,
    shaping,
    vision,
)
from tilewright.frontends.pytorch.assertions import ASSERTIONS, FLOW, assertions_in, checks_of, is_inferred
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted
from tilewright.frontends.pytorch.complex_pairs import Complex, PartResult, any_constant, as_pairs, involves_complex
from tilewright.frontends.pytorch.decomposing import rounding_once
from tilewright.frontends.pytorch.sizes import SYMBOLIC, Sizes, as_tensor, text_of
from tilewright.graph import Value, effects, flow
from tilewright.graph.dependence import name_items

_ITEM = torch.ops.aten._local_scalar_dense.default
_WITHOUT_CONVERTERS = (operator.getitem, _ITEM, *FLOW, *ASSERTIONS)


def converter_name(target: object) -> str | None:
    return custom.defined_name(target) or _built_in_name(target)


@functools.lru_cache(maxsize=4096)
def _built_in_name(target: Any) -> str | None:
    """An operator that PyTorch would write as others anyway is kept whole only by its overload's own name."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    if str(target) in CONVERTERS:
        return str(target)
    composite = torch._C._dispatch_has_kernel(target.name()) and target.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    family = str(target.overloadpacket)
    return family if family in CONVERTERS and not composite and not target._schema.is_mutable else None


def decompositions(table: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Those of PyTorch's decompositions that are of operators which have no converter."""
    return {target: rounding_once(target, rule) for target, rule in table if converter_name(target) is None}


def is_number(node: fx.Node) -> bool:
    """Whether it is arithmetic on sizes, whose meaning PyTorch has already written down."""
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)) and node.target is not _ITEM


def results_of(module: fx.GraphModule) -> list[Any]:
    (results,) = module.graph.output_node().args
    return list(results) if isinstance(results, tuple | list) else [results]


def needed(results: Iterable[Any]) -> list[fx.Node]:
    """In the graph's order, with all of its assertions."""
    stack = [node for node in results if isinstance(node, fx.Node)]
    stack += assertions_in(stack[0].graph) if stack else []
    found = set(stack)
    while stack:
        operands = [node for node in stack.pop().all_input_nodes if node not in found]
        found.update(operands)
        stack += operands
    return sorted(found)


def module_path(node: fx.Node) -> str:
    """The innermost module that a node came from, as `named_modules` spells it."""
    path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    path = re.sub(r"^L\['\w+'\]|\._modules(?=\[)", "", path)
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).strip(".")


class Importer:
    """`rename` turns the path of a module or a weight into the user's."""

    def __init__(self, sizes: Sizes, rename: Callable[[str], str] = str) -> None:
        self._sizes, self._rename = sizes, rename

    def check(self, results: Iterable[Any]) -> None:
        refuse_unsupported(self._unsupported(results))

    def _unsupported(self, results: Iterable[Any]) -> Iterator[tuple[str, str]]:
        for node in needed(results):
            if node.op == "get_attr" and isinstance(inner := _attribute(node), fx.GraphModule):
                yield from self._unsupported(results_of(inner))
            known = node.op != "call_function" or node.target in _WITHOUT_CONVERTERS or is_number(node)
            if not known and converter_name(node.target) is None:
                yield str(node.target).removesuffix(".default"), self._name(node)

    def _name(self, node: fx.Node) -> str:
        path = self._rename(module_path(node))
        return f"{path}/{node.name}" if path else node.name

    def convert(self, results: Sequence[Any], given: Mapping[fx.Node, Any]) -> list[Value]:
        """The results, which are nodes or numbers, from what the placeholders stand for. Complex ones come as pairs."""
        values = dict(given)
        firsts, calls = {node: node for node in given}, dict[Any, fx.Node]()
        checks: list[Value] = []
        earlier = set(_tensors_among(given.values()))
        for node in needed([*results, *given]):
            if node in given:
                continue
            if node.target in ASSERTIONS:
                values[node] = True
                checks += self._checks(node, values)
                continue
            # A call that is repeated, as each layer's of its mask or its positions, is made once.
            spelt = repr(fx.node.map_arg((node.args, node.kwargs), firsts.__getitem__))
            firsts[node] = calls.setdefault((node.target, spelt), node) if _is_repeatable(node) else node
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = (
                self.convert_call(node, arguments, keywords) if firsts[node] is node else values[firsts[node]]
            )
            self._learn_sizes(node, values[node])
            # A converter's own check holds even if only the shape of its result is wanted.
            made = _tensors_among([values[node]])
            checks += effects.checks_behind(made, earlier)
            earlier.update(made)
        checks = sorted(dict.fromkeys(checks), key=is_inferred)
        outputs = [_output(y, values) for y in results]
        flows = _tensors_among(value for node, value in values.items() if node.target in FLOW)
        checks += effects.unreached_checks(flows, [*checks, *outputs])
        return [effects.after(y, checks) for y in outputs]

    def _checks(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> list[Value]:
        checks = list(checks_of(node, values))
        name_items(checks, self._name(node), str(node.target))
        return checks

    def convert_call(self, node: fx.Node, arguments: Any, keywords: Any) -> Any:
        example = node.meta.get("val")
        if is_number(node):
            return self._sizes(text_of(example)) if isinstance(example, SYMBOLIC) else example
        if node.op == "get_attr":
            attribute = _attribute(node)
            return any_constant(attribute) if isinstance(attribute, torch.Tensor) else attribute
        if node.target is operator.getitem:
            results, index = arguments
            if index >= len(results):
                source: Any = node.args[0]
                raise Error(f"node {self._name(source)!r} ({source.target}): its result {index} is not supported")
            return results[index]
        if involves_complex(node):
            name = converter_name(node.target) or str(node.target)
            return complex_pairs.convert(name, self._name(node), arguments, keywords, PartResult(node, self._sizes))
        if node.target is _ITEM:
            return self._item(arguments[0], text_of(example) if isinstance(example, SYMBOLIC) else 0)
        if node.target in FLOW:
            return (self._branch if node.target is FLOW[0] else self._loop)(*arguments)
        if converter_name(node.target) is None:
            raise Error("it has no converter")
        attributes = {**keywords, "out": Result(node, self._sizes)}
        if custom.defined_name(node.target):
            results = custom.convert(Result(node, self._sizes), self._name(node), arguments, keywords)
        else:
            results = CONVERTERS.convert(str(converter_name(node.target)), self._name(node), arguments, attributes)
        return results if isinstance(example, tuple | list) else results[0]

    def _item(self, x: Value, text: int | str) -> Any:
        number = maths.item(x)
        for name in self._sizes.unbound(text):
            self._sizes.bind(name, number)
        return number

    def _learn_sizes(self, node: fx.Node, result: Any) -> None:
        """PyTorch has a new symbol for each size that comes from data."""
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return
        if example.ndim == result.ndim:
            for theirs, ours in zip(example.shape, result.shape, strict=True):
                self._sizes.bind(text_of(theirs), ours)
        elif any(user.op != "output" for user in node.users):
            # Older versions give an LSTM's last states an axis too many, and trace all that follows with it.
            found = f"{example.ndim} axes rather than {result.ndim}"
            raise Error(f"PyTorch {torch.__version__} has traced {self._name(node)!r} with {found}; use 2.13 or later")

    def _call(self, module: fx.GraphModule, operands: Sequence[Any]) -> list[Value]:
        given = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        # A branch that only checks gives nothing, but its checks need a result to hang off.
        return self.convert(results_of(module) or [True], given)

    def _branch(self, condition: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> Any:
        branches = (lambda: self._call(then, operands)), (lambda: self._call(otherwise, operands))
        return flow.branch(converted(condition, "bool"), *branches, [x for x in operands if isinstance(x, Value)])

    def _loop(self, test: fx.GraphModule, body: fx.GraphModule, state: Sequence[Any], others: Sequence[Any]) -> Any:
        if not all(isinstance(x, Value) for x in state):
            raise Error("a while_loop may carry only tensors")

        def turn(_: Value, held: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            results = self._call(body, [*held, *others])
            return self._call(test, [*results, *others])[0], results

        (starts,) = self._call(test, [*state, *others])
        return flow.loop(turn, state, None, starts, [x for x in others if isinstance(x, Value)])


def _output(result: Any, values: Mapping[fx.Node, Any]) -> Value:
    """Like an assertion, a branch or a loop that is wanted only for its checks just gives true."""
    if not isinstance(result, fx.Node):
        return as_tensor(result)
    if isinstance(values[result], Complex):
        return as_pairs(values[result])
    return as_tensor(True if result.target in FLOW else values[result])


def _tensors_among(things: Iterable[Any]) -> list[Value]:
    flat = (x for thing in things for x in (thing if isinstance(thing, tuple | list) else [thing]))
    return [x for x in flat if isinstance(x, Value)]


def _is_repeatable(node: fx.Node) -> bool:
    """Whether another call with the same arguments can stand for it. A branch or a loop may draw random numbers."""
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not draws and node.target not in (_ITEM, *FLOW)


def _attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)
