"""Runs passes on bare expressions, and checks gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm.error import InvalidValue, refuse_options
from tvm.ir import IRModule
from tvm.relay import analysis, transform
from tvm.relay.build_module import create_executor
from tvm.relay.expr import Expr, Function
from tvm.runtime.devices import Device
from tvm.runtime.ndarray import NDArray, array, as_numpy
from tvm.target import Target
from tvm.testing import enabled_targets


def run_opt_pass(expr: Expr, opt_pass: Callable[[IRModule], IRModule], import_prelude: bool = False) -> Any:
    """A function for a function, and an expression for any other."""
    refuse_options("run_opt_pass", import_prelude=import_prelude)
    main = transform.InferType()(opt_pass(IRModule.from_expr(expr)))["main"]
    return main if isinstance(expr, Function) else main.body


def run_infer_type(expr: Expr) -> Any:
    return run_opt_pass(expr, lambda mod: mod)


def count_ops(expr: Expr) -> Counter[str]:
    return Counter(analysis.list_op_freqs(IRModule.from_expr(expr)))


def rand(dtype: str, *shape: int) -> NDArray:
    return array(np.asarray(np.random.rand(*shape)).astype(dtype))


def check_grad(
    func: Function,
    inputs: Sequence[np.ndarray] | None = None,
    test_inputs: Sequence[np.ndarray] | None = None,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    scale: float | None = None,
    mean: float = 0,
    mode: str = "higher_order",
    target_devices: Sequence[tuple[Target | str, Device]] | None = None,
    executor_kind: str = "debug",
) -> None:
    """Asserts that the gradients of a function's summed result match central differences with the step `eps`.

    Without `inputs`, they are drawn with that `mean` and the deviation `scale`, by default ten steps, so that a step
    is not lost to rounding. `test_inputs` are those of the arrays in `inputs` whose gradients are checked.
    """
    forward = run_infer_type(func)
    backward = transform.gradient(forward, mode=mode)
    if inputs is None:
        deviation, types = 10 * eps if scale is None else scale, [param.checked_type for param in forward.params]
        inputs = [np.array(np.random.randn(*t.concrete_shape) * deviation + mean, t.dtype.numpy) for t in types]
    tested = [n for n, x in enumerate(inputs) if test_inputs is None or any(x is each for each in test_inputs)]
    if not tested or not all(any(each is x for x in inputs) for each in test_inputs or ()):
        raise InvalidValue("check_grad needs an input to test, and each of test_inputs must be one of the inputs")
    values = [np.array(as_numpy(x)) for x in inputs]
    for target, device in enabled_targets() if target_devices is None else target_devices:
        executor = create_executor(executor_kind, device=device, target=target)
        _, gradients = executor.evaluate(backward)(*values)
        run = executor.evaluate(forward)
        for n in (n for n in tested if forward.params[n].checked_type.dtype.is_float):
            expected = _central_differences(run, values, n, eps, all_fields=mode == "first_order")
            message = f"the gradient at {forward.params[n].name_hint!r} on {target}"
            np.testing.assert_allclose(
                np.asarray(gradients[n], "float64"), expected, atol=atol, rtol=rtol, err_msg=message
            )


def _central_differences(
    run: Callable[..., object], values: Sequence[np.ndarray], position: int, eps: float, *, all_fields: bool
) -> np.ndarray:
    def counted(result: Any) -> list[np.ndarray]:
        if isinstance(result, NDArray):
            return [np.asarray(result, "float64")]
        return [leaf for field in (result if all_fields else [result[0]]) for leaf in counted(field)]

    x, slopes = values[position], np.zeros(values[position].shape)
    for index in np.ndindex(x.shape):
        middle, results, ends = x[index], [], []
        for step in (eps, -eps):
            x[index] = middle + step
            ends.append(float(x[index]))
            results.append(counted(run(*values)))
        x[index] = middle
        if ends[0] == ends[1]:
            raise InvalidValue(f"a step of {eps} doesn't change the {x.dtype} {middle}; give check_grad a larger eps")
        slopes[index] = sum((above - below).sum() for above, below in zip(*results, strict=True)) / (ends[0] - ends[1])
    return slopes
