"""Reverse-mode differentiation. See docs/gradients.md."""

from __future__ import annotations

from tilewright.ops.rules import one_of
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._autodiff.inlining import inlined
from tvm.relay._autodiff.reverse import with_gradients
from tvm.relay.expr import Expr, Function, GlobalVar, require_function
from tvm.relay.transform._passes import InferType
from tvm.transform import Pass, PassContext, module_pass


def gradient(expr: Expr, mod: IRModule | None = None, mode: str = "higher_order") -> Function:
    """A function that gives the result of `expr`, and a tuple of the gradients of its sum at all the parameters.

    As in TVM, every field of a result that is a tuple counts in "first_order" mode, and otherwise only the first.
    """
    one_of(mode, ("first_order", "higher_order"), "mode")
    if isinstance(expr, GlobalVar):
        if mod is None:
            raise TVMError(f"the gradient needs the function {expr.name_hint!r}; give its module as `mod`")
        expr = mod[expr]
    function = require_function(expr, "what is differentiated")
    dataflow = inlined(function, {} if mod is None else mod.by_name)
    return with_gradients(dataflow, seeds_all_fields=mode == "first_order").with_attrs(function.attrs)


def FirstOrderGradient() -> Pass:
    """Replaces each function of a module with its `gradient`."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        functions = {name: gradient(function, mod, "first_order") for name, function in mod.by_name.items()}
        return InferType()(mod.with_functions(functions))

    return module_pass(run, 0, "FirstOrderGradient")
