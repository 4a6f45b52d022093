"""Twenty architectures from timm and transformers, chosen for their variety before any was tried.

Each is the smallest published variant, or has few and narrow layers, and takes a small input.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import networks

Inputs = dict[str, torch.Tensor]
VOCABULARY = 500
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "image_size": 64, "patch_size": 16}


def image(side: int, batch: int = 2) -> torch.Tensor:
    return nn.functional.interpolate(networks.images(batch), size=side)


def text(length: int = 24) -> Inputs:
    """Two sequences, of which the second ends in padding."""
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, length * 2 // 3 :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (2, length)), "attention_mask": mask}


def from_timm(name: str, side: int, **changes: Any) -> tuple[nn.Module, Callable[[], Inputs]]:
    import timm

    return timm.create_model(name, num_classes=100, **changes), lambda: {"x": image(side)}


def from_transformers(name: str, inputs: Callable[[], Inputs], **config: Any) -> tuple[nn.Module, Callable[[], Inputs]]:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)), inputs


def encodec_decoder() -> tuple[nn.Module, Callable[[], Inputs]]:
    sizes = {"hidden_size": 32, "num_filters": 8, "upsampling_ratios": [4, 2], "codebook_size": 64}
    model, inputs = from_transformers("EncodecModel", lambda: {"hidden_states": torch.randn(2, 32, 20)}, **sizes)
    return model.decoder, inputs


def volo() -> tuple[nn.Module, Callable[[], Inputs]]:
    from timm.models.volo import VOLO

    sizes = {"embed_dims": (48, 96, 96, 96), "num_heads": (2, 4, 4, 4), "stem_hidden_dim": 16}
    return VOLO((1, 1, 1, 1), img_size=64, num_classes=100, **sizes), lambda: {"x": image(64)}


def exportable(model: nn.Module) -> nn.Module:
    """PyTorch's ONNX exporters can't write the experts' default form, so they get another that transformers has."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "set_experts_implementation") and hasattr(module.config, "num_local_experts"):
            module.set_experts_implementation("batched_mm")
    return model


DECODER = {**TEXT, "intermediate_size": 128, "num_key_value_heads": 2, "use_cache": False}

ARCHITECTURES: dict[str, Callable[[], tuple[nn.Module, Callable[[], Inputs]]]] = {
    # Split attention, and grouped convolutions.
    "resnest": lambda: from_timm("resnest14d", 64),
    # Depthwise convolutions with TensorFlow's padding, and squeeze-excite.
    "efficientnet": lambda: from_timm("tf_efficientnet_b0", 64),
    # Large depthwise windows, layer norms over channels, and global response norms.
    "convnext-v2": lambda: from_timm("convnextv2_atto", 64, depths=(1, 1, 2, 1)),
    # No norms: the weights are standardised instead.
    "nfnet": lambda: from_timm("nf_regnet_b0", 64),
    # Attention in shifted windows.
    "swin": lambda: from_timm("swin_tiny_patch4_window7_224", 112, img_size=112, depths=(2, 2), num_heads=(3, 6)),
    # Convolutions, window attention and grid attention in each block.
    "maxvit": lambda: from_timm("maxvit_pico_rw_256", 64, img_size=64, depths=(1, 1, 1, 1)),
    # Only dense layers, across tokens and across channels.
    "mlp-mixer": lambda: from_timm("mixer_s32_224", 128, img_size=128),
    # Images unfolded into patches for a transformer, and folded back.
    "mobilevit": lambda: from_timm("mobilevit_xxs", 64),
    # Attention across channels, and Fourier positions.
    "xcit": lambda: from_timm("xcit_nano_12_p16_224", 64, depth=2),
    # Outlook attention, with overlapping unfold and fold.
    "volo": volo,
    # An encoder with disentangled relative attention.
    "deberta-v2": lambda: from_transformers(
        "DebertaV2Model",
        text,
        **TEXT,
        intermediate_size=128,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    # A decoder with rotary positions and grouped queries.
    "llama": lambda: from_transformers("LlamaForCausalLM", text, **DECODER),
    # A decoder that routes each token to two of four experts.
    "mixtral": lambda: from_transformers("MixtralForCausalLM", text, **DECODER, num_local_experts=4),
    # An encoder and a decoder, with bucketed relative positions.
    "t5": lambda: from_transformers(
        "T5ForConditionalGeneration",
        lambda: {**text(), "decoder_input_ids": text(10)["input_ids"]},
        vocab_size=VOCABULARY,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        use_cache=False,
    ),
    # A selective state-space model.
    "mamba": lambda: from_transformers(
        "MambaForCausalLM", lambda: text(8), vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, use_cache=False
    ),
    # Speech recognition from the waveform.
    "wav2vec2": lambda: from_transformers(
        "Wav2Vec2ForCTC",
        lambda: {"input_values": torch.randn(2, 4000)},
        **TEXT,
        intermediate_size=128,
        conv_dim=[32] * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
    ),
    # Audio synthesis, with an LSTM and transposed convolutions.
    "encodec": encodec_decoder,
    # Semantic segmentation.
    "segformer": lambda: from_transformers(
        "SegformerForSemanticSegmentation", lambda: {"pixel_values": image(64)}, depths=[1, 1, 1, 1], num_labels=20
    ),
    # Depth estimation, with transposed convolutions and upsampling.
    "dpt": lambda: from_transformers(
        "DPTForDepthEstimation",
        lambda: {"pixel_values": image(96)},
        **VISION,
        num_hidden_layers=4,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[16, 32, 48, 64],
        fusion_hidden_size=32,
    ),
    # Two towers, for text and for images.
    "clip": lambda: from_transformers(
        "CLIPModel",
        lambda: {**text(), "pixel_values": image(64)},
        text_config={**TEXT, "intermediate_size": 128, "bos_token_id": 0, "eos_token_id": 2},
        vision_config={**VISION, "num_hidden_layers": 2},
        projection_dim=32,
    ),
}
