"""Functions that a model defines, and the standard's bodies for operators that have no converter."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import assert_close

FUNCTIONS = """
<domain: "my", opset_import: ["": 11]>
leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }

<domain: "my", overload: "old", opset_import: ["": 11]>
leaky (x) => (y) { y = ReduceSum <axes = [0]> (x) }

<domain: "my", opset_import: ["": 18, "my": 1]>
block <steep> (x, high, flag) => (y, unused) {
    unused = Neg (x)
    y = If (flag) <
        then_branch = a () => (float[3] z) { t = my.leaky <slope: float = @steep> (x)  z = Clip (t, , high) },
        else_branch = b () => (float[3] z) { z = Identity (x) }
    >
}
"""


def model(body, outputs="float[3] y", functions=FUNCTIONS):
    header = '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[3] x, bool flag) => ({outputs}) {{ {body} }} {functions}")


def test_nested_calls_with_defaults_overloads_and_inputs_left_out():
    body = """
        one = Constant <value_float = 1.0> ()
        y = my.block <steep = 0.25> (x, one, flag)
        t = my.block (x, , flag)
        z = my.leaky:old (x)
    """
    compiled = tw.compile(model(body, "float[3] y, float[3] t, float[1] z"), threads=1)
    x = np.float32([-4, 0.5, 2])
    assert_close(compiled(x, np.array(True)), [[-1, 0.5, 1], [-2, 0.5, 2], [-1.5]])
    assert_close(compiled(x, np.array(False)), [x, x, [-1.5]])


def test_a_body_of_the_standard_takes_the_default_attributes():
    compiled = tw.compile(model("y = Shrink <bias = 0.25> (x)"), threads=1)
    assert_close([compiled(np.float32([-4, 0.4, 2]), np.array(True))], [[-3.75, 0, 1.75]])


@pytest.mark.parametrize(
    ("body", "definition", "mentioned"),
    [
        ("[mine] y = my.f (x)", "y = my.f (x)", "'f' calls itself"),
        ("[mine] y = my.f (x)", "[inner] y = Frobnicate (x)", "Frobnicate: 'inner'"),
        ("[mine] y = my.f (x)", "y = Softmax <axis = 3> (x)", "'mine'.*axis 3 is out of range"),
        ("[mine] y = my.f <p = 1> (x)", "y = Neg (x)", "'mine'.*'p' is not supported"),
        ("[mine] y = my.f (x, x)", "y = Neg (x)", "'mine'.*takes 1 inputs"),
        ("[mine] y = Celu <beta = 1.0> (x)", "y = Neg (x)", "'mine'.*'beta' is not supported"),
        ("[mine] y = NegativeLogLikelihoodLoss (x, x)", "y = Neg (x)", r"'mine' \(NegativeLogLikelihoodLoss\)"),
    ],
)
def test_errors_name_the_users_node(body, definition, mentioned):
    function = f'<domain: "my", opset_import: ["": 18, "my": 1]> f (x) => (y) {{ {definition} }}'
    with pytest.raises(tw.Error, match=mentioned):
        tw.compile(model(body, functions=function))


def test_calls_that_double_at_every_level_are_refused():
    function = '<domain: "my", opset_import: ["my": 1]> f{0} (x) => (y) {{ t = my.f{1} (x)  y = my.f{1} (t) }}'
    with pytest.raises(tw.Error, match="more than 1,000,000 nodes"):
        tw.compile(model("y = my.f0 (x)", functions=" ".join(function.format(n, n + 1) for n in range(40))))
