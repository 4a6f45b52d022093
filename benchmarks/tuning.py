"""Measures the tuner.

    python -m benchmarks.tuning model resnet50 mobilenetv2    tunes, then races the tuned model against the untuned
    python -m benchmarks.tuning worst resnet50                the same, from each kernel's worst candidate
    python -m benchmarks.tuning search --target cuda          compares the model-guided tuner with random search
    python -m benchmarks.tuning rate                          counts trials a minute

`rate` uses only the classic API, so it also runs in an environment that has Apache TVM.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tvm
from benchmarks.models import NAMES, Model, export_missing
from tvm import autotvm, te

BURST_SECONDS = 0.15
MOST_LOSS = 0.05  # Against the default, after a start from the worst.


@autotvm.template("benchmarks/conv2d")
def conv2d(size, channels):
    """A 3x3 convolution, channels last, tiled for a CPU or a GPU."""
    x = te.placeholder((size + 2, size + 2, channels), name="x")
    w = te.placeholder((3, 3, channels, channels), name="w")
    ry, rx, rc = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))
    y = te.compute(
        (size, size, channels), lambda i, j, f: te.sum(x[i + ry, j + rx, rc] * w[ry, rx, rc, f], axis=[ry, rx, rc])
    )
    s, cfg = te.create_schedule(y.op), autotvm.get_config()
    sums = s.cache_write(y, "local")
    cuts = []
    for name, axis in zip("ijf", s[y].op.axis, strict=True):
        cfg.define_split(name, axis, num_outputs=3)
        cuts.append(cfg[name].apply(s, y, axis))
    outer, middle, inner = zip(*cuts, strict=True)
    s[y].reorder(*outer, *middle, *inner)
    s[sums].compute_at(s[y], middle[-1])
    *window, channel = s[sums].op.reduce_axis
    cfg.define_split("c", channel, num_outputs=2, max_factor=8)
    cfg.define_knob("unroll", [0, 16, 64])
    s[sums].reorder(*window, *cfg["c"].apply(s, sums, channel), *s[sums].op.axis)
    s[y].pragma(outer[0], "auto_unroll_max_step", cfg["unroll"].val)
    if "gpu" in tvm.target.Target.current().keys:
        for letter, block, thread in zip("zyx", outer, middle, strict=True):
            s[y].bind(block, te.thread_axis(f"blockIdx.{letter}"))
            s[y].bind(thread, te.thread_axis(f"threadIdx.{letter}"))
    else:
        s[sums].vectorize(s[sums].op.axis[-1])
    return s, [x, w, y]


def best_of(tuner, trials, **runner):
    tuner.tune(trials, autotvm.measure_option(autotvm.LocalBuilder(), autotvm.LocalRunner(**runner)))
    return tuner.best_flops / 1e9


def rate(options):
    task = autotvm.task.create("benchmarks/conv2d", (28, 64), options.target)
    # The same configurations on either side, scattered over the space.
    tuner = autotvm.tuner.GridSearchTuner(task)
    configs = (task.config_space.get(n * 7919 % len(task.config_space)) for n in range(options.trials))
    tuner.next_batch = lambda count: [config for _, config in zip(range(count), configs, strict=False)]
    start = time.perf_counter()
    best_of(tuner, options.trials)
    print(f"{options.trials / (time.perf_counter() - start) * 60:.0f} trials a minute")


def search(options):
    task = autotvm.task.create("benchmarks/conv2d", (28, 64), options.target)
    print(f"{len(task.config_space)} configurations; the best GFLOP/s after {options.trials} trials")
    found = {autotvm.tuner.RandomTuner: [], autotvm.tuner.XGBTuner: []}
    for seed in range(options.seeds):
        for kind, speeds in found.items():
            speeds.append(best_of(kind(task, seed=seed), options.trials, number=1, cooldown_interval=0))
            print(f"seed {seed}, {kind.__name__}: {speeds[-1]:.1f}", flush=True)
    for kind, speeds in found.items():
        print(f"median, {kind.__name__}: {statistics.median(speeds):.1f}")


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
    commands = parser.add_subparsers(dest="what", required=True)
    for name, run in {"model": whole_models, "worst": whole_models, "search": search, "rate": rate}.items():
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("--target", default="llvm")
        if run is whole_models:
            command.add_argument("models", nargs="+", choices=NAMES, metavar="MODEL")
            command.add_argument("--budget", default="5m")
            command.add_argument("--threads", type=int)
            command.add_argument("--precision", default="float32")
            command.add_argument("--rounds", type=int, default=21)
            command.add_argument("--logs", metavar="FOLDER", help="keep the logs there, and resume those it has")
        else:
            command.add_argument("--trials", type=int, default=200)
            command.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
