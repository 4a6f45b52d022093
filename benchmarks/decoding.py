"""Greedy generation with a key-value cache, for any engine."""

from __future__ import annotations

import numpy as np

from benchmarks.engines import Inputs, Run

TOKENS = 80
"""More past lengths than we remember shapes for, so that every step of every round meets new shapes, as in use."""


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
