"""Reads a Hugging Face config.json. What it leaves out has the default that `transformers` gives it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.llm.checkpoint import (
    MOST_HEAD_SIZE,
    MOST_LAYERS,
    AttentionConfig,
    Config,
    Rotary,
    Settings,
    frequencies,
    longrope_magnitude,
)

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_QKV, _MLP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up", "ffn_down")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LONGROPE = ("longrope", "su")


def read_config(document: dict[str, object]) -> tuple[Config, bool]:
    """Also whether the output layer is tied to the embedding."""
    s = Settings(document)
    kind = s.choice("model_type", list(_READERS))
    heads = s.get("architectures", [])
    if not isinstance(heads, list) or not all(str(name).endswith(_GENERATORS) for name in heads):
        raise s.unsupported("architectures", "; only models that predict the next token are")
    is_tied = s.flag("tie_word_embeddings", kind in ("gemma3", "gemma3_text", "gpt2"))
    s.refuse("quantization_config")
    if kind == "gemma3":
        s = s.section("text_config")
    for name in ("add_cross_attention", "attn_logit_softcapping", "rope_interleaved", "use_bidirectional_attention"):
        s.refuse(name, False)
    s.refuse("is_causal", True)
    return _READERS[kind](s), is_tied


def _llama(s: Settings) -> Config:
    s.refuse("sliding_window")
    config = _with_rotary(s, _sizes(s, "llama", context=2048))
    return replace(config, biases=_attention_biases(s) | frozenset(_MLP if s.flag("mlp_bias") else ()))


def _mistral(s: Settings) -> Config:
    config = _with_rotary(s, _sizes(s, "mistral", context=131072, key_heads=8))
    return _with_windows(s, config, _window(s), lambda layer: True)


def _qwen2(s: Settings) -> Config:
    return replace(_qwen(s, "qwen2", head_size=None), biases=frozenset(_QKV))


def _qwen3(s: Settings) -> Config:
    return replace(_qwen(s, "qwen3", head_size=128), biases=_attention_biases(s))


def _qwen(s: Settings, architecture: str, head_size: int | None) -> Config:
    config = _with_rotary(s, _sizes(s, architecture, context=32768, key_heads=32, head_size=head_size))
    if not s.flag("use_sliding_window"):
        return _with_windows(s, config, None, lambda layer: False)
    first = 0 if s.get("max_window_layers") == 0 else s.count("max_window_layers", 28)
    return _with_windows(s, config, _window(s), lambda layer: layer >= first)


def _phi3(s: Settings) -> Config:
    config = _with_rotary(s, _sizes(s, "phi3", context=4096, epsilon=1e-5))
    if _rope_type(_rope_settings(s)) in _LONGROPE:
        limit = "original_max_position_embeddings, beyond which longrope's long_factor is not implemented"
        config = replace(config, context=min(config.context, _original_context(s)), context_setting=limit)
    return _with_windows(s, config, s.optional_count("sliding_window"), lambda layer: True)


def _gemma3(s: Settings) -> Config:
    defaults = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    s = Settings({**defaults, **s.values}, s.prefix)
    config = _sizes(s, "gemma3", context=131072)
    by_type, scale = s.section("rope_parameters"), s.number("query_pre_attn_scalar", 256) ** -0.5
    full = s.section("rope_scaling") if s.get("rope_scaling") else by_type.section(_FULL)
    full_base = by_type.section(_FULL).number("rope_theta", s.number("rope_theta", 1e6))
    local = _rotary(s, by_type.section(_SLIDING), s.number("rope_local_base_freq", 1e4), config)
    by_type.refuse_unread()
    distant = AttentionConfig(scale, _rotary(s, full, full_base, config))
    period, near = s.count("sliding_window_pattern", 6), AttentionConfig(scale, local, _window(s))
    sliding = _sliding_layers(s, len(config.layers), lambda layer: (layer + 1) % period != 0)
    return replace(
        config,
        layers=tuple(near if slides else distant for slides in sliding),
        activation=_activation(s, "hidden_activation", "gelu_pytorch_tanh"),
        biases=_attention_biases(s),
        norm_offset=1.0,
        logit_cap=s.optional_number("final_logit_softcapping"),
    )


def _gpt2(s: Settings) -> Config:
    width, heads, count = s.count("n_embd", 768), s.count("n_head", 12), s.count("n_layer", 12, MOST_LAYERS)
    if width % heads:
        raise s.invalid("n_head", "a divisor of n_embd")
    scale = (width // heads) ** -0.5 if s.flag("scale_attn_weights", True) else 1.0
    by_depth = s.flag("scale_attn_by_inverse_layer_idx")
    return Config(
        "gpt2",
        vocabulary_size=s.count("vocab_size", 50257),
        width=width,
        mlp_width=s.count("n_inner", 4 * width),
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        layers=tuple(AttentionConfig(scale / (n + 1) if by_depth else scale, None) for n in range(count)),
        epsilon=s.number("layer_norm_epsilon", 1e-5),
        activation=_activation(s, "activation_function", "gelu_new"),
        context=s.count("n_positions", 1024),
        context_setting="n_positions",
        biases=frozenset(["attn_qkv", "attn_output", "ffn_up", "ffn_down"]),
    )


_READERS: dict[str, Callable[[Settings], Config]] = {
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def _sizes(
    s: Settings,
    architecture: str,
    context: int,
    key_heads: int | None = None,
    head_size: int | None = None,
    epsilon: float = 1e-6,
) -> Config:
    """With full attention and no positions. The arguments are defaults."""
    width, heads = s.count("hidden_size"), s.count("num_attention_heads")
    head_size = s.count("head_dim", head_size or width // heads, MOST_HEAD_SIZE)
    return Config(
        architecture,
        vocabulary_size=s.count("vocab_size"),
        width=width,
        mlp_width=s.count("intermediate_size"),
        heads=heads,
        key_heads=s.count("num_key_value_heads", heads if "num_key_value_heads" in s.values else key_heads or heads),
        head_size=head_size,
        layers=(AttentionConfig(head_size**-0.5, None),) * s.count("num_hidden_layers", most=MOST_LAYERS),
        epsilon=s.number("rms_norm_eps", epsilon),
        activation=_activation(s, "hidden_act", "silu"),
        context=s.count("max_position_embeddings", context),
        context_setting="max_position_embeddings",
    )


def _with_rotary(s: Settings, config: Config) -> Config:
    """With the same rotary positions in every layer."""
    s.refuse("final_logit_softcapping")
    rotary = _rotary(s, _rope_settings(s), s.number("rope_theta", 1e4), config)
    return replace(config, layers=tuple(replace(layer, rotary=rotary) for layer in config.layers))


def _activation(s: Settings, name: str, default: str) -> str:
    return _ACTIVATIONS[s.choice(name, list(_ACTIVATIONS), default)]


def _attention_biases(s: Settings) -> frozenset[str]:
    return frozenset([*_QKV, "attn_output"] if s.flag("attention_bias") else [])


def _window(s: Settings) -> int | None:
    return s.optional_count("sliding_window") if "sliding_window" in s.values else 4096


def _sliding_layers(s: Settings, count: int, by_default: Callable[[int], bool]) -> list[bool]:
    types = s.get("layer_types")
    if types is None:
        return list(map(by_default, range(count)))
    if not isinstance(types, list) or len(types) != count:
        raise s.invalid("layer_types", f"a list of {count} names")
    if any(kind not in (_FULL, _SLIDING) for kind in types):
        raise s.unsupported("layer_types", f"; the choices are {_FULL!r} and {_SLIDING!r}")
    return [kind == _SLIDING for kind in types]


def _with_windows(s: Settings, config: Config, window: int | None, by_default: Callable[[int], bool]) -> Config:
    pairs = zip(config.layers, _sliding_layers(s, len(config.layers), by_default), strict=True)
    return replace(config, layers=tuple(replace(layer, window=window) if slides else layer for layer, slides in pairs))


def _rope_settings(s: Settings) -> Settings:
    return s.section("rope_scaling" if s.get("rope_scaling") else "rope_parameters")


def _rope_type(rope: Settings) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _original_context(s: Settings) -> int:
    return s.count("original_max_position_embeddings", 4096)


def _rotary(s: Settings, rope: Settings, base: float, config: Config) -> Rotary:
    is_phi = config.architecture == "phi3"
    name = "type" if rope.get("rope_type") is None else "rope_type"
    kind = rope.choice(name, ["default", "linear", "llama3", *(_LONGROPE if is_phi else ())], "default")
    rope.refuse("type", kind, *(_LONGROPE if kind in _LONGROPE else ()))
    if not is_phi:
        s.refuse("partial_rotary_factor", 1)
        rope.refuse("partial_rotary_factor", 1)
    size = int(config.head_size * min(rope.number("partial_rotary_factor", s.number("partial_rotary_factor", 1)), 2))
    base, magnitude = rope.number("rope_theta", base), 1.0
    original = rope.count("original_max_position_embeddings", config.context)
    divisors: float | Sequence[float] | np.ndarray = 1.0
    if kind == "linear":
        divisors = rope.number("factor")
    elif kind == "llama3":
        divisors = _llama3_divisors(rope, frequencies(base, size), original)
    elif kind in _LONGROPE:
        divisors, original = _numbers(rope, "short_factor"), _original_context(s)
        _numbers(rope, "long_factor")
        default = longrope_magnitude(rope.number("factor", config.context / original), original)
        magnitude = rope.number("attention_factor", default)
    rope.refuse_unread()
    return Rotary(frequencies(base, size, divisors), magnitude=magnitude)


def _llama3_divisors(rope: Settings, plain: Sequence[float], original_context: int) -> np.ndarray:
    """Pairs that turn often within the original context are kept, slow ones are slowed, and those between blend."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    turns = original_context * np.array(plain) / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return 1 / (kept + (1 - kept) / rope.number("factor"))


def _numbers(s: Settings, name: str) -> list[float]:
    values = s.get(name)
    if not isinstance(values, list) or not all(isinstance(value, int | float) for value in values):
        raise s.invalid(name, "a list of numbers")
    return values
