"""The process in which one engine runs one model. It answers the calls of `benchmarks.remote.Worker`."""

from __future__ import annotations

import importlib
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.decoding import DECODERS, generate, time_tokens
from benchmarks.engines import ENGINES, OURS, Inputs, Run, compile_tilewright, onnxruntime_session
from benchmarks.memory import PeakMemory
from benchmarks.models import Model
from benchmarks.remote import FirstResult


class Service:
    run: Run
    inputs: Inputs

    def load(self, engine_name: str, model: Model, threads: int) -> FirstResult:
        """Goes from the model's file to a first result."""
        engine = ENGINES[engine_name]
        engine.convert(model)
        self.inputs = model.inputs()
        for module in (engine.package, *engine.late_imports):
            importlib.import_module(module)

        memory = PeakMemory()
        start = time.perf_counter()
        self.run = engine.load(model, self.inputs, threads)
        loaded = time.perf_counter()
        outputs = self.run(self.inputs)
        return FirstResult(outputs, loaded - start, time.perf_counter() - start, memory.rise())

    def first_result(self, *arguments: object) -> tuple[float, int]:
        """Seconds and peak bytes of a new process that runs first_result.py. Both engines may keep their bytecode."""
        command = [sys.executable, "-m", "benchmarks.first_result", *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        start = time.time()
        end, peak = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()
        return float(end) - start, int(peak) * (1 if sys.platform == "darwin" else 1024)

    def load_pytorch(self, engine_name: str, model_name: str, threads: int, precision: str) -> FirstResult:
        """A module, eager or under one of torch.compile's back ends."""
        from benchmarks import torch_compile  # here, since it imports parts of Tilewright

        self.run, self.inputs, first = torch_compile.load(engine_name, model_name, threads, precision)
        return first

    def load_file(self, path: Path, inputs: Inputs, target: str, threads: int, precision: str) -> list[np.ndarray]:
        """Compiles with Tilewright, and gives the outputs. On CUDA, the inputs that are timed lie on the device."""
        shapes = {name: array.shape for name, array in inputs.items()}
        model = importlib.import_module(OURS).compile(path, target, threads=threads, shapes=shapes, precision=precision)
        self.run, self.inputs = model.run, inputs
        if target == "cuda":
            torch = importlib.import_module("torch")
            self.inputs = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
            self.run = lambda given: (model.run(given), torch.cuda.synchronize())[0]
        return model.run(inputs)

    def load_litert(self, path: Path, threads: int) -> tuple[Inputs, list[np.ndarray]]:
        """Gives seeded inputs, and their outputs."""
        from benchmarks.tflite import load_litert

        self.run, self.inputs = load_litert(path, threads)
        return self.inputs, self.run(self.inputs)

    def load_library(self, engine_name: str, library: str, folder: Path, threads: int) -> FirstResult:
        """One that was written for ONNX Runtime."""
        from benchmarks import drop_in

        job, first = drop_in.load(engine_name, library, folder, threads)
        self.run, self.inputs = lambda _: job(), {}
        return first

    def time(self, seconds: float) -> float:
        """The median time of a run in a burst of about that length."""
        return statistics.median(self._burst(seconds))

    def mean_time(self, seconds: float) -> float:
        return statistics.mean(self._burst(seconds))

    def _burst(self, seconds: float) -> list[float]:
        times: list[float] = []
        while sum(times) < seconds:
            start = time.perf_counter()
            self.run(self.inputs)
            times.append(time.perf_counter() - start)
        # The first run wakes the threads and fills the caches; that is negligible if it took the whole burst.
        return times[1:] or times

    def save(self, model: Model, threads: int, path: Path) -> None:
        compile_tilewright(model, model.inputs(), threads).save(path)

    def load_symbolic(self, engine_name: str, model: Model, threads: int, settings: dict | None = None) -> None:
        """Loads without telling the engine any sizes. `settings` are for our compiler."""
        self.inputs = model.inputs()
        if engine_name == OURS:
            self.run = importlib.import_module(OURS).compile(model.onnx, threads=threads, **settings or {}).run
        else:
            session = onnxruntime_session(model.onnx, threads)
            self.run = lambda inputs: session.run(None, inputs)

    def outputs(self, inputs: Inputs) -> list[np.ndarray]:
        return self.run(inputs)

    def start_generating(self) -> np.ndarray:
        """Gives a decoder's tokens. From now on, a run generates them all."""
        step = self.run
        self.run = lambda prompt: [generate(step, prompt)]
        return self.run(self.inputs)[0]

    def load_decoder(self, engine_name: str, model: Model, threads: int, *target: str) -> None:
        """Only ours takes a target."""
        self.step, self.inputs = DECODERS[engine_name](model, threads, *target), model.inputs()

    def time_tokens(self) -> tuple[list[int], list[float]]:
        return time_tokens(self.step, self.inputs["input_ids"][0].tolist())


def main() -> None:
    # Whatever an engine prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    service = Service()
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = (getattr(service, method)(*arguments), None)
        except Exception as error:
            reply = (None, f"{type(error).__name__}: {error}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
