"""What the conversions share."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tvm.ir import IRModule
from tvm.relay._rewriting import with_types
from tvm.relay.expr import Call, Expr, Var, as_function, post_order
from tvm.relay.transform._sparse import SPARSE_PARTS, is_sparse
from tvm.runtime.ndarray import NDArray, array
from tvm.transform import Pass

Params: TypeAlias = MutableMapping[str, NDArray]


class SparseAnalysisResult(NamedTuple):
    weight_name: list[str]
    weight_shape: list[list[int]]


def applied(step: Pass, expr: Expr) -> Any:
    return step(IRModule.from_expr(expr))["main"]


def add_sparse_weights(
    expr: Expr,
    params: Params,
    threshold: float,
    is_convertible: Callable[[Expr], bool],
    blocks_of: Callable[[np.ndarray], list[np.ndarray]],
) -> SparseAnalysisResult:
    """A weight's parts take its place in `params`. It stays too if a call that can't be converted uses it."""
    parts = post_order(with_types(as_function(expr)).body)
    calls = {part: None for part in parts if isinstance(part, Call) and is_convertible(part)}
    kept = {child for part in parts if part not in calls for child in part.children} | {call.args[0] for call in calls}
    result = SparseAnalysisResult([], [])
    for weight in dict.fromkeys(call.args[1] for call in calls):
        if not (isinstance(weight, Var) and weight.name_hint in params):
            continue
        name = weight.name_hint
        if is_sparse(values := np.asarray(params[name]), threshold):
            arrays = blocks_of(values)
            params.update((f"{name}.{part}", array(each)) for part, each in zip(SPARSE_PARTS, arrays, strict=True))
            result.weight_name.append(name)
            result.weight_shape.append([size for each in arrays for size in each.shape])
            if weight not in kept:
                del params[name]
    return result
