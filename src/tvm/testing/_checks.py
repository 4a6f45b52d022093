"""Checks of expressions, and references to check against."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import tvm
from tilewright import ir
from tilewright.dtype import as_dtype
from tilewright.ir.traverse import substitute
from tvm import te
from tvm._views import plain
from tvm.error import InvalidValue
from tvm.tir import PrimExpr
from tvm.tir.arithmetic import operand, promoted


def assert_prim_expr_equal(lhs: Any, rhs: Any) -> None:
    a, b = promoted(lhs, rhs)
    if a is not b and not ir.prove(a.equal(b)):
        raise InvalidValue(f"{lhs} and {rhs} are not equal")


def check_bool_expr_is_true(bool_expr: PrimExpr, vranges: Mapping[PrimExpr, Any], cond: PrimExpr | None = None) -> None:
    """Tries every value of the variables in their ranges for which `cond` holds."""
    claim = operand(bool_expr) if cond is None else te.any(tvm.tir.Not(cond), bool_expr)

    def holds(*indices: PrimExpr) -> PrimExpr:
        pairs = zip(vranges.items(), indices, strict=True)
        return PrimExpr(substitute(claim.native, {x.native: (i + r.min).astype(x.dtype).native for (x, r), i in pairs}))

    table = te.compute([each.extent for each in vranges.values()], holds)
    verdicts = tvm.nd.empty(table.shape, "bool")
    tvm.build(te.create_schedule(table.op), [table], "llvm")(verdicts)
    for position in np.argwhere(~verdicts.numpy())[:1]:
        values = [f"{x} = {int(r.min) + int(i)}" for (x, r), i in zip(vranges.items(), position, strict=True)]
        raise AssertionError(f"{bool_expr} is false for {', '.join(values)}")


def get_dtype_range(dtype: str) -> tuple[float, float]:
    kind = as_dtype(dtype)
    return plain(tvm.tir.min_value(kind)), plain(tvm.tir.max_value(kind))


def generate_ref_data(
    mod: tvm.IRModule, input_data: Mapping[str, Any], params: Any = None, target: Any = "llvm"
) -> dict[str, np.ndarray]:
    """A Relay module's outputs, by name."""
    from tvm import relay
    from tvm.contrib.graph_executor import GraphModule

    executor = GraphModule(relay.build(mod, target=target, params=params)["default"](tvm.device(str(target))))
    executor.run(**input_data)
    count = executor.get_num_outputs()
    names = ["output"] if count == 1 else [f"output{number}" for number in range(count)]
    return {name: executor.get_output(number).numpy() for number, name in enumerate(names)}
