"""Races single operators against ONNX Runtime on the CPU. Fails if our outputs are wrong."""

from __future__ import annotations

import json
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import console
from benchmarks.engines import BASELINE, OURS
from benchmarks.models import Facts, Model
from benchmarks.race import Race, admit, geometric_means, take_turns
from benchmarks.remote import Worker

ENGINES = (OURS, BASELINE)


class Case:
    """A model under construction. An operand that is an array becomes a weight."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.inputs: dict[str, np.ndarray] = {}
        self._weights: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def weights(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape) / max(shape))

    def input(self, *shape: int, below: int | None = None) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (
            self.random.integers(0, below, shape) if below else self.random.standard_normal(shape, np.float32)
        )
        return name

    def add(self, kind: str, *operands: str | np.ndarray, outputs: int = 1, **attributes: Any) -> str:
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self._weights.append(numpy_helper.from_array(operand, f"w{len(self._weights)}"))
            names.append(operand if isinstance(operand, str) else self._weights[-1].name)
        results = [f"y{len(self._nodes)}.{n}" for n in range(outputs)]
        self._nodes.append(helper.make_node(kind, names, results, **attributes))
        return results[0]

    def model(self) -> onnx.ModelProto:
        """Its outputs are those of the last node."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self._nodes[-1].output))
        graph = helper.make_graph(self._nodes, "case", inputs, outputs, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def recurrent(kind: str, steps: int, batch: int, units: int, case: Case, **attributes: Any) -> None:
    directions, width = 1 + ("direction" in attributes), units * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    w, r = (case.weights(directions, width, units) / 2 for _ in range(2))
    x, bias = case.input(steps, batch, units), case.weights(directions, 2 * width)
    case.add(kind, x, w, r, bias, hidden_size=units, outputs=2, **attributes)


def convolution(shape: tuple[int, ...], channels: int, size: int, case: Case, **options: Any) -> None:
    """Options that the operator takes for each axis are given once. It is transposed if it is to go `up`."""
    up, groups, rank = options.pop("up", False), options.pop("group", 1), len(shape) - 2
    pair = (shape[1], channels // groups) if up else (channels, shape[1] // groups)
    attributes = {name: [value] * rank * (1 + (name == "pads")) for name, value in options.items()}
    operands = case.input(*shape), case.weights(*pair, *[size] * rank), case.weights(channels)
    case.add("ConvTranspose" if up else "Conv", *operands, group=groups, **attributes)


def einsum(equation: str, shapes: list[tuple[int, ...]], case: Case) -> None:
    case.add("Einsum", *(case.input(*shape) for shape in shapes), equation=equation)


def cumsum(shape: tuple[int, ...], axis: int, case: Case) -> None:
    case.add("CumSum", case.input(*shape), np.array(axis))


def top_k(shape: tuple[int, ...], k: int, case: Case) -> None:
    case.add("TopK", case.input(*shape), np.array([k]), outputs=2)


def scatter_rows(case: Case) -> None:
    operands = case.input(10_000, 64), case.input(20_000, 1, below=10_000), case.input(20_000, 64)
    case.add("ScatterND", *operands, reduction="add")


def scatter_elements(case: Case) -> None:
    operands = case.input(64, 4096), case.input(64, 2048, below=4096), case.input(64, 2048)
    case.add("ScatterElements", *operands, axis=1, reduction="add")


def suppression(classes: int, least_score: float, most: int, case: Case) -> None:
    """Of 8,400 boxes, about 50 pixels wide, around the middle of an image. The scores are standard normal."""
    spread, middle = np.array([150, 150, 10, 10], np.float32), np.array([320, 320, 50, 50], np.float32)
    boxes, scores = case.input(1, 8400, 4), case.input(1, classes, 8400)
    case.inputs[boxes] = case.inputs[boxes] * spread + middle
    limits = np.array([most]), np.array([0.45], np.float32), np.array([least_score], np.float32)
    case.add("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)


def upsample(mode: str, case: Case) -> None:
    """Between two light convolutions, so that each engine has the map in the layout that it has within a network."""
    x = case.add("Conv", case.input(1, 8, 80, 80), case.weights(64, 8, 1, 1))
    x = case.add("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode=mode)
    case.add("Conv", x, case.weights(8, 64, 1, 1))


CASES: dict[str, Callable[[Case], None]] = {
    "lstm-128": partial(recurrent, "LSTM", 100, 1, 128),
    "lstm-512": partial(recurrent, "LSTM", 50, 1, 512),
    "bilstm-256-batch32": partial(recurrent, "LSTM", 25, 32, 256, direction="bidirectional"),
    "gru-256": partial(recurrent, "GRU", 100, 1, 256, linear_before_reset=1),
    "rnn-256-batch8": partial(recurrent, "RNN", 100, 8, 256),
    "deconv-unet": partial(convolution, (1, 256, 32, 32), 128, 2, up=True, strides=2),
    "deconv-dcgan": partial(convolution, (1, 256, 16, 16), 128, 4, up=True, strides=2, pads=1),
    "deconv-rgb": partial(convolution, (1, 64, 64, 64), 3, 4, up=True, strides=2, pads=1),
    "deconv1d-vocoder": partial(convolution, (1, 256, 200), 128, 16, up=True, strides=8, pads=4),
    "deconv3d": partial(convolution, (1, 64, 12, 12, 12), 32, 3, up=True, strides=2, pads=1),
    "conv1d-whisper": partial(convolution, (1, 80, 3000), 384, 3, pads=1),
    "conv1d-wav2vec2": partial(convolution, (1, 1, 16000), 512, 10, strides=5),
    "conv1d-dilated": partial(convolution, (1, 128, 2000), 128, 7, dilations=3, pads=9),
    "conv1d-depthwise": partial(convolution, (1, 256, 1000), 256, 31, group=256, pads=15),
    "conv3d": partial(convolution, (1, 32, 8, 28, 28), 64, 3, pads=1),
    "einsum-scores": partial(einsum, "bqhd,bkhd->bhqk", [(2, 196, 8, 64)] * 2),
    "einsum-masks": partial(einsum, "bqc,bchw->bqhw", [(1, 100, 256), (1, 256, 64, 64)]),
    "einsum-three": partial(einsum, "ij,jk,kl->il", [(512, 64), (64, 512), (512, 64)]),
    "cumsum-rows": partial(cumsum, (16, 50_000), 1),
    "cumsum-columns": partial(cumsum, (1000, 768), 0),
    "topk-vocabulary": partial(top_k, (4, 50_257), 50),
    "topk-boxes": partial(top_k, (1, 25_200), 1000),
    "topk-experts": partial(top_k, (2048, 64), 4),
    "sort": partial(top_k, (1, 100_000), 100_000),
    "nms-3-classes": partial(suppression, 3, 2.2, 20),
    "nms-80-classes": partial(suppression, 80, 2.5, 100),
    "nms-proposals": partial(suppression, 1, 0.0, 1000),
    "scatter-rows": scatter_rows,
    "scatter-elements": scatter_elements,
    "upsample-nearest": partial(upsample, "nearest"),
    "upsample-bilinear": partial(upsample, "linear"),
}


def written(name: str) -> Model:
    case, model = Case(), Model(f"operator-{name}")
    CASES[name](case)
    model.onnx.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model(), model.onnx)
    np.savez(model.file(".npz"), **case.inputs)
    model.file(".json").write_text(json.dumps(asdict(Facts("seeded", 0, {}))))
    return model


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--cases", CASES, default=list(CASES))
    parser.add_argument("--rounds", type=console.positive, default=3, help="default: %(default)s")
    options = parser.parse_args()

    races = []
    with ExitStack() as stack:
        cold_cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {engine: stack.enter_context(Worker(cold_cache)) for engine in ENGINES}
        for index, name in enumerate(options.cases, 1):
            console.progress(f"[{index}/{len(options.cases)}] {name}")
            model = written(name)
            races.append(race := Race(name, model.facts()))
            admit(
                race,
                model,
                {engine: workers[engine].call("load", engine, model, options.threads) for engine in ENGINES},
            )
            take_turns(race, workers, options.rounds)

    finished = [race for race in races if race.ratios()]
    rows = [
        [
            race.model,
            *(f"{race.entries[x].seconds * 1e3:.3f}" for x in ENGINES),
            f"{race.ratios()[BASELINE].median:.2f}",
        ]
        for race in finished
    ]
    rows += [["geometric mean", "", "", f"{geometric_means(races)[BASELINE][0]:.2f}"]] if finished else []
    title = f"Median milliseconds a run on {options.threads} threads of {console.cpu_name()}. Above 1, we win."
    console.print_table(title, ["case", *ENGINES, "ratio"], rows)
    for race in races:
        for engine, remark in race.remarks.items():
            print(f"{race.model}, {engine}: {remark}")
    console.write_json(options.json, {"threads": options.threads, "races": list(map(asdict, races))})
    if len(finished) < len(races):
        sys.exit(f"FAILED: {', '.join(race.model for race in races if race not in finished)}")


if __name__ == "__main__":
    main()
