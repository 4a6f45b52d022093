"""Classic TVM's errors. `TVMError` is `tilewright.Error` itself, so either name catches both."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.errors import Error as TVMError

InternalError = TVMError


class InvalidValue(TVMError, ValueError):
    """For the mistakes that classic programs catch as ValueError."""


class OpError(TVMError):
    pass


class OpNotImplemented(OpError, NotImplementedError):
    pass


class OpAttributeRequired(OpError, AttributeError):
    pass


class OpAttributeInvalid(OpError, AttributeError):
    pass


class OpAttributeUnImplemented(OpError, NotImplementedError):
    pass


# These tell apart where in TVM an error arose. Ours are of one class, so a program that expects one must get that.
DiagnosticError = TVMError
RPCError = RPCSessionTimeoutError = TVMError

ERROR_TYPE: dict[str, type] = {}


def register_error(func_name: str | type | None = None, cls: type | None = None) -> type | Callable[[type], object]:
    """Notes a class in `ERROR_TYPE`. An error passes through a packed function as it is, noted or not."""
    if isinstance(func_name, type):
        return register_error(None, func_name)
    if cls is None:
        return functools.partial(register_error, func_name)
    ERROR_TYPE[func_name or cls.__name__] = cls
    return cls


def refuse_options(owner: str, **options: object) -> None:
    """For options that would have no effect here. Each may be given only as nothing, false or empty."""
    for name, value in options.items():
        if value:
            raise TVMError(f"{owner}'s {name} is left out of Tilewright's classic TVM API; call it without")
