"""Describes a TFLite model, whether or not it can be imported."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared
from tilewright.frontends.survey import Described, Survey, inferred
from tilewright.frontends.tflite.importer import import_file, is_supported, used_operators
from tilewright.frontends.tflite.reader import read_model
from tilewright.frontends.tflite.tensors import Tensor


def survey(path: str | os.PathLike[str], shapes: Mapping[str, Declared] | None = None) -> Survey:
    file = read_model(path)
    main, used, problem = file.subgraphs[0], used_operators(file), None
    inputs, outputs = list(map(_declared, main.inputs)), list(map(_declared, main.outputs))
    unsupported: dict[str, list[str]] = {}
    for operator in (each for each in used if not is_supported(each)):
        unsupported.setdefault(operator.kind, []).append(operator.name)
    try:
        if not unsupported:
            graph = import_file(file, shapes)
            inputs, outputs = list(map(inferred, inputs, graph.inputs)), list(map(inferred, outputs, graph.outputs))
    except Error as error:
        problem = str(error)
    return Survey(None, inputs, outputs, Counter(each.kind for each in used), unsupported, problem)


def _declared(tensor: Tensor) -> Described:
    return tensor.name, tensor.type, ["?" if size < 0 else size for size in tensor.signature]
