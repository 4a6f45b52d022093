"""What compiled Relay runs on."""

from typing import Any as _Any

from tvm._graph import factory as executor_factory
from tvm._modules import alias, missing_attribute
from tvm.relay.backend import interpreter, te_compiler


class Executor:
    """The `executor` argument of `relay.build`."""

    def __init__(self, name: str, options: _Any = None) -> None:
        self.name, self.attrs = name, dict(options or {})


class Runtime(Executor):
    """The `runtime` argument of `relay.build`."""


alias(executor_factory, f"{__name__}.executor_factory")
alias(te_compiler, f"{__name__}.compile_engine")
__getattr__ = missing_attribute(__name__)
