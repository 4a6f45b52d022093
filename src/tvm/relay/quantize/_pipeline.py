"""The steps of quantization, in their order."""

from __future__ import annotations

from collections.abc import Mapping

from tvm.ir import IRModule
from tvm.relay import transform
from tvm.relay.build_module import bind_params_by_name
from tvm.relay.expr import Expr
from tvm.relay.quantize._annotate import annotate, partition
from tvm.relay.quantize._calibrate import Dataset, calibrate
from tvm.relay.quantize._config import current_qconfig
from tvm.relay.quantize._conversions import partition_conversions
from tvm.relay.quantize._realize import realize
from tvm.transform import PassContext


def prerequisite_optimize(mod: IRModule | Expr, params: Mapping[str, object] | None = None) -> IRModule:
    """Makes the weights constants, and folds batch norms."""
    module = IRModule(mod.by_name) if isinstance(mod, IRModule) else IRModule.from_expr(mod)
    if params:
        module["main"] = bind_params_by_name(module["main"], params)
    for step in (transform.SimplifyInference, transform.FoldConstant, transform.FoldScaleAxis, transform.FoldConstant):
        module = step()(module)
    return module


def quantize(
    mod: IRModule | Expr, params: Mapping[str, object] | None = None, dataset: Dataset | None = None
) -> IRModule:
    """The module with its layers in integers, as the current `qconfig` has it."""
    config = current_qconfig()
    marked = annotate()(partition()(prerequisite_optimize(mod, params)))
    module = calibrate(dataset)(marked, PassContext.current())
    module = transform.FoldConstant()(module) if config.do_simulation else realize()(module)
    if config.partition_conversions == "disabled":
        return module
    dtypes = {config.dtype_input, config.dtype_weight, config.dtype_activation}
    return partition_conversions(module, dtypes, config.partition_conversions == "fully_integral")
