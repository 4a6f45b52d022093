"""Sweeps matrix products against cuBLAS: `python -m benchmarks.matmul`.

The right operand is first a weight, which Tilewright packs when it compiles, and then an input.
"""

from __future__ import annotations

import functools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

import tilewright as tw
from benchmarks import console
from benchmarks.gpu import describe_machine, new_parser, race, relative_error, speedup

# Rows, columns and depth.
SHAPES = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (2048, 2048, 2048),
    (6304, 3072, 768),
    (6304, 768, 3072),
    (4000, 4000, 4000),
    (128, 8192, 8192),
    (1, 8192, 8192),
)
CALLS = 10
"""Between synchronises, so that the time is the GPU's and not the launch's."""


def product_model(left: torch.Tensor, right: torch.Tensor, *, weight: bool) -> onnx.ModelProto:
    kind = TensorProto.FLOAT16 if left.dtype == torch.float16 else TensorProto.BFLOAT16
    a, b = (helper.make_tensor_value_info(name, kind, x.shape) for name, x in (("a", left), ("b", right)))
    result = helper.make_tensor_value_info("c", kind, (left.shape[0], right.shape[1]))
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["a", "b"], ["c"])], "product", [a, b][: 2 - weight], [result]
    )
    if weight:
        data = right.cpu().view(torch.int16).numpy().tobytes()
        graph.initializer.append(helper.make_tensor("b", kind, right.shape, data, raw=True))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def prepare(shape: tuple[int, int, int], precision: str) -> tuple[Any, ...]:
    rows, columns, depth = shape
    dtype = getattr(torch, precision)
    left, right = (torch.randn(size, device="cuda", dtype=dtype) for size in ((rows, depth), (depth, columns)))
    return left, right, *(tw.compile(product_model(left, right, weight=weight), "cuda") for weight in (True, False))


def measure(left: torch.Tensor, right: torch.Tensor, packed: tw.Model, unpacked: tw.Model) -> dict[str, Any]:
    transposed, expected = right.t().contiguous().t(), left.float() @ right.float()
    engines = {
        "cublas": lambda: left @ right,
        "cublas transposed": lambda: left @ transposed,
        "tilewright": lambda: packed(left),
        "tilewright input": lambda: unpacked(left, right),
    }
    errors = {name: relative_error(torch.from_dlpack(run()), expected) for name, run in engines.items()}
    rounds = race({name: functools.partial(repeat, run) for name, run in engines.items()})
    rounds["best"] = min(rounds["cublas"], rounds["cublas transposed"], key=statistics.median)
    return {"errors": errors, "rounds": rounds, "right": all(each <= 2 * errors["cublas"] for each in errors.values())}


def repeat(run: Any) -> None:
    for _ in range(CALLS):
        run()


def main() -> None:
    options = new_parser(__doc__).parse_args()
    machine = describe_machine(options.precision)
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(prepare, SHAPES, [options.precision] * len(SHAPES)))
    reports = {" x ".join(map(str, shape)): measure(*each) for shape, each in zip(SHAPES, prepared, strict=True)}
    table = []
    for (name, report), (rows, columns, depth) in zip(reports.items(), SHAPES, strict=True):
        rounds, teraflops = report["rounds"], 2e-12 * rows * columns * depth * CALLS
        rates = [f"{teraflops / statistics.median(rounds[engine]):.1f}" for engine in ("best", "tilewright")]
        ratios = [speedup(rounds, "best"), speedup({**rounds, "tilewright": rounds["tilewright input"]}, "cublas")]
        table.append([name, *rates, *(f"{ratio:.2f}" if report["right"] else "WRONG" for ratio in ratios)])
    print(machine)
    header = ["rows x columns x depth", "cuBLAS", "Tilewright", "by a weight", "by an input"]
    console.print_table("TFLOP/s by a weight, and cuBLAS's time ÷ ours", header, table)
    console.write_json(options.json, {"machine": machine, "shapes": reports})
    sys.exit(not all(report["right"] for report in reports.values()))


if __name__ == "__main__":
    main()
