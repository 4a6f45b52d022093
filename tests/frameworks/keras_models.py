"""Keras models with seeded weights, as TFLite files. `python keras_models.py FOLDER` writes those of the benchmark."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def _images(model, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, *model.input_shape[1:])).astype("float32")


def calibrated(model):
    """With batch-norm statistics of its own activations, so that its outputs depend on its inputs."""
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(rng.uniform(0.6, 1.2, layer.gamma.shape))
            layer.beta.assign(rng.uniform(-0.2, 0.6, layer.beta.shape))
    model(_images(model, 4), training=True)
    return model


def convert(model, form):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [] if form == "float32" else [tf.lite.Optimize.DEFAULT]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form in ("int8", "int16"):
        converter.representative_dataset = lambda: ([image[None]] for image in _images(model, 3))
    if form == "int8":
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    if form == "int16":
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    return converter.convert()


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    common, applications = (
        {"weights": None, "input_shape": (224, 224, 3), "classifier_activation": None},
        keras.applications,
    )
    for name, model in {
        "mobilenet_v2": applications.MobileNetV2(**common),
        "mobilenet_v3": applications.MobileNetV3Small(**common, include_preprocessing=False),
        "resnet50": applications.ResNet50(**common),
    }.items():
        Path(sys.argv[1], f"{name}.tflite").write_bytes(convert(calibrated(model), "float32"))
        Path(sys.argv[1], f"{name}_int8.tflite").write_bytes(convert(model, "int8"))
