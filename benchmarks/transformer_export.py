"""Exports transformers with symbolic sizes, and PyTorch's results: `python -m benchmarks.transformer_export detr`."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.decoding import TOKENS
from benchmarks.export import export_named
from benchmarks.models import TRANSFORMERS, Facts, Model

Case = dict[str, Tensor]


@dataclass(frozen=True)
class Transformer:
    model: nn.Module
    weights: str
    forward: Callable[..., Sequence[Tensor]]  # Takes the inputs by name.
    outputs: list[str]
    axes: dict[str, dict[int, str]]  # Each input's symbolic sizes.
    cases: dict[str, Case]  # The first is raced. The last is traced, so none of its sizes may be 0 or 1.
    generate: Callable[[Case], Tensor] | None = None  # For a decoder, the framework's own tokens.


class Flat(nn.Module):
    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.model, self.call, self.names = transformer.model, transformer.forward, list(transformer.axes)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.call(**dict(zip(self.names, inputs, strict=True))))


def load(kind: str, name: str, **seeded: Any) -> tuple[Any, str]:
    """The published model, or else the same architecture with seeded weights."""
    import transformers

    architecture = getattr(transformers, kind)
    model, weights = networks.published_or_seeded(
        lambda: (architecture.from_pretrained(name), name),
        lambda: (architecture(architecture.config_class(**seeded)), networks.SEEDED),
    )
    return model.eval(), weights


def padding(batch: int, length: int) -> Tensor:
    """As in a real batch, the first row is full and the others are not."""
    lengths = torch.cat([torch.tensor([length]), torch.randint(1, length + 1, (batch - 1,))])
    return (torch.arange(length) < lengths[:, None]).long()


def pictures(batch: int, height: int, width: int) -> Tensor:
    return nn.functional.interpolate(networks.images(batch), size=(height, width), mode="bilinear")


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def to_cache(tensors: Case, prefix: str) -> Any:
    from transformers import DynamicCache

    flat = [tensor for name, tensor in tensors.items() if name.startswith(prefix)]
    return DynamicCache(list(zip(flat[::2], flat[1::2], strict=True)))


def from_cache(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def bert() -> Transformer:
    model, weights = load("BertModel", "google-bert/bert-base-uncased")

    def case(batch: int, length: int) -> Case:
        mask = padding(batch, length)
        words, kinds = torch.randint(1000, networks.VOCABULARY, mask.shape), torch.randint(0, 2, mask.shape)
        return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": kinds * mask}

    cases = {f"{b} x {n}": case(b, n) for b, n in ((1, 128), (1, 1), (1, 512), (3, 33))}
    axes = {name: {0: "batch", 1: "length"} for name in cases["1 x 1"]}
    return Transformer(model, weights, lambda **x: model(**x)[:2], ["hidden", "pooled"], axes, cases)


def vit() -> Transformer:
    model, weights = load("ViTForImageClassification", "google/vit-base-patch16-224", num_labels=1000)
    cases = {f"batch {batch}": {"pixel_values": networks.images(batch)} for batch in (1, 3)}
    return Transformer(model, weights, lambda **x: model(**x)[:1], ["logits"], {"pixel_values": {0: "batch"}}, cases)


def detr() -> Transformer:
    model, weights = load("DetrForObjectDetection", "facebook/detr-resnet-50", num_labels=91, init_std=0.08)
    if weights == networks.SEEDED:  # As it starts, its residual blocks are switched off and its queries all alike.
        networks.seed_weights(model.model.backbone)
        model.model.query_position_embeddings.weight.normal_()
        for name, buffer in model.named_buffers():
            if name.endswith(".weight"):
                buffer.uniform_(0.4, 0.8)

    def case(batch: int, height: int, width: int) -> Case:
        mask = padding(batch, height)[:, :, None] * padding(batch, width)[:, None, :]
        return {"pixel_values": pictures(batch, height, width) * mask[:, None], "pixel_mask": mask}

    cases = {f"{b} x {h} x {w}": case(b, h, w) for b, h, w in ((1, 480, 640), (1, 333, 97), (2, 200, 301))}
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "pixel_mask": {0: "batch", 1: "height", 2: "width"}}
    return Transformer(model, weights, lambda **x: model(**x)[:2], ["logits", "boxes"], axes, cases)


def load_whisper() -> tuple[Any, str]:
    return load("WhisperForConditionalGeneration", "openai/whisper-tiny", init_std=0.05)


def listen(model: Any, input_features: Tensor) -> list[Tensor]:
    """The keys and values that each layer of the decoder attends to."""
    heard, heads = model.model.encoder(input_features)[0], model.config.decoder_attention_heads
    projections = [
        p for layer in model.model.decoder.layers for p in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
    ]
    return [project(heard).unflatten(-1, (heads, -1)).transpose(1, 2).contiguous() for project in projections]


def spectra(batch: int) -> Tensor:
    return pictures(batch, 80, 3000)[:, 0] * 0.5


def whisper_encoder() -> Transformer:
    model, weights = load_whisper()
    cases = {f"batch {batch}": {"input_features": spectra(batch)} for batch in (1, 2)}
    outputs = cache_names("heard", model.config.decoder_layers)
    return Transformer(model, weights, lambda **x: listen(model, **x), outputs, {"input_features": {0: "batch"}}, cases)


# Batch, past and new tokens: a prompt, one token after nothing and after many, and several after some.
DECODER_SIZES = ((1, 0, 12), (1, 0, 1), (1, 200, 1), (3, 17, 1), (2, 5, 9))
# "The history of the Roman Empire began in 27 BC, when". After random tokens, GPT-2 only repeats one.
PROMPT = (464, 2106, 286, 262, 7993, 8065, 2540, 287, 2681, 11843, 11, 618)


def whisper_decoder() -> Transformer:
    from transformers import EncoderDecoderCache

    model, weights = load_whisper()
    layers, heads, width = model.config.decoder_layers, model.config.decoder_attention_heads, model.config.d_model
    past_names, heard_names = cache_names("past", layers), cache_names("heard", layers)
    heard = listen(model, spectra(3))

    def forward(input_ids: Tensor, **caches: Tensor) -> list[Tensor]:
        cache = EncoderDecoderCache(to_cache(caches, "past"), to_cache(caches, "heard"))
        unused = caches[heard_names[0]].transpose(1, 2).flatten(2)  # its keys and values are in the cache already
        result = model(decoder_input_ids=input_ids, encoder_outputs=(unused,), past_key_values=cache, use_cache=True)
        return [result.logits, *from_cache(cache.self_attention_cache)]

    def case(batch: int, past: int, length: int) -> Case:
        return {
            "input_ids": torch.randint(0, 50000, (batch, length)),
            **{name: torch.randn(batch, heads, past, width // heads) for name in past_names},
            **{name: tensor[:batch].clone() for name, tensor in zip(heard_names, heard, strict=True)},
        }

    def generate(prompt: Case) -> Tensor:
        """Without a cache of its own past. Whisper's `generate` would suppress some tokens."""
        words = prompt["input_ids"]
        for _ in range(TOKENS):
            words = torch.cat([words, forward(**{**prompt, "input_ids": words})[0][:, -1:].argmax(-1)], dim=1)
        return words[:, -TOKENS:]

    cases = {f"{b} x ({p} + {n})": case(b, p, n) for b, p, n in DECODER_SIZES}
    axes = {"input_ids": {0: "batch", 1: "length"}, **{name: {0: "batch", 2: "past"} for name in past_names}}
    axes |= {name: {0: "batch"} for name in heard_names}
    return Transformer(model, weights, forward, ["logits", *cache_names("present", layers)], axes, cases, generate)


def distilgpt2() -> Transformer:
    model, weights = load("GPT2LMHeadModel", "distilbert/distilgpt2", n_layer=6, initializer_range=0.05)
    return language_model(model, weights, model.config.n_head)


def smollm2() -> Transformer:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, weights = load("LlamaForCausalLM", name, tie_word_embeddings=True, **sizes, **heads)
    return language_model(model.float(), weights, model.config.num_key_value_heads)


def language_model(model: Any, weights: str, heads: int) -> Transformer:
    """`heads` are those of its cache."""
    config = model.config
    layers, depth = config.num_hidden_layers, config.hidden_size // config.num_attention_heads
    past_names = cache_names("past", layers)

    def forward(input_ids: Tensor, attention_mask: Tensor, **past: Tensor) -> list[Tensor]:
        result = model(input_ids, attention_mask=attention_mask, past_key_values=to_cache(past, "past"), use_cache=True)
        return [result.logits, *from_cache(result.past_key_values)]

    def case(batch: int, past: int, length: int) -> Case:
        return {
            "input_ids": torch.randint(0, min(config.vocab_size, 50000), (batch, length)),
            "attention_mask": padding(batch, past + length),
            **{name: torch.randn(batch, heads, past, depth) for name in past_names},
        }

    def generate(prompt: Case) -> Tensor:
        settings = {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(prompt["input_ids"], attention_mask=prompt["attention_mask"], **settings)[:, -TOKENS:]

    cases = {f"{b} x ({p} + {n})": case(b, p, n) for b, p, n in DECODER_SIZES}
    cases["1 x (0 + 12)"]["input_ids"] = torch.tensor([PROMPT])
    axes = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in past_names}
    return Transformer(model, weights, forward, ["logits", *cache_names("present", layers)], axes, cases, generate)


BUILDERS = dict(zip(TRANSFORMERS, (bert, vit, detr, whisper_encoder, whisper_decoder, distilgpt2), strict=True))


def arrays(case: Case) -> dict[str, np.ndarray]:
    return {name: tensor.contiguous().numpy() for name, tensor in case.items()}


@torch.no_grad()
def export(model: Model) -> None:
    # The facts go last, so that an interrupted export doesn't count as one.
    model.file(".json").unlink(missing_ok=True)
    folder = model.file(".derived")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)

    torch.manual_seed(0)
    transformer = BUILDERS[model.name]()
    raced, *_, traced = transformer.cases.values()
    torch.onnx.export(
        Flat(transformer).eval(),
        (list(traced.values()),),
        str(model.onnx),
        input_names=list(transformer.axes),
        output_names=transformer.outputs,
        dynamic_shapes=(list(transformer.axes.values()),),
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    for label, case in transformer.cases.items():
        np.savez(folder / f"{label}.inputs.npz", **arrays(case))
        np.savez(folder / f"{label}.outputs.npz", *(y.contiguous().numpy() for y in transformer.forward(**case)))
    if transformer.generate:
        np.save(folder / "tokens.npy", transformer.generate(raced).numpy())
    np.savez(model.file(".npz"), **arrays(raced))
    sizes = {size: raced[name].shape[axis] for name, axes in transformer.axes.items() for axis, size in axes.items()}
    model.file(".json").write_text(json.dumps(dataclasses.asdict(Facts(transformer.weights, 0, sizes))))


if __name__ == "__main__":
    export_named(__doc__, TRANSFORMERS, export)
