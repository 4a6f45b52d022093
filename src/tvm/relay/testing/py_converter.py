"""In TVM, a second way to run Relay. Here it is the executor's."""

from __future__ import annotations

import ast

from tvm.ir import IRModule, save_json
from tvm.relay.build_module import create_executor
from tvm.relay.expr import Expr
from tvm.target import Target

OUTPUT_VAR_NAME = "_py_out"


def run_as_python(expr: Expr, mod: IRModule | None = None, target: Target | str = "llvm") -> object:
    """The value of an expression, or a Python function for a Relay function."""
    return create_executor("debug", mod=mod, target=target).evaluate(expr)


def to_python(expr: Expr, mod: IRModule | None = None, target: Target | str = "llvm") -> ast.Module:
    """A script that leaves `run_as_python`'s result in `OUTPUT_VAR_NAME`. It holds the program as JSON."""
    return ast.parse(
        "from tvm.ir import load_json\n"
        "from tvm.relay.testing import run_as_python\n"
        f"{OUTPUT_VAR_NAME} = run_as_python(*load_json({save_json([expr, mod])!r}), {str(target)!r})\n"
    )
