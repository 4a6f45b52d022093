"""Keras models and TensorFlow graphs through Relay, and TensorFlow's own TFLite files, against those frameworks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras_models import calibrated, convert

import tflite_models
import tilewright as tw
import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay.frontend.tensorflow_parser import TFParser
from tvm.relay.testing import tf as tf_testing

v1, rng = tf.compat.v1, np.random.default_rng(0)


def random(*shape):
    return rng.uniform(-1, 1, shape).astype("float32")


def run(mod, params, **inputs):
    module = graph_executor.GraphModule(relay.build(mod, "llvm", params=params)["default"](tvm.cpu()))
    module.run(**inputs)
    return [module.get_output(n).numpy() for n in range(module.get_num_outputs())]


def assert_close(ours, theirs):
    for a, b in zip(ours, map(np.asarray, theirs), strict=True):
        assert a.shape == b.shape and b.std() > 0
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())


def test_mobilenet_v2():
    model, x = calibrated(keras.applications.MobileNetV2(weights=None)), random(1, 3, 224, 224)
    mod, params = relay.frontend.from_keras(model, {"input_1": x.shape})
    assert_close(run(mod, params, input_1=x), [model(x.transpose(0, 2, 3, 1))])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_several_inputs_and_outputs_keep_their_names_and_order(layout):
    image, words = keras.Input((8, 6, 3), name="image"), keras.Input((5,), dtype="int32", name="a_text")
    features = layers.Dropout(0.5)(layers.Conv2DTranspose(4, 3, 2, "same", activation="gelu")(image))
    text = layers.Bidirectional(layers.LSTM(3))(layers.GRU(4, return_sequences=True)(layers.Embedding(9, 4)(words)))
    heads = [layers.Dense(n + 2)(layers.Concatenate()([layers.Flatten()(features), text])) for n in range(10)]
    model, x, ids = (
        keras.Model([image, words], [features, text, *heads]),
        random(1, 8, 6, 3),
        np.int32([[1, 8, 0, 3, 3]]),
    )
    order, expected = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3), model([x, ids])
    outputs = run(*relay.frontend.from_keras(model, layout=layout), image=x.transpose(order), a_text=ids)
    assert_close(outputs, [np.transpose(expected[0], order), *expected[1:]])


def test_a_frozen_graph(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        pixels = tf.image.decode_jpeg(tf.constant(b"", name="DecodeJpeg/contents"), 3, name="DecodeJpeg")
        scale = v1.placeholder("float32", [None, 4], "scale")
        x = v1.image.resize_bilinear(tf.cast(pixels, "float32")[None] / 255, (16, 16))
        x = tf.nn.conv2d(x, tf.Variable(random(3, 3, 3, 4)), 2, "SAME")
        x = v1.nn.fused_batch_norm(x, *(tf.Variable(random(4) + 2) for _ in range(4)), is_training=False)[0]
        x = tf.nn.max_pool2d(tf.nn.lrn(tf.nn.relu(x, name="features"), 1), 3, 2, "SAME")
        tf.nn.softmax(tf.reduce_mean(x, [1, 2]) * scale, name="softmax")
        session.run(v1.global_variables_initializer())
        with pytest.raises(tvm.TVMError, match="must be frozen"):
            relay.frontend.from_tensorflow(session.graph_def, outputs=["softmax"])
        (tmp_path / "frozen.pb").write_bytes(tf_testing.AddShapesToGraphDef(session, "softmax").SerializeToString())
        feeds = {"DecodeJpeg/contents": rng.integers(0, 256, (20, 30, 3), "uint8"), "scale": random(2, 4)}
        expected = session.run(
            ["softmax:0", "features:0"], {pixels: feeds["DecodeJpeg/contents"], scale: feeds["scale"]}
        )
    graph = tf_testing.ProcessGraphDefParam(TFParser(tmp_path / "frozen.pb").parse())
    shapes = {name: x.shape for name, x in feeds.items()}
    assert_close(run(*relay.frontend.from_tensorflow(graph, None, shapes), **feeds), expected[:1])
    assert_close(
        run(*relay.frontend.from_tensorflow(graph, "NCHW", shapes, ["softmax", "features:0"]), **feeds), expected
    )


def test_a_saved_model(tmp_path):
    model, x = keras.Sequential([keras.Input((4,), name="x"), layers.Dense(3, "tanh")]), random(2, 4)
    model.export(tmp_path, verbose=False)
    mod, params = relay.frontend.from_tensorflow(TFParser(tmp_path).parse(), shape={"x": x.shape})
    assert_close(run(mod, params, x=x), [model(x)])


@pytest.mark.parametrize("shape", [(8,), (1, 2, 2, 2)])
def test_functions_that_the_exporter_writes_as_formulas_keep_their_range(shape):
    x = np.float32([-200, -30, -1e-9, 1e-9, 0.5, 30, 80, 200]).reshape(shape)
    with v1.Session(graph=tf.Graph()) as session:
        y = v1.placeholder("float32", shape, "x")
        y = tf.nn.max_pool2d(y, 1, 1, "SAME") if len(shape) == 4 else y
        results = [tf.nn.softplus(y), tf.math.log_sigmoid(y), tf.math.log1p(tf.abs(y)), tf.math.expm1(y), 1 - tf.exp(y)]
        expected = session.run(results, {"x:0": x})
    mod, params = relay.frontend.from_tensorflow(session.graph_def, outputs=[each.name for each in results])
    np.testing.assert_allclose(run(mod, params, x=x), expected, rtol=1e-5)


def test_what_the_exporter_lacks_is_named_at_once():
    with tf.Graph().as_default() as graph:
        tf.math.zeta(tf.linalg.cholesky(v1.placeholder("float32", [3, 3])), 2.0)
    with pytest.raises(tvm.TVMError, match=r"Cholesky: .*\n.*Zeta: "):
        relay.frontend.from_tensorflow(graph.as_graph_def())


@pytest.mark.parametrize("form", ["float32", "float16", "dynamic", "int8", "int16"])
def test_each_kind_of_quantisation(form):
    image = keras.Input((16, 16, 3))
    x = layers.SeparableConv2D(32, 3, padding="same", activation="leaky_relu")(layers.Conv2D(32, 3, 2)(image))
    x = layers.Add()([x, layers.Conv2D(32, 3, padding="same", dilation_rate=2, activation="swish")(x)])
    model = keras.Model(image, layers.Dense(40)(layers.Flatten()(layers.UpSampling2D()(x))))
    content, x = convert(model, form), random(3, 16, 16, 3)
    compiled = tw.compile(content)
    feeds = {compiled.inputs[0].name: (x * 127).astype("int8") if form == "int8" else x}
    ((expected,),) = map(dict.values, tflite_models.litert(content, feeds))
    # LiteRT rounds the activations of a dynamic-range model, and takes those of int16 from tables.
    error = {"int8": 0, "dynamic": 3e-2, "int16": 1e-3}.get(form, 1e-5)
    np.testing.assert_allclose(compiled.run(feeds)[0], expected, rtol=0, atol=error * np.abs(expected).max())
