"""Writes a matrix product with `tw.te`, and times it before and after giving it a schedule."""

import numpy as np

import tilewright as tw
from tilewright import te

SIZE = 256

A, B = te.placeholder((SIZE, SIZE), name="A"), te.placeholder((SIZE, SIZE), name="B")
k = te.reduce_axis(SIZE, "k")
C = te.compute((SIZE, SIZE), lambda i, j: te.sum(A[i, k] * B[k, j], k), "C")

plain, tiled = te.create_schedule(C), te.create_schedule(C)
rows, columns, row, column = tiled[C].tile(*C.op.axis, 4, 16)  # 4 by 16 sums stay in registers
tiled[C].reorder(columns, rows, k, row, column)
tiled[C].parallel(columns)
tiled[C].unroll(row)
tiled[C].vectorize(column)

a, b = np.random.default_rng(0).random((2, SIZE, SIZE), "float32")
for name, schedule in {"plain": plain, "tiled": tiled}.items():
    product, c = tw.build(schedule, [A, B, C]), np.zeros_like(a)
    product(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    seconds = product.timer(a, b, c)(5) / 5
    print(f"{name}: {2 * SIZE**3 / seconds / 1e9:.1f} GFLOP/s")
