"""Classic TVM's errors. `TVMError` is `tilewright.Error` itself, so either name catches both."""

from tilewright.errors import Error as TVMError

__all__ = ["InternalError", "OpError", "OpNotImplemented", "TVMError"]

InternalError = TVMError


class InvalidValue(TVMError, ValueError):
    """For the mistakes that classic programs catch as ValueError."""


class OpError(TVMError):
    pass


class OpNotImplemented(OpError, NotImplementedError):
    pass


def refuse_options(owner: str, **options: object) -> None:
    """For options that would have no effect here. Each may be given only as nothing, false or empty."""
    for name, value in options.items():
        if value:
            raise TVMError(f"{owner}'s {name} is left out of Tilewright's classic TVM API; call it without")
