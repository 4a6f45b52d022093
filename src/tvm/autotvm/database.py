"""Trials kept by their inputs, so that none need be made twice."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm.autotvm.measure import MeasureInput, MeasureResult
from tvm.autotvm.record import decode, encode, measure_str_key
from tvm.error import TVMError


class Database:
    def load(self, inp: MeasureInput, get_all: bool = False) -> Any:
        """The latest result, or a list of all, or None."""
        raise NotImplementedError

    def save(self, inp: MeasureInput, res: MeasureResult, extend: bool = False) -> None:
        """Without `extend`, it replaces earlier results."""
        raise NotImplementedError


def filter_inputs(
    db: Database, measure_inputs: Sequence[MeasureInput], retry: bool = False
) -> tuple[list[MeasureResult | None], list[MeasureInput]]:
    """Each input's result or None, and the inputs that are still to measure. With `retry`, failures are among those."""
    found = [db.load(each) for each in measure_inputs]
    results = [None if result is None or (retry and result.error_no) else result for result in found]
    return results, [each for each, result in zip(measure_inputs, results, strict=True) if result is None]


class RedisDatabase(Database):
    """In the Redis server of this machine."""

    REDIS_NIGHT_TEMP, REDIS_TEST, REDIS_LOCA, REDIS_PROD = range(12, 16)
    MAGIC_SPLIT = "$"

    def __init__(self, db_index: int = REDIS_PROD) -> None:
        try:
            self.db = importlib.import_module("redis").Redis(db=db_index)
        except ImportError:
            raise TVMError("a RedisDatabase needs the package redis; run: pip install redis") from None

    def set(self, key: str, value: str) -> None:
        self.db.set(key, value)

    def get(self, key: str) -> str | None:
        value = self.db.get(key)
        return value.decode() if isinstance(value, bytes) else value

    def _pairs(self, key: str) -> list[tuple[MeasureInput, MeasureResult]]:
        return [decode(row) for row in (self.get(key) or "").split(self.MAGIC_SPLIT) if row]

    def load(self, inp: MeasureInput, get_all: bool = False) -> Any:
        results = [result for _, result in self._pairs(measure_str_key(inp))]
        return results or None if get_all else max(results, key=lambda result: result.timestamp, default=None)

    def save(self, inp: MeasureInput, res: MeasureResult, extend: bool = False) -> None:
        key, row = measure_str_key(inp), encode(inp, res).replace(self.MAGIC_SPLIT, "\\u0024")
        self.set(key, self.MAGIC_SPLIT.join(filter(None, [self.get(key) if extend else None, row])))

    def filter(
        self, func: Callable[[MeasureInput, Iterable[MeasureResult]], bool]
    ) -> list[tuple[MeasureInput, MeasureResult]]:
        """The latest trial of each input for which `func(input, results)` holds."""
        trials = [self._pairs(key) for key in self.db.keys()]  # noqa: SIM118
        chosen = [pairs for pairs in trials if pairs and func(pairs[0][0], [result for _, result in pairs])]
        return [max(pairs, key=lambda pair: pair[1].timestamp) for pairs in chosen]

    def flush(self) -> None:
        self.db.flushdb()


class DummyDatabase(RedisDatabase):
    """In memory."""

    def __init__(self) -> None:
        self.db = {}

    def set(self, key: str, value: str) -> None:
        self.db[key] = value

    def flush(self) -> None:
        self.db.clear()
