"""Choosing a schedule by target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tvm
from tvm.topi import nn, schedules

get_injective_schedule = get_broadcast_schedule = get_elemwise_schedule = get_reduce_schedule = schedules.for_target


def dispatch(target: Any, dispatch_map: Mapping[str, Any]) -> Any:
    """The entry for the first of the target's keys that has one, else that for "generic"."""
    keys = tvm.target.Target(target).keys
    return next((dispatch_map[key] for key in keys if key in dispatch_map), None) or dispatch_map["generic"]


def get_conv2d_nchw_implement(target: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return nn.conv2d_nchw, schedules.for_target(target)


def compare_numpy_tvm(
    inputs: Sequence[np.ndarray], output: np.ndarray, target: Any, device: Any, compute: Any, schedule: Any
) -> None:
    """Builds `compute` of placeholders for the inputs with `schedule`, runs it, and compares with `output`."""
    tensors = [tvm.te.placeholder(array.shape, array.dtype) for array in inputs]
    with tvm.target.Target(target):
        result = compute(*tensors)
        function = tvm.build(schedule([result]), [*tensors, result])
    arrays = [tvm.runtime.ndarray.array(x, device) for x in (*inputs, np.zeros(output.shape, result.dtype))]
    function(*arrays)
    tvm.testing.assert_allclose(arrays[-1].numpy(), output, atol=1e-4, rtol=1e-4)
