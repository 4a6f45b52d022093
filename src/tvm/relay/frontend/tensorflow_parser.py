"""Reads a TensorFlow model's files, for `from_tensorflow`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tvm.error import TVMError

if TYPE_CHECKING:
    import tensorflow as tf


class TFParser:
    """`model_dir` is a frozen graph's .pb file, or the folder of a SavedModel, which is frozen for its `outputs`."""

    def __init__(self, model_dir: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> None:
        self._path, self._outputs = Path(model_dir), outputs

    def parse(self) -> tf.compat.v1.GraphDef:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        try:
            graph = self._frozen() if self._path.is_dir() else tf.compat.v1.GraphDef.FromString(self._path.read_bytes())
        except (DecodeError, OSError, RuntimeError) as error:
            raise TVMError(f"can't read a TensorFlow model from '{self._path}': {error}") from None
        if not graph.node:
            raise TVMError(f"'{self._path}' holds no TensorFlow graph")
        return graph

    def _frozen(self) -> tf.compat.v1.GraphDef:
        import tensorflow as tf
        from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

        model = tf.saved_model.load(str(self._path))
        if self._outputs:
            if not hasattr(model, "prune"):
                raise TVMError("outputs can be chosen only in a SavedModel of TensorFlow 1")
            feeds = [x.name for x in model.signatures["serving_default"].inputs if x.dtype != tf.resource]
            function = model.prune(feeds, [y if ":" in y else f"{y}:0" for y in self._outputs])
        else:
            function = model.signatures["serving_default"]
        return convert_variables_to_constants_v2(function, lower_control_flow=False).graph.as_graph_def()
