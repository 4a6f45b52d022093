"""The workloads that `benchmarks.auto_scheduler` races, in the classic API. It runs under whichever `tvm` is installed.

Each line of the input is `tune CASE TRIALS LOG` or `time CASE LOG`, and each line of the output answers in JSON.
With `-` for a log, the schedule is the one that needs no trial.
"""

import functools
import json
import os
import sys
import time

import numpy as np

import tvm
from tvm import auto_scheduler, te, topi


@auto_scheduler.register_workload
def matmul(size):
    A, B, bias = (te.placeholder((size, size), name=name) for name in ("A", "B", "bias"))
    k = te.reduce_axis((0, size), name="k")
    packable = {"layout_free_placeholders": [B]}  # without which TVM would not pack it
    product = te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="product", attrs=packable)
    return [A, B, bias, te.compute((size, size), lambda i, j: product[i, j] + bias[i, j], name="out")]


@auto_scheduler.register_workload
def convolution(side, channels):
    data = te.placeholder((1, channels, side, side), name="data")
    kernel = te.placeholder((channels, channels, 3, 3), name="kernel")
    bias = te.placeholder((1, channels, 1, 1), name="bias")
    return [data, kernel, bias, topi.nn.relu(topi.nn.conv2d_nchw(data, kernel, 1, 1, 1) + bias)]


@auto_scheduler.register_workload
def softmax(rows, columns):
    data = te.placeholder((rows, columns), name="data")
    return [data, topi.nn.softmax(data)]


def convolution_reference(data, kernel, bias):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(data[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    return np.maximum(np.einsum("chwyx,ocyx->ohw", windows, kernel, optimize=True) + bias, 0)


CASES = {
    "matmul": (matmul, (1024,), lambda a, b, bias: a @ b + bias),
    "convolution": (convolution, (56, 64), convolution_reference),
    "softmax": (softmax, (512, 1024), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
}


def task_of(case, target):
    function, args, _ = CASES[case]
    return auto_scheduler.SearchTask(func=function, args=args, target=target)


def tune(case, target, trials, log):
    options = auto_scheduler.TuningOptions(trials, measure_callbacks=[auto_scheduler.RecordToFile(log)], verbose=0)
    start = time.perf_counter()
    task_of(case, target).tune(options)
    return {"seconds": time.perf_counter() - start}


@functools.cache
def prepare(case, target, log):
    task = task_of(case, target)
    if log == "-":
        schedule, tensors = auto_scheduler.auto_schedule(task)
    else:
        schedule, tensors = task.apply_best(log)
    function, device = tvm.build(schedule, tensors, target), tvm.device(target)
    random = np.random.default_rng(0)
    values = [random.normal(size=[int(n) for n in each.shape]).astype("float32") for each in tensors]
    arrays = [tvm.nd.array(value, device) for value in values]
    function(*arrays)
    expected = CASES[case][2](*(value.astype("float64") for value in values[:-1]))
    error = np.linalg.norm(arrays[-1].numpy() - expected) / np.linalg.norm(expected)
    return function, device, arrays, error


def timed(case, target, log, burst):
    function, device, arrays, error = prepare(case, target, log)
    timer = function.time_evaluator(function.entry_name, device, 1, 5, int(burst * 1000 / 5))
    return {"seconds": timer(*arrays).median, "error": error}


def main():
    target, burst = sys.argv[1], float(sys.argv[2])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # TVM's search prints
    for line in sys.stdin:
        if line.startswith("tune"):
            _, case, trials, log = line.strip().split(maxsplit=3)
            answer = tune(case, target, int(trials), log)
        else:
            _, case, log = line.strip().split(maxsplit=2)
            answer = timed(case, target, log, burst)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
