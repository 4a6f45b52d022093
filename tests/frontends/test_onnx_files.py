"""Reading models: external data, untidy graphs, and what is said about bad ones."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from nets import Net, assert_close, check, in_float64, run


@pytest.fixture
def layer():
    """A model with one large weight and one small, its inputs and its outputs."""
    net = Net()
    model, feeds = net.model(net.Gemm(net.input(2, 40), net.random(40, 30), net.random(30))), net.feeds()
    return model, feeds, in_float64(model, feeds)


@pytest.fixture
def external(layer, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layer[0], path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_from_a_file(layer, tmp_path):
    model, feeds, expected = layer
    onnx.save(model, tmp_path / "model.onnx")
    compiled = tw.compile(str(tmp_path / "model.onnx"))
    (tmp_path / "model.onnx").unlink()
    assert_close(compiled.run(feeds), expected)


def test_external_data(layer, external):
    assert_close(tw.compile(external).run(layer[1]), layer[2])


def test_external_data_cut_short_or_missing(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(tw.Error, match=r"weights\.bin' is cut short"):
        tw.compile(external)
    data.unlink()
    with pytest.raises(tw.Error, match=r"no file .*weights\.bin"):
        tw.compile(external)


def test_external_data_needs_a_path(external):
    with pytest.raises(tw.Error, match="pass the model's path"):
        tw.compile(onnx.load(external, load_external_data=False))


def test_external_data_stays_in_the_folder(external):
    model = onnx.load(external, load_external_data=False)
    next(x for x in model.graph.initializer[0].external_data if x.key == "location").value = "../weights.bin"
    moved = external.parent / "inner" / "model.onnx"
    moved.parent.mkdir()
    moved.write_bytes(model.SerializeToString())
    with pytest.raises(tw.Error, match="outside the model's folder"):
        tw.compile(moved)


def test_untidy_graph():
    """Nodes out of order, an unsupported one that nothing needs, an unused input, and a weight among the inputs."""
    net = Net()
    x, _ = net.input(3), net.input(2)
    y = net.Neg(net.Mul(x, [1.0, 2.0, 3.0]))
    net.Frobnicate(y)
    net.nodes.reverse()
    model, feeds = net.model(y), net.feeds()
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [3]))
    assert_close(tw.compile(model).run(feeds), [-feeds[x] * [1, 2, 3]])


def test_outputs_that_are_inputs_constants_or_each_other():
    net = Net()
    x = net.input(3)
    y = net.Neg(x)
    check(net, x, net.weight([1.0, 2.0]), y, net.Identity(y), y)


@pytest.mark.parametrize(
    ("content", "mentioned"),
    [
        (b"", "empty"),
        (b"Not a model.\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04", "archive"),
    ],
)
def test_not_a_model(tmp_path, content, mentioned):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(tw.Error, match=f"model.onnx.*{mentioned}"):
        tw.compile(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["missing.onnx", ".", "nul\0.onnx"])
def test_no_such_file(tmp_path, name):
    with pytest.raises(tw.Error, match=r"can't read|expected the path"):
        tw.compile(f"{tmp_path}/{name}")


def test_cut_short_anywhere(layer, tmp_path):
    content = layer[0].SerializeToString()
    for length in [*range(1, 90), *range(len(content) - 200, len(content))]:
        (tmp_path / "model.onnx").write_bytes(content[:length])
        with pytest.raises(tw.Error, match="cut short"):
            tw.compile(tmp_path / "model.onnx")


def test_a_name_that_is_not_text(layer, tmp_path):
    (tmp_path / "model.onnx").write_bytes(layer[0].SerializeToString().replace(b"gemm0", b"gemm\xff"))
    with pytest.raises(tw.Error, match="damaged"):
        tw.compile(tmp_path / "model.onnx")


def test_unsupported_operators_are_listed_at_once():
    net = Net()
    y = net.Custom(net.Twiddle(net.Frobnicate(net.Frobnicate(net.input(3), name="a"), name="b"), name="c"), name="d")
    net.nodes[-1].domain = "com.example"
    with pytest.raises(tw.Error) as caught:
        tw.compile(net.model(y))
    assert str(caught.value).splitlines()[1:] == [
        "  Frobnicate: 'a', 'b'",
        "  Twiddle: 'c'",
        "  com.example.Custom: 'd'",
    ]


def test_model_of_another_domain_alone():
    net = Net()
    model = net.model(net.Binarizer(net.input(3)))
    model.graph.node[0].domain = model.opset_import[0].domain = "ai.onnx.ml"
    with pytest.raises(tw.Error, match=r"ai\.onnx\.ml\.Binarizer"):
        tw.compile(model)


def image(net):
    return net.input(1, 2, 5)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "mentioned"),
    [
        ("Add", lambda n: [n.input(3), n.input(4)], {}, r"\(3,\) and \(4,\) don't broadcast"),
        ("Add", lambda n: [n.input(3), [1, 2, 3]], {}, "float32 and int64"),
        ("Add", lambda n: [n.input(3), None], {}, "input 1"),
        ("MatMul", lambda n: [n.input(3)], {}, "input size 1"),
        ("Add", lambda n: [n.input(3), "ghost"], {}, "nothing computes its input 'ghost'"),
        ("Add", lambda n: [n.input(3), "culprit"], {}, "its own result"),
        ("ArgMax", lambda n: [n.Slice(n.input(2, 3), [0], [0])], {}, "empty axis"),
        ("Concat", lambda n: [n.input(3)], {}, "'axis' is missing"),
        ("Concat", lambda n: [n.input(2, 3), n.input(2, 4)], dict(axis=0), "can't join"),
        ("Constant", lambda n: [], dict(value=3), "must be a tensor"),
        ("Conv", lambda n: [image(n), n.random(3, 4, 3)], {}, "don't fit"),
        ("Conv", lambda n: [image(n), n.random(3, 2, 7)], {}, "window doesn't fit"),
        ("Conv", lambda n: [image(n), n.random(3, 2, 3)], dict(strides=[0]), "positive"),
        ("Conv", lambda n: [image(n), n.random(3, 2, 3)], dict(strides=[1, 1]), "strides"),
        ("Conv", lambda n: [image(n), n.random(3, 2, 3)], dict(pads=[-1, 0]), "negative"),
        ("Expand", lambda n: [n.input(1), [-2]], {}, "negative"),
        ("MatMul", lambda n: [n.input(2, 3), n.input(4, 5)], {}, "can't multiply"),
        ("MaxPool", lambda n: [image(n)], dict(kernel_shape=[2.5]), "whole numbers"),
        ("Relu", lambda n: [n.input(3)], dict(alpha=0.5), "'alpha' is not supported"),
        ("Reshape", lambda n: [n.input(6), [4, -1]], {}, "can't reshape"),
        ("ReduceSum", lambda n: [n.input(6), n.input(1, dtype="int64")], {}, "axes must be constant.*'x1'"),
        ("Softmax", lambda n: [n.input(3)], dict(axis=2), "axis 2 is out of range"),
        ("Split", lambda n: [n.input(5), [2]], {}, "add up"),
        ("Transpose", lambda n: [n.input(2, 3)], dict(perm=[0, 0]), "not an order"),
    ],
)
def test_bad_node_is_named(op_type, operands, attributes, mentioned):
    net = Net()
    y = getattr(net, op_type)(*operands(net), name="culprit", **attributes)
    with pytest.raises(tw.Error, match=f"'culprit'.*{mentioned}"):
        tw.compile(net.model(y))


def test_a_name_with_two_makers():
    net = Net()
    x = net.input(3)
    with pytest.raises(tw.Error, match="'y' twice"):
        tw.compile(net.model(net.Relu(x, name="y"), net.Neg(x, name="y")))


def test_old_opset():
    net = Net(6)
    x = net.feed([-1, 2])
    assert_close(run(net, net.Relu(x)), [[0, 2]])
    with pytest.raises(tw.Error, match="opset 6"):
        tw.compile(net.model(net.Add(x, x)))


def test_unsupported_element_type():
    net = Net()
    with pytest.raises(tw.Error, match=r"'x0'.*COMPLEX64"):
        tw.compile(net.model(net.Identity(net.input(3, dtype=np.complex64))))


@pytest.mark.parametrize("name", [b"Unheard", b"flavour", b"elsewhere"])
def test_an_operator_or_attribute_whose_name_is_not_text(tmp_path, name):
    text = "g (float[2] x) => (float[2] y) { a = Unheard<flavour=1>(x) b = elsewhere.Odd(a) y = Other(b) }"
    content = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}').SerializeToString()
    (tmp_path / "model.onnx").write_bytes(content.replace(name, b"\xff" + name[1:]))
    with pytest.raises(tw.Error, match="is not text"):
        tw.compile(tmp_path / "model.onnx")
