"""Races Tilewright against eager PyTorch and torch.compile, each in a CUDA graph: `python -m benchmarks.gpu`."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import tilewright as tw
from benchmarks import console, networks
from benchmarks.export import write_onnx

# The network, and its batch of images or its tokens.
CASES = {
    "resnet18": ("resnet18", 1),
    "resnet50": ("resnet50", 1),
    "mobilenetv2": ("mobilenetv2", 1),
    "vit": ("vit", 1),
    "bert": ("bert", 128),
    "resnet50-batch32": ("resnet50", 32),
    "vit-batch32": ("vit", 32),
    "llama-prefill": ("llama", 2048),
}
SMALL = ("resnet18", "resnet50", "mobilenetv2", "vit", "bert")
FROM_MODULE = ("llama-prefill",)
"""The others go through ONNX, whose exporter turns a mask of bools into a bias."""
ENGINES = ("eager", "torch.compile", "tilewright")
ROUNDS, ROUND_SECONDS = 9, 0.02
Run = Callable[[], Any]


def build(case: str) -> networks.Network:
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    name, size = CASES[case]
    torch.manual_seed(0)  # the exporter's process must make the same weights
    if name == "llama":
        return networks.llama(4, size)
    # PyTorch runs the ViT of `transformers` much slower than it can.
    network = networks.from_timm("vit_base_patch16_224") if name == "vit" else networks.build(name)
    inputs = networks.tokens(size) if "input_ids" in network.inputs else {"input": networks.images(size)}
    return dataclasses.replace(network, inputs=inputs)


def export(case: str, path: Path) -> None:
    if case not in FROM_MODULE:
        write_onnx(build(case), path)


def in_graph(work: Run) -> tuple[Run, Any, int]:
    """The replay of `work`, where its result goes, and the bytes that the graph keeps."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    graph.replay()
    return graph.replay, result, torch.cuda.memory_reserved() - before


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def race(engines: dict[str, Run]) -> dict[str, list[float]]:
    """For each round, the median seconds from a call to the end of a synchronise. The engines take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, run in engines.items():
            times: list[float] = []
            while len(times) < 5 or sum(times) < ROUND_SECONDS:
                start = time.perf_counter()
                run()
                torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
            rounds[name].append(statistics.median(times))
    return rounds


def speedup(rounds: dict[str, list[float]], peer: str) -> float:
    return statistics.median(theirs / ours for theirs, ours in zip(rounds[peer], rounds["tilewright"], strict=True))


class Contest:
    """One model's engines. It lives in a process of its own, so that the peers can all compile at once."""

    def __init__(self) -> None:
        self.engines: dict[str, Run] = {}
        self.report: dict[str, Any] = {"errors": {}, "compile_seconds": {}, "bytes": {}}

    @torch.no_grad()
    def prepare_peers(self, case: str, precision: str) -> None:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        network, dtype = build(case), getattr(torch, precision)
        self.report["weights"] = network.weights
        self.inputs = [x.cuda() for x in network.inputs.values()]
        self.expected = copy.deepcopy(network.source).eval().cuda()(*self.inputs)
        self.model = network.source.eval().cuda().to(dtype, memory_format=torch.channels_last)
        self.narrow = [x.to(dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in self.inputs]
        self.compiled = torch.compile(self.model)
        start = time.perf_counter()
        with torch._inductor.config.patch(freezing=True):
            self.compiled(*self.narrow)
            self.report["compile_seconds"]["torch.compile"] = time.perf_counter() - start
            self.engines["torch.compile"], result, kept = in_graph(lambda: self.compiled(*self.narrow))
        self.report["errors"]["torch.compile"] = relative_error(result, self.expected)
        self.report["bytes"]["torch.compile"] = kept + sum(weights.nbytes for weights in self.model.parameters())
        self.engines["eager"], result, _ = in_graph(lambda: self.model(*self.narrow))
        self.report["errors"]["eager"] = relative_error(result, self.expected)

    def compile(self, case: str, path: Path, precision: str) -> None:
        os.environ["TILEWRIGHT_CACHE"] = str(path.with_suffix(".cache"))
        source, examples = (
            (build(case).source.eval(), tuple(x.cpu() for x in self.inputs)) if case in FROM_MODULE else (path, None)
        )
        compile_model, start = tw.compile, time.perf_counter()
        self.ours = compile_model(source, "cuda", precision=precision, example_inputs=examples)
        self.report["compile_seconds"]["tilewright"] = time.perf_counter() - start

    def run(self) -> dict[str, Any]:
        """While no other process uses the GPU."""
        free = torch.cuda.mem_get_info()[0]
        results = [torch.from_dlpack(self.ours(*self.inputs)) for _ in range(3)]
        self.report["bytes"]["tilewright"] = free - torch.cuda.mem_get_info()[0]
        errors = self.report["errors"]
        errors["tilewright"] = relative_error(results[0], self.expected)
        same = all(torch.equal(result, results[0]) for result in results)
        self.report["right"] = same and errors["tilewright"] <= 2 * errors["eager"]
        self.engines["tilewright"] = lambda: self.ours(*self.inputs)
        self.report["rounds"] = race(self.engines)
        return self.report


_contest = Contest()


def _tell(method: str, *arguments: Any) -> Any:
    return getattr(_contest, method)(*arguments)


def measure(cases: list[str], precision: str) -> dict[str, dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    workers = {case: ProcessPoolExecutor(1, context) for case in cases}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(cases), context) as exporters:
        paths = {case: Path(folder) / f"{case}.onnx" for case in cases}
        console.progress("Exporting, and compiling with torch.compile")
        exports = [exporters.submit(export, case, paths[case]) for case in cases]
        for job in exports + [workers[case].submit(_tell, "prepare_peers", case, precision) for case in cases]:
            job.result()
        console.progress("Compiling with Tilewright")
        for case in cases:
            workers[case].submit(_tell, "compile", case, paths[case], precision).result()
    reports = {}
    for case in cases:
        reports[case] = workers[case].submit(_tell, "run").result()
        console.progress(f"{case}: torch.compile ÷ ours is {speedup(reports[case]['rounds'], 'torch.compile'):.2f}")
    for worker in workers.values():
        worker.shutdown(wait=False)  # each takes seconds to end
    return reports


def print_reports(reports: dict[str, dict[str, Any]]) -> None:
    compilers = ENGINES[1:]
    speeds, costs = [], []
    for case, report in reports.items():
        times = [f"{statistics.median(report['rounds'][name]) * 1e3:.3f}" for name in ENGINES]
        ratio = f"{speedup(report['rounds'], 'torch.compile'):.2f}" if report["right"] else "WRONG"
        speeds.append([case, *times, ratio, *(f"{report['errors'][name]:.1e}" for name in ("eager", "tilewright"))])
        seconds = [f"{report['compile_seconds'][name]:.1f}" for name in compilers]
        costs.append([case, *seconds, *(console.mebibytes(report["bytes"][name]) for name in compilers)])
    header = ["model", *ENGINES, "torch.compile ÷ ours", "eager's error", "our error"]
    console.print_table("Milliseconds, and relative error against float32", header, speeds)
    header = ["model", *(f"{name} {unit}" for unit in ("s", "MiB") for name in compilers)]
    console.print_table("Cold compile (torch.compile's all at once, ours in turn), and device memory", header, costs)
    if single := [speedup(each["rounds"], "torch.compile") for case, each in reports.items() if case in SMALL]:
        print(f"\nGeometric mean at batch 1, torch.compile ÷ ours: {statistics.geometric_mean(single):.2f}")


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--precision", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement there")
    return parser


def describe_machine(precision: str) -> str:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and a build of PyTorch with CUDA.")
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {precision}."


def main() -> None:
    parser = new_parser(__doc__)
    console.add_names(parser, "--models", CASES, list(CASES))
    options = parser.parse_args()
    machine = describe_machine(options.precision)
    reports = measure(options.models, options.precision)
    print(machine, "Weights:", ", ".join(f"{case} ({report['weights']})" for case, report in reports.items()))
    print_reports(reports)
    console.write_json(options.json, {"machine": machine, "models": reports})
    sys.exit(not all(report["right"] for report in reports.values()))


if __name__ == "__main__":
    main()
