"""Every operator's gradient, against finite differences. The cases are those that check the operators themselves."""

import numpy as np
import pytest

import tvm
from relay_cases import GROUPS, several
from tilewright.graph import constant
from tilewright.graph.constants import constant_array
from tvm import relay
from tvm.relay._lower import Lowering, leaves

SLOW = {"norms", "convolutions", "images", "detectors"}
STEP = 1e-6


def folded(function, args):
    """The results, from the operators' tensor expressions with NumPy."""
    return [constant_array(y) for y in leaves(Lowering({}).apply(function, list(map(constant, args))))]


def smooth(x, rng):
    """Away from ties and whole numbers, where there may be no derivative."""
    if x.dtype.kind != "f":
        return x
    return np.nan_to_num(x, nan=0.3, posinf=1.7, neginf=-1.2).astype("float64") + rng.uniform(1e-3, 4e-3, x.shape)


def loss_of(build, inputs, rng):
    """A function that sums the case's float results with random weights, and its arguments. None if there are none."""
    args = [np.asarray(smooth(x, rng)) for x in inputs]
    params = [relay.var(f"x{n}", shape=x.shape, dtype=x.dtype.name) for n, x in enumerate(args)]
    results = several(build(*params))
    types = relay.testing.run_infer_type(relay.Function(params, relay.Tuple(results))).ret_type.fields
    terms = [
        relay.sum(y * relay.const(rng.uniform(0.5, 1.5, kind.concrete_shape), "float64"))
        for y, kind in zip(results, types, strict=True)
        if kind.dtype == "float64"
    ]
    return (relay.Function(params, sum(terms[1:], terms[0])), args) if terms else None


def in_float64(build):
    """The case, with its constants and the types that it names in float64 too."""

    class Widen(relay.ExprMutator):
        def visit_constant(self, constant):
            data = constant.data.numpy()
            return relay.const(data, "float64") if data.dtype.kind == "f" else constant

        def visit_call(self, call):
            is_narrow = lambda name, x: name.endswith("dtype") and x in ("float16", "float32")  # noqa: E731
            given = {name: "float64" if is_narrow(name, x) else x for name, x in call.attrs.items()}
            return relay.Call(call.op, list(map(self.visit, call.args)), given)

    return lambda *params: [Widen().visit(y) for y in several(build(*params))]


def losses(group):
    rng = np.random.default_rng(0)
    for name, (build, _, *inputs) in GROUPS[group].items():
        takes_floats = any(x.dtype.kind == "f" for x in inputs) and name != "reinterpret"
        if takes_floats and (found := loss_of(in_float64(build), inputs, rng)):
            yield name, *found


@pytest.mark.parametrize("group", [pytest.param(g, marks=pytest.mark.slow) if g in SLOW else g for g in GROUPS])
def test_gradients_match_finite_differences(group):
    rng, wrong = np.random.default_rng(1), []
    for name, loss, args in losses(group):
        _, *gradients = folded(relay.transform.gradient(loss), args)
        for n, (x, gradient) in enumerate(zip(args, gradients, strict=True)):
            assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), name
            if x.dtype.kind != "f":
                assert not gradient.any(), name
                continue
            direction = rng.standard_normal(x.shape)
            above, below = (folded(loss, [*args[:n], x + s * direction, *args[n + 1 :]])[0] for s in (STEP, -STEP))
            slope, expected = (gradient * direction).sum(), (above - below) / (2 * STEP)
            if not np.isclose(slope, expected, rtol=1e-6, atol=1e-8 * max(abs(above), 1)):
                wrong.append((name, n, slope, expected))
    assert not wrong


@pytest.mark.slow
@pytest.mark.parametrize("group", ["indexing", "layers", "convolutions", "pools", "images"])
def test_compiled_gradients_are_those_of_the_definitions(group):
    for name, loss, args in losses(group):
        function = relay.transform.gradient(loss)
        _, gradients = relay.create_executor(device=tvm.cpu()).evaluate(function)(*args)
        for gradient, expected in zip(gradients, folded(function, args)[1:], strict=True):
            np.testing.assert_allclose(gradient.numpy(), expected, rtol=1e-9, atol=1e-9, err_msg=name)
