import model_zoo
import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.model_zoo import model_store, vision
from real_models import TARGETS, assert_agrees, built, images, random_weight

import tilewright as tw
from tvm import relay

FAMILIES = ["alexnet", "densenet121", "inceptionv3", "mobilenet0.5", "mobilenetv2_0.5", "resnet18_v1", "resnet50_v2"]
FAMILIES += ["squeezenet1.0", "vgg11_bn"]


def with_weights(symbol, x):
    """The weights, the statistics, and MXNet's own evaluation."""
    rng, (arg_shapes, _, aux_shapes) = np.random.default_rng(0), symbol.infer_shape(data=x.shape)
    args, aux = (
        {
            name: mx.nd.array(random_weight(name, s, rng))
            for name, s in zip(names, shapes, strict=True)
            if name != "data"
        }
        for names, shapes in [(symbol.list_arguments(), arg_shapes), (symbol.list_auxiliary_states(), aux_shapes)]
    )
    return (
        args,
        aux,
        lambda x: symbol.bind(mx.cpu(), {"data": mx.nd.array(x), **args}, aux_states=aux).forward()[0].asnumpy(),
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "make", [lambda: model_zoo.mx_vgg(11), lambda: model_zoo.mx_resnet(18)], ids=["vgg11", "resnet18"]
)
def test_symbol(make, target):
    symbol, inputs = make().get_children()[0], images(224)  # the scores, which a softmax would blur
    args, aux, reference = with_weights(symbol, inputs[0])
    mod, params = relay.frontend.from_mxnet(symbol, {"data": inputs[0].shape}, arg_params=args, aux_params=aux)
    assert_agrees(built(mod, params, target), reference, inputs)


def test_checkpoint_at_any_size(tmp_path):
    symbol, inputs = model_zoo.mx_resnet(18).get_children()[0], [images(224)[0], images(100)[1]]
    args, aux, reference = with_weights(symbol, inputs[0])
    mx.model.save_checkpoint(str(tmp_path / "net"), 7, symbol, args, aux)
    assert_agrees(tw.compile(tmp_path / "net-symbol.json"), reference, inputs)


def gluon_network(name):
    net, inputs, rng = vision.get_model(name), images(299 if "inception" in name else 224), np.random.default_rng(0)
    net.initialize()
    net(mx.nd.array(inputs[0]))
    for key, parameter in net.collect_params().items():
        parameter.set_data(mx.nd.array(random_weight(key, parameter.shape, rng)))
    return net, inputs


@pytest.mark.parametrize("name", FAMILIES)
def test_gluon_block(name):
    net, inputs = gluon_network(name)
    mod, params = relay.frontend.from_mxnet(net, {"data": inputs[0].shape})
    assert_agrees(built(mod, params, TARGETS[0]), lambda x: net(mx.nd.array(x)).asnumpy(), inputs)


@pytest.mark.parametrize("name", sorted(model_store._model_sha1))
def test_the_whole_zoo_imports(name):
    """Without its weights, whose shapes must come out as MXNet's own."""
    symbol, shape = vision.get_model(name)(mx.sym.var("data")), images(299 if "inception" in name else 224)[0].shape
    main = relay.transform.InferType()(relay.frontend.from_mxnet(symbol, {"data": shape})[0])["main"]
    args, (output,), aux = symbol.infer_shape(data=shape)
    expected = dict(zip(symbol.list_arguments() + symbol.list_auxiliary_states(), args + aux, strict=True))
    assert {param.name_hint: param.checked_type.concrete_shape for param in main.params} == expected
    assert main.ret_type.concrete_shape == output
