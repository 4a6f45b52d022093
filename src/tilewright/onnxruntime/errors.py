"""ONNX Runtime's exceptions, each of which is also a `tilewright.Error`."""

from tilewright.errors import Error

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    pass


class EPFail(Error):
    """No provider that was asked for can run here."""


class InvalidArgument(Error):
    """A run failed for what it was given."""


class MissingInputs(InvalidArgument, ValueError):
    pass


class InvalidGraph(Error):
    """The model can't be compiled."""


class InvalidProtobuf(Error):
    pass


class NoSuchFile(Error):
    pass


class NotImplemented(Error):
    """A feature of ONNX Runtime that Tilewright lacks."""


class RuntimeException(Error):
    """Only for programs that name it among what they catch."""
