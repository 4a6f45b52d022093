"""Tilewright's importers, under their classic names. Each gives a module and its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.frontends.mxnet import import_symbol
from tilewright.frontends.oneflow import import_oneflow
from tilewright.graph import Graph, constant
from tilewright.graph.dependence import is_straight
from tvm._config import require_known
from tvm._modules import missing_attribute
from tvm._views import sizes
from tvm.error import TVMError, refuse_options
from tvm.ir import IRModule
from tvm.relay import op, ty
from tvm.relay._from_graph import module_of, module_of_one_call
from tvm.relay.expr import Function, Tuple, Var, bind
from tvm.relay.frontend.change_datatype import ChangeDatatype as ChangeDatatype
from tvm.runtime.ndarray import NDArray

if TYPE_CHECKING:
    from keras import Model as KerasModel
    from tensorflow.compat.v1 import GraphDef

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def _shapes(shape: Any) -> Any:
    if not isinstance(shape, Mapping):
        return shape
    return {name: [None if isinstance(n, ty.Any) else n for n in sizes(given)] for name, given in shape.items()}


def _require_types(graph: Graph, dtypes: Mapping[str, str]) -> None:
    for value in graph.inputs:
        if dtypes.get(value.name, value.dtype) != value.dtype:
            raise TVMError(f"the model's input {value.name!r} is {value.dtype}, not {dtypes[value.name]}")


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
    _require_types(graph, dtype if isinstance(dtype, Mapping) else {})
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


def from_tflite(
    model: object,
    shape_dict: Mapping[str, Sequence[int]] | None = None,
    dtype_dict: Mapping[str, str] | None = None,
    op_converter: object = None,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Takes a `Model` of the package `tflite`, or else a file's path or its bytes."""
    from tilewright.frontends import tflite

    refuse_options("from_tflite", op_converter=op_converter)
    source = model._tab.Bytes if hasattr(model, "_tab") else model
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise TVMError(f"expected a tflite.Model, or the path or the bytes of one, not a {type(model).__name__}")
    file = tflite.read_model(source if isinstance(source, str | os.PathLike) else bytes(source))
    # As in TVM, an input has the shape that it was converted with, even where the file leaves a size open.
    shapes = {x.name: x.shape for x in file.subgraphs[0].inputs} | _shapes(shape_dict or {})
    graph = tflite.import_file(file, shapes, plain=True)
    _require_types(graph, dtype_dict or {})
    return module_of(graph)


def _renamed(graph: Graph, names: Sequence[str], channels_first: bool) -> tuple[IRModule, dict[str, NDArray]]:
    """With these names for its inputs. With `channels_first`, the images that it takes and gives are transposed."""
    module, params = module_of(graph)
    main, variables, replacements = module["main"], [], {}
    for name, x, old in zip(names, graph.inputs, main.params, strict=False):
        moves = channels_first and x.ndim == 4
        variables.append(Var(name, ty.TensorType([x.shape[n] for n in _TO_NCHW] if moves else x.shape, x.dtype)))
        replacements[old] = op.transpose(variables[-1], _TO_NHWC) if moves else variables[-1]
    body = bind(main.body, replacements)
    results = [
        op.transpose(result, _TO_NCHW) if channels_first and y.ndim == 4 else result
        for y, result in zip(graph.outputs, body.fields if len(graph.outputs) > 1 else [body], strict=True)
    ]
    function = Function([*variables, *main.params[len(names) :]], Tuple(results) if len(results) > 1 else results[0])
    return IRModule.from_expr(function), params


def from_keras(
    model: KerasModel, shape: Mapping[str, Sequence[int]] | None = None, layout: str = "NCHW"
) -> tuple[IRModule, dict[str, NDArray]]:
    """`layout` is that of the images in `shape`, and of those that the result takes and gives."""
    from tvm.relay.frontend._exporters import Input, import_keras

    if layout not in ("NCHW", "NHWC", "NWC", "NDHWC"):
        raise TVMError(f"the layout must be NCHW, NHWC, NWC or NDHWC, not {layout!r}")
    if not hasattr(model, "layers") or not getattr(model, "inputs", None):
        raise TVMError(f"expected a Keras model that has been built on inputs, not this {type(model).__name__}")
    given, names = _shapes(shape or {}), getattr(model, "input_names", None) or [x.name for x in model.inputs]
    if len(names) == len(given) == 1:  # each version of Keras has its own name for an input
        names = list(given)
    require_known(given, names, "shape")
    is_first_already = any(getattr(layer, "data_format", "") == "channels_first" for layer in model._flatten_layers())
    transposes, inputs = layout == "NCHW" and not is_first_already, []
    for name, x in zip(names, model.inputs, strict=True):
        own = given.get(name, [x.shape[0] or 1, *x.shape[1:]])
        own = [own[n] for n in _TO_NHWC] if name in given and transposes and len(own) == 4 else own
        inputs.append(Input(name, own, getattr(x.dtype, "name", x.dtype)))
    return _renamed(import_keras(model, inputs), names, transposes)


def from_tensorflow(
    graph: GraphDef,
    layout: str | None = "NHWC",
    shape: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    convert_config: Mapping[str, bool] | None = None,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Takes a frozen GraphDef, whose last node is the default output. As in TVM, `layout` changes no input's."""
    from tvm.relay.frontend._exporters import import_graph_def

    require_known(convert_config or {}, ["use_dense", "use_nt_batch_matmul"], "convert_config")
    if not getattr(graph, "node", None):
        raise TVMError(f"expected a GraphDef with nodes, not this {type(graph).__name__}")
    imported, inputs = import_graph_def(graph, _shapes(shape or {}), outputs or [graph.node[-1].name])
    return _renamed(imported, [x.name for x in inputs], channels_first=False)


__getattr__ = missing_attribute(__name__)
