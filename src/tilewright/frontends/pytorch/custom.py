"""Calls of the operators that a user has defined with `tw.te`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from tilewright.environment import current_operators
from tilewright.errors import Error
from tilewright.frontends.custom import apply_definition
from tilewright.frontends.pytorch.call import Result, element_type
from tilewright.graph import Value
from tilewright.graph.nodes import name_nodes
from tilewright.ir.shapes import format_shape, same_shape


def defined_name(target: object) -> str | None:
    """An overload's own name comes before its family's."""
    defined = current_operators.get()
    if not defined or not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return next((name for name in map(str, (target, target.overloadpacket)) if name in defined), None)


def convert(out: Result, name: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> list[Value]:
    """The definition gets every argument of the schema, with its default, as the operator's own function does."""
    target, operator = out.node.target, str(defined_name(out.node.target))
    assert isinstance(target, torch._ops.OpOverload)
    positional, named = list(arguments), {}
    for parameter in target._schema.arguments[len(arguments) :]:
        value = keywords.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    try:
        results = apply_definition(current_operators.get()[operator], positional, named)
        _require_as_declared(results, out)
    except Error as error:
        raise Error(f"node {name!r} ({operator}): {error}") from error.__cause__
    name_nodes(results, [name], kind=operator)
    return results


def _require_as_declared(results: Sequence[Value], out: Result) -> None:
    """PyTorch has traced the rest of the model with these types."""
    declared = out.node.meta["val"]
    examples = declared if isinstance(declared, tuple | list) else [declared]
    if len(results) != len(examples):
        raise Error(f"its definition gives {len(results)} tensors, but PyTorch expects {len(examples)}")
    for result, example in zip(results, examples, strict=True):
        dtype, shape = element_type(example.dtype), out.sizes(example.shape)
        if result.dtype is not dtype or not same_shape(result.shape, shape):
            found, wanted = f"{result.dtype}{format_shape(result.shape)}", f"{dtype}{format_shape(shape)}"
            raise Error(f"its definition gives {found}, but PyTorch expects {wanted}")
