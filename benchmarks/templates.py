"""Measures the tuning of an AutoTVM template.

    python benchmarks/templates.py search --target cuda    compares the model-guided tuner with random search
    python benchmarks/templates.py rate                    counts trials a minute

It uses only the classic API, so `rate` also runs in an environment that has Apache TVM.
"""

import argparse
import statistics
import time

import tvm
from tvm import autotvm, te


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["search", "rate"])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    (search if options.what == "search" else rate)(options)


if __name__ == "__main__":
    main()
