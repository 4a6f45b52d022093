"""The model-guided search: boosted trees learn from the trials, and an evolution on their predictions picks more."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tilewright.runtime.device import import_extra
from tilewright.tuning.search import RandomSearch
from tilewright.tuning.space import SPLIT, Space

_TREES = 60
_TRAINING = {
    "objective": "regression",
    "learning_rate": 0.15,
    "num_leaves": 12,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "feature_fraction": 0.6,
    "num_threads": 1,  # idle threads would spin while kernels are timed
    "verbosity": -1,
}
_POPULATION, _GENERATIONS, _PARENTS = 512, 6, 16
_EXPLORATION = 0.1


class GuidedSearch(RandomSearch):
    """Is random for `warm_up` trials. Then it trains anew for each batch."""

    def __init__(self, space: Space, seed: int | None = None, warm_up: int = 32) -> None:
        super().__init__(space, seed)
        self.warm_up = warm_up
        self._lightgbm = import_extra("lightgbm", "tune")
        self._tables = [knob.features() for knob in space.knobs]
        self._generator = np.random.default_rng(self.random.getrandbits(64))

    def _promising(self, count: int) -> Iterator[int]:
        if len(self.seconds) < self.warm_up or len(set(self.seconds.values())) < 2:
            return
        for digits in self._evolve(self._train()):
            index = self.space.index(digits)
            if index not in self._taken and self.random.random() < _EXPLORATION:
                yield next(self._remaining, index)
            yield index

    def _features(self, digits: np.ndarray) -> np.ndarray:
        """Each knob's own, and the products of like splits level by level, such as a block's threads or a tile."""
        own = [table[column] for table, column in zip(self._tables, digits.T, strict=True)]
        products: dict[int, np.ndarray] = {}
        for knob, logarithms in zip(self.space.knobs, own, strict=True):
            if knob.kind == SPLIT:
                products[logarithms.shape[1]] = logarithms + products.get(logarithms.shape[1], 0)
        return np.hstack([*own, *products.values()])

    def _train(self) -> Callable[[np.ndarray], np.ndarray]:
        """A predictor of speed. Unlike time, that is zero for a failure and tells most about the best."""
        speeds = 1 / np.maximum(list(self.seconds.values()), 1e-12)
        features = self._features(np.array([self.space.digits(index) for index in self.seconds]))
        options = {**_TRAINING, "seed": self.random.getrandbits(31)}
        model = self._lightgbm.train(options, self._lightgbm.Dataset(features, speeds / speeds.max()), _TREES)
        return lambda digits: model.predict(self._features(digits), num_threads=1)

    def _evolve(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Rows of digits, the fastest predicted first."""
        radices = self.space.radices
        shape = (_POPULATION, len(radices))
        parents = np.array([self.space.digits(index) for index in self.fastest(_PARENTS)])
        population = np.vstack([np.resize(parents, shape), self._generator.integers(radices, size=shape)])
        for _ in range(_GENERATIONS):
            mutates = self._generator.random(shape) < 1.5 / len(radices)
            children = np.where(mutates, self._generator.integers(radices, size=shape), np.resize(population, shape))
            # Trees give many candidates one score, and the shuffle keeps those from going by their number.
            population = self._generator.permutation(np.unique(np.vstack([population, children]), axis=0))
            population = population[np.argsort(-predict(population), kind="stable")[:_POPULATION]]
        return population
