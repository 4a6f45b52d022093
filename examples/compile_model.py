"""Compiles an ONNX model, runs it at two batch sizes, checks it, and saves it.

Run it in an empty folder. It writes its own small model; for yours, only the lines from `tw.compile` on are needed.
"""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tilewright as tw

random = np.random.default_rng(0)
classifier = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 20]>
    classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] scores) {
        edges = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, filters)
        features = Relu(edges)
        flat = Flatten(features)
        scores = MatMul(flat, dense)
    }""")
for name, shape in {"filters": (8, 3, 3, 3), "dense": (8 * 16 * 16, 10)}.items():
    classifier.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "float32"), name))
onnx.save(classifier, "classifier.onnx")

model = tw.compile("classifier.onnx")  # or target="cuda"
print(model)

for batch in (1, 5):  # a symbolic size needs no second compilation
    images = random.random((batch, 3, 32, 32), "float32")
    scores = model(images)
    (expected,) = ReferenceEvaluator(classifier).run(None, {"image": images})
    np.testing.assert_allclose(scores, expected, atol=1e-5 * np.abs(expected).max())
    print("classes:", scores.argmax(axis=1))

model.save("classifier.tw")
assert (tw.load("classifier.tw")(images) == scores).all()
