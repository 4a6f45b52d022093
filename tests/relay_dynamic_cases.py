"""Relay programs whose course or shapes depend on data. A case is (Relay function, NumPy function, *calls).

It needs only NumPy and a `tvm`. As a program under TVM's own Python, it checks the NumPy functions against TVM.
"""

import numpy as np

import tvm
from tvm import relay as R

C = R.const
CUBE = np.arange(12, dtype="float32").reshape(2, 3, 2)
ROW = np.float32([3, -1, 4, 1, -5, 9])
IMAGE = np.arange(12, dtype="float32").reshape(1, 1, 3, 4)
YES, NO = np.array(True), np.array(False)


def ints(*values):
    return np.array(values, "int64")


def one(value, dtype="int32"):
    return np.array(value, dtype)


def calls(first, *rest):
    """The same first argument, with each of the others."""
    return [(first, *others) if isinstance(others, tuple) else (first, others) for others in rest]


def nearest(x, *size):
    rows, columns = (np.arange(new) * old // new for old, new in zip(x.shape[2:], size, strict=False))
    return x[:, :, rows][..., columns]


def first(x, n):
    return R.strided_slice(x, C(ints(0), "int64"), n, C(ints(1), "int64"))


def chain(x, steps, choose, total):
    """Each step's input is used within a branch and after it."""
    for _ in range(steps):
        x = choose(total(x), x) + x
    return x


def chosen_function(x, flag):
    a, b = R.var("a", shape=ROW.shape), R.var("b", shape=ROW.shape)
    return R.Call(R.If(flag, R.Function([a], a + x), R.Function([b], b * x)), [-x])


def guarded_reshape(x, n):
    fits = R.equal(R.sum(n), C(6, "int64"))
    return R.If(fits, R.sum(R.reshape(x, n)), R.max(x))


RESHAPED = {(0, -1): (2, 6), (-3, 0): (6, 2), (0, -3): (2, 6), (-1, 4): (3, 4), (-1, -3): (2, 6), (12, 1): (12, 1)}
SLICES = [(1, 5, 2), (-4, -1, 1), (5, 0, -2), (-1, -100, -1), (0, 100, 1), (100, 0, -1), (3, 3, 1), (2, 2**63 - 1, 1)]

SHAPES = {
    "reshape": (R.reshape, lambda x, s: x.reshape(RESHAPED[tuple(s)]), *calls(CUBE, *(ints(*s) for s in RESHAPED))),
    "strided_slice": (
        R.strided_slice,
        lambda x, a, b, c: x[a[0] : b[0] : c[0]],
        *calls(ROW, *(tuple(map(ints, bounds)) for bounds in SLICES)),
    ),
    "strided_slice by size": (
        lambda x, a, n: R.strided_slice(x, a, n, slice_mode="size"),
        lambda x, a, n: x[a[0] :][: None if n[0] < 0 else n[0]],
        *calls(ROW, (ints(1), ints(2)), (ints(1), ints(-1)), (ints(-3), ints(2))),
    ),
    "topk": (
        lambda x, k: R.topk(x, k, ret_type="values"),
        lambda x, k: np.sort(x)[::-1][: k[0] if k[0] > 0 else None],
        *calls(ROW, ints(2), ints(0), ints(-1), ints(6)),
    ),
    "arange": (
        lambda a, b, c: R.arange(a, b, c, "int32"),
        lambda a, b, c: np.arange(a, b, c, dtype="int32"),
        *(tuple(map(one, bounds)) for bounds in [(0, 5, 2), (5, 0, -2), (-3, 4, 1)]),
    ),
    "expand_dims": (R.expand_dims, lambda x, n: np.expand_dims(x, int(n)), *calls(CUBE, one(0), one(2), one(3))),
    "squeeze": (R.squeeze, lambda x, n: x.squeeze(n[0]), *calls(CUBE.reshape(1, 3, 1, 4), ints(0), ints(2))),
    "tile": (R.tile, np.tile, *calls(CUBE, ints(1, 2, 1), ints(2, 0, 1))),
    "broadcast_to": (R.broadcast_to, np.broadcast_to, *calls(ROW[:2, None], ints(1, 2, 3), ints(2, 2, 1))),
    "full": (lambda v, s: R.full(v, s, "int32"), lambda v, s: np.full(s, v), *calls(one(7), ints(2, 3), ints(1, 4))),
    "zeros": (lambda s: R.zeros(s, "int8"), lambda s: np.zeros(s, "int8"), (ints(3),), (ints(0),)),
    "pad": (R.nn.pad, lambda x, w: np.pad(x, w), *calls(ROW, ints([1, 2]), ints([0, 3]))),
    "one_hot": (
        lambda x, n: R.one_hot(x, C(1.0), C(0.0), n, -1, "float32"),
        lambda x, n: np.float32(x[:, None] == np.arange(n)),
        *calls(np.int32([0, 2, 1]), one(2), one(4)),
    ),
    "sparse_to_dense": (
        lambda at, s: R.sparse_to_dense(at, s, C(5), C(0)),
        lambda at, s: np.int32(5 * np.isin(np.arange(s[0]), at)),
        *calls(np.int32([0, 2]), ints(3), ints(5)),
    ),
    "segment_sum": (
        R.segment_sum,
        lambda x, ids: np.float32(np.bincount(ids, x)),
        *calls(ROW, np.int32([0, 0, 1, 1, 2, 2]), np.int32([0, 0, 0, 1, 1, 1])),
    ),
    "argwhere": (
        R.argwhere,
        lambda x: np.int32(np.argwhere(np.nan_to_num(x))),
        *((np.float32(x),) for x in ([[0, 1], [np.nan, -2]], [[0, -0.0], [0, 0]], [[1, 1], [1, 1]])),
    ),
    "resize2d": (
        lambda x, s: R.image.resize2d(x, s, method="nearest_neighbor", coordinate_transformation_mode="asymmetric"),
        lambda x, s: nearest(x, *s),
        *calls(IMAGE, ints(6, 4), ints(2, 5)),
    ),
    "upsampling": (
        R.nn.upsampling,
        lambda x, a, b: nearest(x, int(3 * a + 0.5), int(4 * b + 0.5)),
        *calls(IMAGE, *((one(a, "float32"), one(b, "float32")) for a, b in [(2, 1), (1.5, 1.2), (0.84, 0.625)])),
    ),
    "a size of 1 broadcasts": (
        lambda x, m, n: first(x, m) + first(-x * x, n),
        lambda x, m, n: x[: m[0]] - (x * x)[: n[0]],
        *calls(ROW, (ints(3), ints(3)), (ints(1), ints(4)), (ints(2), ints(1))),
    ),
    "a shape is passed on": (
        lambda x, n: R.ones(R.shape_of(first(x, n), "int64"), "float32"),
        lambda x, n: np.ones(n, "float32"),
        *calls(ROW, ints(2), ints(5)),
    ),
}

BRANCHES = {
    "nested": (
        lambda x, p, q: R.If(p, R.If(q, x + x, x), R.If(q, -x, R.zeros_like(x))),
        lambda x, p, q: (x + x if q else x) if p else (-x if q else 0 * x),
        *calls(ROW, (YES, YES), (YES, NO), (NO, YES), (NO, NO)),
    ),
    "tuples": (
        lambda x, p: R.TupleGetItem(R.If(p, R.Tuple([x, R.sum(x)]), R.Tuple([-x, C(1.0)])), 1),
        lambda x, p: x.sum() if p else np.float32(1),
        *calls(ROW, YES, NO),
    ),
    "sizes that differ": (
        lambda x, p, n: R.If(p, first(x, n), first(-x, n + n)) * C(2.0),
        lambda x, p, n: 2 * (x[: n[0]] if p else -x[: 2 * n[0]]),
        *calls(ROW, (YES, ints(2)), (NO, ints(2)), (NO, ints(0))),
    ),
    "an index that is guarded": (
        lambda x, n: R.If(n < C(6), R.take(x, n, mode="fast"), C(0.0)),
        lambda x, n: x[n] if n < 6 else np.float32(0),
        *calls(ROW, one(2), one(10**9)),
    ),
    "a shape that is guarded": (
        guarded_reshape,
        lambda x, n: x.sum() if n[0] == 6 else x.max(),
        *calls(ROW, ints(6), ints(5), ints(-7)),
    ),
    "functions": (chosen_function, lambda x, p: 0 * x if p else -x * x, *calls(ROW, YES, NO)),
    "shared": (
        lambda x: chain(x, 2, lambda s, y: R.If(s > C(0.0), y * C(-3.0), y), R.sum),
        lambda x: chain(x, 2, lambda s, y: y * -3 if s > 0 else y, np.sum),
        (ROW,),
        (-ROW,),
    ),
}


def compiled(build, args, target="llvm", device=None):
    params = [R.var(f"x{n}", shape=x.shape, dtype=str(x.dtype)) for n, x in enumerate(args)]
    module = tvm.IRModule.from_expr(R.Function(params, build(*params)))
    return R.create_executor("vm", module, device or tvm.cpu(), target).evaluate()


def check(case, target="llvm", device=None):
    build, reference, *given = case
    function = compiled(build, given[0], target, device)
    for args in given:
        actual, expected = function(*args).numpy(), reference(*args)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), args
        np.testing.assert_array_equal(actual, expected, str(args))


if __name__ == "__main__":
    for name, case in (SHAPES | BRANCHES).items():
        check(case)
        print(name, "agrees")
