"""Functions that are specialised by the keys of the enclosing target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tvm._views import Object
from tvm.error import InvalidValue
from tvm.target._target import Target

_Function: TypeAlias = Callable[..., Any]


class GenericFunc(Object):
    def __init__(self, name: str = "") -> None:
        self.name = name
        self.default: _Function | None = None
        self.special: dict[str, _Function] = {}

    def set_default(self, func: _Function, allow_override: bool = False) -> None:
        if self.default and not allow_override:
            raise InvalidValue(f"{self.name} has a default already")
        self.default = func

    def register(self, func: _Function, key_list: str | Iterable[str], allow_override: bool = False) -> None:
        for key in [key_list] if isinstance(key_list, str) else key_list:
            if key in self.special and not allow_override:
                raise InvalidValue(f"{self.name} is registered for {key!r} already")
            self.special[key] = func

    def get_packed_func(self) -> _Function:
        target = Target.current()
        found = next(
            (self.special[key] for key in (target.keys if target else ()) if key in self.special), self.default
        )
        if found is None:
            raise InvalidValue(f"{self.name} has no function for the target {target}, and no default")
        return found

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.get_packed_func()(*args, **kwargs)


_named: dict[str, GenericFunc] = {}


def get_native_generic_func(name: str) -> GenericFunc:
    return _named.setdefault(name, GenericFunc(name))


def _dispatcher(generic: GenericFunc, overrides: bool, fdefault: _Function) -> Any:
    generic.set_default(fdefault, allow_override=True)

    @functools.wraps(fdefault)
    def dispatch(*args: object, **kwargs: object) -> Any:
        return generic(*args, **kwargs)

    def register(key: str | Iterable[str], func: _Function | None = None, override: bool = overrides) -> _Function:
        if func is None:
            return functools.partial(register, key, override=override)
        generic.register(func, key, override)
        return func

    vars(dispatch).update(register=register, fdefault=fdefault, dispatch_dict=generic.special)
    vars(dispatch).update(generic_func_node=generic, get_specific_func=generic.get_packed_func)
    return dispatch


def generic_func(fdefault: _Function) -> Any:
    """A function that `register(keys)` specialises for the targets with those keys."""
    return _dispatcher(GenericFunc(fdefault.__name__), False, fdefault)


def override_native_generic_func(func_name: str) -> Callable[[_Function], Any]:
    """As `generic_func`, for the function that `get_native_generic_func` gives by this name."""
    return functools.partial(_dispatcher, get_native_generic_func(func_name), True)
