"""The schedules that `benchmarks.schedules` races, in the classic API. It runs this under whichever `tvm` is installed.

Each line of the input names a case, and each line of the output holds that case's measurements as JSON.
"""

import functools
import json
import sys
import time

import numpy as np


def matmul(te, size=1024, tile=32):
    """Blocked, with B packed, the tile of C cached, and both stages parallel."""
    A, B, k = te.placeholder((size, size)), te.placeholder((size, size)), te.reduce_axis((0, size))
    packed = te.compute((size // tile, size, tile), lambda panel, row, lane: B[row, panel * tile + lane])
    C = te.compute((size, size), lambda i, j: te.sum(A[i, k] * packed[j // tile, k, j % tile], axis=k))
    s = te.create_schedule(C.op)
    cache = s.cache_write(C, "global")
    io, jo, _, ji = s[C].tile(*C.op.axis, tile, tile)
    s[C].parallel(io)
    s[C].vectorize(ji)
    s[cache].compute_at(s[C], jo)
    i, j = s[cache].op.axis
    ko, ki = s[cache].split(s[cache].op.reduce_axis[0], factor=4)
    s[cache].reorder(ko, i, ki, j)
    s[cache].unroll(ki)
    s[cache].vectorize(j)
    s[packed].parallel(packed.op.axis[0])
    s[packed].vectorize(packed.op.axis[2])
    return s, [A, B, C], np.matmul


def convolution(te, size=56, channels=64):
    """3x3 and channels-last, with a ReLU, in register tiles of 4 pixels by 16 channels."""
    X, W = te.placeholder((size, size, channels)), te.placeholder((3, 3, channels, channels))
    r, t, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))

    def pad(y, x, k):
        return te.if_then_else(te.all(y >= 1, y <= size, x >= 1, x <= size), X[y - 1, x - 1, k], 0.0)

    padded = te.compute((size + 2, size + 2, channels), pad)
    total = te.compute(X.shape, lambda y, x, k: te.sum(padded[y + r, x + t, c] * W[r, t, c, k], axis=[r, t, c]))
    Y = te.compute(X.shape, lambda y, x, k: te.max(total[y, x, k], 0.0))
    s = te.create_schedule(Y.op)
    s[padded].parallel(padded.op.axis[0])
    s[padded].vectorize(s[padded].split(padded.op.axis[2], factor=16)[1])
    _, ko, _, ki = s[Y].tile(*Y.op.axis[1:], 4, 16)
    s[Y].parallel(Y.op.axis[0])
    s[Y].vectorize(ki)
    s[total].compute_at(s[Y], ko)
    y, x, k = total.op.axis
    s[total].reorder(y, r, t, c, x, k)
    s[total].unroll(x)
    s[total].vectorize(k)

    def reference(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
        return np.maximum(np.tensordot(windows, w, ((3, 4, 2), (0, 1, 2))), 0)

    return s, [X, W, Y], reference


def softmax(te, rows=512, columns=1024):
    """A row at a time, with both reductions factored into vectors."""
    X, j, k = te.placeholder((rows, columns)), te.reduce_axis((0, columns)), te.reduce_axis((0, columns))
    top = te.compute((rows,), lambda i: te.max(X[i, j], axis=j))
    powers = te.compute(X.shape, lambda i, n: te.exp(X[i, n] - top[i]))
    total = te.compute((rows,), lambda i: te.sum(powers[i, k], axis=k))
    Y = te.compute(X.shape, lambda i, n: powers[i, n] / total[i])
    s, row = te.create_schedule(Y.op), Y.op.axis[0]
    s[Y].parallel(row)
    for reduced, axis in ((top, j), (total, k)):
        partial = s.rfactor(reduced, s[reduced].split(axis, factor=16)[1], factor_axis=1)
        s[partial].reorder(*s[partial].op.reduce_axis, s[partial].op.axis[1])
        s[partial].vectorize(s[partial].op.axis[1])
        s[partial].compute_at(s[Y], row)
    for tensor in (top, powers, total):
        s[tensor].compute_at(s[Y], row)
    for tensor in (powers, Y):
        s[tensor].vectorize(s[tensor].split(tensor.op.axis[1], factor=16)[1])
    return s, [X, Y], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)


def small(te):
    """A vector sum so short that its time is that of the call."""
    A, B = te.placeholder((16,)), te.placeholder((16,))
    C = te.compute((16,), lambda i: A[i] + B[i])
    return te.create_schedule(C.op), [A, B, C], np.add


CASES = {"small": small, "matmul": matmul, "convolution": convolution, "softmax": softmax}


@functools.cache
def prepare(name, target):
    import tvm

    schedule, tensors, reference = CASES[name](tvm.te)
    start = time.perf_counter()
    function = tvm.build(schedule, tensors, target)
    seconds = time.perf_counter() - start
    random = np.random.default_rng(0)
    arrays = [tvm.nd.array(random.normal(size=[int(n) for n in each.shape]).astype("float32")) for each in tensors]
    function(*arrays)
    *inputs, result = (array.numpy().astype("float64") for array in arrays)
    expected = reference(*inputs)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    return functools.partial(function, *arrays), {"build": seconds, "error": error}


def main():
    target, burst = sys.argv[1], float(sys.argv[2])
    for line in sys.stdin:
        call, facts = prepare(line.strip(), target)
        stamps = [time.perf_counter()]
        while stamps[-1] - stamps[0] < burst:
            call()
            stamps.append(time.perf_counter())
        print(json.dumps({**facts, "seconds": np.median(np.diff(stamps))}), flush=True)


if __name__ == "__main__":
    main()
