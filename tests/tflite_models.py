"""Writes small TFLite models with LiteRT's own schema, and runs them with its reference kernels.

As a script, it writes the sample in frontends/fixtures/tflite.
"""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers


class Graph:
    """Tensors are numbers. An operator is a method, as in `g.ADD(a, b, options=("Add", {...}))`.

    LiteRT infers the shapes of results. The results of the first graph are all its outputs, unless `outputs` is set.
    """

    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT()
        if parent is None:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes = [], []
        self.graph, self.number = schema.SubGraphT(), len(self.model.subgraphs)
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)
        self.rng, self.feeds = np.random.default_rng(0), {}

    def tensor(self, dtype, shape=(), coding=None, name="t"):
        """A coding is a scale and a zero point, and for several scales their axis."""
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"{name}_{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if coding:
            scale, zero, axis = (*coding, 0)[:3]
            tensor.quantization = given = schema.QuantizationParametersT()
            given.scale, given.quantizedDimension = np.ravel(scale).tolist(), axis
            given.zeroPoint = [zero] * len(given.scale)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def __getitem__(self, number):
        return self.graph.tensors[number]

    def random(self, shape, dtype="float32"):
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        if "float" in dtype:
            return self.rng.standard_normal(shape).astype(dtype)
        info = np.iinfo(dtype)
        low, high = (info.min, info.max) if info.bits <= 16 else (-9, 9)
        return self.rng.integers(low, high, shape, dtype, endpoint=True)

    def feed(self, array, coding=None, signature=None):
        array = _narrowed(array)
        number = self.tensor(array.dtype, array.shape, coding, "input")
        self[number].shapeSignature = signature
        self.graph.inputs.append(number)
        self.feeds[self[number].name] = array
        return number

    def input(self, *shape, dtype="float32", coding=None, signature=None):
        return self.feed(self.random(shape, dtype), coding, signature)

    def constant(self, array, coding=None):
        array = _narrowed(array)
        number, buffer = self.tensor(array.dtype, array.shape, coding, "constant"), schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self[number].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return number

    def weights(self, *shape, dtype="float32", coding=None):
        return self.constant(self.random(shape, dtype), coding)

    def sparse_weights(self):
        """A 4 x 6 matrix of blocks of 2 x 3, of which three are stored."""
        number, levels = self.weights(18), [schema.DimensionMetadataT() for _ in range(4)]
        self[number].shape, self[number].sparsity = [4, 6], (sparsity := schema.SparsityParametersT())
        sparsity.traversalOrder, sparsity.blockMap, sparsity.dimMetadata = [0, 1, 2, 3], [0, 1], levels
        levels[0].denseSize, levels[2].denseSize, levels[3].denseSize = 2, 2, 3
        columns = levels[1]
        columns.format, columns.arraySegmentsType, columns.arrayIndicesType = 1, 1, 3
        columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Uint8VectorT()
        columns.arraySegments.values, columns.arrayIndices.values = [0, 1, 3], [1, 0, 1]
        return number

    def __getattr__(self, kind):
        def add(*inputs, to="float32", coding=None, options=None, custom=None, **fields):
            """An input that is a list or an array is a constant. `to` is the result's type, or a list of several."""
            operator, code = schema.OperatorT(), schema.OperatorCodeT()
            code.builtinCode = getattr(schema.BuiltinOperator, kind if custom is None else "CUSTOM")
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            code.version = 2 if kind == "BROADCAST_TO" else 1
            if custom is not None:
                code.customCode, operator.customOptions = kind, list(custom)
            operator.opcodeIndex = len(self.model.operatorCodes)
            self.model.operatorCodes.append(code)
            operator.inputs = [x if type(x) is int else self.constant(x) for x in inputs]
            operator.outputs = [self.tensor(each, (), coding, kind) for each in ([to] if isinstance(to, str) else to)]
            if options:
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, options + "Options")
                operator.builtinOptions = getattr(schema, options + "OptionsT")()
                for field, value in fields.items():
                    field = "fusedActivationFunction" if field == "activation" else field
                    assert hasattr(operator.builtinOptions, field), field
                    setattr(operator.builtinOptions, field, value)
            self.graph.operators.append(operator)
            self.graph.outputs += operator.outputs if self.number == 0 and to != "resource" else []
            return operator.outputs[0] if isinstance(to, str) else operator.outputs

        return add

    def operators(self, kinds):
        return [getattr(self, kind) for kind in kinds.split()]

    def content(self):
        return packed(self.model)


def _narrowed(array):
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    array = np.array(array)
    return array.astype({"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind])


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(content, *feeds, kernels="BUILTIN_REF"):
    """The outputs by name, for each of several runs of one interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[kernels])
    inputs, runs = {x["name"]: x["index"] for x in interpreter.get_input_details()}, []
    for name, index in inputs.items():
        interpreter.resize_tensor_input(index, feeds[0][name].shape)
    interpreter.allocate_tensors()
    for feed in feeds:
        for name, index in inputs.items():
            interpreter.set_tensor(index, feed[name])
        interpreter.invoke()
        runs.append({y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()})
    return runs


def sample():
    """Something of everything that a file can hold, for the fuzzer."""
    g = Graph()
    condition, body = Graph(g), Graph(g)
    condition.graph.outputs = [condition.LESS(condition.input(), np.float32(3), to="bool")]
    body.graph.outputs = [body.EXP(body.input())]
    g.WHILE(g.input(), options="While", condSubgraphIndex=1, bodySubgraphIndex=2)
    coded, window = {"to": "int8", "coding": (0.1, 3)}, {"strideH": 2, "strideW": 1}
    x = g.PAD(
        g.QUANTIZE(g.input(1, 4, 4, 2, signature=[-1, 4, 4, 2]), **coded), [[0, 0], [1, 1], [1, 1], [0, 0]], **coded
    )
    w = g.weights(2, 1, 1, 2, dtype="int8", coding=([0.1, 0.2], 0))
    x = g.HARD_SWISH(g.CONV_2D(x, w, [1, 2], **coded, options="Conv2D", **window), **coded)
    x = g.AVERAGE_POOL_2D(x, **coded, options="Pool2D", filterHeight=2, filterWidth=2, **window)
    x = g.MEAN(g.RESIZE_BILINEAR(g.ADD(x, x, **coded), [3, 3], **coded), [1], **coded, options="Reducer")
    y = g.FULLY_CONNECTED(g.RESHAPE(g.DEQUANTIZE(x), [-1, 6]), g.sparse_weights(), -1, options="FullyConnected")
    g.STRIDED_SLICE(y, [0, 1], [1, 4], [1, 2], options="StridedSlice", endMask=1)
    options = dict.fromkeys(["max_detections", "max_classes_per_detection", "num_classes"], 1)
    options |= dict.fromkeys(["nms_score_threshold", "nms_iou_threshold", *(f"{n}_scale" for n in "yxhw")], 0.5)
    parts = g.input(1, 2, 4), g.input(1, 2, 1), g.weights(2, 4)
    g.TFLite_Detection_PostProcess(*parts, to=["float32"] * 4, custom=flexbuffers.Dumps(options))
    return g.content()


if __name__ == "__main__":
    (Path(__file__).parent / "frontends" / "fixtures" / "tflite" / "sample.tflite").write_bytes(sample())
