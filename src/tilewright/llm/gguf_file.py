"""Reads a GGUF file. Every setting under its architecture's name is either used or refused."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, UINT8
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile, read_array
from tilewright.llm.checkpoint import (
    MOST_HEAD_SIZE,
    MOST_LAYERS,
    AttentionConfig,
    Checkpoint,
    Config,
    Rotary,
    Settings,
    Stored,
    frequencies,
    longrope_magnitude,
)
from tilewright.llm.description import Vocabulary
from tilewright.llm.text import Tokenizer
from tilewright.ops.gguf import BLOCK_FORMATS
from tilewright.parsing import impostor

_ARCHITECTURES = ("gemma3", "gpt2", "llama", "phi3", "qwen2", "qwen3")
_TYPES = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
_ENDS_OF_TURNS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")
"""A file names one end token, though a chat model may use several."""
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_LAYERS_OF_GEMMA_27B = 62
_ARRAY_HEADER, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")


def read_gguf(path: Path) -> Checkpoint:
    file = WeightsFile.of(path, path.stat())
    metadata, tensors = _contents(file)
    whole = Settings(metadata)
    architecture = whole.choice("general.architecture", _ARCHITECTURES)
    whole.refuse("general.type", "model")
    if whole.get("split.count") not in (None, 0, 1):
        raise whole.unsupported("split.count", "; join the parts with llama-gguf-split --merge")
    prefix = f"{architecture}."
    own = {name.removeprefix(prefix): value for name, value in metadata.items() if name.startswith(prefix)}
    config = _config(Settings(own, prefix), architecture, tensors)
    return Checkpoint(config, tensors, _vocabulary(metadata), [file])


class _Reader(gguf.GGUFReader):
    """Reads an array in one piece. The library makes views of each element: seconds, and 100 MB, for a vocabulary."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[gguf.GGUFValueType]]:
        if self.byte_order != "I":
            raise Error("it is big-endian")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        content = self.data.data
        kind, count = _ARRAY_HEADER.unpack_from(content, orig_offs)
        end = orig_offs + _ARRAY_HEADER.size
        if kind == gguf.GGUFValueType.STRING:
            strings = []
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(content, end)[0]
                strings.append(str(content[start:end], "utf-8", "replace"))
            values = np.array(strings, object)
        else:
            values = np.frombuffer(content, self.gguf_scalar_to_np[kind], count, end)
            end += values.nbytes
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The library would refuse an unknown type or a short file without naming the tensor."""
        for field in fields:
            *_, sizes, (kind,), (offset,) = field.parts
            if int(kind) not in gguf.GGML_QUANT_SIZES:
                raise Error(f"the tensor {field.name!r} has the unknown block type {kind}")
            elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
            if int(start_offs) + int(offset) + np.prod(sizes, dtype=object) * nbytes // elements > len(self.data):
                raise Error(f"it is cut short, before the end of the tensor {field.name!r}")
        super()._build_tensors(start_offs, fields)


def _contents(file: WeightsFile) -> tuple[dict[str, object], dict[str, Stored]]:
    with open(file.path, "rb") as opened:
        start = opened.read(256)
    if not start.startswith(b"GGUF"):
        raise Error(impostor(start) or "it is not a GGUF file")
    try:
        reader = _Reader(file.path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (LookupError, OverflowError, ValueError, struct.error) as error:
        raise Error(f"it is cut short or damaged: {error}") from None
    return metadata, {tensor.name: _stored(file, tensor) for tensor in reader.tensors}


def _stored(file: WeightsFile, tensor: gguf.ReaderTensor) -> Stored:
    kind, shape = tensor.tensor_type.name.lower(), tuple(reversed(tensor.shape.tolist()))
    if kind in _TYPES:
        load = functools.partial(read_array, file, _TYPES[kind], shape, tensor.data_offset)
        return Stored(tensor.name, shape, _TYPES[kind], load)
    if kind not in BLOCK_FORMATS:
        choices = ", ".join([*_TYPES, *BLOCK_FORMATS]).upper()
        raise Error(f"the tensor {tensor.name!r} has the block type {kind.upper()}; the choices are {choices}")
    form = BLOCK_FORMATS[kind]
    blocks = (tensor.n_elements // form.elements, form.nbytes)
    return Stored(tensor.name, shape, kind, functools.partial(read_array, file, UINT8, blocks, tensor.data_offset))


def _config(s: Settings, architecture: str, tensors: dict[str, Stored]) -> Config:
    """Takes the tensors that are settings out of `tensors`."""
    if "token_embd.weight" not in tensors or not tensors["token_embd.weight"].shape:
        raise Error("it lacks the tensor 'token_embd.weight'")
    width, heads = s.count("embedding_length"), s.count("attention.head_count")
    head_size = s.count("attention.key_length", width // heads, MOST_HEAD_SIZE)
    s.refuse("attention.value_length", head_size)
    s.refuse("attention.causal", True)
    for name in ("attention.max_alibi_bias", "attention.clamp_kqv", "expert_count", "expert_used_count"):
        s.refuse(name, 0)
    is_gpt2 = architecture == "gpt2"
    config = Config(
        architecture,
        vocabulary_size=s.count("vocab_size", tensors["token_embd.weight"].shape[0]),
        width=width,
        mlp_width=s.count("feed_forward_length"),
        heads=heads,
        key_heads=s.count("attention.head_count_kv", heads),
        head_size=head_size,
        layers=(AttentionConfig(head_size**-0.5, None),) * s.count("block_count", most=MOST_LAYERS),
        epsilon=s.number("attention.layer_norm_epsilon" if is_gpt2 else "attention.layer_norm_rms_epsilon"),
        activation="gelu_tanh" if architecture in ("gemma3", "gpt2") else "silu",
        context=s.count("context_length"),
        context_setting=f"{s.prefix}context_length",
        biases=frozenset(name.split(".")[-2] for name in tensors if name.endswith(".bias")),
    )
    if not is_gpt2:
        config = _with_positions(s, config, tensors)
    if architecture == "gemma3":
        config = _as_gemma(s, config)
    s.refuse_unread()
    return config


def _with_positions(s: Settings, config: Config, tensors: dict[str, Stored]) -> Config:
    size = s.count("rope.dimension_count", config.head_size, MOST_HEAD_SIZE)
    original, magnitude = s.count("rope.scaling.original_context_length", config.context), 1.0
    kind = s.choice("rope.scaling.type", ("none", "linear", "longrope"), "linear")
    factor = s.optional_number("rope.scaling.factor") or 1.0
    s.get("rope.scaling.finetuned")
    factors = tensors.pop("rope_freqs.weight", None)
    if "rope_factors_short.weight" in tensors:
        factors = tensors.pop("rope_factors_short.weight")
        tensors.pop("rope_factors_long.weight", None)
        magnitude = longrope_magnitude(config.context / original, original)
        limit = f"{s.prefix}rope.scaling.original_context_length, beyond which rope_factors_long is not implemented"
        config = replace(config, context=min(config.context, original), context_setting=limit)
    divisors = np.multiply(1.0 if factors is None else factors.load(), factor if kind == "linear" else 1.0)
    rotary = Rotary(
        frequencies(s.number("rope.freq_base", 1e4), size, divisors),
        interleaved=config.architecture == "llama",  # its converter permutes the rows of queries and keys
        magnitude=s.number("rope.scaling.attn_factor", magnitude),
    )
    window = s.optional_count("attention.sliding_window") if config.architecture in ("llama", "phi3") else None
    return replace(config, layers=tuple(replace(layer, rotary=rotary, window=window) for layer in config.layers))


def _as_gemma(s: Settings, config: Config) -> Config:
    count, window = len(config.layers), s.optional_count("attention.sliding_window")
    # Files don't hold query_pre_attn_scalar, which is the size of a head in all models but the largest.
    scalar = config.width / config.heads if count == _LAYERS_OF_GEMMA_27B else config.head_size
    distant = replace(config.layers[0], scale=s.number("attention.scale", scalar**-0.5))
    local = Rotary(frequencies(s.number("rope.freq_base_swa", 1e4), config.head_size))
    near = replace(distant, rotary=local, window=window) if window else distant
    sliding = s.get("attention.sliding_window_pattern")
    if not isinstance(sliding, list) or len(sliding) != count:
        period = s.count("attention.sliding_window_pattern", 6)
        sliding = [(layer + 1) % period != 0 for layer in range(count)]
    layers = tuple(near if slides else distant for slides in sliding)
    return replace(config, layers=layers, logit_cap=s.optional_number("final_logit_softcapping"))


def _vocabulary(metadata: Mapping[str, object]) -> Vocabulary:
    tokens, types = (_list(metadata.get(f"tokenizer.ggml.{name}")) for name in ("tokens", "token_type"))

    def token(role: str) -> int | None:
        number = metadata.get(f"tokenizer.ggml.{role}_token_id")
        return number if isinstance(number, int) else None

    ends = {number for role in ("eos", "eot", "eom") if (number := token(role)) is not None}
    for number, (text, kind) in enumerate(zip(tokens, types, strict=False)):
        if kind == gguf.TokenType.CONTROL and text in _ENDS_OF_TURNS:
            ends.add(number)
    try:
        tokenizer = Tokenizer.from_gguf(metadata).to_json().encode()
    except Error as error:  # the model still works on ids
        return Vocabulary(tuple(sorted(ends)), problem=str(error))
    numbers = {name: token(role) for name, role in _SPECIAL_TOKENS.items()}
    special = {name: str(tokens[n]) for name, n in numbers.items() if n is not None and 0 <= n < len(tokens)}
    template = str(metadata.get("tokenizer.chat_template", ""))
    return Vocabulary(tuple(sorted(ends)), tokenizer, template=template, special_tokens=special)


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
