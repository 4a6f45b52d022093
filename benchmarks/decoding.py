"""Greedy generation with a key-value cache, for any engine."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.engines import BASELINE, OURS, Inputs, Run, onnxruntime_session
from benchmarks.models import Model

if TYPE_CHECKING:
    import tilewright as tw

TOKENS = 80
"""More past lengths than we remember shapes for, so that every step of every round meets new shapes, as in use."""
LONGEST = 1024
"""DistilGPT-2 has so many positions."""

Step = Callable[[Inputs], np.ndarray]
"""Gives the logits for one more token. It holds the cache, and empties that first if the mask is one token long."""


def generate(run: Run, prompt: Inputs, count: int = TOKENS) -> np.ndarray:
    """The model gives logits and then a new cache: one output for each input whose name starts with "past"."""
    inputs, tokens = dict(prompt), []
    cached = [name for name in inputs if name.startswith("past")]
    for _ in range(count):
        logits, *cache = run(inputs)
        tokens.append(logits[:, -1:].argmax(axis=-1))
        inputs.update(zip(cached, cache, strict=True), input_ids=tokens[-1])
        if "attention_mask" in inputs:
            inputs["attention_mask"] = np.concatenate([inputs["attention_mask"], np.ones_like(tokens[-1])], axis=1)
    return np.concatenate(tokens, axis=1)


def time_tokens(step: Step, prompt: list[int]) -> tuple[list[int], list[float]]:
    """The greedy tokens after the prompt, and the seconds of each step. The prompt too goes in token by token."""
    tokens, seconds, mask = list(prompt), [], np.ones((1, LONGEST), "int64")
    for past in range(LONGEST):
        feed = {"input_ids": np.array([[tokens[past]]]), "attention_mask": mask[:, : past + 1]}
        start = time.perf_counter()
        logits = step(feed)
        seconds.append(time.perf_counter() - start)
        if past + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :], seconds


def _ties(model: Model) -> dict[str, str]:
    return {name: name.replace("past", "present") for name in model.inputs() if name.startswith("past")}


def _compile(model: Model, threads: int, target: str) -> tw.Model:
    import tilewright as tw

    state = {"state": _ties(model), "max_sizes": {"past": LONGEST}}
    return tw.compile(model.onnx, target, threads=threads, precision=model.precision, **state)


def load_session(model: Model, threads: int, target: str = "cpu") -> Step:
    session = _compile(model, threads, target).session()

    def step(feed: Inputs) -> np.ndarray:
        if feed["attention_mask"].size == 1:
            session.reset()
        return session.run(feed)[0]

    return step


def time_lengths(
    model: Model, threads: int, target: str, lengths: Sequence[int], around: int, rounds: int
) -> list[list[float]]:
    """For each length, our median seconds for a token in each round. They take turns, since memory's speed drifts."""
    compiled, random = _compile(model, threads, target), np.random.default_rng(0)
    _, heads, _, size = model.inputs()[next(iter(_ties(model)))].shape
    caches = {n: random.standard_normal((1, heads, n - around, size), "float32") for n in lengths}

    def median_near(length: int) -> float:
        session, seconds = compiled.session(dict.fromkeys(_ties(model), caches[length])), []
        for past in range(length - around, length + around + 1):
            feed = {"input_ids": np.zeros((1, 1), "int64"), "attention_mask": np.ones((1, past + 1), "int64")}
            start = time.perf_counter()
            session.run(feed)
            seconds.append(time.perf_counter() - start)
        return float(np.median(seconds))

    return np.transpose([list(map(median_near, lengths)) for _ in range(rounds)]).tolist()


def load_onnxruntime(model: Model, threads: int) -> Step:
    session, cache = onnxruntime_session(model.onnx, threads), {}
    empty = {name: array for name, array in model.inputs().items() if name in _ties(model)}

    def step(feed: Inputs) -> np.ndarray:
        logits, *following = session.run(None, feed | (empty if feed["attention_mask"].size == 1 else cache))
        cache.update(zip(empty, following, strict=True))
        return logits

    return step


def load_bound_onnxruntime(model: Model, threads: int) -> Step:
    """With I/O binding, each cache goes back and forth between two buffers, so that no run allocates one."""
    session, ties = onnxruntime_session(model.onnx, threads), _ties(model)
    _, heads, _, size = model.inputs()[next(iter(ties))].shape
    buffers = np.ones((len(ties), 2, heads * LONGEST * size), "float32")
    addresses = [[buffer.ctypes.data for buffer in pair] for pair in buffers]
    binding, logits = session.io_binding(), np.empty((1, 1, session.get_outputs()[0].shape[-1]), "float32")
    binding.bind_output("logits", "cpu", 0, buffers.dtype, logits.shape, logits.ctypes.data)

    def step(feed: Inputs) -> np.ndarray:
        past = feed["attention_mask"].size - 1
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for (name, output), pair in zip(ties.items(), addresses, strict=True):
            binding.bind_input(name, "cpu", 0, buffers.dtype, (1, heads, past, size), pair[past % 2])
            binding.bind_output(output, "cpu", 0, buffers.dtype, (1, heads, past + 1, size), pair[1 - past % 2])
        session.run_with_iobinding(binding)
        return logits

    return step


DECODERS = {OURS: load_session, BASELINE: load_onnxruntime, f"{BASELINE}, I/O binding": load_bound_onnxruntime}
