"""Reads a folder in Hugging Face's layout: config.json, safetensors and the tokenizer's files."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.llm import sources
from tilewright.llm.checkpoint import Checkpoint, Stored
from tilewright.llm.description import Vocabulary
from tilewright.llm.hf_config import read_config
from tilewright.llm.sources import Files, read_json
from tilewright.parsing import impostor

_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_NAME = re.compile(r"(?:model\.|language_model\.|transformer\.)*(?:(?:layers|h)\.(\d+)\.)?(.+)\.(weight|bias)")
_UNNEEDED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)|(model\.)?(vision_tower|multi_modal_\w+)\..*")
"""Tables that older releases saved with the weights, and the part of Gemma 3 that reads images."""
_LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GPT2_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


def read_folder(files: Files) -> Checkpoint:
    document, folder = read_json(files.main), files.main.parent
    config, is_tied = read_config(document)
    names = {"gemma3": _GEMMA_NAMES, "gpt2": _GPT2_NAMES}.get(config.architecture, _LLAMA_NAMES)
    shards = [WeightsFile.of(folder / name, (folder / name).stat()) for name in files.shards]
    tensors: dict[str, Stored] = {}
    for stored in (stored for shard in shards for stored in _tensors_in(shard)):
        name = _renamed(stored.name, names)
        if name in tensors:
            raise Error(f"it has the tensor {stored.name!r} twice")
        is_conv1d = config.architecture == "gpt2" and name.startswith("blk.") and len(stored.shape) == 2
        tensors[name] = replace(stored, transposed=is_conv1d)
    if is_tied:
        _tie(tensors)
    elif _OUTPUT not in tensors:
        raise Error("it lacks the tensor 'lm_head.weight', and tie_word_embeddings is false")
    return Checkpoint(config, tensors, _vocabulary(files, document), shards)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    parts = _NAME.fullmatch(name)
    if parts is None or parts[2] not in names:
        return name
    layer = "" if parts[1] is None else f"blk.{parts[1]}."
    return f"{layer}{names[parts[2]]}.{parts[3]}"


def _tie(tensors: dict[str, Stored]) -> None:
    """A file may hold the tied weights under either name, or under both."""
    output = tensors.get(_OUTPUT)
    if output is not None:
        embedding = tensors.setdefault(_EMBEDDING, output)
        if embedding is output or np.array_equal(embedding.load().view("uint8"), output.load().view("uint8")):
            del tensors[_OUTPUT]


@contextlib.contextmanager
def _opened(file: WeightsFile) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(file.path, framework="numpy") as opened:
            yield opened
        file.require_unchanged()
    except OSError as error:
        raise Error(f"can't read '{file.path}': {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        with open(file.path, "rb") as damaged:
            reason = impostor(damaged.read(256)) or error
        raise Error(f"'{file.path}' is cut short, damaged or not a safetensors file: {reason}") from None


def _tensors_in(file: WeightsFile) -> list[Stored]:
    tensors = []
    with _opened(file) as opened:
        for name in opened.keys():  # noqa: SIM118  (it is no dictionary)
            if not _UNNEEDED.fullmatch(name):
                entry = opened.get_slice(name)
                if (kind := entry.get_dtype()) not in _TYPES:
                    raise Error(f"the tensor {name!r} has the type {kind}; the choices are {', '.join(_TYPES)}")
                load = functools.partial(_load, file, name)
                tensors.append(Stored(name, tuple(entry.get_shape()), _TYPES[kind], load))
    return tensors


def _load(file: WeightsFile, name: str) -> np.ndarray:
    """The file is mapped anew for each tensor, so that the pages that were read don't stay in this process."""
    with _opened(file) as opened:
        return opened.get_tensor(name)


def _vocabulary(files: Files, config: Mapping[str, object]) -> Vocabulary:
    folder = files.main.parent

    def settings(name: str) -> Mapping[str, object]:
        return read_json(folder / name) if name in files.others else {}

    ends = _end_tokens(settings(sources.GENERATION_CONFIG).get("eos_token_id", config.get("eos_token_id")))
    if sources.TOKENIZER not in files.others:
        return Vocabulary(ends, problem=f"its folder has no {sources.TOKENIZER}")
    options = settings(sources.TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in options:  # the mark by which `transformers` tells an older folder
        options = {**options, **settings(sources.SPECIAL_TOKENS)}
    named = {name: token.get("content") if isinstance(token, dict) else token for name, token in options.items()}
    has_template_file = sources.TEMPLATE in files.others
    return Vocabulary(
        ends,
        _text(folder / sources.TOKENIZER).encode(),
        template=_text(folder / sources.TEMPLATE) if has_template_file else _template(options.get("chat_template")),
        special_tokens={
            name: text for name, text in named.items() if name.endswith("_token") and isinstance(text, str)
        },
    )


def _end_tokens(setting: object) -> tuple[int, ...]:
    if setting is None:
        return ()
    if isinstance(setting, int):
        return (setting,)
    if not isinstance(setting, list) or not all(isinstance(token, int) for token in setting):
        raise Error(f"the setting eos_token_id must be an id or a list of them, not {setting!r}")
    return tuple(setting)


def _template(setting: object) -> str:
    if isinstance(setting, list):
        defaults = (each for each in setting if isinstance(each, dict) and each.get("name") == "default")
        setting = next(defaults, {}).get("template")
    return setting if isinstance(setting, str) else ""


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"'{path}' is not text in UTF-8") from None
