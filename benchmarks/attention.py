"""Races attention against the fastest of PyTorch's back ends: `python -m benchmarks.attention`."""

from __future__ import annotations

import functools
import statistics
import sys
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from benchmarks import console
from benchmarks.gpu import describe_machine, new_parser, race, relative_error, speedup
from benchmarks.matmul import CALLS, repeat

PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}


class Case(NamedTuple):
    batch: int
    heads: int
    tokens: int
    head_size: int
    is_causal: bool

    def __str__(self) -> str:
        return " x ".join(map(str, self[:4])) + (", causal" if self.is_causal else "")

    @property
    def flops(self) -> int:
        return (2 if self.is_causal else 4) * self.batch * self.heads * self.tokens**2 * self.head_size


CASES = (
    Case(1, 32, 4096, 128, True),
    Case(4, 16, 4096, 128, True),
    Case(1, 32, 4096, 64, True),
    Case(4, 32, 4096, 64, True),
    Case(1, 32, 4096, 128, False),
    Case(1, 32, 4096, 64, False),
)


class Attention(torch.nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=self.is_causal)


def measure(case: Case, precision: str) -> dict[str, Any]:
    module = Attention(case.is_causal).eval()
    inputs = tuple(torch.randn(case[:4], dtype=getattr(torch, precision), device="cuda") for _ in range(3))
    ours = tw.compile(module, "cuda", example_inputs=tuple(x.cpu() for x in inputs))

    def by(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return module(*inputs)

    engines = {name: functools.partial(by, backend) for name, backend in PEERS.items()}
    runs = {**engines, "tilewright": lambda: ours(*inputs)}
    expected = module(*(x.float() for x in inputs))
    errors = {name: relative_error(torch.from_dlpack(run()), expected) for name, run in runs.items()}
    rounds = race({name: functools.partial(repeat, run) for name, run in runs.items()})
    rounds["best"] = min((rounds[name] for name in PEERS), key=statistics.median)
    return {
        "errors": errors,
        "rounds": rounds,
        "right": errors["tilewright"] <= 2 * min(map(errors.__getitem__, PEERS)),
    }


def main() -> None:
    options = new_parser(__doc__).parse_args()
    machine = describe_machine(options.precision)
    reports = {str(case): measure(case, options.precision) for case in CASES}
    table = []
    for case, (name, report) in zip(CASES, reports.items(), strict=True):
        rounds = report["rounds"]
        rates = [f"{case.flops * CALLS / statistics.median(rounds[x]) / 1e12:.0f}" for x in (*PEERS, "tilewright")]
        table.append([name, *rates, f"{speedup(rounds, 'best'):.2f}" if report["right"] else "WRONG"])
    print(machine)
    header = ["batch x heads x tokens x size", *PEERS, "Tilewright", "the faster's time ÷ ours"]
    console.print_table("TFLOP/s", header, table)
    console.write_json(options.json, {"machine": machine, "cases": reports})
    sys.exit(not all(report["right"] for report in reports.values()))


if __name__ == "__main__":
    main()
