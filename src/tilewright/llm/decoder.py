"""Feeds tokens to a language model's Plan, and keeps track of what its cache holds.

One straight Plan serves prefill and decoding, greedy or not. What a run doesn't need, it asks for with an empty input.

| Input | Shape | Meaning |
|---|---|---|
| ids | (batch, length) | The new tokens. |
| padding | (batch,) | How many of each sequence's first tokens, since the cache was empty, only fill the batch. |
| scored | (scored,) | The tokens for which logits are computed, by their places in the flattened `ids`. |
| draws | (drawn, 4) | For the first of those: the temperature, top_k, top_p, and a uniform random number. |
| shown | (shown,) | The rows of logits that come back. |

The outputs are `likeliest` (scored,), which is -1 for logits that are not finite, `sampled` (drawn,) and `logits`
(shown, vocabulary).
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import target_device
from tilewright.runtime.executor import Executor

PAST = "past"
CHUNK = 256
"""The most tokens of one run, over the whole batch. It bounds the temporaries, and the wait for Ctrl-C."""
_CPU_CHUNK = 128
"""A CPU's kernels take no more rows through the same weights."""
NO_DRAWS = np.empty((0, 4), "float32")
_NONE = np.empty(0, "int32")
_LIKELIEST, _SAMPLED, _LOGITS = range(3)


class Decoder:
    """One cache. One thread at a time may use it, and nobody once one of its methods has raised anything."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._state = executor, executor.open_state({})
        self._padding = _NONE
        self._held: list[int] = []
        """The tokens of the first sequence that are in the cache."""
        plan = executor.plan
        self._device = target_device(plan.target, plan.storages[plan.inputs[0].storage].device)
        self._placed: dict[str, tuple[bytes, Array]] = {}

    def start(self, prompts: Sequence[Sequence[int]], reuse: bool = False) -> np.ndarray:
        """Gives the ids to feed next. With `reuse`, the cache keeps what it shares with the one prompt."""
        longest = max(map(len, prompts))
        if len(self._padding) not in (0, len(prompts)):  # a reset would keep the memory of the largest batch
            self._state = self._executor.open_state({})
            self._held.clear()
        kept = _shared_length(self._held, prompts[0][:-1]) if reuse else 0
        if self._held:
            self._state.shorten(PAST, kept)
            del self._held[kept:]
        self._padding = np.array([longest - len(prompt) for prompt in prompts], "int32")
        return np.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts], "int32")[:, kept:]

    def next_tokens(self, ids: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """One for each sequence. With no draws, they are the likeliest."""
        *earlier, last = self._chunks(ids)
        for chunk in earlier:
            self._run(chunk, _NONE, NO_DRAWS, _NONE)
        ends = np.arange(last.shape[1] - 1, last.size, last.shape[1], dtype="int32")
        return _chosen(self._run(last, ends, draws, _NONE))

    def continuation(
        self, ids: np.ndarray, draw: Callable[[], np.ndarray], count: int
    ) -> Generator[np.ndarray, None, None]:
        """The next tokens, `count` times. Close it before anything else is asked."""
        for done in range(1, count + 1):
            tokens = self.next_tokens(ids, draw())
            yield tokens
            ids = tokens[:, None]
            if self._device.reads_later and done < count:
                yield from self._running_ahead(ids, draw, count - done)
                return

    def _running_ahead(self, ids: np.ndarray, draw: Callable[[], np.ndarray], count: int) -> Iterator[np.ndarray]:
        """Each step is started before the tokens that it takes have come back, so the GPU never waits for Python."""
        on_device, ends = Array.from_numpy(ids, self._device), np.arange(len(ids), dtype="int32")

        def start() -> Callable[[], list[np.ndarray]]:
            draws = draw()
            finish = self._state.start(self._feed(on_device, ends, draws, _NONE))
            self._state.copy_output(_SAMPLED if len(draws) else _LIKELIEST, on_device)
            return finish

        latest = start()
        self._held.append(int(ids[0, 0]))
        try:
            for remaining in reversed(range(count)):
                current, latest = latest, start() if remaining else latest
                tokens = _chosen(current())
                if remaining:
                    self._held.append(int(tokens[0]))
                yield tokens
        finally:
            latest()

    def logits(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Of one sequence, a few rows at a time."""
        for chunk in self._chunks(ids):
            rows = np.arange(chunk.size, dtype="int32")
            yield self._run(chunk, rows, NO_DRAWS, rows)[_LOGITS]

    def _run(self, ids: np.ndarray, scored: np.ndarray, draws: np.ndarray, shown: np.ndarray) -> list[np.ndarray]:
        outputs = self._state.run(self._feed(ids, scored, draws, shown), on_device=False)
        self._held += ids[0].tolist()
        return outputs

    def _feed(self, ids: object, scored: np.ndarray, draws: np.ndarray, shown: np.ndarray) -> dict[str, object]:
        steady = {"padding": self._padding, "scored": scored, "shown": shown}
        return {"ids": ids, "draws": draws} | {name: self._on_device(name, array) for name, array in steady.items()}

    def chunk_length(self, batch: int) -> int:
        most = min(CHUNK, _CPU_CHUNK) if self._device.kind == "cpu" else CHUNK
        return max(1, most // batch)

    def _chunks(self, ids: np.ndarray) -> list[np.ndarray]:
        step = self.chunk_length(len(ids))
        return [np.ascontiguousarray(ids[:, start : start + step]) for start in range(0, ids.shape[1], step)]

    def _on_device(self, name: str, vector: np.ndarray) -> Array:
        """An input that is the same from token to token is sent once."""
        content = vector.tobytes()
        if name not in self._placed or self._placed[name][0] != content:
            self._placed[name] = content, Array.from_numpy(vector, self._device)
        return self._placed[name][1]


def _chosen(outputs: Sequence[np.ndarray]) -> np.ndarray:
    if outputs[_LIKELIEST].min() < 0:
        raise Error("the model's logits are not finite: its weights are damaged, or too large for 16-bit floats")
    return outputs[_SAMPLED if len(outputs[_SAMPLED]) else _LIKELIEST]


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
