"""Checks the models on a GPU through each target, and races the portable kernels against PyTorch in float32."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

import tilewright as tw
from benchmarks import console
from benchmarks.accuracy import TOLERANCE, Verdict, judge, relative_error
from benchmarks.engines import load_onnxruntime
from benchmarks.models import NAMES, SUITES, Model, export_missing
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device

TARGETS = {"opencl": "opencl", "cuda": "cuda", "rocm": "rocm", "vulkan": "vulkan", "adreno": "opencl -device=adreno"}
PEER = "pytorch"
RACED = Model("resnet50")
SIZE = 4096
RUNS = {"matmul": 20, RACED.name: 200}

Timer = Callable[[], float]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new process, so that a fault in a driver costs one result. Gives the exception if there is one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        call = pool.submit(function, *arguments)
        return call.exception() or call.result()


def compile_model(model: Model, target: str) -> tw.Model:
    return tw.compile(model.onnx, TARGETS[target], shapes={name: x.shape for name, x in model.inputs().items()})


def verdict_on(model: Model, outputs: list[np.ndarray]) -> Verdict:
    inputs = model.inputs()
    return judge(model.onnx, inputs, outputs, load_onnxruntime(model, inputs, 1)(inputs))


def check(model: Model, target: str) -> Verdict:
    return verdict_on(model, compile_model(model, target).run(model.inputs()))


def wall_time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def factors() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)


def our_timers(target: str) -> dict[str, Timer]:
    a, b, c = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [SIZE, SIZE]) for name in "abc")
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["c"])], "matmul", [a, b], [c])
    product = tw.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), TARGETS[target])
    left, right = factors()
    sample = slice(None, None, 61)
    if relative_error([product(left, right)[sample]], [left[sample].astype(np.float64) @ right]) > TOLERANCE:
        raise RuntimeError("the product is wrong")
    device = get_device(TARGETS[target].split()[0])
    placed = {"a": Array.from_numpy(left, device), "b": Array.from_numpy(right, device)}
    run = functools.partial(compile_model(RACED, target).run, RACED.inputs())
    if not verdict_on(RACED, run()).passed:
        raise RuntimeError(f"{RACED.name} is wrong")
    return {"matmul": lambda: sum(product._executor.time_steps(placed)), RACED.name: lambda: wall_time(run)}


def peer_timers() -> dict[str, Timer]:
    import torch

    from benchmarks import networks

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    left, right = torch.from_numpy(factors()).cuda()
    product = left @ right
    network = networks.build(RACED.name)
    (image,) = network.inputs.values()
    module, given, graph = network.source.eval().cuda(), image.cuda(), torch.cuda.CUDAGraph()
    for _ in range(3):
        module(given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = module(given)

    def multiply() -> None:
        torch.matmul(left, right, out=product)
        torch.cuda.synchronize()

    def run() -> None:
        given.copy_(image)
        graph.replay()
        result.cpu()

    return {"matmul": lambda: wall_time(multiply), RACED.name: lambda: wall_time(run)}


def measure(engine: str, loaded: dict[str, Any], turn: Any) -> dict[str, float]:
    """Median seconds. The engines load side by side, and then have the machine to themselves in turn."""
    timers = peer_timers() if engine == PEER else our_timers(engine)
    for timer in timers.values():
        timer()
    console.progress(f"{engine} is ready")
    loaded[engine].set()
    for event in loaded.values():
        event.wait()
    with turn:
        times = {name: statistics.median(timer() for _ in range(RUNS[name])) for name, timer in timers.items()}
    console.progress(f"{engine}: {times}")
    return times


def check_all(models: list[Model], targets: list[str], jobs: int) -> dict[str, dict[str, Verdict]]:
    def verdict(model: Model, target: str) -> Verdict:
        result = alone(check, model, target)
        result = result if isinstance(result, Verdict) else Verdict(False, np.inf, repr(result))
        console.progress(f"{model.name}, {target}: {result.error:.1e} {result.remark}")
        return result

    def verdicts(model: Model) -> dict[str, Verdict]:
        export_missing([model])
        return dict(zip(targets, checkers.map(functools.partial(verdict, model), targets), strict=True))

    with ThreadPoolExecutor(jobs) as checkers, ThreadPoolExecutor(jobs) as exporters:
        return dict(zip((model.name for model in models), exporters.map(verdicts, models), strict=True))


def race(targets: list[str]) -> dict[str, Any]:
    export_missing([RACED])
    engines = [PEER, *targets]
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(len(engines)) as pool:
        loaded, turn = {engine: manager.Event() for engine in engines}, manager.Lock()

        def run(engine: str) -> Any:
            result = alone(measure, engine, loaded, turn)
            loaded[engine].set()  # even if it failed
            return result

        return dict(zip(engines, pool.map(run, engines), strict=True))


def print_race(times: dict[str, dict[str, float]]) -> None:
    def row(engine: str, own: dict[str, float]) -> list[str]:
        ratio = {name: f" ({times[PEER][name] / own[name]:.2f})" if PEER in times else "" for name in own}
        rate = 2 * SIZE**3 / own["matmul"] / 1e12
        return [engine, f"{rate:.1f}{ratio['matmul']}", f"{own[RACED.name] * 1e3:.3f}{ratio[RACED.name]}"]

    header = ["engine", f"{SIZE}³ product, TFLOP/s", f"{RACED.name}, ms"]
    console.print_table("Speed (PyTorch's time / the engine's)", header, [row(*each) for each in times.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    console.add_names(parser, "--targets", TARGETS, default=["opencl", "cuda", "vulkan"])
    console.add_names(parser, "--models", NAMES, default=SUITES["main"])
    console.add_names(parser, "--parts", ["check", "race"], default=["check", "race"])
    parser.add_argument("--jobs", type=console.positive, default=os.cpu_count(), help="checks that run at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement there")
    options = parser.parse_args()
    targets, verdicts, times, failures = options.targets, {}, {}, []

    if "check" in options.parts:
        verdicts = check_all(list(map(Model, options.models)), targets, options.jobs)
        rows = [[name, *(f"{verdict.error:.1e}" for verdict in row.values())] for name, row in verdicts.items()]
        console.print_table("Relative L2 error against ONNX Runtime", ["model", *targets], rows)
        failures += [
            f"{name} on {target}" for name, row in verdicts.items() for target in row if not row[target].passed
        ]
    if "race" in options.parts:
        results = race(targets)
        times = {engine: result for engine, result in results.items() if isinstance(result, dict)}
        failures += [f"{engine} ({result!r})" for engine, result in results.items() if engine not in times]
        print_race(times)

    devices = {target: get_device(TARGETS[target].split()[0]) for target in targets}
    names = {target: device.limits.name for target, device in devices.items() if device.exists}
    print(f"\nDevices: {', '.join(f'{target} on {name}' for target, name in names.items())}.")
    errors = {name: {target: verdict.error for target, verdict in row.items()} for name, row in verdicts.items()}
    console.write_json(options.json, {"devices": names, "errors": errors, "seconds": times, "failed": failures})
    if failures:
        sys.exit(f"FAILED: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
