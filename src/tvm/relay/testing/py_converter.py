"""In TVM, a second way to run Relay. Here it is the executor's."""

from __future__ import annotations

from tvm.ir import IRModule
from tvm.relay.build_module import create_executor
from tvm.relay.expr import Expr
from tvm.target import Target


def run_as_python(expr: Expr, mod: IRModule | None = None, target: Target | str = "llvm") -> object:
    """The value of an expression, or a Python function for a Relay function."""
    return create_executor("debug", mod=mod, target=target).evaluate(expr)
