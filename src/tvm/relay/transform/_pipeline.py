"""The passes that a build runs on Relay, and those that it has no need of."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from tvm.ir import IRModule
from tvm.relay._normal_forms import order_dependent, sequenced
from tvm.relay._rewriting import is_call, users_of
from tvm.relay.expr import Function, RefWrite, post_order
from tvm.relay.transform._constants import FoldConstant
from tvm.relay.transform._fusion import FuseOps
from tvm.relay.transform._hooks import Legalize, legalizing
from tvm.relay.transform._layouts import AlterOpLayout
from tvm.relay.transform._passes import FunctionPass
from tvm.relay.transform._simplify import CanonicalizeOps, EliminateCommonSubexpr, SimplifyExpr, SimplifyInference
from tvm.relay.transform._weights import FoldScaleAxis
from tvm.target import Target
from tvm.transform import Pass, PassContext, PassInfo, Sequential

_HOOKS = ("FTVMQnnLegalize", "FTVMQnnCanonicalize", "FTVMLegalize", "FTVMAlterOpLayout")


def before_build(mod: IRModule, target: Any) -> IRModule:
    """What is compiled: the module after the program's own hooks.

    Instruments and a trace also see the rest of `optimized`. The compiler does that work again on its graph, so that
    watching a build doesn't change it.
    """
    context = PassContext.current()
    is_watched = bool(context.instruments or context.trace)
    parts = [part for function in mod.by_name.values() for part in post_order(function)]
    if any(isinstance(part, RefWrite) for part in parts):
        mod = mod.with_functions({name: _with_shared_effects_bound(f, mod) for name, f in mod.by_name.items()})
    if not is_watched and not any(part.op.has_attr(key) for part in parts if is_call(part) for key in _HOOKS):
        return mod
    mod = _after_hooks(mod, target)
    if is_watched:
        _optimisations()(mod)
    return mod


def _with_shared_effects_bound(function: Function, mod: IRModule) -> Function:
    """As in TVM, a read that an inner function shares with its surroundings happens before the function is made."""
    users = users_of(post_order(function))
    is_shared = any(len(users[part]) > 1 for part in order_dependent(function, mod))
    return sequenced(function, mod) if is_shared else function


def optimized(mod: IRModule, target: Any) -> IRModule:
    return _optimisations()(_after_hooks(mod, target))


def _after_hooks(mod: IRModule, target: Any) -> IRModule:
    """A hook may ask for the current target, which is the first of several."""
    if isinstance(target, Mapping) and "kind" not in target:
        target = list(target.values())
    first = target[0] if isinstance(target, list | tuple) and target else target
    quantised = [legalizing("QnnLegalize", _HOOKS[0]), legalizing("QnnCanonicalize", _HOOKS[1])]
    with Target(first) if first else contextlib.nullcontext():
        return Sequential([Sequential(quantised, name="qnn.Legalize"), Legalize(), AlterOpLayout()])(mod)


def _optimisations() -> Pass:
    folding = [FoldConstant(fold_qnn=True), FoldScaleAxis(), SimplifyExpr(), CanonicalizeOps(), FoldConstant(True)]
    return Sequential([SimplifyInference(), EliminateCommonSubexpr(), *folding, FuseOps()])


def _left_to_the_build(name: str, level: int) -> Pass:
    return FunctionPass(lambda function, *_: function, PassInfo(level, name))


def CanonicalizeCast() -> Pass:
    """Every build widens a value where it is read."""
    return _left_to_the_build("CanonicalizeCast", 3)


def ManifestLifetimes() -> Pass:
    """Every build plans when memory is free again."""
    return _left_to_the_build("ManifestLifetimes", 0)


def LazyGradientInit() -> Pass:
    """No build stores a tensor of zeros or ones that it can compute where it is read."""
    return _left_to_the_build("LazyGradientInit", 2)
