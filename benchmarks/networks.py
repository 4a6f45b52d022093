"""Builds each model in PyTorch, with published weights where they can be had and seeded ones otherwise."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

SEEDED = "seeded"
VOCABULARY = 30522


def import_torchvision() -> ModuleType:
    """A CUDA build of torchvision imports beside a CPU-only torch once its native operators have schemas."""
    try:
        import torchvision
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float threshold) -> Tensor")
        import torchvision
    return torchvision


# This comes first because timm and transformers import torchvision too.
torchvision = import_torchvision()


@dataclass(frozen=True)
class Network:
    source: nn.Module | Path  # A path is a published ONNX file.
    inputs: dict[str, torch.Tensor]
    weights: str = SEEDED
    symbolic_axes: dict[int, str] = field(default_factory=dict)  # The same in every input.


class FirstOutput(nn.Module):
    """Turns a transformers model's keyword inputs and record of outputs into plain tensors."""

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)))[0]


def images(batch: int) -> torch.Tensor:
    """Noise at several scales: unlike white noise, such images still differ after global pooling."""
    layers = [torch.randn(batch, 3, side, side) * torch.rand(batch, 1, 1, 1) for side in (1, 4, 14, 56, 224)]
    return sum(nn.functional.interpolate(layer, size=224, mode="bilinear") for layer in layers)


def tokens(length: int) -> dict[str, torch.Tensor]:
    return {
        "input_ids": torch.randint(1000, VOCABULARY, (1, length)),
        "attention_mask": torch.ones(1, length, dtype=torch.int64),
        "token_type_ids": torch.zeros(1, length, dtype=torch.int64),
    }


@torch.no_grad()
def seed_weights(model: nn.Module) -> nn.Module:
    """Default weights let the signal die out, and then even a constant would pass for the right output."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                layer.bias.normal_(std=0.05)
        elif isinstance(layer, nn.BatchNorm2d):
            # With half of all units cut off, a deep random network is chaotic and magnifies rounding errors.
            layer.weight.uniform_(0.4, 0.8)
            layer.bias.uniform_(0.2, 1.0)
            layer.reset_running_stats()
            layer.momentum = None
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # ConvNeXt starts with its blocks switched off.
            parameter.uniform_(0.1, 0.3)
    return calibrate_batch_norms(model)


def calibrate_batch_norms(model: nn.Module) -> nn.Module:
    model.eval()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.train()
        model(images(16))
    return model.eval()


def published_or_seeded(published: Callable[[], Network], seeded: Callable[[], Network]) -> Network:
    try:
        return published()
    except Exception as error:  # Being offline surfaces as many types, from several HTTP libraries.
        print(f"  no published weights ({type(error).__name__}): using seeded ones", file=sys.stderr)
        return seeded()


def from_torchvision(name: str) -> Network:
    return Network(seed_weights(torchvision.models.get_model(name)), {"input": images(1)})


def from_timm(name: str, batch: int = 1) -> Network:
    import timm

    return Network(seed_weights(timm.create_model(name)), {"input": images(batch)})


def resnet(name: str, batch: int = 1) -> Network:
    import timm

    def published() -> Network:
        return Network(timm.create_model(name, pretrained=True), {"input": images(batch)}, f"timm/{name}")

    return published_or_seeded(published, lambda: from_timm(name, batch))


def vit() -> Network:
    from transformers import ViTConfig, ViTForImageClassification

    name = "google/vit-base-patch16-224"

    def network(model: nn.Module, weights: str) -> Network:
        return Network(FirstOutput(model, ["pixel_values"]), {"input": images(1)}, weights)

    return published_or_seeded(
        lambda: network(ViTForImageClassification.from_pretrained(name), name),
        lambda: network(ViTForImageClassification(ViTConfig(num_labels=1000)), SEEDED),
    )


def bert() -> Network:
    from transformers import BertConfig, BertModel

    name = "google-bert/bert-base-uncased"
    inputs = tokens(384)
    return published_or_seeded(
        lambda: Network(FirstOutput(BertModel.from_pretrained(name), list(inputs)), inputs, name),
        lambda: Network(FirstOutput(BertModel(BertConfig()), list(inputs)), inputs),
    )


def llama(layers: int, length: int) -> Network:
    """Layers of Llama 3.2 1B, from tokens to hidden states. The vocabulary is small, since it costs no time."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=4096, num_hidden_layers=layers, use_cache=False, **sizes)
    return Network(FirstOutput(LlamaModel(config), ["input_ids"]), {"input_ids": torch.randint(4096, (1, length))})


def minilm() -> Network:
    from huggingface_hub import hf_hub_download
    from transformers import BertConfig, BertModel

    name = "Xenova/all-MiniLM-L6-v2"
    inputs = tokens(128)
    axes = {0: "batch_size", 1: "sequence_length"}
    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return published_or_seeded(
        lambda: Network(Path(hf_hub_download(name, "onnx/model.onnx")), inputs, name, axes),
        lambda: Network(FirstOutput(BertModel(config), list(inputs)), inputs, SEEDED, axes),
    )


BUILDERS: dict[str, Callable[[], Network]] = {
    "resnet18": lambda: resnet("resnet18.a1_in1k"),
    "resnet50": lambda: resnet("resnet50.a1_in1k"),
    "vgg11": lambda: from_torchvision("vgg11"),
    "alexnet": lambda: from_torchvision("alexnet"),
    "squeezenet": lambda: from_torchvision("squeezenet1_0"),
    "mobilenetv2": lambda: from_torchvision("mobilenet_v2"),
    "shufflenetv2": lambda: from_torchvision("shufflenet_v2_x0_5"),
    "ghostnet": lambda: from_timm("ghostnet_100"),
    "vit": vit,
    "minilm": minilm,
    "efficientnet": lambda: from_torchvision("efficientnet_b0"),
    "densenet": lambda: from_torchvision("densenet121"),
    "convnext": lambda: from_torchvision("convnext_tiny"),
    "bert": bert,
    "resnet50-batch16": lambda: resnet("resnet50.a1_in1k", batch=16),
}


def build(name: str) -> Network:
    torch.manual_seed(0)
    return BUILDERS[name]()
