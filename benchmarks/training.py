"""Trains through torch.compile with no fallback, and compares the losses and the time of a step with eager's.

Training magnifies rounding, so each engine's losses are held against those of eager in float64. It fails if ours stray
much further from those than eager's own do. TF32 is off for all.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks import console

Batch = tuple[torch.Tensor, torch.Tensor]
ENGINES = ("eager", "inductor", "tilewright")
_BATCHES = 5
_VOCABULARY, _LENGTH, _WIDTH, _HEADS = 4096, 128, 256, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        wide = 4 * _WIDTH
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, wide), nn.GELU(), nn.Linear(wide, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (y.unflatten(2, (_HEADS, -1)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(_VOCABULARY, _WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(_LENGTH, _WIDTH) * 0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(_WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.blocks(functional.embedding(tokens, self.tokens) + self.positions)
        return functional.linear(x, self.tokens).flatten(0, 1)


def resnet18(batch: int) -> tuple[nn.Module, list[Batch]]:
    import torchvision

    batches = [(torch.randn(batch, 3, 112, 112), torch.randint(1000, (batch,))) for _ in range(_BATCHES)]
    return torchvision.models.resnet18(), batches


def gpt(batch: int) -> tuple[nn.Module, list[Batch]]:
    texts = torch.randint(_VOCABULARY, (_BATCHES, batch, _LENGTH + 1))
    return Gpt(), [(text[:, :-1].contiguous(), text[:, 1:].flatten()) for text in texts]


MODELS: dict[str, Callable[[int], tuple[nn.Module, list[Batch]]]] = {"resnet18": resnet18, "gpt": gpt}


class Trainer:
    def __init__(self, module: nn.Module, engine: str, autocast: bool) -> None:
        def loss_of(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                return functional.cross_entropy(module(x), labels)

        options: dict[str, str | int | bool] | None = {"fallback": False} if engine == "tilewright" else None
        self._loss_of = loss_of
        if engine != "eager":
            self._loss_of = torch.compile(loss_of, backend=engine, fullgraph=True, dynamic=False, options=options)
        self._optimiser = torch.optim.SGD(module.parameters(), lr=0.003, momentum=0.9)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, x: torch.Tensor, labels: torch.Tensor) -> None:
        start = time.perf_counter()
        self._optimiser.zero_grad()
        loss = self._loss_of(x, labels)
        loss.backward()
        self._optimiser.step()
        self.losses.append(loss.item())  # which waits for a GPU
        self.seconds.append(time.perf_counter() - start)


def race(name: str, engines: list[str], device: str, batch: int, steps: int, autocast: bool) -> bool:
    """Gives whether our losses are right."""
    torch.manual_seed(0)
    module, batches = MODELS[name](batch)
    batches = [(x.to(device), labels.to(device)) for x, labels in batches]
    trainers = {engine: Trainer(copy.deepcopy(module).to(device), engine, autocast) for engine in engines}
    exact = Trainer(module.to(device, torch.float64), "eager", autocast=False)
    for step in range(steps):
        x, labels = batches[step % _BATCHES]
        exact.step(x.double() if x.is_floating_point() else x, labels)
        for trainer in trainers.values():
            trainer.step(x, labels)
    print(f"{name}: in float64 the loss goes from {exact.losses[0]:.4f} to {exact.losses[-1]:.4f}")
    errors = {}
    for engine, trainer in trainers.items():
        errors[engine] = max(abs(ours / theirs - 1) for ours, theirs in zip(trainer.losses, exact.losses, strict=True))
        times = f"first step {trainer.seconds[0]:5.1f} s, best {min(trainer.seconds) * 1000:7.2f} ms"
        print(f"  {engine:11}{times}, last loss {trainer.losses[-1]:.4f}, worst error {errors[engine]:.1e}", flush=True)
    return errors["tilewright"] <= max(4 * errors["eager"], 1e-5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=console.positive, default=2)
    console.add_names(parser, "--models", MODELS, default=list(MODELS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=console.positive, default=8)
    parser.add_argument("--steps", type=console.positive, default=50)
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--inductor", action="store_true", help="race it too")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.allow_tf32 = False
    engines = [engine for engine in ENGINES if options.inductor or engine != "inductor"]
    settings = engines, options.device, options.batch, options.steps, options.autocast
    verdicts = [race(name, *settings) for name in options.models]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
