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
