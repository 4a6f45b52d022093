"""What each command does."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewright as tw
from tilewright.cli import arrays
from tilewright.cli.shapes import format_shape, parse_bounds, parse_shapes, parse_ties
from tilewright.cli.terminal import progress_bar, report
from tilewright.cli.timing import time_model, time_runs
from tilewright.files import atomic_write

if TYPE_CHECKING:
    import onnx

    from tilewright.runtime.plan import State

SAVED_SUFFIX = ".tw"
LIBRARY_SUFFIX = ".so"
DEMO_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    threads: int | None = None
    shape_options: list[str] | None = None
    precision: str | None = None
    remote: str | None = None
    log: Path | None = None
    state: list[str] | None = None
    max_sizes: list[str] | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return parse_shapes(self.shape_options or [])


def compile_with_progress(source: Path | onnx.ModelProto, settings: Settings) -> tw.Model:
    with progress_bar("reading the model") as progress:
        target, shapes, precision = settings.target or "cpu", settings.shapes or None, settings.precision or "float32"
        return tw.compile(
            source,
            target,
            threads=settings.threads,
            shapes=shapes,
            precision=precision,
            state=parse_ties(settings.state or []),
            max_sizes=parse_bounds(settings.max_sizes or []),
            log=settings.log,
            progress=progress,
        )


def open_model(path: Path, settings: Settings) -> tw.Model:
    if path.suffix.lower() == SAVED_SUFFIX and (settings.target or settings.precision or settings.log):
        option = "--target" if settings.target else "--precision" if settings.precision else "--log"
        raise tw.Error(f"{path} is already compiled, so {option} can't apply. Compile its ONNX file again.")
    if settings.remote:
        return open_remote_model(path, settings.remote, settings)
    if path.suffix.lower() != SAVED_SUFFIX:
        return compile_with_progress(path, settings)
    return tw.load(path, threads=settings.threads)


def open_remote_model(path: Path, remote: str, settings: Settings) -> tw.Model:
    from tilewright.cli.remote import RemoteModel, open_session, server_cpu
    from tilewright.runtime.saved import load_plan
    from tilewright.target.cpu import reported_cpu

    session = open_session(remote)
    triple, name, features, cores = server_cpu(session)
    if path.suffix.lower() == SAVED_SUFFIX:
        return RemoteModel(session, load_plan(path), settings.threads or cores)
    target = str(reported_cpu(triple, name, features)) if settings.target in (None, "cpu") else settings.target
    model = compile_with_progress(path, replace(settings, target=target, threads=settings.threads or cores))
    return RemoteModel(session, model._plan, model.threads)


def check_shapes(settings: Settings, inputs: arrays.Arrays) -> None:
    """The compiler never sees --shape for a saved model, and it must not go unheeded."""
    for name, shape in settings.shapes.items():
        if name not in inputs:
            raise tw.Error(f"--shape names {name!r}, but the inputs are {list(inputs)}.")
        if inputs[name].shape != shape:
            actual = format_shape(inputs[name].shape)
            raise tw.Error(f"input {name!r} has the shape {actual}, but --shape says {format_shape(shape)}.")


def describe(name: str, tensor: tw.TensorSpec | np.ndarray) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype), "shape": list(tensor.shape)}


def tensor_lines(label: str, tensors: Sequence[dict[str, Any]]) -> list[tuple[str, str]]:
    return [(label, f"{tensor['name']}: {tensor['dtype']} {format_shape(tensor['shape'])}") for tensor in tensors]


def target_line(model: tw.Model) -> tuple[str, str]:
    return "target", f"{model.target}, {model.threads} thread{'s' * (model.threads != 1)}"


def demo(settings: Settings, as_json: bool) -> None:
    from tilewright.cli.resnet import resnet18

    with progress_bar("building ResNet-18 and its float64 reference"):
        example = resnet18()
    start = time.perf_counter()
    model = compile_with_progress(example.model, settings)
    seconds = time.perf_counter() - start

    inputs = {"image": example.image}
    (output,) = model.run(inputs)
    error = float(np.linalg.norm(output - example.expected) / np.linalg.norm(example.expected))
    if not error <= DEMO_TOLERANCE:
        raise tw.Error(f"the demo's result is wrong: its relative error is {error:.1e}, above {DEMO_TOLERANCE:.0e}.")
    timing = time_runs(lambda: model.run(inputs))

    lines = [
        ("model", f"ResNet-18 with seeded weights, float32 {format_shape(example.image.shape)}"),
        target_line(model),
        ("compiled", f"in {seconds:.2f} s"),
        ("checked", f"relative error {error:.1e} against NumPy in float64 (limit {DEMO_TOLERANCE:.0e})"),
        ("time", str(timing)),
    ]
    facts = {"target": model.target, "threads": model.threads, "compile_seconds": seconds, "relative_error": error}
    report(lines, facts | asdict(timing), as_json)


def compile_model(path: Path, output: Path | None, settings: Settings, as_json: bool) -> None:
    if path.suffix.lower() == SAVED_SUFFIX:
        raise tw.Error(f"{path} is already compiled: expected an ONNX file.")
    if output and output.suffix.lower() not in (SAVED_SUFFIX, LIBRARY_SUFFIX):
        raise tw.Error(f"the output file must end in {SAVED_SUFFIX} or {LIBRARY_SUFFIX}, but is {output}.")
    start = time.perf_counter()
    model = compile_with_progress(path, settings)
    seconds = time.perf_counter() - start
    output = output or path.with_suffix(SAVED_SUFFIX)
    model.save(output)

    size = output.stat().st_size
    inputs = [describe(spec.name, spec) for spec in model.inputs]
    outputs = [describe(spec.name, spec) for spec in model.outputs]
    lines = [
        *tensor_lines("input", inputs),
        *tensor_lines("output", outputs),
        *(("state", f"{x.current.name}, {_how_it_changes(x)}") for x in model._plan.states),
        target_line(model),
        ("compiled", f"in {seconds:.2f} s"),
        ("saved", f"{output} ({size / 2**20:.1f} MiB)"),
    ]
    facts = {"file": str(output), "bytes": size, "target": model.target, "compile_seconds": seconds}
    if output.suffix.lower() == LIBRARY_SUFFIX:
        facts["header"] = str(output.with_suffix(".h"))
        lines.append(("header", str(facts["header"])))
    report(lines, facts | {"inputs": inputs, "outputs": outputs}, as_json)


def _how_it_changes(state: State) -> str:
    if state.next.storage != state.current.storage:
        return f"replaced by {state.next.name}"
    return "which never changes" if state.capacity == state.current.shape else "appended to in place"


def run(
    path: Path,
    input_files: list[str],
    output: Path | None,
    settings: Settings,
    as_json: bool,
    *,
    check: bool = False,
    tolerance: float | None = None,
) -> None:
    if tolerance is not None and not (check and tolerance >= 0):
        raise tw.Error("--tolerance takes a number that is not negative, and goes with --check.")
    if check and (settings.remote or path.suffix.lower() == SAVED_SUFFIX):
        raise tw.Error("--check needs the model's ONNX file, and runs it on this machine.")
    given = arrays.read_inputs(input_files)
    model = open_model(path, settings)
    if output:
        arrays.check_output_file(output, model.outputs)
    inputs = complete_inputs(given, model, settings) if check else arrays.name_inputs(given, model.inputs)
    check_shapes(settings, inputs)
    results = arrays.name_outputs(model.run(inputs), model.outputs)
    if output:
        arrays.write_outputs(output, results)

    outputs = [describe(name, array) for name, array in results.items()]
    lines = [*tensor_lines("output", outputs), ("saved", str(output or "nothing: --output names a file"))]
    facts: dict[str, Any] = {"outputs": outputs, "file": str(output) if output else None}
    if check:
        from tilewright.cli.check import check_model

        recompile = functools.partial(compile_with_progress, settings=settings)
        verdict = check_model(path, model, inputs, results, recompile, settings.precision, tolerance)
        lines.append(("checked", f"error {verdict.error:.1e} against ONNX's reference (limit {verdict.tolerance:.0e})"))
        facts |= asdict(verdict)
    report(lines, facts, as_json)


def complete_inputs(given: arrays.GivenArrays, model: tw.Model, settings: Settings) -> arrays.Arrays:
    inputs = arrays.name_inputs(given, model.inputs)
    for spec in model.inputs:
        if spec.name not in inputs:
            inputs[spec.name] = arrays.make_up_input(spec, settings.shapes.get(spec.name, spec.shape))
    check_shapes(settings, inputs)
    return inputs


def bench(path: Path, input_files: list[str], runs: int | None, settings: Settings, as_json: bool) -> None:
    given = arrays.read_inputs(input_files)
    start = time.perf_counter()
    model = open_model(path, settings)
    seconds = time.perf_counter() - start

    inputs = complete_inputs(given, model, settings)
    timing = time_model(model, inputs, runs)

    described = [describe(name, array) for name, array in inputs.items()]
    lines = [
        *tensor_lines("input", described),
        target_line(model),
        ("ready", f"in {seconds:.2f} s"),
        ("time", str(timing)),
    ]
    facts = {"inputs": described, "target": model.target, "threads": model.threads, "load_seconds": seconds}
    report(lines, facts | asdict(timing), as_json)


def profile(
    path: Path,
    input_files: list[str],
    runs: int | None,
    settings: Settings,
    *,
    trace: Path | None,
    html: Path | None,
    in_order: bool,
    as_json: bool,
) -> None:
    from tilewright.cli.profile.measure import measure
    from tilewright.cli.profile.page import html_page
    from tilewright.cli.profile.table import print_profile
    from tilewright.cli.profile.trace import chrome_trace

    forms = (trace, ".json", chrome_trace), (html, ".html", html_page)
    for file, suffix, _ in forms:
        if file and (file.suffix.lower() != suffix or not file.parent.is_dir()):
            raise tw.Error(f"can't write {file}: expected a name that ends in {suffix}, in a folder that exists.")
    given = arrays.read_inputs(input_files)
    model = open_model(path, settings)
    with progress_bar("profiling") as progress:
        measured = measure(path.name, model, complete_inputs(given, model, settings), runs, progress)
    for file, _, render in forms:
        if file:
            with atomic_write(file) as output:
                output.write(render(measured).encode())
    if as_json:
        report([], measured.as_json(), as_json)
    else:
        print_profile(measured, in_order)


def devices(as_json: bool) -> None:
    from tilewright.cli.gpus import survey_gpus
    from tilewright.runtime.cpu import available_cores
    from tilewright.target import host_cpu

    cpu, cores = host_cpu(), available_cores()
    lines = [
        ("cpu", f"{cpu.name} ({cpu.triple})"),
        ("  cores", str(cores)),
        ("  vectors", f"{cpu.registers} registers of {cpu.vector_bits} bits"),
        ("  caches", f"L1 {cpu.l1_bytes // 1024} KiB, L2 {cpu.l2_bytes // 1024} KiB"),
    ]
    device = {
        "target": "cpu",
        "name": cpu.name,
        "triple": cpu.triple,
        "cores": cores,
        "vector_bits": cpu.vector_bits,
        "registers": cpu.registers,
        "l1_bytes": cpu.l1_bytes,
        "l2_bytes": cpu.l2_bytes,
        "features": sorted(cpu.features),
    }
    gpu_lines, gpus, absent = survey_gpus()
    report(lines + gpu_lines, {"devices": [device, *gpus], "absent": absent}, as_json)
