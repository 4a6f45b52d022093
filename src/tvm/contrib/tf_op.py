"""Built functions as TensorFlow operations. They run through Python, so a SavedModel can't hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvm.runtime import load_module
from tvm.runtime.devices import device
from tvm.runtime.ndarray import array, empty


class TensorFunc:
    """The function's last argument is its result, which by default has the first argument's shape."""

    def __init__(self, lib_path: str, func_name: str, output_dtype: Any = None, output_shape: Any = None) -> None:
        self._function: Any = load_module(lib_path)[func_name]
        self.func_name, self.output_dtype, self.output_shape = func_name, output_dtype or "float32", output_shape

    def apply(self, *params: Any) -> Any:
        import tensorflow as tf

        dtype = tf.as_dtype("float32" if str(self.output_dtype) == "float" else self.output_dtype)
        shape = tf.shape(params[0]) if self.output_shape is None else self.output_shape
        where = device(self._function.built.device)

        def run(sizes: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
            result = empty(sizes.tolist(), dtype.name, where)
            self._function(*(array(each, where) for each in inputs), result)
            return np.asarray(result)

        sizes = tf.convert_to_tensor(shape, dtype_hint=tf.int32)
        result = tf.numpy_function(run, [sizes, *params], dtype, stateful=False, name=self.func_name)
        return tf.reshape(result, sizes)

    __call__ = apply


class OpModule:
    def __init__(self, lib_path: str) -> None:
        self.lib_path = lib_path

    def func(self, name: str, output_dtype: Any = None, output_shape: Any = None) -> TensorFunc:
        return TensorFunc(self.lib_path, name, output_dtype, output_shape)

    __getitem__ = func
