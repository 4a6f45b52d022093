"""Measures what quantising each layer does to the model's outputs, and chooses the layers to leave wide."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tilewright.dtype import BOOL
from tilewright.graph import Graph, Value, graph_input
from tilewright.graph.nodes import producers
from tilewright.quantising.layers import Layer
from tilewright.quantising.probe import Arrays, Probe
from tilewright.quantising.rewrite import Rounded, with_quantised

_MOST_TRIALS = 64
"""A trial runs the whole model, so a deeper model's layers are tried in groups, and time stays linear in its depth."""
_TRIAL_MULTIPLICATIONS = 5e11
_LEAST_FEEDS, _MOST_FEEDS = 2, 32
_SENSITIVE = 8.0
"""A layer is left wide if its share of the squared error is so many times its share of the work."""
_NOTABLE_HARM, _NOTABLE_SHARE = 0.002, 0.03
_MOST_ROUNDS = 6
_T = TypeVar("_T")


class Trials:
    """One compiled model, in which each layer has a switch between its own form and its quantised one."""

    def __init__(self, graph: Graph, rounded: Mapping[Layer, Rounded], threads: int) -> None:
        taken = max((len(x.name) for x in graph.inputs), default=0)
        self._switches = {layer: graph_input(f"{'_' * taken}{n}", BOOL, ()) for n, layer in enumerate(rounded)}
        watched = Graph(graph.inputs, _watched(graph), graph.requires)
        self.names = watched.output_names
        switched = with_quantised(watched, rounded, self._switches)
        self._probe = Probe(switched, switched.outputs, threads, list(self._switches.values()))

    def errors(
        self, trials: Sequence[Collection[Layer]], feeds: Sequence[Arrays], tell: Callable[[int, int], None]
    ) -> np.ndarray:
        """The relative error of each output, in each trial of some quantised layers."""
        squares, norms = np.zeros((len(trials), len(self.names))), np.zeros(len(self.names))
        for done, feed in enumerate(feeds):
            exact = [y.astype(np.float64) for y in self._run(feed, ())]
            norms += [np.square(y[np.isfinite(y)]).sum() for y in exact]
            for number, layers in enumerate(trials):
                tell(done * len(trials) + number, len(feeds) * len(trials))
                squares[number] += list(map(_squared_distance, self._run(feed, set(layers)), exact))
        with np.errstate(all="ignore"):
            return np.sqrt(np.where(squares == 0, 0, np.minimum(squares / norms, 1e6)))

    def _run(self, feed: Arrays, quantised: Collection[Layer]) -> list[np.ndarray]:
        switches = {switch.name: np.array(layer in quantised) for layer, switch in self._switches.items()}
        return self._probe.run({**feed, **switches})


def _watched(graph: Graph) -> list[tuple[str, Value]]:
    """The outputs that are floats. For another, such as a class, the floats that decide it."""
    watched: dict[Value, str] = {}
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        if y.dtype.is_float:
            watched[y] = name
        deciders = (x for node in producers([y], lambda x: x.dtype.is_float or x.is_constant) for x in node.operands)
        for number, x in enumerate(x for x in deciders if x.dtype.is_float and not x.is_constant):
            watched.setdefault(x, f"what decides {name}" + (f" ({number + 1})" if number else ""))
    return [(name, y) for y, name in watched.items()]


def _squared_distance(actual: np.ndarray, exact: np.ndarray) -> float:
    """A value that is no longer finite is infinitely far."""
    finite = np.isfinite(exact)
    distance = float(np.square(actual[finite].astype(np.float64) - exact[finite]).sum())
    return distance if np.isfinite(distance) else np.inf


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """At most `count` of them, from all over."""
    count = min(count, len(items))
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def measure_harm(
    trials: Trials, work: Mapping[Layer, float], feeds: Sequence[Arrays], tell: Callable[[int, int], None]
) -> dict[Layer, float]:
    """`work` is each layer's multiplications for one feed."""
    layers = list(work)
    count = min(len(layers), _MOST_TRIALS)
    groups = [layers[n * len(layers) // count : (n + 1) * len(layers) // count] for n in range(count)]
    affordable = int(_TRIAL_MULTIPLICATIONS / (count * sum(work.values())))
    tried = spread(feeds, min(max(affordable, _LEAST_FEEDS), _MOST_FEEDS))
    errors = trials.errors(groups, tried, tell).max(axis=1, initial=0)
    return {layer: float(e / len(group) ** 0.5) for group, e in zip(groups, errors, strict=True) for layer in group}


def choose_layers(
    trials: Trials,
    harm: Mapping[Layer, float],
    work: Mapping[Layer, float],
    feeds: Sequence[Arrays],
    max_error: float,
    tell: Callable[[int, int], None],
) -> tuple[list[Layer], dict[str, float]]:
    """The layers to quantise, and the errors that those were measured to leave, none of which is above `max_error`."""
    all_harm, all_work = sum(each**2 for each in harm.values()), sum(work.values())

    def is_sensitive(layer: Layer) -> bool:
        least_share = max(_NOTABLE_SHARE, _SENSITIVE * work[layer] / all_work)
        return harm[layer] > _NOTABLE_HARM and harm[layer] ** 2 > least_share * all_harm

    chosen = sorted((x for x in harm if not is_sensitive(x)), key=lambda layer: harm[layer] ** 2 / work[layer])
    for attempt in range(_MOST_ROUNDS):
        (errors,) = trials.errors([chosen], spread(feeds, _MOST_FEEDS), tell)
        if errors.max(initial=0) <= max_error:
            return chosen, dict(zip(trials.names, errors.tolist(), strict=True))
        # Squared errors roughly add. Each attempt aims lower, in case they don't.
        totals = np.cumsum([harm[layer] ** 2 for layer in chosen])
        allowed = totals[-1] * (max_error / errors.max()) ** 2 * 0.9 / 2**attempt
        chosen = chosen[: min(int(np.searchsorted(totals, allowed, side="right")), len(chosen) - 1)]
    return [], dict.fromkeys(trials.names, 0.0)
