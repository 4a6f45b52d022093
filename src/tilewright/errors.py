"""The one base class of everything that Tilewright raises on purpose."""


class Error(RuntimeError):
    """A problem with a model, a program, an input or the machine, told in the user's terms."""
