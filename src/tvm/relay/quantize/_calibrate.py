"""Gives each marked tensor its scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tilewright.calibration import Calibration
from tilewright.graph import Graph
from tilewright.graph.constants import constant_array
from tilewright.graph.dependence import require_straight
from tilewright.quantising import thresholds
from tilewright.quantising.probe import Probe
from tilewright.runtime.cpu import available_cores
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._lower import Lowering, Purpose, as_graph
from tvm.relay._operator import Op
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, const, post_order, rewrite
from tvm.relay.quantize._annotate import SIMULATED
from tvm.relay.quantize._config import QAnnotateKind, current_qconfig
from tvm.runtime.ndarray import as_numpy
from tvm.transform import PassContext

Dataset = Iterable[Mapping[object, object]]
_PERCENTILE = 99.999


def is_mark(expr: Expr) -> bool:
    return isinstance(expr, Call) and isinstance(expr.op, Op) and expr.op.name == SIMULATED


def calibrate(dataset: Dataset | None = None) -> Callable[[IRModule, PassContext], IRModule]:
    """A function for `module_pass`, which fills in what `annotate` left open."""

    def run(mod: IRModule, context: PassContext | None = None) -> IRModule:
        return IRModule({name: _calibrated(function, name, mod, dataset) for name, function in mod.by_name.items()})

    return run


def _calibrated(function: Function, name: str, mod: IRModule, dataset: Dataset | None) -> Function:
    config = current_qconfig()
    marks = [part for part in post_order(function) if isinstance(part, Call) and is_mark(part)]
    limits = {mark: _weight_limit(mark.args[0]) for mark in marks if mark.attrs.kind == QAnnotateKind.WEIGHT}
    activations = [mark for mark in marks if mark not in limits and mark.attrs.kind != QAnnotateKind.IDENTITY]
    if config.calibrate_mode == "global_scale" or not activations:
        limits |= dict.fromkeys(activations, config.global_scale)
    elif dataset is None:
        raise TVMError(f"calibrate_mode={config.calibrate_mode!r} needs a dataset of input dictionaries")
    elif name != "main":
        raise TVMError(f"a dataset calibrates only 'main', but {name!r} has layers too; inline it first")
    else:
        limits |= zip(activations, _measured(function, activations, mod, dataset), strict=True)

    def rule(old: Expr, new: Expr) -> Expr:
        if not (isinstance(old, Call) and old in limits):
            return new
        steps = 2.0 ** (config.get_nbit_by_kind(old.attrs.kind) - old.attrs.sign)
        highest = min(np.float32(steps - 1), np.nextafter(np.float32(steps), np.float32(0)))
        numbers = (limits[old] or 1.0) / steps, -highest, highest
        return new.with_children([*new.children[:2], *(const(number, "float32") for number in numbers)])

    return rewrite(function, rule)


def _weight_limit(weights: Expr) -> float:
    if not isinstance(weights, Constant):
        raise TVMError("weights must be constants to be quantized: give them in params")
    peak = float(np.abs(constant_array(weights.value)).max(initial=0))
    if not math.isfinite(peak):
        raise TVMError("weights that hold a NaN or an infinity can't be quantized")
    return 2.0 ** math.ceil(math.log2(peak)) if peak and current_qconfig().weight_scale == "power2" else peak


def _measured(function: Function, marks: Sequence[Call], mod: IRModule, dataset: Dataset) -> list[float]:
    """The largest magnitude to represent of each marked tensor, as the float32 model computes it."""
    config = current_qconfig()
    watching = Function(function.params, Tuple(mark.args[0] for mark in marks))
    plain = rewrite(watching, lambda old, new: new.args[0] if is_mark(old) else new)
    lowering = Lowering(mod.by_name, Purpose.GRAPH_EXECUTOR)
    args = [lowering.parameter(param) for param in plain.params]
    graph = as_graph(args, lowering.apply(plain, args))
    require_straight(graph, "a module that is calibrated on a dataset")
    feeds = Calibration.read(_feed(each, graph) for each in dataset).feeds
    chunk = len(marks) if config.calibrate_chunk_by == -1 else config.calibrate_chunk_by
    limits = []
    for first in range(0, len(marks), chunk):
        probe = Probe(graph, graph.outputs[first : first + chunk], available_cores())
        for histogram in thresholds.histograms(probe, probe.checked(feeds)):
            if config.calibrate_mode == "percentile":
                limits.append(thresholds.by_percentile(histogram, _PERCENTILE))
            else:
                limits.append(thresholds.by_divergence(histogram, 2 ** (config.nbit_input - 1)))
    return limits


def _feed(batch: object, graph: Graph) -> object:
    """As a graph executor takes it: by names or variables, in any type, and perhaps with the weights too."""
    if not isinstance(batch, Mapping):
        return batch
    named = {getattr(key, "name_hint", key): value for key, value in batch.items()}
    return {x.name: np.asarray(as_numpy(named[x.name]), x.dtype.numpy) for x in graph.inputs if x.name in named}
