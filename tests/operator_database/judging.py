"""Whether a result is eager's."""

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from operator_database.exclusions import excluded

# Relative and absolute. They are the defaults of torch.testing.assert_close.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def judge(case, actual):
    """Gives "right", "excluded" or "fault", and what is wrong."""
    if len(actual) != len(case.eager):
        return "fault", f"{len(actual)} results, not {len(case.eager)}"
    outcome, is_pointwise = "right", isinstance(case.op, UnaryUfuncInfo | BinaryUfuncInfo)
    for n, (ours, eager) in enumerate(zip(actual, case.eager, strict=True)):
        if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            return "fault", f"result {n} is {ours.dtype}{list(ours.shape)}, not {eager.dtype}{list(eager.shape)}"
        wrong, exact = ~_close(ours, eager, eager.dtype), None
        if wrong.any() and case.exact and case.exact[n].shape == eager.shape:
            exact = case.exact[n]
            wrong &= ~_as_near(ours, eager, exact, is_pointwise)
        if is_pointwise and eager.is_floating_point():
            wrong |= (ours == 0) & (eager == 0) & (ours.signbit() != eager.signbit())
        if wrong.any():
            outcome, wrong = "excluded", wrong & ~excluded(case, ours, eager)
        if wrong.any():
            return "fault", f"result {n} {_describe(case, wrong, ours, eager, exact)}"
    return outcome, ""


def _close(ours, theirs, dtype):
    if dtype not in _TOLERANCES:
        return ours == theirs
    return torch.isclose(ours.double(), theirs.double(), *_TOLERANCES[dtype], equal_nan=True)


def _as_near(ours, eager, exact, is_pointwise):
    """Where ours is as near to the float64 result as eager's is.

    Sums round by their order, so that any one element of eager's may be near by luck. Its worst is then the measure.
    """
    if not eager.is_floating_point():
        return ours == exact
    error, allowed = ((y.double() - exact.double()).abs() for y in (ours, eager))
    allowed = allowed.nan_to_num(0, 0)
    if not is_pointwise:
        allowed = allowed.max()
    return (error <= allowed) | _close(ours, exact.to(eager.dtype), eager.dtype)


def _describe(case, wrong, ours, eager, exact):
    at = tuple(wrong.nonzero()[0].tolist())
    text = f"differs in {int(wrong.sum())} of {wrong.numel()}; at {list(at)} it is {ours[at].item()}"
    text += f", not {eager[at].item()}" + ("" if exact is None else f" (in float64, {exact[at].item()})")
    operands = [x.expand(wrong.shape)[at].item() for x in case.tensors if x.shape in (wrong.shape, ())]
    return text + (f", where the operands hold {operands}" if operands else "")
