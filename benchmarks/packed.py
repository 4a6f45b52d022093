"""MiniLM with 4-bit weights from ONNX Runtime's quantiser: the saved size, and the time beside that engine."""

from __future__ import annotations

import functools
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter

import tilewright as tw
from benchmarks import console
from benchmarks.accuracy import relative_error
from benchmarks.engines import onnxruntime_session
from benchmarks.models import Model, export_missing
from benchmarks.race import BURST_SECONDS, PAUSE_SECONDS, Spread

LENGTHS = (1, 128)
LEVELS = {0: 1e-4, 4: 0.1}
"""For each accuracy_level, how far the engines may differ. At 4, each rounds the activations to int8 in its own way."""


def quantise(model: Model, level: int, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantiser = MatMulNBitsQuantizer(
        onnx.version_converter.convert_version(onnx.load(model.onnx), 21),  # the first with int4
        block_size=32,
        is_symmetric=True,
        accuracy_level=level,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def burst(run: Callable[[], object], clock: Callable[[], float]) -> float:
    """The median time of the runs that fit in one."""
    time.sleep(PAUSE_SECONDS)
    times, end = [], clock() + BURST_SECONDS
    while (start := clock()) < end:
        run()
        times.append(clock() - start)
    return statistics.median(times)


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--rounds", type=console.positive, default=9, help="default: %(default)s")
    options = parser.parse_args()
    model, rows = Model("minilm"), []
    export_missing([model])
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "minilm.onnx"), Path(folder, "minilm.tw")
        for level, tolerance in LEVELS.items():
            quantise(model, level, source)
            ours, theirs = tw.compile(source, threads=options.threads), onnxruntime_session(source, options.threads)
            ours.save(saved)
            sizes = [f"{path.stat().st_size / 2**20:.1f}" for path in (source, saved)]
            for length in LENGTHS:
                inputs = {name: np.ascontiguousarray(array[:, :length]) for name, array in model.inputs().items()}
                runs = functools.partial(ours.run, inputs), functools.partial(theirs.run, None, inputs)
                if not (error := relative_error(*(run() for run in runs))) <= tolerance:
                    raise SystemExit(f"at accuracy_level {level} and {length} tokens, they differ by {error:.1e}")
                rounds = np.array([[burst(run, clock) for run in runs] for _ in range(options.rounds)])
                ratio = Spread.of((rounds[:, 1] / rounds[:, 0]).tolist())
                gain = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})"
                times = [f"{seconds * 1e3:.2f}" for seconds in np.median(rounds, axis=0)]
                rows.append([str(level), str(length), *sizes, *times, gain, f"{error:.0e}"])
    header = ["accuracy_level", "tokens", "ONNX, MiB", ".tw, MiB", "ours, ms", "theirs, ms", "speed-up", "difference"]
    console.print_table(f"{console.cpu_name()}, {options.threads} threads, against ONNX Runtime", header, rows)
    console.write_json(options.json, {"rows": [dict(zip(header, row, strict=True)) for row in rows]})


if __name__ == "__main__":
    main()
