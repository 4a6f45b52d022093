"""The public interface, as a user meets it."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from nets import Net
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device

A, B = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)


def source(dtype="float32"):
    net = Net(dtype=dtype)
    a, b = net.input("n", 3, name="a"), net.input("n", 3, name="self")
    return net.model(net.Sub(a, b, name="difference"), a)


@pytest.fixture(scope="module")
def model():
    return tw.compile(source(), threads=2)


def test_describes_itself(model):
    assert model.inputs[0] == tw.TensorSpec("a", "float32", ("n", 3))
    assert [spec.name for spec in model.outputs] == ["difference", "a"]
    assert model.threads == 2
    assert "'a' (float32[n, 3])" in repr(model)
    assert tw.compile(source(), model.target).target == model.target


def test_by_position_or_by_name(model):
    for outputs in (model(A, B), model(A, self=B), model(self=B, a=A), model.run({"self": B, "a": A})):
        np.testing.assert_array_equal(outputs, [A - B, A])


def test_outputs_belong_to_the_caller(model):
    first = model(A, B)
    first[1][:] = 0
    model(B, A)
    np.testing.assert_array_equal(first[0], A - B)
    assert A.all()


class Exported:
    """Some other library's tensor."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        misaligned,
        np.ndarray.tolist,
        Exported,
        lambda x: Exported(np.asfortranarray(x)),
    ],
    ids=["columns", "backwards", "gaps", "read-only", "swapped", "misaligned", "list", "dlpack", "dlpack columns"],
)
def test_any_form_of_array(model, form):
    np.testing.assert_array_equal(model(form(A), B)[0], A - B)


def test_bfloat16_through_dlpack():
    a, b = A.astype("bfloat16"), B.astype("bfloat16")
    difference, _ = tw.compile(source("bfloat16"))(Exported(Array.from_numpy(a, get_device("cpu"))), b)
    np.testing.assert_array_equal(difference, a - b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run({"a": A, "c": B}), r"no input named 'c'; input 'self' is missing.*'a' \(float32\[n, 3\]\)"),
        (lambda m: m.run([A, B]), "dictionary"),
        (lambda m: m(A), "'self' is missing"),
        (lambda m: m(A, B, B), "3 inputs were given"),
        (lambda m: m(A, a=B), "both by position and by name"),
        (lambda m: m(A.T, B), r"'a' \(float32\[n, 3\]\) was given an array of shape \(3, 4\)"),
        (lambda m: m(A[0], B), r"shape \(3,\)"),
        (lambda m: m(A.astype("float64"), B), "'a'.*float64.*convert them to float32"),
        (lambda m: m(None, B), "input 'a'"),
        (lambda m: m("a.npy", B), "input 'a'"),
        (lambda m: m({"a": A}), r"'self' is missing"),
    ],
)
def test_bad_inputs(model, call, message):
    with pytest.raises(tw.Error, match=message):
        call(model)
    np.testing.assert_array_equal(model(A, B)[0], A - B)


@pytest.mark.parametrize("number", [0.5, 300])
def test_python_numbers_are_not_rounded_or_wrapped(number):
    with pytest.raises(tw.Error, match="convert them to int8"):
        tw.compile(source("int8"))([[1, 2, number]], [[1, 2, 3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(model=3), "expected the path"),
        (dict(target="abacus"), "abacus"),
        (dict(target=None), "target"),
        (dict(target="llvm -mtriple=x86_64-linux-gnu -mcpu=abacus"), "abacus"),
        (dict(threads=0), "threads"),
        (dict(threads=1.5), "threads"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(**{"model": source(), **options})


def test_a_model_with_no_inputs():
    net = Net()
    assert tw.compile(net.model(net.Neg([1.0, 2.0])))().tolist() == [-1, -2]


def test_the_source_is_neither_changed_nor_needed_later():
    net = Net()
    proto = net.model(net.Mul(net.input(2), [2.0, 3.0]))
    before, model = proto.SerializeToString(), tw.compile(proto)
    assert proto.SerializeToString() == before
    proto.Clear()
    assert model([1, 1]).tolist() == [2, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_has_run_can_go_to_another_process(model, duplicate):
    model(A, B)
    np.testing.assert_array_equal(duplicate(model)(B, A)[0], B - A)


def test_progress_is_told():
    calls = []
    tw.compile(source(), progress=lambda *call: calls.append(call))
    assert "compiling kernels" in [stage for stage, _, _ in calls]
    assert all(0 <= done <= total for _, done, total in calls)


def test_importing_is_lazy():
    script = "import sys, tilewright; print(sorted({'numpy', 'onnx', 'llvmlite'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "[]"
    assert all(getattr(tw, name) for name in tw.__all__)
