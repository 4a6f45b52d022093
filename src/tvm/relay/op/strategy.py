"""What makes the computations and schedules of an `OpStrategy` out of functions in the manner of topi."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.error import refuse_options
from tvm.relay.op.op import schedule_injective as schedule_injective
from tvm.relay.op.op import schedule_reduce as schedule_reduce
from tvm.target import Target

Function = Callable[..., Any]


def wrap_topi_schedule(topi_schedule: Function) -> Function:
    def schedule(attrs: Any, outs: Any, target: Any) -> Any:
        with Target(target):
            return topi_schedule(outs)

    return schedule


def _computation(function: Function, options: Callable[[Any, str], list[Any]]) -> Function:
    """It gets the operands, and then what `options` makes of the attributes and the result's element type."""
    return lambda attrs, inputs, out_type: [function(*inputs, *options(attrs, out_type.dtype))]


def wrap_topi_compute(topi_compute: Function) -> Function:
    return _computation(topi_compute, lambda attrs, dtype: [])


def wrap_compute_softmax(topi_compute: Function) -> Function:
    return _computation(topi_compute, lambda attrs, dtype: [attrs.axis])


def wrap_compute_conv2d(
    topi_compute: Function,
    *,
    need_data_layout: bool = False,
    need_kernel_layout: bool = False,
    need_out_layout: bool = False,
    has_groups: bool = False,
    need_auto_scheduler_layout: bool = False,
    need_meta_schedule_layout: bool = False,
) -> Function:
    refuse_options(
        "wrap_compute_conv2d",
        need_auto_scheduler_layout=need_auto_scheduler_layout,
        need_meta_schedule_layout=need_meta_schedule_layout,
    )
    wanted = {
        "groups": has_groups,
        "data_layout": need_data_layout,
        "kernel_layout": need_kernel_layout,
        "out_layout": need_out_layout,
    }
    names = ["strides", "padding", "dilation", *(name for name in wanted if wanted[name])]
    return _computation(topi_compute, lambda attrs, dtype: [*(attrs[name] for name in names), dtype])


def wrap_compute_dense(
    topi_compute: Function, need_auto_scheduler_layout: bool = False, need_meta_schedule_layout: bool = False
) -> Function:
    refuse_options(
        "wrap_compute_dense",
        need_auto_scheduler_layout=need_auto_scheduler_layout,
        need_meta_schedule_layout=need_meta_schedule_layout,
    )
    return _computation(topi_compute, lambda attrs, dtype: [None, dtype])
