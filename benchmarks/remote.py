"""Starts an engine's process, cut off from the network, and talks to it."""

from __future__ import annotations

import functools
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import ROOT

LOOPBACK_ONLY = ROOT / "tools" / "loopback-only"


class EngineError(Exception):
    """An engine raised an exception or crashed."""


@dataclass(frozen=True)
class FirstResult:
    outputs: list[np.ndarray]
    load_seconds: float  # Reading and compiling.
    seconds: float  # That, and the first run.
    peak_bytes: int | None  # Above the level after imports.


@functools.cache
def can_isolate() -> bool:
    try:
        return subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


class Worker:
    """With a `source` folder, it imports Tilewright from there."""

    def __init__(self, kernel_cache: Path, source: Path | None = None) -> None:
        paths = os.pathsep.join(filter(None, [source and str(source), os.environ.get("PYTHONPATH")]))
        isolation = [LOOPBACK_ONLY] if can_isolate() else []
        self.process = subprocess.Popen(
            [*isolation, sys.executable, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env={**os.environ, "TILEWRIGHT_CACHE": str(kernel_cache), "PYTHONPATH": paths},
        )

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `benchmarks.worker.Service`."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            result, error = pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError):
            raise EngineError(f"its process ended with status {self.process.wait()}") from None
        if error:
            raise EngineError(error)
        return result

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
