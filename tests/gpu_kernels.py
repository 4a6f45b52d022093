"""Running hand-built functions on a device, and on the interpreter."""

import contextlib

import numpy as np

from tilewright.codegen import compile_kernel
from tilewright.ir import Buffer, Builder, Var
from tilewright.ir.evaluate import evaluate
from tilewright.ir.interpreter import interpret
from tilewright.runtime.array import Array
from tilewright.runtime.device import Call, Geometry, get_device
from tilewright.runtime.sizes import evaluate_size
from tilewright.target import parse_target


def word(value, dtype):
    return int.from_bytes(np.array(value, dtype.numpy).tobytes(), "little", signed=dtype.kind == "int")


def call(kernel, arguments):
    numbers = {str(position): x for position, x in enumerate(arguments)}
    grid, block = (tuple(evaluate_size(size, numbers) for size in sizes) for sizes in (kernel.grid, kernel.block))
    return Call(kernel, Geometry(grid, block, evaluate_size(kernel.scratch_bytes, numbers)), arguments)


def prepare(function, kind, arguments, target=None):
    """A job of one launch, and the arguments as it has them."""
    device, kernel = get_device(kind), compile_kernel(function, parse_target(target or kind))
    placed = [
        Array.from_numpy(argument, device) if isinstance(param, Buffer) else word(argument, param.dtype)
        for param, argument in zip(function.params, arguments, strict=True)
    ]
    return device.load([kernel]).job([call(kernel, [getattr(x, "memory", x) for x in placed])]), placed


def run(function, kind, *arguments):
    """The arrays among the arguments, as the kernel leaves them."""
    job, placed = prepare(function, kind, arguments)
    assert job.run() is None
    return [x.numpy() for x in placed if isinstance(x, Array)]


def interpreted(function, *arguments, warp_size=32):
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    interpret(function, copies, warp_size)
    return [x for x in copies if isinstance(x, np.ndarray)]


def assert_same(actual, expected, message=""):
    wide = "float64" if expected.dtype.kind not in "iub" else expected.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), err_msg=message)


def check(function, kind, *arguments):
    """Runs the kernel, which must give exactly what the interpreter does."""
    results = run(function, kind, *arguments)
    expected = interpreted(function, *arguments, warp_size=parse_target(kind).warp_size)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)
    return results


@contextlib.contextmanager
def launch(blocks, threads):
    """A builder inside a one-dimensional grid, with the block's and the thread's index."""
    b = Builder()
    with b.threads(blocks, "blockIdx.x") as block, b.threads(threads, "threadIdx.x") as thread:
        yield b, block, thread


def apply_all(gpu, formulas, *inputs):
    """Each formula of the inputs, from one kernel and from the evaluator."""
    count, variables = len(inputs[0]), [Var("x", array.dtype, is_data=True) for array in inputs]
    sources = [Buffer("x", array.dtype, [count]) for array in inputs]
    exprs = [formula(*variables) for formula in formulas]
    rows = {dtype: [n for n, expr in enumerate(exprs) if expr.dtype == dtype] for dtype in {e.dtype: 0 for e in exprs}}
    tables = [Buffer("y", dtype, [len(numbers), count]) for dtype, numbers in rows.items()]
    with launch(count, 1) as (b, i, _):
        for table, numbers in zip(tables, rows.values(), strict=True):
            for row, n in enumerate(numbers):
                b.store(table[row, i], formulas[n](*(source[i] for source in sources)))
    blanks = [np.zeros(table.shape, table.dtype.numpy) for table in tables]
    outputs = run(b.function("f", sources + tables), gpu, *inputs, *blanks)[len(inputs) :]
    for output, numbers in zip(outputs, rows.values(), strict=True):
        for actual, n in zip(output, numbers, strict=True):
            expected = evaluate(exprs[n], dict(zip(variables, inputs, strict=True)))
            yield str(exprs[n]), actual, np.broadcast_to(expected, count)
