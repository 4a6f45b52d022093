"""Our int8 quantiser beside ONNX Runtime's static one: the error on held-out inputs, and the speed beside float32.

The images are crops of photographs that ship with scikit-image, whose `skimage.data` credits each. The sentences are
from the help topics that ship with Python. No photograph or sentence is in both the calibration and the held-out set.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import re
import tempfile
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter

import tilewright as tw
from benchmarks import console
from benchmarks.engines import onnxruntime_session
from benchmarks.models import Model, export_missing
from benchmarks.packed import burst
from benchmarks.race import Spread

Feeds = list[dict[str, np.ndarray]]
CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "brick.png", "ihc.png", "coins.png")
HELD_OUT_PHOTOS = ("chelsea.png", "motorcycle_left.png", "camera.png", "grass.png", "retina.jpg", "clock_motion.png")
PEER_METHODS = ("MinMax", "Percentile", "Entropy")
_OPSET_WITH_AXES = 13
"""The first with a scale for each channel."""


def crops(photos: Sequence[str], count: int) -> Feeds:
    from PIL import Image

    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise SystemExit("The photographs come with scikit-image: pip install --no-deps scikit-image pillow")
    images = [Image.open(Path(package.origin).parent / "data" / name).convert("RGB") for name in photos]
    random, feeds = np.random.default_rng(0), []
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * random.uniform(0.4, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        pixels = np.asarray(image.resize((224, 224), Image.BICUBIC, (left, top, left + side, top + side))) / 255
        normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"input": np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32)})
    return feeds


def image_sets(count: int) -> tuple[Feeds, Feeds]:
    return crops(CALIBRATION_PHOTOS, count), crops(HELD_OUT_PHOTOS, count)


def sentence_sets(count: int) -> tuple[Feeds, Feeds]:
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", text)))
    feeds = []
    for number in np.random.default_rng(0).permutation(len(sentences))[: 2 * count]:
        ids = np.array([tokenizer.encode(sentences[number]).ids], np.int64)
        feeds.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return feeds[:count], feeds[count:]


DATA = {"resnet50": image_sets, "minilm": sentence_sets}


def peers(model: Model, feeds: Feeds, methods: Sequence[str], folder: Path) -> Iterator[tuple[str, Path]]:
    """ONNX Runtime's static quantiser with weights by channel: on all operators, and on the products alone."""
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    source = onnx.load(model.onnx)
    if max(each.version for each in source.opset_import if not each.domain) < _OPSET_WITH_AXES:
        source = onnx.version_converter.convert_version(source, _OPSET_WITH_AXES)
    onnx.save(source, folder / "source.onnx")
    for method in methods:
        for scope, operators in (("all", None), ("products", ["Conv", "MatMul", "Gemm"])):
            quantization.quantize_static(
                folder / "source.onnx",
                folder / "peer.onnx",
                types.SimpleNamespace(get_next=functools.partial(next, iter(feeds), None)),
                per_channel=True,
                op_types_to_quantize=operators,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options={"MatMulConstBOnly": operators is not None},
                **kinds,
            )
            yield f"{method}, {scope}", folder / "peer.onnx"


def error_of(run: Callable[[dict[str, np.ndarray]], list[np.ndarray]], feeds: Feeds, exact: list[np.ndarray]) -> float:
    actual, expected = (np.concatenate([y.reshape(-1) for y in ys]) for ys in ([run(x)[0] for x in feeds], exact))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def speed_up(wide: tw.Model, narrow: tw.Model, inputs: dict[str, np.ndarray], rounds: int) -> list[str]:
    clock = time.thread_time if wide.threads == 1 else time.perf_counter
    runs = [functools.partial(model.run, inputs) for model in (wide, narrow)]
    times = np.array([[burst(run, clock) for run in runs] for _ in range(rounds)])
    ratio = Spread.of((times[:, 0] / times[:, 1]).tolist())
    gain = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})"
    return [*(f"{seconds * 1e3:.1f}" for seconds in np.median(times, axis=0)), gain]


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", DATA, list(DATA))
    console.add_names(parser, "--methods", PEER_METHODS, PEER_METHODS)
    parser.add_argument("--target", default="cpu", help="one that this machine runs (default: %(default)s)")
    parser.add_argument("--samples", type=console.positive, default=24, help="in each set (default: %(default)s)")
    parser.add_argument("--rounds", type=console.positive, default=9, help="default: %(default)s")
    options = parser.parse_args()
    models, rows = [Model(name) for name in options.models], []
    export_missing(models)
    console.print_conditions(models, options.threads, "int8")
    for model in models:
        calibration, held_out = DATA[model.name](options.samples)
        build = functools.partial(tw.compile, model.onnx, options.target, threads=options.threads)
        wide, narrow = build(), build(precision="int8", calibration=calibration)
        console.progress(f"{model.name}\n{narrow.quantisation}")
        reference = onnxruntime_session(model.onnx, options.threads)
        exact = [reference.run(None, feed)[0] for feed in held_out]
        ours, theirs = error_of(narrow.run, held_out, exact), {}
        with tempfile.TemporaryDirectory() as folder:
            for name, path in peers(model, calibration, options.methods, Path(folder)):
                session = onnxruntime_session(path, options.threads)
                theirs[name] = error_of(functools.partial(session.run, None), held_out, exact)
                console.progress(f"ONNX Runtime ({name}): {theirs[name]:.2%}")
        best = min(theirs, key=theirs.__getitem__)
        errors = [f"{ours:.2%}", f"{theirs[best]:.2%} ({best})"]
        rows.append([model.name, *errors, *speed_up(wide, narrow, model.inputs(), options.rounds)])
    header = ["model", "our error", "ONNX Runtime's least", "float32, ms", "int8, ms", "speed-up"]
    console.print_table("Relative L2 error on held-out inputs, and our own times", header, rows)
    console.write_json(options.json, {"rows": [dict(zip(header, row, strict=True)) for row in rows]})


if __name__ == "__main__":
    main()
