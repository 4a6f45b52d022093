"""From a model's file to Relay, by the importer that its ending names."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from tvm import relay
from tvm.driver.tvmc.model import FilePath, TVMCException, TVMCImportError, TVMCModel
from tvm.ir import IRModule
from tvm.runtime.ndarray import NDArray

Shapes: TypeAlias = Mapping[str, Sequence[int | relay.Any]]
Importer: TypeAlias = Callable[..., tuple[IRModule, dict[str, NDArray]]]


def _importer(framework: str) -> Importer:
    return getattr(relay.frontend, f"from_{framework}")


def _framework(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise TVMCImportError(f"reading this model needs {name}, which can't be imported: {error}") from None


def _read(path: str, kind: str, load: Callable[[], object]) -> object:
    """Frameworks raise all sorts of errors on a bad file."""
    try:
        return load()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise TVMCException(f"can't read '{path}' as {kind}: {reason}") from None


def _keras(path: str, shapes: Shapes | None) -> Importer:
    keras = _framework("keras")
    model = _read(path, "a Keras model", lambda: keras.models.load_model(path, compile=False))
    return functools.partial(_importer("keras"), model, shapes, layout="NHWC")


def _onnx(path: str, shapes: Shapes | None) -> Importer:
    return functools.partial(_importer("onnx"), path, shapes)


def _tensorflow(path: str, shapes: Shapes | None) -> Importer:
    parse = _framework("tensorflow").compat.v1.GraphDef.FromString
    graph = _read(path, "a frozen TensorFlow graph", lambda: parse(Path(path).read_bytes()))
    return functools.partial(_importer("tensorflow"), graph, shape=shapes)


def _tflite(path: str, shapes: Shapes | None) -> Importer:
    return functools.partial(_importer("tflite"), path, shapes)


def _pytorch(path: str, shapes: Shapes | None) -> Importer:
    if not shapes:
        raise TVMCException("a TorchScript file has no shapes; give them with --input-shapes, or as shape_dict")
    torch = _framework("torch")
    module = _read(path, "TorchScript", lambda: torch.jit.load(path, map_location="cpu").eval())
    return functools.partial(_importer("pytorch"), module, list(shapes.items()))


def _relay(path: str, shapes: Shapes | None) -> Importer:
    """The text has its own shapes and no weights, so each of its parameters is an input."""
    return lambda: (relay.parse(Path(path).read_text(encoding="utf-8-sig", errors="replace")), {})


_FORMATS = {
    "keras": (_keras, (".h5", ".keras")),
    "onnx": (_onnx, (".onnx",)),
    "pb": (_tensorflow, (".pb",)),
    "tflite": (_tflite, (".tflite",)),
    "pytorch": (_pytorch, (".pth", ".pt", ".zip")),
    "relay": (_relay, (".relay",)),
}


def get_frontend_names() -> list[str]:
    return list(_FORMATS)


def load_model(
    path: FilePath, model_format: str | None = None, shape_dict: Shapes | None = None, **kwargs: object
) -> TVMCModel:
    """Other arguments go to the importer."""
    if not os.path.isfile(path):
        raise TVMCException(f"can't read the model '{path}': there is no such file")
    by_ending = (name for name, (_, endings) in _FORMATS.items() if Path(path).suffix.lower() in endings)
    name = model_format or next(by_ending, None)
    if name not in _FORMATS:
        problem = f"there is no format {name!r}" if name else f"the ending of '{path}' doesn't tell its format"
        raise TVMCException(f"{problem}; name one of {', '.join(_FORMATS)} with --model-format, or as model_format")
    return TVMCModel(*_FORMATS[name][0](os.fspath(path), shape_dict)(**kwargs))
