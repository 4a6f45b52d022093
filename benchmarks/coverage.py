"""Compiles twenty architectures through ONNX and through PyTorch, and compares each with eager PyTorch."""

from __future__ import annotations

import argparse
import functools
import json
import logging
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._dynamo.utils import counters

import tilewright as tw
from benchmarks.accuracy import relative_error
from benchmarks.architectures import ARCHITECTURES, Inputs, exportable
from benchmarks.models import cache_folder

TOLERANCE = 1e-4
LEAST_RESPONSE = 100 * TOLERANCE
"""Other inputs must change the outputs by this much, or a wrong answer could pass."""


class Outputs(nn.Module):
    """Gives a model's first result, which is its logits or its last states."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def seed_weights(model: nn.Module, inputs: Callable[[], Inputs]) -> None:
    """Published initialisations switch whole blocks off, and leave attention uniform."""
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim > 1 and "A_log" not in name:
            parameter.normal_(std=parameter[0].numel() ** -0.5 if "bias" not in name else 0.5)
        elif parameter.numel() > 1 and parameter.std() == 0:
            parameter.uniform_(*((-0.1, 0.4) if "bias" in name else (0.4, 0.9)))
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None
    if norms:
        batches = [inputs().values() for _ in range(8)]
        model(*map(torch.cat, zip(*batches, strict=True)))
    model.eval()


def build(name: str) -> tuple[nn.Module, Inputs, Inputs]:
    """The model, and two sets of inputs."""
    torch.manual_seed(0)
    inner, inputs = ARCHITECTURES[name]()
    model = Outputs(inner, list(inputs())).eval()
    seed_weights(model, inputs)
    return model, inputs(), inputs()


def through_onnx(name: str, model: nn.Module, inputs: Inputs, target: str) -> tuple[np.ndarray, str]:
    path = cache_folder() / "coverage" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial, model = path.with_suffix(".partial"), exportable(model)
        export = functools.partial(torch.onnx.export, model, tuple(inputs.values()), partial, input_names=list(inputs))
        try:
            export(external_data=False, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            print(f"{name}: exporting by tracing, after {type(error).__name__}", flush=True)
            export(dynamo=False, opset_version=17)
        partial.rename(path)
    return run(tw.compile(path, target), inputs)


def through_module(name: str, model: nn.Module, inputs: Inputs, target: str) -> tuple[np.ndarray, str]:
    return run(tw.compile(model, target, example_inputs=tuple(inputs.values())), inputs)


def run(compiled: tw.Model, inputs: Inputs) -> tuple[np.ndarray, str]:
    given = {spec.name: x for spec, x in zip(compiled.inputs, inputs.values(), strict=False)}
    return compiled.run(given)[0], f"{len(compiled._plan.steps)} steps"


def through_torch_compile(name: str, model: nn.Module, inputs: Inputs, target: str) -> tuple[np.ndarray, str]:
    """With a real GPU, the tensors go there. For any other target they stay on the CPU, and it is named."""
    torch.compiler.reset()
    device = "cuda" if target == "cuda" and torch.cuda.is_available() else "cpu"
    options = {"fallback": False} | ({} if device == target else {"target": target})
    counters.clear()
    try:
        compiled = torch.compile(model.to(device), backend="tilewright", options=options)
        result = compiled(*(x.to(device) for x in inputs.values())).cpu().numpy()
    finally:
        model.cpu()
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    if not graphs:
        raise RuntimeError("Dynamo left the whole model to eager PyTorch")
    return result, f"{graphs} graphs with {breaks} breaks" if breaks else "one graph"


ROUTES = {"onnx": through_onnx, "torch.compile": through_torch_compile, "module": through_module}


@torch.no_grad()
def check(name: str, routes: list[str], target: str) -> list[dict[str, Any]]:
    model, inputs, others = build(name)
    expected = model(*inputs.values()).numpy()
    response = relative_error([model(*others.values()).numpy()], [expected])
    rows = []
    for route in routes:
        start, error = time.perf_counter(), None
        try:
            actual, remark = ROUTES[route](name, model, inputs, target)
            error = relative_error([actual], [expected])
        except Exception as failure:  # One model's failure, in whichever library, must not hide the others'.
            remark = f"{type(failure).__name__}: {str(failure)[:600]}"
        passed = error is not None and error <= TOLERANCE and LEAST_RESPONSE <= response < np.inf
        seconds = time.perf_counter() - start
        found = "no result" if error is None else f"error {error:.1e}, response {response:.2f}"
        print(f"{name:13} {route:14} {'ok' if passed else 'FAILED':7}{found}, {seconds:.0f} s, {remark}", flush=True)
        rows.append({"model": name, "route": route, "passed": passed, "error": error, "remark": remark})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(ARCHITECTURES), help="of: %(default)s")
    parser.add_argument("--routes", default="onnx,torch.compile", help=f"of: {','.join(ROUTES)}")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    names, routes = options.models.split(","), options.routes.split(",")
    for unknown in sorted({*names} - ARCHITECTURES.keys() | {*routes} - ROUTES.keys()):
        parser.error(f"there is no model or route {unknown!r}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = [row for name in names for row in check(name, routes, options.target)]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    print(f"{sum(row['passed'] for row in rows)} of {len(rows)} passed")
    sys.exit(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    main()
