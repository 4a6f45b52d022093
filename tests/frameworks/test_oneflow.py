import numpy as np
import oneflow as flow
import pytest
from flowvision.models.alexnet import alexnet
from flowvision.models.ghostnet import ghostnet
from flowvision.models.mobilenet import mobilenet_v2
from flowvision.models.shufflenet_v2 import shufflenet_v2_x0_5
from flowvision.models.squeezenet import squeezenet1_0
from flowvision.models.vision_transformer import vit_base_patch16_224
from oneflow_fixture import compiled, randomise
from real_models import TARGETS, assert_agrees, built, images

from tvm import relay


@pytest.mark.parametrize(
    "make", [alexnet, squeezenet1_0, shufflenet_v2_x0_5, mobilenet_v2, ghostnet, vit_base_patch16_224]
)
def test_vision_model(make, tmp_path):
    model, inputs = randomise(make(), np.random.default_rng(0)), images(224)
    graph = compiled(model, inputs[0])
    flow.save(model.state_dict(), str(tmp_path))
    mod, params = relay.frontend.from_oneflow(graph, tmp_path)
    assert_agrees(built(mod, params, TARGETS[0]), lambda x: graph(flow.tensor(x)).numpy(), inputs)
