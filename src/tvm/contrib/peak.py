"""The most bytes that a GPU can read, and the most arithmetic that it can do, in a second."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import tvm
from tvm import rpc, te
from tvm.contrib.utils import tempdir
from tvm.error import TVMError
from tvm.rpc import RPCSession
from tvm.runtime import Device
from tvm.target import Target
from tvm.tir import PrimExpr

_Target = Target | str | None
_LANES = (1, 2, 4, 8, 16)
_logger = logging.getLogger(__name__)


def _seconds(
    tensors: Sequence[te.Tensor], target: _Target, host: _Target, remote: RPCSession | None, dev: Device, n_times: int
) -> float:
    """Each element of the last tensor has a thread of its own."""
    schedule = te.create_schedule(tensors[-1].op)
    module = tvm.build(schedule, tensors, target, host)
    if remote:
        with tempdir() as folder:
            module.export_library(folder.relpath("peak.tar"))
            remote.upload(folder.relpath("peak.tar"))
        module = remote.load_module("peak.tar")
    arrays = [tvm.nd.empty(x.shape, x.dtype, dev) for x in tensors]
    return module.time_evaluator(module.entry_name, dev, number=n_times)(*arrays).mean


def _name(base_type: str, bits: int, lanes: int) -> str:
    return f"{base_type}{bits}" + (f"x{lanes}" if lanes > 1 else "")


def measure_bandwidth_sum(
    total_item: int,
    item_per_thread: int,
    stride: int,
    base_type: str,
    bits: int,
    lanes: int,
    target: _Target,
    target_host: _Target,
    remote: RPCSession | None,
    dev: Device,
    n_times: int,
) -> float:
    """GB/s, when each thread sums vectors that lie `stride` apart."""
    group = item_per_thread * stride
    count = max(total_item // lanes // group, 1) * group
    x, k = te.placeholder((count,), _name(base_type, bits, lanes)), te.reduce_axis((0, item_per_thread))
    y = te.compute((count // item_per_thread,), lambda i: te.sum(x[i // stride * group + k * stride + i % stride], k))
    return count * lanes * bits / 8 / _seconds([x, y], target, target_host, remote, dev, n_times) / 1e9


def measure_compute_mad(
    total_item: int,
    item_per_thread: int,
    base_type: str,
    bits: int,
    lanes: int,
    target: _Target,
    target_host: _Target,
    remote: RPCSession | None,
    dev: Device,
    n_times: int,
) -> float:
    """Billions of operations in a second. Each thread makes `item_per_thread` multiplications and additions."""
    x = te.placeholder((max(total_item // lanes, 1),), _name(base_type, bits, lanes))

    def chain(i: PrimExpr) -> PrimExpr:
        a = b = x[i]
        for _ in range(item_per_thread):
            a, b = b, a * b + b
        return b

    seconds = _seconds([x, te.compute(x.shape, chain)], target, target_host, remote, dev, n_times)
    return 2 * int(x.shape[0]) * lanes * item_per_thread / seconds / 1e9


def _of_each_type(
    measure: Callable[[str, int, int], float], scalars: Sequence[tuple[str, int]], unit: str, verbose: bool
) -> list[tuple[str, float]]:
    """A type that the device lacks gets -1."""
    results = []
    for kind in ((*scalar, lanes) for scalar in scalars for lanes in _LANES):
        try:
            speed = measure(*kind)
        except TVMError as error:
            speed = -1
            _logger.warning("%s: %s", _name(*kind), error)
        results.append((_name(*kind), speed))
        if verbose:
            _logger.info("%-10s %.2f %s", *results[-1], unit)
    return results


def measure_bandwidth_all_types(
    total_item: int,
    item_per_thread: int,
    n_times: int,
    target: _Target,
    target_host: _Target,
    remote: RPCSession | None,
    dev: Device,
    verbose: bool = True,
) -> list[tuple[str, float]]:
    def measure(base_type: str, bits: int, lanes: int) -> float:
        setting = base_type, bits, lanes, target, target_host, remote, dev, n_times
        strides = {dev.max_threads_per_block or 1, max(total_item // (lanes * item_per_thread), 1)}
        return max(measure_bandwidth_sum(total_item, item_per_thread, stride, *setting) for stride in strides)

    return _of_each_type(measure, [("float", 32)], "GB/s", verbose)


def measure_compute_all_types(
    total_item: int,
    item_per_thread: int,
    n_times: int,
    target: _Target,
    target_host: _Target,
    remote: RPCSession | None,
    dev: Device,
    verbose: bool = True,
) -> list[tuple[str, float]]:
    def measure(base_type: str, bits: int, lanes: int) -> float:
        setting = base_type, bits, lanes, target, target_host, remote, dev, n_times
        return measure_compute_mad(total_item, item_per_thread, *setting)

    return _of_each_type(measure, [("float", 16), ("float", 32), ("float", 64), ("int", 32)], "GOP/s", verbose)


def measure_peak_all(target: _Target, target_host: _Target, host: str, port: int) -> None:
    """Logs both for the device of an RPC server."""
    with rpc.connect(host, port) as remote:
        setting = 20, target, target_host, remote, remote.device(str(target))
        measure_bandwidth_all_types(1 << 25, 32, *setting)
        measure_compute_all_types(1 << 21, 128, *setting)
