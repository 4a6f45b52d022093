"""The quantising pass."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler.stages import Progress
from tilewright.dtype import FLOAT16, FLOAT32, DType
from tilewright.errors import Error
from tilewright.graph import Graph, effects
from tilewright.graph.passes import fold_into_weights
from tilewright.kernels import nvidia
from tilewright.options import Options
from tilewright.quantisation import LayerChoice, Quantisation
from tilewright.quantising.guards import input_checks
from tilewright.quantising.harm import Trials, choose_layers, measure_harm
from tilewright.quantising.layers import Activation, Layer, find_layers, is_layer
from tilewright.quantising.prefix import Prefix
from tilewright.quantising.probe import Arrays, Probe, count_samples
from tilewright.quantising.remainder import fits_float16
from tilewright.quantising.rewrite import Rounded, round_weights, with_quantised
from tilewright.quantising.scales import choose_encoding
from tilewright.quantising.statistics import Statistics
from tilewright.target import GpuTarget

_LEAST_SAMPLES = 4
_MODERATE = 2.0**60
"""Scales of activations beyond this, or below its inverse, could leave float32's range."""


class Quantised(NamedTuple):
    graph: Graph
    report: Quantisation
    narrow: DType | None
    """The 16-bit type, if any, that is to stand in for float32 in the rest of the graph."""


def quantise(graph: Graph, options: Options, progress: Progress | None = None) -> Quantised:
    """The graph that is given must not be used again."""
    prefix = Prefix(graph)
    later = [Layer(node, node, None) for node in prefix.later_nodes if is_layer(node)]
    if later and not find_layers(prefix.graph):
        raise Error(
            "only layers before control flow and sizes that depend on data can be quantised, "
            f"but all of this model's come within or after those, as {later[0].name!r} does"
        )
    tell = progress or (lambda stage, done, total: None)
    # Only what calibration sees may be narrowed, and state keeps its type.
    may_narrow = _is_on_nvidia(options) and prefix.graph is graph and not options.state
    quantised, report, narrow = _quantise_straight(fold_into_weights(prefix.graph), options, tell, may_narrow)
    left = _choices(later, {}, dict.fromkeys(later, "it is within or after control flow"), {}, {})
    return Quantised(prefix.replaced_by(quantised), replace(report, layers=report.layers + left), narrow)


def _is_on_nvidia(options: Options) -> bool:
    """Whether all of the model runs on a GPU that has NVIDIA's tensor cores."""
    target = options.placement.targets[options.placement.fallback]
    return not options.placement.rules and isinstance(target, GpuTarget) and nvidia.serves(target)


def _quantise_straight(graph: Graph, options: Options, tell: Progress, may_narrow: bool) -> Quantised:
    wanted = options.quantise
    assert wanted is not None
    layers = find_layers(graph)
    wide = {layer: reason for layer in layers if (reason := layer.obstacle())}
    readers: dict[Activation, list[Layer]] = {}
    for layer in layers:
        if layer not in wide:
            readers.setdefault(layer.activation, []).append(layer)

    tell("calibrating", 0, 1)
    probe = Probe(graph, [x.by_channel() for x in readers] or graph.inputs[:1], options.threads)
    feeds = probe.checked(wanted.calibration.feeds)
    if (samples := count_samples(feeds)) < _LEAST_SAMPLES:
        raise Error(
            f"too little calibration data: it needs at least {_LEAST_SAMPLES} different samples, "
            f"and is best with dozens, but there are {samples}"
        )
    seen = _observe(probe, list(readers), feeds, tell)
    del probe

    rounded: dict[Layer, Rounded] = {}
    for activation, group in readers.items():
        if reason := _unfit(seen[activation], group[0]):
            wide |= dict.fromkeys(group, reason)
        else:
            encoding = choose_encoding(wanted.precision, seen[activation], group)
            rounded |= {layer: round_weights(layer, encoding, seen[activation].mean) for layer in group}
    work = {x: x.multiplications(seen[x.activation].rows / len(feeds)) for x in layers if x in rounded}

    harm: dict[Layer, float] = {}
    errors = dict.fromkeys(graph.output_names, 0.0)
    if rounded:
        trials = Trials(graph, rounded, options.threads)
        harm = measure_harm(trials, work, feeds, functools.partial(tell, "measuring each layer's harm"))
        tell_error = functools.partial(tell, "measuring the error")
        chosen, errors = choose_layers(trials, harm, work, feeds, wanted.max_error, tell_error)
        wide |= dict.fromkeys(rounded.keys() - chosen, "it is sensitive")
        rounded = {layer: rounded[layer] for layer in chosen}

    narrow = None
    if may_narrow and rounded and fits_float16(with_quantised(graph, rounded), feeds, options.threads):
        narrow = FLOAT16
    report = Quantisation(wanted.precision, samples, _choices(layers, rounded, wide, harm, work, narrow), errors)
    checks = input_checks(graph, [layer.activation.value for layer in rounded], feeds, dict(options.state))
    quantised = with_quantised(graph, rounded, on_nvidia=_is_on_nvidia(options))
    results = zip(graph.output_names, graph.outputs, quantised.outputs, strict=True)
    outputs = [(name, old if new is old else effects.after(new, checks)) for name, old, new in results]
    return Quantised(Graph(graph.inputs, outputs, graph.requires), report, narrow)


def _observe(
    probe: Probe, activations: Sequence[Activation], feeds: Sequence[Arrays], tell: Progress
) -> dict[Activation, Statistics]:
    seen: dict[Activation, Statistics] = {}
    for done, feed in enumerate(feeds):
        tell("calibrating", done, len(feeds))
        for activation, array in zip(activations, probe.run(feed), strict=False):
            if activation not in seen:
                seen[activation] = Statistics(len(array))
            seen[activation].add(array)
    return seen


def _unfit(seen: Statistics, layer: Layer) -> str | None:
    """Why the calibration data gives no scales for a layer."""
    if not seen.is_finite:
        raise Error(f"the calibration data brings a NaN or an infinity to the layer {layer.name!r}")
    if not seen.rows or not seen.variance.any():
        return "the calibration data doesn't vary its input"
    peak = float(np.maximum(-seen.lowest.min(), seen.highest.max()))
    return None if 1 / _MODERATE < peak < _MODERATE else "its input is too large or too small"


def _choices(
    layers: Sequence[Layer],
    rounded: Mapping[Layer, Rounded],
    wide: Mapping[Layer, str],
    harm: Mapping[Layer, float],
    work: Mapping[Layer, float],
    narrow: DType | None = None,
) -> tuple[LayerChoice, ...]:
    choices, all_work = [], sum(work.values()) or 1.0
    for layer in layers:
        if layer in wide:
            dtype = layer.product.output.dtype
            precision, note = str(narrow if narrow and dtype is FLOAT32 else dtype), wide[layer]
        else:
            encoding = rounded[layer].encoding
            precision, note = encoding.precision, "scales by row" if encoding.by_row else "fixed scales"
        choices.append(LayerChoice(layer.name, precision, note, harm.get(layer), work.get(layer, 0) / all_work))
    return tuple(choices)
