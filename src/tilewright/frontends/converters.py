"""A framework's operators, each as a function that takes its inputs by position and its attributes by keyword."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.graph import Value
from tilewright.graph.nodes import name_nodes

Converter: TypeAlias = Callable[..., Any]
_NAMES_SHOWN = 3


def refuse_unsupported(nodes: Iterable[tuple[str, str]]) -> None:
    """Reports all of these nodes, each an operator and a name, at once."""
    unsupported: defaultdict[str, list[str]] = defaultdict(list)
    for operator, name in nodes:
        unsupported[operator].append(repr(name))
    lines = [
        f"  {operator}: {', '.join(names[:_NAMES_SHOWN])}"
        + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
        for operator, names in sorted(unsupported.items())
    ]
    if lines:
        raise Error("\n".join(["the model uses operators that are not supported, in these nodes:", *lines]))


class Converters(dict[str, Converter]):
    """An attribute that its converter has no parameter for is refused, unless it is known not to matter."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self._ignored = frozenset(ignored)

    def converts(self, *operators: str) -> Callable[[Converter], Converter]:
        def register(converter: Converter) -> Converter:
            self.update(dict.fromkeys(operators, converter))
            return converter

        return register

    def convert(self, operator: str, name: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> list[Value]:
        parameters = inspect.signature(self[operator]).parameters
        keywords = {key for key, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
        try:
            unknown = attrs.keys() - keywords - self._ignored
            if unknown:
                raise Error(f"the attribute {min(unknown)!r} is not supported")
            result = self[operator](*inputs, **{key: attrs[key] for key in keywords & attrs.keys()})
        except Error as error:
            raise Error(f"node {name!r} ({operator}): {error}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Error(f"node {name!r} ({operator}): its inputs or attributes don't fit it ({error})") from error
        results = [result] if isinstance(result, Value) else list(result)
        name_nodes(results, [name], kind=operator)
        return results
