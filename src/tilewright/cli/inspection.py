"""`tilewright inspect`: what a model holds, and what it was compiled to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.cli.commands import (
    SAVED_SUFFIX,
    Settings,
    compile_language_model,
    quantisation_report,
    refuse,
    target_line,
)
from tilewright.cli.shapes import format_shape
from tilewright.cli.sources import is_language_source
from tilewright.cli.terminal import Facts, Lines, brief_target, progress_bar, report
from tilewright.codegen.gpu.source import identifier
from tilewright.files import atomic_write
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.plan import Item, Kernel, Launch, Plan, Port, walk
from tilewright.runtime.saved import load_plan
from tilewright.runtime.sizes import Size, format_size

_SUFFIXES = {"cuda": ".cu", "rocm": ".hip", "opencl": ".cl", "vulkan": ".wgsl", "metal": ".wgsl"}
_NAMES_SHOWN = 6


def inspect(path: Path, settings: Settings, compiles: bool, folder: Path | None, as_json: bool) -> None:
    facts: Facts = {}
    model = None
    texts: dict[str, str] = {}
    if path.suffix.lower() == SAVED_SUFFIX:
        if settings != Settings():
            raise tw.Error(f"{path} is already compiled, so options for compiling can't apply.")
        plan = load_plan(path)
        model = tw.Model(plan, thread_count(plan.threads))  # its code is not loaded, so it may be for any machine
    elif is_language_source(path):
        model = compile_language_model(path, settings)._model
    else:
        refuse({"--context": settings.context}, f"{path} is not a language model")
        facts = _survey(path, settings)
        options = settings.target, settings.precision, settings.threads, settings.weights, *settings.quantising.values()
        if compiles or folder or any(options):
            model, texts = _compile(path, settings, keeps_source=folder is not None)
    if model and model._plan.metadata:
        report(*_language_model(model, compiles, folder), as_json)
        return
    if model:
        facts |= {"inputs": list(map(_spec, model.inputs)), "outputs": list(map(_spec, model.outputs))}
        facts |= {"target": model.target, "plans": [_plan(model._plan)]}
        if folder:
            facts["files"] = _write_sources(folder, model._plan, texts)
    quantised_lines, quantised = quantisation_report(model) if model else ([], {})
    report(_lines(facts) + quantised_lines, facts | quantised, as_json)


def _language_model(model: tw.Model, lists_steps: bool, folder: Path | None) -> tuple[Lines, Facts]:
    from tilewright.cli import language

    (lines, facts), (limit_lines, limit) = language.describe(model._plan), language.limit(model)
    lines += [target_line(model), *limit_lines]
    facts |= {"target": model.target, **limit}
    if lists_steps or folder:
        facts["plans"] = [_plan(model._plan)]
        lines += _plan_lines(facts["plans"][0])
    if folder:
        facts["files"] = _write_sources(folder, model._plan, {})
        lines += [("source", file) for file in facts["files"]]
    return lines, facts


def _survey(path: Path, settings: Settings) -> Facts:
    """An ONNX or TFLite file is described even if it can't be imported. Any other must be imported to be seen."""
    from tilewright.api import read_model
    from tilewright.frontends.formats import is_onnx, is_tflite
    from tilewright.frontends.onnx.survey import survey as survey_onnx
    from tilewright.frontends.tflite.survey import survey as survey_tflite

    shapes = settings.shapes or None
    if not (is_onnx(path) or is_tflite(path)):
        graph = read_model(path, shapes)
        named = zip(graph.output_names, graph.outputs, strict=True)
        kinds = Counter(kind for kind, _ in {(node.kind, node.origin) for node in graph.nodes})
        return {
            "inputs": [_tensor(x.name, x.dtype, x.shape) for x in graph.inputs],
            "outputs": [_tensor(name, y.dtype, y.shape) for name, y in named],
            "operators": dict(sorted(kinds.items())),
            "unsupported": {},
            "problem": None,
        }
    found = (survey_onnx if is_onnx(path) else survey_tflite)(path, shapes)
    return {
        "opset": found.opset,
        "inputs": [_tensor(*x) for x in found.inputs],
        "outputs": [_tensor(*y) for y in found.outputs],
        "operators": dict(sorted(found.operators.items())),
        "unsupported": found.unsupported,
        "problem": found.problem,
    }


def _compile(path: Path, settings: Settings, keeps_source: bool) -> tuple[tw.Model, dict[str, str]]:
    """The model, and the LLVM IR of each CPU kernel, which a compiled model doesn't keep."""
    from tilewright.api import read_model
    from tilewright.codegen import kernel_source
    from tilewright.compiler.flow import compile_model
    from tilewright.options import Options, parse_precision, parse_quantise, parse_weights
    from tilewright.quantising.pipeline import quantise
    from tilewright.target import CpuTarget, parse_target
    from tilewright.target.placement import Placement

    target, precision = parse_target(settings.target or "cpu"), settings.precision or "float32"
    wanted = parse_quantise(precision, settings.feeds(path), settings.max_error, settings.weights, target)
    target, narrow = (target, None) if wanted else parse_precision(precision, target)
    threads, functions = thread_count(settings.threads), dict[str, Any]()
    with progress_bar("reading the model") as progress:
        graph = read_model(path, settings.shapes or None)
        weights = parse_weights(settings.weights)
        options = Options(Placement.on(target), threads, narrow=narrow, weights=weights, quantise=wanted)
        graph, chosen, narrow = quantise(graph, options, progress) if wanted else (graph, None, narrow)
        compiled = compile_model(graph, replace(options, narrow=narrow), progress, functions=functions)
    kept = functions if keeps_source and isinstance(target, CpuTarget) else {}
    sources = {name: kernel_source(function, target) for name, function in kept.items()}
    return tw.Model(compiled, threads, quantisation=chosen), sources


def _write_sources(folder: Path, plan: Plan, texts: Mapping[str, str]) -> list[str]:
    """A file is named after the first step that uses it. GPU kernels that were compiled together share one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise tw.Error(f"can't make the folder '{folder}': {error.strerror}") from None
    files: dict[bytes, Path] = {}
    steps = [(n, step.name, _kernels(plan, step.launches)) for n, step in enumerate(plan.steps)]
    for number, family, kernel in ((n, name, kernel) for n, name, kernels in steps for kernel in kernels):
        if kernel.name in texts:
            content, suffix = texts[kernel.name].encode(), ".ll"
        elif kernel.device == "cpu":
            content, suffix = kernel.code, ".o"
        else:
            content, suffix = kernel.source, _SUFFIXES.get(kernel.device, ".txt")
        files.setdefault(content, folder / f"{number:03}_{identifier(family)}_{identifier(kernel.name)}{suffix}")
    for content, file in files.items():
        with atomic_write(file, durable=False) as output:
            output.write(content)
    return list(map(str, files.values()))


def _kernels(plan: Plan, items: Sequence[Item]) -> list[Kernel]:
    return [plan.kernels[item.kernel] for item in walk(items) if isinstance(item, Launch)]


def _tensor(name: str, dtype: object, shape: Sequence[object]) -> Facts:
    return {
        "name": name,
        "dtype": str(dtype),
        "shape": [size if isinstance(size, int) else str(size) for size in shape],
    }


def _spec(spec: tw.TensorSpec) -> Facts:
    return _tensor(spec.name, "optional " * spec.optional + "sequence of " * spec.sequence + spec.dtype, spec.shape)


def _size(size: Size) -> int | str:
    return size if isinstance(size, int) else format_size(size)


def _plan(plan: Plan) -> Facts:
    slots = {number: storage for number, storage in enumerate(plan.storages) if storage.kind == "temporary"}
    places = {number: place for place, number in enumerate(slots)}

    def written(port: Port) -> Facts:
        return _tensor(port.name, port.dtype, list(map(_size, port.shape))) | {"slot": places.get(port.storage)}

    return {
        "kernels": len(plan.kernels),
        "constant_bytes": len(plan.constants),
        "arena": [{"device": storage.device, "bytes": _size(storage.nbytes)} for storage in slots.values()],
        "steps": [
            {
                "name": step.name,
                "kernels": [kernel.name for kernel in _kernels(plan, step.launches)],
                "nodes": list(step.nodes),
                "writes": list(map(written, step.writes)),
            }
            for step in plan.steps
        ],
    }


def _lines(facts: Facts) -> Lines:
    """What keeps the model from compiling comes first."""
    lines = [("problem", facts["problem"])] if facts.get("problem") else []
    lines += [("unsupported", f"{name}: {_some(nodes)}") for name, nodes in facts.get("unsupported", {}).items()]
    is_supported = not lines
    lines += [(kind, f"{x['name']}: {_type(x)}") for kind in ("input", "output") for x in facts[kind + "s"]]
    if facts.get("opset"):
        lines.append(("opset", str(facts["opset"])))
    if "operators" in facts:
        lines += [("operator", f"{operator} x {count}") for operator, count in facts["operators"].items()]
        if is_supported:
            lines.append(("unsupported", "nothing"))
    if "plans" in facts:
        lines.append(("target", brief_target(facts["target"])))
        lines += _plan_lines(facts["plans"][0])
    return lines + [("source", file) for file in facts.get("files", ())]


def _plan_lines(plan: Facts) -> Lines:
    def written(tensor: Facts) -> str:
        return _type(tensor) + (f" in {tensor['name']}" if tensor["slot"] is None else f" in slot {tensor['slot']}")

    sizes = [slot["bytes"] for slot in plan["arena"]]
    total = f"{sum(sizes):,} bytes in " if all(isinstance(size, int) for size in sizes) else ""
    return [
        ("kernels", f"{plan['kernels']}, for {len(plan['steps'])} steps"),
        *(
            (f"  step {number}", f"{step['name']}({_some(step['nodes'])}) -> {', '.join(map(written, step['writes']))}")
            for number, step in enumerate(plan["steps"])
        ),
        ("constants", f"{plan['constant_bytes']:,} bytes"),
        ("arena", f"{total}{len(sizes)} slot{'s' * (len(sizes) != 1)}"),
        *((f"  slot {n}", f"{slot['bytes']} bytes on {slot['device']}") for n, slot in enumerate(plan["arena"])),
    ]


def _type(tensor: Facts) -> str:
    return f"{tensor['dtype']} {format_shape(tensor['shape'])}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
