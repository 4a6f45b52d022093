"""Reads protocol buffers' text format, which needs no schema, and the folder that `oneflow.save` writes."""

from __future__ import annotations

import ast
import functools
import math
import pickle
import re
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile, read_array
from tilewright.graph import Value, lazy_constant

Message: TypeAlias = "defaultdict[str, list[Any]]"
"""Each field's values, of which there may be none."""

_TOKEN = re.compile(r'\s*(?:(\w+)\s*(?::?\s*\{|:\s*("(?:[^"\\]|\\.)*"|[^\s{}]+))|\})')
_DTYPES = {"kFloat": "float32", "kDouble": "float64", "kChar": "int8"}


def parse_message(text: str) -> Message:
    stack: list[Message] = [defaultdict(list)]
    position, end = 0, len(text.rstrip())
    while position < end and stack and (token := _TOKEN.match(text, position)):
        (field, value), position = token.groups(), token.end()
        if field is None:
            stack.pop()
        elif value is None:
            stack.append(defaultdict(list))
            stack[-2][field].append(stack[-1])
        else:
            stack[-1][field].append(_scalar(value))
    if position < end or len(stack) != 1:
        raise Error("it is not a message of OneFlow's, or is cut short")
    return stack[0]


def _scalar(text: str) -> Any:
    if text.startswith('"'):
        return ast.literal_eval(f"b{text}").decode() if text.isascii() else ast.literal_eval(text)
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text, text)


def element_type(name: str) -> DType:
    return as_dtype(_DTYPES.get(name, name[1:].lower()))


def tensor_type(message: Message) -> tuple[DType, tuple[int, ...]]:
    return element_type(message["data_type"][0]), tuple(size for shape in message["shape"] for size in shape["dim"])


class _SavedTensor:
    """Stands for OneFlow's tensors, which are pickled as the names of their folders."""

    path = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.path = state["path"]


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "oneflow" and name in ("Tensor", "Parameter"):
            return _SavedTensor
        raise Error(f"it holds a {module}.{name}; save the model's state_dict(), which holds only tensors")


def read_state(folder: Path) -> dict[str, Value]:
    """A saved state dictionary. Nothing in it is run, and its arrays stay on disk until they are needed."""
    try:
        with open(folder / "pickled_data", "rb") as file:
            state = _StateUnpickler(file).load()["data"]
        return {name: _tensor(folder, saved.path, name) for name, saved in state.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Error(f"can't read the weights in '{folder}': {error or type(error).__name__}") from None


def _tensor(folder: Path, subfolder: str, name: str) -> Value:
    if not re.fullmatch(r"\w+", subfolder):
        raise Error(f"the weight {name!r} lies outside the folder")
    dtype, shape = tensor_type(parse_message((folder / subfolder / "meta").read_text()))
    data = (folder / subfolder / "out").resolve()
    status = data.stat()
    if status.st_size != math.prod(shape) * dtype.bytes:
        raise Error(f"the weight {name!r} is cut short")
    return lazy_constant(dtype, shape, functools.partial(read_array, WeightsFile.of(data, status), dtype, shape))
