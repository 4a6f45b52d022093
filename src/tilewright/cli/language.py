"""What the commands measure and say of a language model."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import asdict, dataclass

import numpy as np

import tilewright as tw
from tilewright.cli.terminal import Facts, Lines
from tilewright.compiler import roofline
from tilewright.dtype import as_dtype
from tilewright.llm.decoder import NO_DRAWS, PAST, Decoder
from tilewright.llm.description import Description
from tilewright.runtime.device import get_device
from tilewright.runtime.driver.instance import Trace
from tilewright.runtime.plan import Plan
from tilewright.runtime.relocate import storages_of
from tilewright.runtime.sizes import evaluate_size
from tilewright.target import CpuTarget, host_cpu, parse_target

_PROMPT_TOKENS, _NEW_TOKENS, _RUNS = 512, 64, 3
_FEWEST_BYTES = 1 << 20


@dataclass(frozen=True)
class Workload:
    """For each of `batch` sequences. The first new token comes from the prefill, and each other from a step."""

    prompt_tokens: int
    new_tokens: int
    batch: int

    @staticmethod
    def within(context: int, prompt_tokens: int | None, new_tokens: int | None, batch: int | None) -> Workload:
        """What is not given shrinks to fit."""
        new_tokens = new_tokens or max(2, min(_NEW_TOKENS, context - (prompt_tokens or context // 2)))
        prompt_tokens = prompt_tokens or max(1, min(_PROMPT_TOKENS, context - new_tokens))
        if prompt_tokens + new_tokens > context:
            raise tw.Error(
                f"a prompt of {prompt_tokens} tokens and {new_tokens} more are beyond the context of {context}."
            )
        return Workload(prompt_tokens, new_tokens, batch or 1)

    def prompts(self, vocabulary_size: int) -> list[list[int]]:
        return list(np.random.default_rng(0).integers(vocabulary_size, size=(self.batch, self.prompt_tokens)).tolist())


@dataclass(frozen=True)
class Traffic:
    """What a step of decoding must read, and how fast the device was measured to read so much."""

    bytes_per_step: int
    peak_gbps: float

    @staticmethod
    def measure(model: tw.Model, batch: int, past: int) -> Traffic:
        nbytes = _weight_bytes_read(model._plan) + batch * past * cache_bytes_per_token(model._plan)
        target = parse_target(model.target)
        return Traffic(nbytes, roofline.peak_bandwidth(target, model.threads, max(nbytes, _FEWEST_BYTES)) / 1e9)

    @property
    def least_seconds(self) -> float:
        return self.bytes_per_step / self.peak_gbps / 1e9

    def report(self, batch: int, seconds: float) -> tuple[Lines, Facts]:
        """Of a step that takes so long."""
        share, rate = self.least_seconds / seconds, batch / seconds
        reading = f"{self.bytes_per_step / 2**20:,.1f} MiB a step, at {share * self.peak_gbps:,.1f} GB/s"
        lines = [
            ("decode", f"{rate:,.1f} tokens/s ({seconds * 1e3:.2f} ms a step)"),
            ("bandwidth", f"{share:.0%} of the measured {self.peak_gbps:,.1f} GB/s ({reading})"),
        ]
        return lines, {"decode_tokens_per_second": rate, "bandwidth_share": share, **asdict(self)}


def cache_bytes_per_token(plan: Plan) -> int:
    ports = [state.current for state in plan.states]
    return sum(math.prod(n for n in port.shape if isinstance(n, int)) * as_dtype(port.dtype).bytes for port in ports)


def _weight_bytes_read(plan: Plan) -> int:
    """For one token. A step that picks rows from a table, such as an embedding, counts for the rows alone."""
    one_token = {"batch": 1, "length": 1, "scored": 1, "drawn": 0, "shown": 0, PAST: 0}
    total = 0
    for step in plan.steps:
        storages = [plan.storages[number] for number in storages_of([step])]
        if constants := sum(evaluate_size(x.nbytes, {}) for x in storages if x.kind == "constant"):
            total += min(constants, evaluate_size(step.nbytes, one_token))
    return total


def describe(plan: Plan) -> tuple[Lines, Facts]:
    described = Description.decode(plan.metadata)
    vocabulary, weight_bytes, cache_bytes = described.vocabulary, plan.constants.nbytes, cache_bytes_per_token(plan)
    has_template = "with a chat template" if vocabulary.template else "with no chat template"
    lines = [
        ("model", f"{described.architecture}, {described.vocabulary_size:,} token ids, context {described.context:,}"),
        ("tokenizer", has_template if vocabulary.tokenizer else f"none: {vocabulary.problem}"),
        ("memory", f"{weight_bytes / 2**20:,.1f} MiB of weights, and {cache_bytes / 2**10:,.1f} KiB of cache a token"),
    ]
    return lines, {
        "architecture": described.architecture,
        "vocabulary_size": described.vocabulary_size,
        "context": described.context,
        "has_tokenizer": bool(vocabulary.tokenizer),
        "has_chat_template": bool(vocabulary.template),
        "weight_bytes": weight_bytes,
        "cache_bytes_per_token": cache_bytes,
    }


def limit(model: tw.Model) -> tuple[Lines, Facts]:
    """The tokens a second that the bandwidth allows one sequence. None of the model's own code runs."""
    target = parse_target(model.target)
    if isinstance(target, CpuTarget):
        is_here = str(target) == str(host_cpu())
    else:
        is_here = get_device(target.kind, target.index).exists
    if not is_here:
        return [("limit", "not measured: the target is not this machine")], {"limit_tokens_per_second": None}
    traffic = Traffic.measure(model, 1, 0)
    reading = f"{traffic.bytes_per_step / 2**20:,.1f} MiB a token at the measured {traffic.peak_gbps:,.1f} GB/s"
    rate = 1 / traffic.least_seconds
    return [("limit", f"{rate:,.1f} tokens/s, to read {reading}")], {"limit_tokens_per_second": rate, **asdict(traffic)}


def time_generation(model: tw.LanguageModel, work: Workload, runs: int | None) -> tuple[Lines, Facts]:
    """Through the public interface, so that all that a user waits for counts."""
    prompts = work.prompts(model.vocabulary_size)

    def generate(count: int) -> tuple[float, float]:
        start = time.perf_counter()
        times = [time.perf_counter() for _ in model.stream(prompts, count, stop_at_end=False)]
        return times[0] - start, (times[-1] - times[0]) / (count - 1)

    generate(min(4, work.new_tokens))  # to warm up
    prefills, steps = zip(*(generate(work.new_tokens) for _ in range(runs or _RUNS)), strict=True)
    prefill = statistics.median(prefills)
    traffic = Traffic.measure(model._model, work.batch, work.prompt_tokens + work.new_tokens // 2)
    lines, facts = traffic.report(work.batch, statistics.median(steps))
    rate = work.batch * work.prompt_tokens / prefill
    lines = [
        ("workload", f"{work.batch} x ({work.prompt_tokens} + {work.new_tokens}) tokens, median of {len(steps)}"),
        ("prefill", f"{rate:,.1f} tokens/s ({prefill * 1e3:,.1f} ms to the first token)"),
        *lines,
    ]
    return lines, asdict(work) | {"runs": len(steps), "prefill_tokens_per_second": rate} | facts


class RepeatedRun(Decoder):
    """One run of the Plan, again and again from the same cache: a step after the prompt, or the prompt's last chunk."""

    def __init__(self, model: tw.LanguageModel, work: Workload, is_prefill: bool) -> None:
        super().__init__(model._model._executor)
        ids = self.start(work.prompts(model.vocabulary_size))
        length = min(work.prompt_tokens, self.chunk_length(work.batch)) if is_prefill else 1
        self._past = work.prompt_tokens - length if is_prefill else work.prompt_tokens
        if self._past:
            self.next_tokens(ids[:, : self._past], NO_DRAWS)
        self._model, self._work, self._is_prefill = model._model, work, is_prefill
        self._tokens = work.batch * length
        self._inputs = {
            "ids": np.ascontiguousarray(ids[:, -length:]),
            "padding": self._padding,
            "scored": np.arange(length - 1, self._tokens, length, dtype="int32"),
            "draws": NO_DRAWS,
            "shown": np.empty(0, "int32"),
        }

    def seconds(self) -> float:
        start = time.perf_counter()
        self._state.run(self._inputs)
        elapsed = time.perf_counter() - start
        self._state.shorten(PAST, self._past)
        return elapsed

    def report(self, seconds: float) -> tuple[Lines, Facts]:
        """Of a run that takes so long."""
        if self._is_prefill:
            rate = self._tokens / seconds
            lines = [("prefill", f"{rate:,.1f} tokens/s, in a run of {self._tokens}")]
            facts: Facts = {"prefill_tokens_per_second": rate}
        else:
            lines, facts = Traffic.measure(self._model, self._tokens, self._past).report(self._tokens, seconds)
        return lines, facts | {"prompt_tokens": self._work.prompt_tokens, "batch": self._work.batch}

    def trace(self) -> Trace:
        return self._state.trace(self._inputs)
