"""A sparse matrix, archives, and a report that goes through JSON."""

import numpy as np

import tvm.testing
from tvm import te
from tvm.contrib import sparse, tar, utils
from tvm.runtime.profiling import Count, Duration, Report

matrix = sparse.array(np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], "float32"), tvm.cpu())
print(matrix.data.numpy(), matrix.indices.numpy(), matrix.indptr.numpy(), matrix.numpy().sum(axis=1))
A = sparse.placeholder((3, 3), nonzeros=3, name="A")
B = te.compute(A.data.shape, lambda i: A.data[i] * 2, name="B")
doubled = tvm.nd.empty((3,))
tvm.build(te.create_schedule(B.op), [A.data, B], "llvm")(matrix.data, doubled)
print(sparse.array((doubled, matrix.indices, matrix.indptr), shape=(3, 3)).numpy())

folder, other = utils.tempdir(), utils.tempdir()
(folder / "a.txt").write_text("kept")
tar.tar(folder.relpath("all.tar"), [folder.relpath("a.txt")])
tar.untar(folder.relpath("all.tar"), other.temp_dir)
print(other.listdir(), (other / "a.txt").read_text(), utils.is_source_path("kernel.cc"))

report = Report([{"Name": "add", "Count": Count(2), "Duration (us)": Duration(1.5)}], {}, {})
print(Report.from_json(report.json()).calls[0]["Duration (us)"].microseconds, tvm.testing.get_dtype_range("int8"))

x = np.array([1.0, 2.0, 3.0])
for gradient in (3 * x**2, 2 * x):
    try:
        tvm.testing.check_numerical_grads(lambda x: np.sum(x**3), {"x": x}, {"x": gradient})
        print("agrees")
    except AssertionError:
        print("differs")
