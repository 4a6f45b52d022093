"""Tilewright's importers, under their classic names. Each gives a module and its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.frontends.mxnet import import_symbol
from tilewright.frontends.oneflow import import_oneflow
from tilewright.graph import constant
from tilewright.graph.dependence import is_straight
from tvm._config import require_known
from tvm._modules import missing_attribute
from tvm._views import sizes
from tvm.error import TVMError, refuse_options
from tvm.ir import IRModule
from tvm.relay import ty
from tvm.relay._from_graph import module_of, module_of_one_call
from tvm.relay.frontend.change_datatype import ChangeDatatype as ChangeDatatype
from tvm.runtime.ndarray import NDArray


def _shapes(shape: Any) -> Any:
    if not isinstance(shape, Mapping):
        return shape
    return {name: [None if isinstance(n, ty.Any) else n for n in sizes(given)] for name, given in shape.items()}


def from_onnx(
    model: Any,
    shape: Any = None,
    dtype: Any = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
    convert_config: Any = None,
    export_node_renamed_model_path: str | None = None,
) -> tuple[IRModule, dict[str, NDArray]]:
    """`opset`, and the types in a dictionary `dtype`, must be the model's own. TVM too reads no single `dtype`."""
    from tilewright.frontends.onnx import import_onnx

    refuse_options("from_onnx", export_node_renamed_model_path=export_node_renamed_model_path)
    require_known(convert_config or {}, ["use_nt_batch_matmul"], "convert_config")
    own = [each.version for each in getattr(model, "opset_import", ()) if each.domain in ("", "ai.onnx")]
    if opset is not None and opset not in own:
        raise TVMError(f"opset={opset} is not the model's own; leave it out, or use onnx.version_converter")
    graph = import_onnx(model, _shapes(shape))
    for value in graph.inputs if isinstance(dtype, Mapping) else ():
        if dtype.get(value.name, value.dtype) != value.dtype:
            raise TVMError(f"the model's input {value.name!r} is {value.dtype}, not {dtype[value.name]}")
    if not is_straight(graph):
        import onnx

        loaded = model if isinstance(model, onnx.ModelProto) else onnx.load(os.fspath(model))
        return module_of_one_call(graph, loaded), {}
    return module_of(graph, freeze=freeze_params)


def from_mxnet(
    symbol: Any, shape: Any = None, dtype: Any = "float32", arg_params: Any = None, aux_params: Any = None
) -> tuple[IRModule, dict[str, NDArray]]:
    """Takes a Symbol, or a Gluon block whose inputs are the keys of `shape`."""
    arrays = {**(arg_params or {}), **(aux_params or {})}
    if hasattr(symbol, "collect_params"):
        symbol, arrays = _traced(symbol, list(shape or ["data"]))
    if not hasattr(symbol, "tojson"):
        raise TVMError(f"expected an MXNet Symbol or a Gluon HybridBlock, not a {type(symbol).__name__}")
    params = {
        name: constant(x.asnumpy() if hasattr(x, "asnumpy") else np.asarray(x), name=name) for name, x in arrays.items()
    }
    return module_of(import_symbol(symbol.tojson(), params, _shapes(shape), dtype))


def _traced(block: Any, inputs: list[str]) -> tuple[Any, dict[str, Any]]:
    import mxnet  # the block's own package, so it is there

    try:
        arrays = {name: parameter.data() for name, parameter in block.collect_params().items()}
    except RuntimeError as error:
        raise TVMError(f"the block's weights have no values yet; initialise it, and call it once ({error})") from None
    outputs = block(*map(mxnet.sym.var, inputs))
    return mxnet.sym.Group(list(outputs)) if isinstance(outputs, list | tuple) else outputs, arrays


def from_pytorch(
    script_module: Any,
    input_infos: Any,
    custom_convert_map: Any = None,
    default_dtype: str = "float32",
    use_parser_friendly_name: bool = False,
    keep_quantized_weight: bool = False,
    export_renamed_c_graph_path: Any = None,
    preserve_pytorch_scopes: bool = False,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Takes a traced module, and for each input `(name, shape)` or `(name, (shape, dtype))`."""
    from tilewright.frontends.pytorch.script import import_script

    refuse_options(
        "from_pytorch",
        use_parser_friendly_name=use_parser_friendly_name,
        export_renamed_c_graph_path=export_renamed_c_graph_path,
        preserve_pytorch_scopes=preserve_pytorch_scopes,
    )
    if custom_convert_map:
        raise TVMError("custom_convert_map is not supported; write the operator in terms of PyTorch's own")
    return module_of(import_script(script_module, input_infos, default_dtype))


def from_oneflow(graph: Any, model_dir_path: str | os.PathLike[str]) -> tuple[IRModule, dict[str, NDArray]]:
    """Takes an `nn.Graph` that has been compiled or called, and the folder with its module's saved `state_dict()`."""
    job = getattr(graph, "_graph_proto", None)
    if job is None:
        raise TVMError("expected a OneFlow nn.Graph that has been compiled or called")
    return module_of(import_oneflow(str(job), model_dir_path))


__getattr__ = missing_attribute(__name__)
