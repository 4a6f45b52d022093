"""Each engine behind one interface. All compute in the model's precision and are told the inputs' shapes beforehand."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import Model

# Telemetry goes off before any engine is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO does without it when it can't be imported.

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], list[np.ndarray]]

OURS = "tilewright"
BASELINE = "onnxruntime"


@dataclass(frozen=True)
class Engine:
    package: str
    load: Callable[[Model, Inputs, int], Run]
    convert: Callable[[Model], None] = lambda model: None  # Work done once for a model, and not measured.
    late_imports: tuple[str, ...] = ()  # Libraries that it imports on first use. No engine is charged for imports.

    @property
    def version(self) -> str | None:
        """None if the engine isn't installed."""
        if importlib.util.find_spec(self.package) is None:
            return None
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:  # A checkout on the path, or a build under another name.
            return importlib.import_module(self.package).__version__


def compile_tilewright(model: Model, inputs: Inputs, threads: int) -> Any:
    import tilewright as tw

    shapes = {name: array.shape for name, array in inputs.items()}
    return tw.compile(model.onnx, threads=threads, shapes=shapes, precision=model.precision)


def load_tilewright(model: Model, inputs: Inputs, threads: int) -> Run:
    return compile_tilewright(model, inputs, threads).run


def onnxruntime_session(
    source: Path | bytes, threads: int = 0, sizes: dict[str, int] | None = None, optimised: bool = True
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for symbol, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(symbol, size)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def load_onnxruntime(model: Model, inputs: Inputs, threads: int) -> Run:
    session = onnxruntime_session(model.onnx, threads, model.facts().sizes)
    return lambda inputs: session.run(None, inputs)


def load_openvino(model: Model, inputs: Inputs, threads: int) -> Run:
    import openvino

    core = openvino.Core()
    network = core.read_model(model.onnx)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if not model.unquantised:  # around integer products, it may pick what it likes
        settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[model.precision]
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).to_tuple())


def convert_for_ncnn(model: Model) -> None:
    folder = model.file(".derived") / "ncnn"
    log = folder / "pnnx.log"
    inputs = model.inputs()
    if any(len(array) != 1 for array in inputs.values()):
        raise RuntimeError("ncnn has no batch axis")
    if not log.exists():
        package = importlib.util.find_spec("pnnx")
        if package is None or package.origin is None:
            raise RuntimeError("its converter, pnnx, is not installed")
        # pnnx writes many files beside its input, so it gets a folder of its own.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").unlink(missing_ok=True)
        (folder / "model.onnx").symlink_to(model.onnx)
        types = {"float32": "f32", "int64": "i64"}
        shapes = ",".join(f"{list(array.shape)}{types[array.dtype.name]}" for array in inputs.values())
        command = [
            Path(package.origin).with_name("pnnx"),
            "model.onnx",
            "fp16=0",
            f"inputshape={shapes}".replace(" ", ""),
        ]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        for file in folder.iterdir():
            if file.is_file() and (result.returncode or file.name not in ("model.ncnn.param", "model.ncnn.bin")):
                file.unlink()
        log.write_text(result.stdout + result.stderr)
    if not (folder / "model.ncnn.param").exists():
        raise RuntimeError(f"pnnx can't convert it (see {log})")


def load_ncnn(model: Model, inputs: Inputs, threads: int) -> Run:
    import ncnn

    folder = model.file(".derived") / "ncnn"
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(str(folder / "model.ncnn.bin")):
        raise RuntimeError("pnnx left operators that ncnn lacks")

    def run(inputs: Inputs) -> list[np.ndarray]:
        # An ncnn.Mat borrows its array, has no batch axis and holds no 64-bit integers.
        arrays = [array[0].astype(np.int32) if array.dtype == np.int64 else array[0] for array in inputs.values()]
        with net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", ncnn.Mat(array))
            status, output = extractor.extract("out0")
            if status:
                raise RuntimeError(f"ncnn failed with status {status}")
            return [np.array(output)[np.newaxis]]

    return run


ENGINES = {
    OURS: Engine("tilewright", load_tilewright, late_imports=("llvmlite.binding", "onnx")),
    BASELINE: Engine("onnxruntime", load_onnxruntime),
    "openvino": Engine("openvino", load_openvino),
    "ncnn": Engine("ncnn", load_ncnn, convert_for_ncnn),
}
