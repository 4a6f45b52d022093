"""What each command does."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewright as tw
from tilewright.cli import arrays
from tilewright.cli.shapes import format_shape, parse_bounds, parse_shapes, parse_ties
from tilewright.cli.sources import is_language_source
from tilewright.cli.terminal import Facts, Lines, brief_target, progress_bar, report
from tilewright.cli.timing import gather_times, time_model, time_runs
from tilewright.files import atomic_write
from tilewright.frontends.formats import is_onnx

if TYPE_CHECKING:
    import onnx

    from tilewright.llm.settings import Sampling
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
    weights: str | None = None
    context: int | None = None
    calibration: Path | None = None
    max_error: float | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return parse_shapes(self.shape_options or [])

    @property
    def quantising(self) -> dict[str, object]:
        return {"--calibration": self.calibration, "--max-error": self.max_error is not None}

    def feeds(self, source: Path | onnx.ModelProto) -> list[arrays.Arrays] | None:
        """The calibration data. How its arrays are cut up depends on the model's inputs."""
        if self.calibration is None:
            return None
        from tilewright.api import read_model

        inputs = read_model(source, self.shapes or None).inputs
        specs = [(x.name, x.dtype, [size if isinstance(size, int) else None for size in x.shape]) for x in inputs]
        return arrays.read_calibration(self.calibration, specs)


@dataclass(frozen=True)
class Tokens:
    """What a language model is timed on."""

    prompt: int | None = None
    new: int | None = None
    batch: int | None = None
    prefill: bool = False

    def refuse(self, path: Path) -> None:
        given = {"--prompt-tokens": self.prompt, "--new-tokens": self.new, "--batch": self.batch}
        refuse(given | {"--prefill": self.prefill}, f"{path} is not a language model")


def refuse(options: Mapping[str, object], reason: str) -> None:
    """No option may go unheeded."""
    for name, value in options.items():
        if value:
            raise tw.Error(f"{reason}, so {name} can't apply.")


def compile_with_progress(source: Path | onnx.ModelProto, settings: Settings) -> tw.Model:
    with progress_bar("reading the model") as progress:
        target, shapes, precision = settings.target or "cpu", settings.shapes or None, settings.precision or "float32"
        return tw.compile(
            source,
            target,
            threads=settings.threads,
            shapes=shapes,
            precision=precision,
            calibration=settings.feeds(source),
            max_error=settings.max_error,
            weights=settings.weights,
            state=parse_ties(settings.state or []),
            max_sizes=parse_bounds(settings.max_sizes or []),
            log=settings.log,
            progress=progress,
        )


def open_model(path: Path, settings: Settings, input_files: Sequence[str] = ()) -> tw.Model | tw.LanguageModel:
    if path.suffix.lower() == SAVED_SUFFIX:
        return _load(path, settings, input_files)
    if is_language_source(path):
        return compile_language_model(path, settings, input_files)
    refuse({"--context": settings.context}, f"{path} is not a language model")
    return (
        open_remote_model(path, settings.remote, settings) if settings.remote else compile_with_progress(path, settings)
    )


def _load(path: Path, settings: Settings, input_files: Sequence[str]) -> tw.Model | tw.LanguageModel:
    options: dict[str, object] = {"--target": settings.target, "--precision": settings.precision, "--log": settings.log}
    options |= settings.quantising
    refuse(options | {"--weights": settings.weights, "--context": settings.context}, f"{path} is already compiled")
    if settings.remote:
        return open_remote_model(path, settings.remote, settings)
    model = tw.load(path, threads=settings.threads)
    if not isinstance(model, tw.Model):
        _refuse_for_language_model(path, settings, input_files)
    return model


def compile_language_model(path: Path, settings: Settings, input_files: Sequence[str] = ()) -> tw.LanguageModel:
    _refuse_for_language_model(path, settings, input_files)
    with progress_bar("reading the model") as progress:
        return tw.compile_llm(
            path.as_posix(),
            settings.target or "cpu",
            weights=settings.weights,
            context=settings.context,
            threads=settings.threads,
            progress=progress,
        )


def _refuse_for_language_model(path: Path, settings: Settings, input_files: Sequence[str]) -> None:
    options = {"--shape": settings.shape_options, "--precision": settings.precision, "--remote": settings.remote}
    more = {"--log": settings.log, "--state": settings.state, "--max-size": settings.max_sizes, "INPUT": input_files}
    refuse(options | more | settings.quantising, f"{path} is a language model")


def open_remote_model(path: Path, remote: str, settings: Settings) -> tw.Model:
    from tilewright.remote import RemoteModel, open_session, server_cpu
    from tilewright.runtime.saved import load_plan
    from tilewright.target.cpu import reported_cpu

    session = open_session(remote)
    triple, name, features, cores = server_cpu(session)
    if path.suffix.lower() == SAVED_SUFFIX:
        plan = load_plan(path)
        refuse({"--remote": plan.metadata}, f"{path} is a language model")
        return RemoteModel(session, plan, settings.threads or plan.threads or cores)
    target = str(reported_cpu(triple, name, features)) if settings.target in (None, "cpu") else settings.target
    model = compile_with_progress(path, replace(settings, target=target, threads=settings.threads or cores))
    remote_model = RemoteModel(session, model._plan, model.threads)
    remote_model._quantisation = model.quantisation
    return remote_model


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


def target_line(model: tw.Model | tw.LanguageModel) -> tuple[str, str]:
    return "target", brief_target(model.target, model.threads)


def quantisation_report(model: tw.Model | tw.LanguageModel) -> tuple[Lines, Facts]:
    chosen = model.quantisation if isinstance(model, tw.Model) else None
    return ([], {}) if chosen is None else (chosen.lines(), {"quantisation": asdict(chosen)})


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
    model = open_model(path, settings)
    seconds = time.perf_counter() - start
    output = output or (path.with_suffix(SAVED_SUFFIX) if path.is_file() else Path(_short_name(path) + SAVED_SUFFIX))
    model.save(output)

    size, (lines, described) = output.stat().st_size, _interface(model)
    quantised_lines, quantised = quantisation_report(model)
    lines += [
        *quantised_lines,
        target_line(model),
        ("compiled", f"in {seconds:.2f} s"),
        ("saved", f"{output} ({size / 2**20:.1f} MiB)"),
    ]
    facts = {"file": str(output), "bytes": size, "target": model.target, "compile_seconds": seconds}
    if output.suffix.lower() == LIBRARY_SUFFIX:
        facts["header"] = str(output.with_suffix(".h"))
        lines.append(("header", str(facts["header"])))
    report(lines, facts | described | quantised, as_json)


def _short_name(path: Path) -> str:
    """Of a folder, or of a model on the Hub."""
    return path.resolve().name.removesuffix(".gguf")


def _interface(model: tw.Model | tw.LanguageModel) -> tuple[Lines, Facts]:
    if not isinstance(model, tw.Model):
        from tilewright.cli import language

        return language.describe(model._model._plan)
    inputs = [describe(spec.name, spec) for spec in model.inputs]
    outputs = [describe(spec.name, spec) for spec in model.outputs]
    states = [("state", f"{x.current.name}, {_how_it_changes(x)}") for x in model._plan.states]
    lines = [*tensor_lines("input", inputs), *tensor_lines("output", outputs), *states]
    return lines, {"inputs": inputs, "outputs": outputs}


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
    if check and (settings.remote or path.suffix.lower() == SAVED_SUFFIX or not is_onnx(path)):
        raise tw.Error("--check needs the model's ONNX file, and runs it on this machine.")
    if check and settings.calibration:
        raise tw.Error("--check can't apply to a model that is being quantised, whose report gives its error.")
    if check and settings.weights and tolerance is None:
        raise tw.Error("--weights changes the model's results, so --check needs a --tolerance.")
    given = arrays.read_inputs(input_files)
    model = None if is_language_source(path) else open_model(path, settings)
    if not isinstance(model, tw.Model):
        raise tw.Error(f"{path} is a language model, which takes text: use 'tilewright chat'.")
    if output:
        arrays.check_output_file(output, model.outputs)
    inputs = complete_inputs(given, model, settings) if check else arrays.name_inputs(given, model.inputs)
    check_shapes(settings, inputs)
    results = arrays.name_outputs(model.run(inputs), model.outputs)
    if output:
        arrays.write_outputs(output, results)

    outputs = [describe(name, array) for name, array in results.items()]
    lines, facts = quantisation_report(model)
    lines += [*tensor_lines("output", outputs), ("saved", str(output or "nothing: --output names a file"))]
    facts |= {"outputs": outputs, "file": str(output) if output else None}
    if check:
        from tilewright.cli.check import check_model

        recompile = functools.partial(compile_with_progress, settings=settings)
        verdict = check_model(path, model, inputs, results, recompile, settings.precision, tolerance)
        lines.append(("checked", f"error {verdict.error:.1e} against ONNX's reference (limit {verdict.tolerance:.0e})"))
        facts |= asdict(verdict)
    report(lines, facts, as_json)


def complete_inputs(given: arrays.GivenArrays, model: tw.Model, settings: Settings) -> arrays.Arrays:
    inputs = arrays.name_inputs(given, model.inputs)
    inputs |= arrays.make_up_missing(model.inputs, inputs, settings.shapes)
    check_shapes(settings, inputs)
    return inputs


def bench(
    path: Path, input_files: list[str], runs: int | None, settings: Settings, tokens: Tokens, as_json: bool
) -> None:
    given = arrays.read_inputs(input_files)
    start = time.perf_counter()
    model = open_model(path, settings, input_files)
    seconds = time.perf_counter() - start

    if isinstance(model, tw.Model):
        tokens.refuse(path)
        inputs = complete_inputs(given, model, settings)
        timing, described = time_model(model, inputs, runs), [describe(name, array) for name, array in inputs.items()]
        lines, facts = quantisation_report(model)
        lines, facts = tensor_lines("input", described) + lines, {"inputs": described} | facts
        timed_lines, timed = [("time", str(timing))], asdict(timing)
    else:
        from tilewright.cli import language

        work = language.Workload.within(model.context, tokens.prompt, tokens.new, tokens.batch)
        lines, facts = language.describe(model._model._plan)
        with progress_bar("generating"):
            timed_lines, timed = language.time_generation(model, work, runs)

    lines += [target_line(model), ("ready", f"in {seconds:.2f} s"), *timed_lines]
    report(lines, facts | {"target": model.target, "threads": model.threads, "load_seconds": seconds} | timed, as_json)


def chat(path: Path, settings: Settings, system: str | None, sampling: Sampling, max_tokens: int | None) -> None:
    is_saved = path.suffix.lower() == SAVED_SUFFIX
    model = open_model(path, settings) if is_saved else compile_language_model(path, settings)
    if isinstance(model, tw.Model):
        raise tw.Error(f"{path} is not a language model.")
    from tilewright.cli.chat import converse

    converse(model, system, sampling, max_tokens)


def profile(
    path: Path,
    input_files: list[str],
    runs: int | None,
    settings: Settings,
    tokens: Tokens,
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
    model = open_model(path, settings, input_files)
    with progress_bar("timing the model") as progress:
        if isinstance(model, tw.Model):
            tokens.refuse(path)
            inputs = complete_inputs(given, model, settings)
            timing, (session, feed) = time_model(model, inputs, runs), model._session_for(inputs)
            measured = measure(path.name, model, timing, lambda: session._held.trace(feed), runs, progress)
            lines, facts = quantisation_report(model)
        else:
            from tilewright.cli import language

            work = language.Workload.within(model.context, tokens.prompt, 1, tokens.batch)
            repeated = language.RepeatedRun(model, work, tokens.prefill)
            timing = gather_times(repeated.seconds, runs)
            measured = measure(path.name, model._model, timing, repeated.trace, runs, progress)
            lines, facts = repeated.report(timing.median_ms / 1e3)
    for file, _, render in forms:
        if file:
            with atomic_write(file) as output:
                output.write(render(measured).encode())
    if as_json:
        report([], measured.as_json() | facts, as_json)
    else:
        print_profile(measured, in_order, lines)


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
