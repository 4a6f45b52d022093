"""Races torch.compile's back ends on the CPU, with live and with frozen weights. Fails if our outputs are wrong."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import console
from benchmarks.accuracy import BFLOAT16_TOLERANCE, TOLERANCE, relative_error
from benchmarks.cpu import MEANINGFUL_ROUNDS, PRECISIONS, print_engines
from benchmarks.engines import Inputs, Run
from benchmarks.models import Facts
from benchmarks.race import PEER_TOLERANCE, Entry, Race, Spread, take_turns
from benchmarks.remote import EngineError, FirstResult, Worker

if TYPE_CHECKING:
    from benchmarks.networks import Network

EAGER = "eager"
ENGINES = (EAGER, "inductor", "inductor-frozen", "tilewright", "tilewright-frozen")
PAIRS = (("inductor", "tilewright"), ("inductor-frozen", "tilewright-frozen"))
MODELS = ("resnet50", "mobilenetv2", "bert-128", "bert-384", "vit")


def build(name: str) -> Network:
    """With seeded weights, so that every process has the same without the network."""
    import torch

    from benchmarks import networks

    torch.manual_seed(0)
    if name == "vit":
        from transformers import ViTConfig, ViTForImageClassification

        classifier = ViTForImageClassification(ViTConfig(num_labels=1000))
        return networks.Network(networks.FirstOutput(classifier, ["pixel_values"]), {"input": networks.images(1)})
    if not name.startswith("bert"):
        return networks.from_torchvision(name.replace("v2", "_v2"))
    from transformers import BertConfig, BertModel

    inputs = networks.tokens(int(name.removeprefix("bert-")))
    return networks.Network(networks.FirstOutput(BertModel(BertConfig()), list(inputs)), inputs)


def load(engine: str, name: str, threads: int, precision: str) -> tuple[Run, Inputs, FirstResult]:
    """Runs in the engine's own process. Both back ends get bfloat16 from autocast, and eager stays float32."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.environ["TILEWRIGHT_CACHE"], engine)
    import torch
    from torch._inductor import config

    torch.set_num_threads(threads)
    network: Any = build(name)
    backend, _, frozen = engine.partition("-")
    config.freezing = bool(frozen)  # which our back end heeds too
    module = network.source.eval()
    forward = module if engine == EAGER else torch.compile(module, backend=backend, fullgraph=True)

    @torch.no_grad()
    def run(inputs: Inputs) -> list[np.ndarray]:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16" and engine != EAGER):
            return [forward(*map(torch.from_numpy, inputs.values())).float().numpy()]

    inputs, start = {key: x.numpy() for key, x in network.inputs.items()}, time.perf_counter()
    outputs = run(inputs)
    seconds = time.perf_counter() - start
    return run, inputs, FirstResult(outputs, seconds, seconds, None)


def run_race(name: str, engines: list[str], threads: int, rounds: int, precision: str) -> Race:
    race = Race(name, Facts("seeded", 0, {}))
    with ExitStack() as stack:
        cold_cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers, results = {}, {}
        for engine in engines:
            console.progress(f"{name}: {engine}")
            workers[engine] = stack.enter_context(Worker(cold_cache / engine))
            try:
                results[engine] = workers[engine].call("load_pytorch", engine, name, threads, precision)
            except EngineError as error:
                race.remarks[engine] = str(error)
        for engine, result in results.items() if EAGER in results else ():
            error = relative_error(result.outputs, results[EAGER].outputs)
            in_float32 = TOLERANCE if is_ours(engine) else PEER_TOLERANCE
            if error <= (in_float32 if precision == "float32" else BFLOAT16_TOLERANCE):
                race.entries[engine] = Entry(result.seconds, None, error)
            else:
                race.remarks[engine] = f"wrong outputs: {error:.1e} from eager"
        if precision != "float32":
            race.entries.pop(EAGER, None)
        take_turns(race, workers, rounds)
    return race


def is_ours(engine: str) -> bool:
    return engine.startswith("tilewright")


def ratio(race: Race, peer: str, ours: str) -> str:
    if not {peer, ours} <= race.entries.keys():
        return "-"
    spread = Spread.of(np.divide(race.entries[peer].rounds, race.entries[ours].rounds).tolist())
    return f"{spread.median:.2f} ({spread.lower_quartile:.2f}-{spread.upper_quartile:.2f})"


def print_results(races: list[Race], engines: list[str]) -> None:
    print_engines("Relative L2 error against eager", races, engines, lambda _, entry: f"{entry.error:.1e}")
    print_engines("Seconds to the first result, cold", races, engines, lambda _, entry: f"{entry.load_seconds:.1f}")
    print_engines("Median milliseconds a run", races, engines, lambda _, entry: f"{entry.seconds * 1e3:.2f}")
    rows = [[race.model, *(ratio(race, *pair) for pair in PAIRS)] for race in races]
    console.print_table(
        "Inductor's time / ours: median (quartiles). Above 1, we win.", ["model", "live", "frozen"], rows
    )
    for race in races:
        for engine, remark in race.remarks.items():
            print(f"{race.model}, {engine}: {remark}")


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", MODELS, default=MODELS)
    console.add_names(parser, "--engines", ENGINES, default=ENGINES)
    parser.add_argument("--rounds", type=console.positive, default=MEANINGFUL_ROUNDS, help="default: %(default)s")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="default: %(default)s")
    options = parser.parse_args()

    # Eager always takes part, since its outputs are the ones to match.
    engines = [engine for engine in ENGINES if engine in (EAGER, *options.engines)]
    races = [run_race(name, engines, options.threads, options.rounds, options.precision) for name in options.models]
    conditions = {"cpu": console.cpu_name(), "threads": options.threads, "torch": metadata.version("torch")}
    print(f"{conditions['cpu']}, {options.threads} threads, {options.precision}, PyTorch {conditions['torch']}.")
    print("Seeded weights.", end=" ")
    print(f"Rounds: {options.rounds}{'' if options.rounds >= MEANINGFUL_ROUNDS else ', too few to quote'}.")
    print_results(races, engines)
    console.write_json(options.json, conditions | {"races": list(map(asdict, races))})
    if failed := [race.model for race in races if any(is_ours(x) and x not in race.entries for x in engines)]:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
