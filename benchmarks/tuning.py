"""Measures the tuning of whole models.

python -m benchmarks.tuning model resnet50 mobilenetv2    tunes, then races the tuned model against the untuned
python -m benchmarks.tuning worst resnet50                the same, from each kernel's worst candidate
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.models import NAMES, Model, export_missing

BURST_SECONDS = 0.15
MOST_LOSS = 0.05  # Against the default, after a start from the worst.


def burst(model, inputs):
    model.run(inputs)
    times, end = [], time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < end or not times:
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tune_and_race(model, log, options):
    """The untuned model's time over the tuned one's, by a race that shares no code with the tuner's own."""
    import tilewright as tw
    from benchmarks.accuracy import relative_error
    from tilewright import tuner
    from tilewright.api import read_model

    inputs, stations = model.inputs(), tuner.open_stations(options.target, options.threads)
    settings = {"precision": options.precision, "inputs": inputs, "start": -1 if options.what == "worst" else 0}
    result = tuner.tune_on(stations, lambda: read_model(model.onnx), str(log), options.budget, **settings)
    print(f"{model.name}: {result.trials} trials of {result.kernels} kernels in {result.seconds:.0f} s")
    print(f"  by the tuner's own race: {result.speedup:.3f}x as fast as its start, of {result.default_ms:.3f} ms")
    for reason, count in result.failures.items():
        print(f"  failed {count} times: {reason}")
    for change in result.changes:
        print(f"  {change}")

    default, tuned = (
        tw.compile(model.onnx, options.target, threads=result.threads, precision=options.precision, log=each)
        for each in (None, log)
    )
    times = {default: [], tuned: []}
    for number in range(options.rounds):
        for each in (default, tuned) if number % 2 else (tuned, default):
            times[each].append(burst(each, inputs))
    lower, median, upper = np.percentile(np.divide(times[default], times[tuned]), [25, 50, 75])
    before, after = (statistics.median(each) * 1e3 for each in times.values())
    print(f"  default {before:.3f} ms, tuned {after:.3f} ms: {median:.3f}x as fast ({lower:.3f} to {upper:.3f})")
    print(f"  the outputs differ by {relative_error(tuned.run(inputs), default.run(inputs)):.1e}", flush=True)
    return median


def whole_models(options):
    export_missing(models := [Model(name) for name in options.models])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.logs or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        speedups = [tune_and_race(model, folder / f"{model.name}.{options.what}.log", options) for model in models]
    if options.what == "worst" and 1 / min(speedups) > 1 + MOST_LOSS:
        sys.exit(f"From the worst start, tuning didn't come within {MOST_LOSS:.0%} of the default.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["model", "worst"])
    parser.add_argument("models", nargs="+", choices=NAMES, metavar="MODEL")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--logs", metavar="FOLDER", help="keep the logs there, and resume those it has")
    whole_models(parser.parse_args())


if __name__ == "__main__":
    main()
