"""Libraries that were written for ONNX Runtime, on it and on our drop-in for it. Fails if their results differ."""

from __future__ import annotations

import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.accuracy import relative_error
from benchmarks.engines import BASELINE, OURS
from benchmarks.race import Entry, Race, take_turns
from benchmarks.remote import FirstResult, Worker

Job = Callable[[], list[np.ndarray]]
TOLERANCE = 1e-3
SENTENCES = [
    "The ferry leaves at a quarter past nine.",
    "A compiler turns a trained model into native code for the machine that it runs on.",
    "Please send the invoice by Friday.",
    "Light rain is likely in the hills this evening, and clear skies tomorrow.",
]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
DOWNLOADS = {
    "fastembed": (
        "Xenova/all-MiniLM-L6-v2",
        ["onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
    ),
    "piper": ("rhasspy/piper-voices", [VOICE, VOICE + ".json"]),
}


def fastembed(folder: Path, threads: int) -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = DOWNLOADS["fastembed"][0]
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "onnx/model.onnx")
    model = TextEmbedding(name, threads=threads, specific_model_path=str(folder))
    return lambda: list(model.embed([" ".join(SENTENCES[n:] * 2) for n in range(4)] * 2))


def piper(folder: Path, threads: int) -> Job:
    """Without its noise, so that results can be compared. It has no setting for threads, and takes every core."""
    from piper import PiperVoice, SynthesisConfig

    voice, config = PiperVoice.load(folder / VOICE), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(SENTENCES[0], config)]


def rapidocr(folder: Path, threads: int) -> Job:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page, engine = Image.new("RGB", (900, 700), "white"), RapidOCR(intra_op_num_threads=threads)
    ImageDraw.Draw(page).text((20, 40), "\n\n".join(SENTENCES[::2]), "black", ImageFont.load_default(36))

    def job() -> list[np.ndarray]:
        boxes, texts, scores = zip(*engine(np.array(page))[0], strict=True)
        return [np.array(boxes), np.array([float(ord(letter)) for letter in "".join(texts)]), np.array(scores)]

    return job


def magika(folder: Path, threads: int) -> Job:
    from magika import Magika

    model, content = Magika(), Path(__file__).read_bytes()

    def job() -> list[np.ndarray]:
        result = model.identify_bytes(content)
        return [np.array([float(ord(letter)) for letter in result.output.label]), np.array([result.score])]

    return job


LIBRARIES = {job.__name__: job for job in (fastembed, piper, rapidocr, magika)}


def load(engine: str, library: str, folder: Path, threads: int) -> tuple[Job, FirstResult]:
    if engine == OURS:
        sys.modules[BASELINE] = importlib.import_module(f"{OURS}.{BASELINE}")
    start = time.perf_counter()
    job = LIBRARIES[library](folder, threads)
    loaded = time.perf_counter()
    return job, FirstResult(job(), loaded - start, time.perf_counter() - start, None)


def download(library: str) -> Path:
    """The folder of its model, unless it brings its own."""
    from huggingface_hub import hf_hub_download

    repository, files = DOWNLOADS.get(library, ("", []))
    paths = [hf_hub_download(repository, file).removesuffix(file) for file in files]
    return Path(*paths[:1])


def race_on(library: str, threads: int, rounds: int) -> Race:
    race, folder = Race(library, None), download(library)
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: stack.enter_context(Worker(cache)) for name in (OURS, BASELINE)}
        first = {name: worker.call("load_library", name, library, folder, threads) for name, worker in workers.items()}
        for name, result in first.items():
            race.entries[name] = Entry(
                result.load_seconds, None, relative_error(result.outputs, first[BASELINE].outputs)
            )
        take_turns(race, workers, rounds)
    return race


def main() -> int:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--libraries", LIBRARIES, list(LIBRARIES))
    parser.add_argument("--rounds", type=console.positive, default=9)
    options = parser.parse_args()
    races, rows = [race_on(library, options.threads, options.rounds) for library in options.libraries], []
    for race in races:
        ours, ratio = race.entries[OURS], race.ratios()[BASELINE]
        times = [f"{entry.seconds * 1e3:.1f}" for entry in race.entries.values()]
        speed = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})"
        rows.append([race.model, f"{ours.error:.1e}", f"{ours.load_seconds:.1f}", *times, speed])
    header = ["library", "relative error", "first load, s", "ours, ms", "ONNX Runtime, ms", "theirs / ours"]
    console.print_table(f"{console.cpu_name()}, {options.threads} threads", header, rows)
    console.write_json(options.json, {"races": list(map(asdict, races))})
    return int(not all(race.entries[OURS].error <= TOLERANCE for race in races))


if __name__ == "__main__":
    sys.exit(main())
