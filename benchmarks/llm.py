"""Language models: against llama.cpp on the same GGUF files, or with --target cuda against the GPU's bandwidth."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks import console, llm_files, llm_gpu
from benchmarks.remote import ROOT

OURS, PEER = "tilewright", "llama.cpp"
MODELS = (llm_files.PUBLISHED_NAME, llm_files.SEEDED_NAME)
PROMPT_TOKENS, NEW_TOKENS, SCORED_TOKENS = 512, 33, 256


@dataclass(frozen=True)
class Result:
    """The best speeds of its processes, in tokens a second, and the highest peak of those that are warm."""

    prefill: float
    decode: float
    peak_bytes: int
    cold_peak_bytes: int
    cold_seconds: float
    warm_seconds: float
    divergence: float


class Contest:
    """Each process starts from a model's file, as a user's would."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        np.save(folder / "ids.npy", prompt_ids())

    def reference(self, model: str) -> np.ndarray:
        """The float16 model's logits, by llama.cpp."""
        self._start(PEER, llm_files.gguf_file(model, "F16", self._threads), self._folder, 0, scores=True)
        return np.load(self._folder / f"{PEER}.npy")

    def run(self, path: Path, engines: Sequence[str], rounds: int, reference: np.ndarray | None) -> dict[str, Result]:
        """The engines take turns. The first round has an empty compilation cache; the file is in memory for all."""
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass
        starts: dict[str, list[dict[str, float]]] = {engine: [] for engine in engines}
        with tempfile.TemporaryDirectory() as cache:
            for number in range(rounds):
                for engine in engines:
                    scores = reference is not None and number == rounds - 1
                    starts[engine].append(self._start(engine, path, Path(cache), NEW_TOKENS, scores))
        return {engine: self._result(engine, starts[engine], reference) for engine in engines}

    def _result(self, engine: str, starts: list[dict[str, float]], reference: np.ndarray | None) -> Result:
        cold, *warm = starts
        return Result(
            prefill=max(start["prefill"] for start in starts),
            decode=max(start["decode"] for start in starts),
            peak_bytes=int(max(start["peak_bytes"] for start in warm)),
            cold_peak_bytes=int(cold["peak_bytes"]),
            cold_seconds=cold["seconds"],
            warm_seconds=min(start["seconds"] for start in warm),
            divergence=np.nan if reference is None else divergence(reference, np.load(self._folder / f"{engine}.npy")),
        )

    def _start(self, engine: str, path: Path, cache: Path, new_tokens: int, scores: bool) -> dict[str, float]:
        arguments = [engine, path, self._threads, self._folder / "ids.npy", new_tokens]
        arguments += [SCORED_TOKENS, self._folder / f"{engine}.npy"] if scores else []
        command = [sys.executable, "-m", "benchmarks.llm_worker", *map(str, arguments)]
        environment, began = {**os.environ, "TILEWRIGHT_CACHE": str(cache)}, time.time()
        process = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
        if process.returncode:
            sys.exit(f"{engine} failed on {path}:\n{process.stderr[-2000:]}")
        measured = json.loads(process.stdout)
        return measured | {"seconds": measured["first_token_at"] - began}


def prompt_ids() -> list[int]:
    """English prose that every Python has: its reference manual, on the execution model."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(llm_files.published_file("tokenizer.json")))
    return tokenizer.encode(" ".join(topics["execmodel"].replace("*", "").split())).ids[:PROMPT_TOKENS]


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """The mean over the rows of KL(reference || logits), in nats."""

    def log_chances(row: np.ndarray) -> np.ndarray:
        shifted = row.astype("float64") - row.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = zip(map(log_chances, reference), map(log_chances, logits), strict=True)
    return statistics.fmean(float((np.exp(p) * (p - q)).sum()) for p, q in pairs)


def print_results(results: dict[str, dict[str, Result]], threads: int) -> None:
    header = ["Model", "Engine", "Prefill/s", "Decode/s", "Peak MiB", "cold", "First token, s", "cold", "KL"]
    rows = [
        [
            case,
            engine,
            f"{x.prefill:.0f}",
            f"{x.decode:.1f}",
            *map(console.mebibytes, (x.peak_bytes, x.cold_peak_bytes)),
            f"{x.warm_seconds:.2f}",
            f"{x.cold_seconds:.2f}",
            f"{x.divergence:.4g}",
        ]
        for case, engines in results.items()
        for engine, x in engines.items()
    ]
    console.print_table(f"{console.cpu_name()}, {threads} threads, a prompt of {PROMPT_TOKENS} tokens", header, rows)
    fields = ("prefill", "decode", "peak_bytes", "cold_peak_bytes", "divergence")
    ratios = {
        case: [getattr(engines[OURS], name) / getattr(engines[PEER], name) for name in fields]
        for case, engines in results.items()
        if len(engines) == 2
    }
    if ratios:
        ratios["geometric mean"] = np.exp(np.log(list(ratios.values())).mean(0)).tolist()
        rows = [[case, *(f"{ratio:.2f}" for ratio in row)] for case, row in ratios.items()]
        console.print_table("Ours ÷ llama.cpp's", ["Model", "Prefill", "Decode", "Peak", "Cold peak", "KL"], rows)


def race(options: argparse.Namespace) -> dict[str, object]:
    if PEER in options.engines and importlib.util.find_spec("llama_cpp") is None:
        sys.exit("llama.cpp is missing: CMAKE_ARGS=-DLLAVA_BUILD=OFF pip install llama-cpp-python")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(Path(folder), options.threads)
        for model in options.models:
            reference = None if options.no_divergence else contest.reference(model)
            for kind in options.types:
                path = llm_files.gguf_file(model, kind, options.threads)
                console.progress(f"running {path.name}")
                results[f"{model} {kind}"] = contest.run(path, options.engines, 1 + options.rounds, reference)
    print_results(results, options.threads)
    return {case: {engine: asdict(x) for engine, x in engines.items()} for case, engines in results.items()}


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--target", default="cpu", help="cpu (the default), or a GPU such as cuda")
    parser.add_argument("--rounds", type=console.positive, default=1, help="after the one that is cold (default: 1)")
    on_cpu, on_gpu = parser.add_argument_group("on the CPU"), parser.add_argument_group("on a GPU")
    console.add_names(on_cpu, "--models", MODELS, MODELS)
    console.add_names(on_cpu, "--types", llm_files.TYPES, llm_files.TYPES)
    console.add_names(on_cpu, "--engines", (OURS, PEER), (OURS, PEER))
    on_cpu.add_argument("--no-divergence", action="store_true", help="skip the comparison with the float16 model")
    console.add_names(on_gpu, "--cases", llm_gpu.CASES, list(llm_gpu.CASES))
    on_gpu.add_argument("--tiny", action="store_true", help="shrink every size, to try the benchmark on an emulator")
    options = parser.parse_args()
    if options.target == "cpu":
        results = race(options)
    else:
        results = llm_gpu.run(options.target, options.cases, options.rounds, options.tiny)
    console.write_json(options.json, results)


if __name__ == "__main__":
    main()
