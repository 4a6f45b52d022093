"""Whole compiled ONNX and TFLite models in the disk cache. Finding one there imports neither onnx nor the compiler.

| Entry | Its key | Holds |
|---|---|---|
| locations | the model's bytes | The names of its external data files, if it has any. |
| model | that, those files' bytes and the options | The Plan, with its constants if they are few. |
| weights | its own content | The constants, if they fit in the cache. |
| packing | the model entry's | How to make the constants from the model again. |

All keys but that of the weights also cover our own source, and the packages that take part in compiling.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.frontends.snapshot import Snapshot, Source
from tilewright.options import Options
from tilewright.quantisation import Quantisation, from_json, to_json
from tilewright.runtime import memory, records
from tilewright.runtime.cache import Cache, open_cache
from tilewright.runtime.digests import digest_memory
from tilewright.runtime.installation import Code
from tilewright.runtime.plan import Plan

_COMPILER = Code(("",), packages=("llvmlite", "ml_dtypes", "numpy", "onnx"))
_FEW_BYTES = 256 << 10
_PackAgain = Callable[[bytes], np.ndarray]


@dataclass(frozen=True)
class Compiled:
    """All that a compilation gives."""

    plan: Plan
    complaint: str | None
    """Why the tuning log, or some of it, had no effect."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """The rank of each input whose default was folded."""
    snapshot: Snapshot | None = None
    """Of the model, at least if it has such inputs."""
    quantisation: Quantisation | None = None


def find_entry(source: Source, options: Options) -> Entry | None:
    """None if this compilation can't be cached."""
    cache = open_cache() if _keeps_models() else None
    if cache is None or _COMPILER.digest is None or options.key() is None:
        return None
    if options.environment.missing_libraries:  # only compiling tells whether that is worth a warning
        return None
    snapshot = Snapshot.of(source)
    return None if snapshot.model is None else Entry(cache, source, options, snapshot)


def _keeps_models() -> bool:
    text = os.environ.get("TILEWRIGHT_CACHE_MODELS") or "1"
    if text not in ("0", "1"):
        raise Error(f"TILEWRIGHT_CACHE_MODELS must be 0 or 1, not {text!r}")
    return text == "1"


class Entry:
    """The place of one compilation in the cache, whether or not anything is there."""

    def __init__(self, cache: Cache, source: Source, options: Options, snapshot: Snapshot) -> None:
        self._cache, self.source, self._options, self.snapshot = cache, source, options, snapshot
        self._model_key = json.dumps([_COMPILER.digest, sys.version, snapshot.model])
        # If the list is lost, the key lacks the data's digests, and no entry for this model has such a key.
        self.depends_on(json.loads(cache.read("locations", self._model_key) or "[]"))

    def depends_on(self, locations: Iterable[str]) -> None:
        """To be told of the model's external data before the compiler reads any."""
        self.snapshot = self.snapshot.with_data(self.source, locations)

    @property
    def _key(self) -> str:
        return json.dumps([self._model_key, sorted(self.snapshot.data.items()), self._options.key()])

    def load(self, pack_again: _PackAgain) -> Compiled | None:
        """`pack_again` makes the constants from the description that `store` was given."""
        payload = self._cache.read("model", self._key)
        if payload is None:
            return None
        try:
            record = records.decode(payload)
        except ValueError:  # a size is nested deeper than records may be
            return None
        if "constants" in record:
            constants: np.ndarray | None = memory.aligned_copy(record["constants"])
        else:
            constants = self._weights(record["digest"], record["nbytes"], pack_again)
        if constants is None:
            return None
        plan = Plan(**record["plan"], constants=constants)
        report = record["quantisation"] and from_json(record["quantisation"])
        return Compiled(plan, record["complaint"], dict(record["defaults"]), self.snapshot, report)

    def _weights(self, digest: str, nbytes: int, pack_again: _PackAgain) -> np.ndarray | None:
        if (weights := self._cache.read_weights(digest, nbytes)) is not None:
            return weights
        packing = self._cache.read("packing", self._key)
        weights = None if packing is None else pack_again(packing)
        if weights is None or digest_memory(weights.data) != digest:
            return None
        self._cache.write_weights(weights, digest)
        return weights

    def store(
        self, compiled: Compiled, files: Iterable[WeightsFile], describe_packing: Callable[[], bytes | None]
    ) -> None:
        """`files` are those that the compiler read, as it found them."""
        if not self._still_holds(files):
            return
        cache, constants = self._cache, compiled.plan.constants
        record: dict[str, object] = {
            "plan": {name: value for name, value in records.fields_of(compiled.plan).items() if name != "constants"},
            "complaint": compiled.complaint,
            "defaults": list(compiled.defaults.items()),
            "quantisation": compiled.quantisation and to_json(compiled.quantisation),
        }
        if constants.nbytes <= _FEW_BYTES:
            record["constants"] = constants.tobytes()
        else:
            digest = digest_memory(constants.data)
            record |= {"digest": digest, "nbytes": constants.nbytes}
            cache.write_weights(constants, digest)
            if packing := describe_packing():
                cache.write("packing", self._key, packing)
        cache.write("model", self._key, records.encode(record))
        if self.snapshot.data:
            cache.write("locations", self._model_key, json.dumps(list(self.snapshot.data)).encode())

    def _still_holds(self, files: Iterable[WeightsFile]) -> bool:
        """Whether nothing that the key stands for has changed while the model was being compiled."""
        return (
            set(files) <= set(self.snapshot.files.values())
            and _COMPILER.is_unchanged()
            and replace(self._options) == self._options  # which looks at the environment again
            and self.snapshot.again(self.source) == self.snapshot
        )
