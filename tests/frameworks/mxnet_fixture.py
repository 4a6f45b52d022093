"""Writes tests/frontends/fixtures/mxnet with the real MXNet: two small checkpoints, and their results."""

import json
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import sym
from real_models import random_weight


def classifier(x):
    x = sym.BatchNorm(x, name="bn_data")
    x = sym.Convolution(x, name="conv", num_filter=4, kernel=(3, 3), pad=(1, 1), num_group=2)
    x = sym.Activation(sym.BatchNorm(x, name="bn", fix_gamma=False, eps=0.01), act_type="relu")
    x = sym.Concat(x, sym.clip(sym.Convolution(x, name="side", num_filter=4, kernel=(1, 1), no_bias=True) + x, 0, 1))
    x = sym.Pooling(x, pool_type="max", kernel=(3, 3), stride=(2, 2), pooling_convention="full")
    x = sym.Dropout(sym.Flatten(sym.Pooling(x, pool_type="avg", global_pool=True)))
    return sym.SoftmaxOutput(sym.FullyConnected(x, name="fc", num_hidden=3), name="softmax")


def operators(x):
    y = sym.slice(sym.mean(x, axis=(0, 3)), begin=(0, None), end=(2, 0), step=(1, -2))
    a, b = sym.split(y, 2, axis=0)
    kinds = ["leaky", "elu", "selu", "gelu", "rrelu"]
    activations = [sym.LeakyReLU(y, act_type=kind)[0] for kind in kinds] + [
        sym.LeakyReLU(y, name="p", act_type="prelu")
    ]
    activations += [sym.Activation(y, act_type=kind) for kind in ("tanh", "softrelu", "softsign")]
    activations += [sym.softmax(y, temperature=2), sym.log_softmax(y, axis=0), sym.LayerNorm(y, name="ln")]
    maths = [
        2 - a,
        a / 3,
        1 / b,
        a**2,
        a > b,
        sym.maximum(a, b),
        sym.add_n(a, b, a),
        sym.where(a > 0, a, sym.square(b)),
    ]
    small = sym.slice_axis(x, axis=2, begin=1, end=3)
    last = sym.transpose(small, axes=(0, 2, 3, 1))
    return sym.Group(
        [
            sym.stack(*activations),
            sym.concat(*maths, dim=0),
            sym.Deconvolution(small, name="up", num_filter=1, kernel=(3, 3), stride=(2, 2), pad=(1, 1), adj=(1, 0)),
            sym.Pooling(x, pool_type="avg", kernel=(3, 3), stride=(2, 3), pad=(1, 1), pooling_convention="full"),
            sym.Pooling(last, pool_type="avg", kernel=(2, 2), pad=(1, 0), count_include_pad=False, layout="NHWC"),
            sym.InstanceNorm(small, name="in") + sym.LRN(small, nsize=3, alpha=1) + sym.L2Normalization(small),
            sym.contrib.BilinearResize2D(small, height=3, width=4)
            * sym.contrib.AdaptiveAvgPooling2D(x, output_size=(3, 4)),
            sym.UpSampling(sym.reshape(y, (1, 1, 2, 3)), scale=2, sample_type="nearest"),
            sym.pad(small, mode="reflect", pad_width=(0, 0, 0, 0, 1, 0, 0, 2))
            .reshape((-3, -4, 1, -1, 0))
            .swapaxes(0, 3),
            sym.broadcast_mul(sym.dot(y, y, transpose_a=True), sym.tile(sym.reverse(a, axis=1), (3, 1))),
            sym.sum(x, axis=1, exclude=True) + sym.take(sym.max(y, axis=0), sym.argmax(y, axis=1)),
            sym.FullyConnected(last, name="fc", num_hidden=1, flatten=False).squeeze(),
        ]
    )


def save(folder, name, symbol, x, rng):
    executor = symbol.simple_bind(mx.cpu(), data=x.shape, grad_req="null")
    args = {key: array for key, array in executor.arg_dict.items() if key not in ("data", "softmax_label")}
    for key, array in {**args, **executor.aux_dict}.items():
        array[:] = random_weight(key, array.shape, rng)
    mx.model.save_checkpoint(str(folder / name), 0, symbol, args, executor.aux_dict)
    path = folder / f"{name}-symbol.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace('{"op"', '\n{"op"').replace(" \n", "\n") + "\n")
    np.savez_compressed(folder / f"{name}.npz", x, *(y.asnumpy() for y in executor.forward(data=x)))


def main():
    folder, rng = Path(__file__).parents[1] / "frontends/fixtures/mxnet", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for make in (classifier, operators):
        save(folder, make.__name__, make(sym.var("data")), rng.standard_normal((1, 2, 6, 7), "float32"), rng)


if __name__ == "__main__":
    main()
