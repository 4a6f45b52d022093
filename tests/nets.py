"""Builds small ONNX models, and checks them against references that share no code with Tilewright.

net = Net()
y = net.Relu(net.Conv(net.input(1, 3, 9, 9), net.random(4, 3, 3, 3), pads=[1, 1, 1, 1]))
check(net, y)
"""

import copy
import warnings

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tilewright as tw

NARROW_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# Of the largest expected magnitude.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


class Net:
    """Each ONNX operator is a method. An operand is a name, None, or an array or a list, which becomes a weight.

    `sizes` are the values at which symbolic sizes are tried, unless `feeds` is given others.
    """

    def __init__(self, opset=21, dtype="float32", seed=0, **sizes):
        self.opset, self.dtype, self.sizes, self.rng = opset, dtype, sizes, np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.given = [], [], {}, {}

    def random(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "biu":
            return self.rng.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 9, shape).astype(dtype)
        return np.asarray(self.rng.standard_normal(shape)).astype(dtype)

    def input(self, *shape, dtype=None, name=None):
        """An input with random values. A size that is a string is symbolic."""
        name = name or f"x{len(self.inputs)}"
        self.inputs[name] = (shape, np.dtype(dtype or self.dtype))
        return name

    def feed(self, values, dtype=None, name=None):
        """An input with these values."""
        array = np.asarray(values, dtype or getattr(values, "dtype", self.dtype))
        name = self.input(*array.shape, dtype=array.dtype, name=name)
        self.given[name] = array
        return name

    def weight(self, values):
        """Python's floats take the net's type."""
        array = np.asarray(values)
        if array.dtype.kind == "f" and not hasattr(values, "dtype"):
            array = array.astype(self.dtype if array.size else "int64")
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*operands, outputs=1, name=None, **attributes):
            name = name or f"{op_type.lower()}{len(self.nodes)}"
            names = ["" if x is None else x if isinstance(x, str) else self.weight(x) for x in operands]
            results = [name] if outputs == 1 else [f"{name}.{n}" for n in range(outputs)]
            attributes = {k: numpy_helper.from_array(v) if hasattr(v, "dtype") else v for k, v in attributes.items()}
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.weights)
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        return helper.make_model(graph, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()], ir_version=10)

    def feeds(self, **sizes):
        sizes = self.sizes | sizes
        made = {
            name: self.random(*(sizes.get(size, size) for size in shape), dtype=dtype)
            for name, (shape, dtype) in self.inputs.items()
        }
        return made | self.given


def in_float64(model, feeds):
    """The outputs by onnx.reference, with every float widened."""
    model = copy.deepcopy(model)

    def widen(array):
        return array.astype("float64") if "float" in array.dtype.name else array

    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type in NARROW_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(widen(numpy_helper.to_array(tensor)), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in NARROW_FLOATS:
            attribute.i = TensorProto.DOUBLE
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, {name: widen(array) for name, array in feeds.items()})


def in_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual, expected):
    """Lists of arrays: equal shapes, equal integers, NaNs and infinities, and floats within their type's tolerance."""
    assert len(actual) == len(expected)
    for number, (ours, theirs) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        assert ours.shape == theirs.shape, f"output {number} has the shape {ours.shape}, not {theirs.shape}"
        if ours.dtype.name in TOLERANCES:
            theirs = theirs.astype("float64")
            bound = TOLERANCES[ours.dtype.name] * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours.astype("float64"), theirs, rtol=0, atol=bound, err_msg=f"output {number}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {number}")


def check(net, *outputs, reference=in_float64, sizes=({},), target="cpu", threads=2):
    """Compiles once, and compares with the reference at each of `sizes`. Gives the compiled model."""
    model = net.model(*outputs)
    compiled = tw.compile(model, target, threads=threads)
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for spec, code in zip(compiled.outputs, (y.type.tensor_type.elem_type for y in inferred), strict=True):
        assert not code or helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)) == code, f"{spec} has the wrong type"
    for each in sizes:
        feeds = net.feeds(**each)
        assert_close(compiled.run(feeds), reference(model, feeds))
    return compiled


def run(net, *outputs, target="cpu"):
    """The outputs, for a test that knows the right values itself."""
    return tw.compile(net.model(*outputs), target, threads=2).run(net.feeds())
