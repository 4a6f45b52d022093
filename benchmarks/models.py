"""The models that are measured, and where their exported files live."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent

SUITES = {
    "main": (
        "resnet18",
        "resnet50",
        "vgg11",
        "alexnet",
        "squeezenet",
        "mobilenetv2",
        "shufflenetv2",
        "ghostnet",
        "vit",
        "minilm",
    ),
    # Not for tuning on: these show whether speed carries over to other models.
    "held-out": ("efficientnet", "densenet", "convnext", "bert", "resnet50-batch16"),
    "int8": ("resnet50-int8", "minilm-int8"),
}
NAMES = tuple(name for suite in SUITES.values() for name in suite)
TRANSFORMERS = ("bert-base", "vit-b16", "detr", "whisper-encoder", "whisper-decoder", "distilgpt2")
"""Exported with symbolic sizes, by `benchmarks.transformer_export`."""


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_BENCH_CACHE", "~/.cache/tilewright-bench")).expanduser().resolve()


@dataclass(frozen=True)
class Facts:
    """What was learnt about a model while exporting it."""

    weights: str  # The published model's name, or "seeded".
    flops: int  # Of its convolutions and matrix products, done directly.
    sizes: dict[str, int]  # The value that each symbolic size has in the saved inputs.


@dataclass(frozen=True)
class Model:
    name: str
    precision: str = "float32"  # What the engines that can are asked to compute in.

    def file(self, suffix: str) -> Path:
        return cache_folder() / f"{self.name}{suffix}"

    @property
    def onnx(self) -> Path:
        return self.file(".onnx")

    @property
    def unquantised(self) -> Model | None:
        """The float32 model that this one was made from."""
        return Model(self.name.removesuffix("-int8")) if self.name.endswith("-int8") else None

    @property
    def is_exported(self) -> bool:
        return all(self.file(suffix).exists() for suffix in (".onnx", ".npz", ".json"))

    def inputs(self) -> dict[str, np.ndarray]:
        with np.load(self.file(".npz")) as arrays:
            return dict(arrays)

    def facts(self) -> Facts:
        return Facts(**json.loads(self.file(".json").read_text()))


def export_missing(models: list[Model], exporter: str = "benchmarks.export") -> None:
    """Exports in a child process, so that PyTorch's memory and threads are gone before anything is timed."""
    missing = [model.name for model in models if not model.is_exported]
    if not missing:
        return
    export = subprocess.run([sys.executable, "-m", exporter, *missing], cwd=ROOT, stdout=sys.stderr)
    if export.returncode:
        sys.exit("Exporting failed. It needs the packages of the extra 'bench': pip install -e '.[bench]'")
