"""Dense layers take their weights already transposed."""

from __future__ import annotations

import numpy as np

from tvm.relay.data_dep_optimization.utils import Params, applied
from tvm.relay.expr import Expr, Function, post_order
from tvm.relay.transform._sparse import SimplifyFCTranspose, transposed_weight
from tvm.runtime.ndarray import array


def search_fc_transpose(expr: Expr) -> list[str]:
    """The names of the variables in `dense(x, transpose(variable))`."""
    return list(dict.fromkeys(weight.name_hint for weight in map(transposed_weight, post_order(expr)) if weight))


def convert(func: Expr, params: Params) -> tuple[Function, Params]:
    names = [name for name in search_fc_transpose(func) if name in params]
    function = applied(SimplifyFCTranspose(names), func)
    for name in names:
        params[f"{name}.T"] = array(np.asarray(params[name]).T)
        if all(param.name_hint != name for param in function.params):
            del params[name]
    return function, params
