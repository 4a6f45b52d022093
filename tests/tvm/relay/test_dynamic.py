"""Branches and shapes that depend on data."""

import numpy as np
import pytest

import tilewright as tw
import tvm
from nets import Net
from relay_cases import GROUPS, several
from relay_dynamic_cases import BRANCHES, CUBE, IMAGE, NO, ROW, SHAPES, YES, chain, check, compiled, first, ints, one
from tvm import relay
from tvm.relay.testing import run_infer_type

CASES = SHAPES | BRANCHES


@pytest.mark.parametrize("name", CASES)
def test_one_compilation_serves_all_values(name, compilations):
    check(CASES[name])
    assert len(compilations) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sizes that differ", "an index that is guarded"])
def test_on_a_gpu(name, require_gpu):
    check(CASES[name], require_gpu("opencl"), tvm.opencl())


def test_what_tvm_computes_wrongly_has_the_static_meaning():
    """It reads outside the tensor for these starts and axes, and divides by a step that it has cut to an integer."""
    check((*SHAPES["strided_slice"][:2], (ROW, ints(-100), ints(3), ints(1)), (ROW, ints(4), ints(1), ints(1))))
    check((*SHAPES["squeeze"][:2], (IMAGE, ints(-3))))
    check((relay.arange, lambda *_: np.float32([0.5, 0.75, 1]), tuple(one(x, "float32") for x in (0.5, 1.1, 0.25))))


@pytest.mark.parametrize("method", ["nearest_neighbor", "linear", "cubic"])
def test_a_region_from_data_is_resized_as_a_constant_one_is(method):
    options = {"method": method, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    roi = np.float32([0.125, 0.25, 0.875, 1.25])

    def both(x, given):
        return relay.Tuple([relay.image.resize2d(x, (4, 3), each, **options) for each in (given, roi.tolist())])

    actual, expected = compiled(both, (IMAGE, roi))(IMAGE**2, roi)
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("reshape", (CUBE, ints(5, -1)), r"can't reshape \(2, 3, 2\)"),
        ("reshape", (CUBE, ints(-1, -1)), "can't reshape"),
        ("reshape", (CUBE, ints(-3, -2)), "-2 or -4"),
        ("strided_slice", (ROW, ints(0), ints(3), ints(0)), "step can't be zero"),
        ("arange", (one(0), one(3), one(0)), "step can't be zero"),
        ("tile", (CUBE, ints(-1, -1, 1)), "negative size -1"),
        ("squeeze", (CUBE.reshape(1, 3, 1, 4), ints(1)), "have size 1"),
        ("expand_dims", (CUBE, one(4)), "out of range"),
        ("broadcast_to", (ROW[:2, None], ints(1, 3, 3)), "don't broadcast"),
        ("a size of 1 broadcasts", (ROW, ints(2), ints(3)), "don't broadcast"),
    ],
)
def test_bad_values_are_errors(name, args, message):
    with pytest.raises(tvm.TVMError, match=message):
        compiled(CASES[name][0], args)(*args)


def test_a_branch_that_does_not_fit_the_shapes_fails_only_if_it_is_taken():
    x, flag = relay.var("x", shape=(relay.Any(),)), relay.var("flag", "bool")
    function = relay.Function([x, flag], relay.If(flag, relay.sum(relay.reshape(x, (2, 3))), relay.max(x)))
    run = relay.create_executor("vm").evaluate(function)
    assert [run(*args).numpy() for args in [(ROW, YES), (ROW, NO), (ROW[:5], NO)]] == [11, 9, 4]
    with pytest.raises(tvm.TVMError, match=r"can't reshape \(5,\) to \(2, 3\)"):
        run(ROW[:5], YES)


def test_what_branches_share_is_compiled_once(compilations):
    def program(steps):
        return lambda x, p: chain(x, steps, lambda _, y: relay.If(p, relay.sin(y), relay.cos(x)), lambda _: None)

    for steps in (2, 4, 6):
        compiled(program(steps), (ROW, YES))(ROW, YES)
    short, middle, long = (len(plan.steps) for plan in compilations)
    assert long - middle == middle - short


def test_types():
    x, n, p = relay.var("x", shape=(6, 2)), relay.var("n", shape=(1,), dtype="int64"), relay.var("p", "bool")
    rows = relay.TensorType((relay.Any(), 2))
    assert run_infer_type(relay.If(p, first(x, n), x)).checked_type == rows
    assert run_infer_type(relay.argwhere(x)).checked_type == relay.TensorType(rows.shape, "int32")
    with pytest.raises(tvm.TVMError, match="axis can't depend on the inputs' values"):
        run_infer_type(relay.sum(x, n))
    with pytest.raises(tvm.TVMError, match="unlike create_executor"):
        relay.build(relay.argwhere(x), "llvm")


@pytest.mark.slow
def test_suppression_of_as_many_boxes_as_the_data_says():
    """A chain of boxes, each of which overlaps only the next, long enough for several iterations."""
    left = np.arange(600, dtype="float32")
    rows = np.stack([left * 0, 1000 - left, left, left * 0, left + 2, left * 0 + 1], -1)[None]

    def survivors(x, n):
        boxes = relay.strided_slice(x, [0], n, axes=[1])
        return relay.vision.non_max_suppression(boxes, n.astype("int32"), iou_threshold=0.3)

    run = compiled(survivors, (rows, ints(0)))
    for count in (595, 70, 1, 0):
        assert run(rows, ints(count)).numpy().tolist() == [[*range(0, count, 2), *[-1] * (count // 2)]]


@pytest.mark.slow
@pytest.mark.parametrize("group", ["indexing", "norms", "images"])
def test_operators_take_sizes_from_data(group):
    for name, (build, reference, data, *rest) in GROUPS[group].items():
        args = (data, ints(*data.shape), *rest)
        results = compiled(lambda x, s, *y: relay.Tuple(several(build(relay.reshape(x, s), *y))), args)(*args)  # noqa: B023
        for result, expected in zip(results, several(reference(data, *rest)), strict=True):
            assert result.shape == np.shape(expected), name
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5, atol=1e-5, err_msg=name)


def test_an_onnx_model_with_sizes_from_data():
    net = Net()
    x = net.input("n")
    model = net.model(net.Mul(net.Compress(x, net.Greater(x, 0.0)), 2.0))
    module, params = relay.frontend.from_onnx(model)
    assert params == {}
    assert relay.transform.InferType()(module)["main"].ret_type == relay.TensorType((relay.Any(),))
    run, direct = relay.create_executor("vm", module).evaluate(), tw.compile(model)
    for given in (ROW, -ROW):
        assert run(given).numpy().tolist() == direct(given).tolist() == (2 * given[given > 0]).tolist()
    folded, _ = relay.optimize(module, params={x: ROW})
    assert relay.create_executor("vm", folded).evaluate()().numpy().tolist() == [6, 8, 2, 18]
