"""Makes the language models that `benchmarks.llm` runs, once, and keeps them."""

from __future__ import annotations

import contextlib
import ctypes
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.models import cache_folder

PUBLISHED = "HuggingFaceTB/SmolLM2-360M-Instruct"
PUBLISHED_NAME, SEEDED_NAME = "smollm2-360m", "seeded-1b"
TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
_SPREAD = 0.02
_Tensors = Callable[[str, tuple[int, ...]], np.ndarray]
"""From a name and a shape to float32 values."""


@dataclass(frozen=True)
class Shape:
    """Of a Llama."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    vocabulary: int
    is_tied: bool
    context: int = 8192
    rotary_base: float = 500000.0

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """By Hugging Face's names."""
        width, key_width = self.width, self.width // self.heads * self.key_heads
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (key_width, width),
            "self_attn.v_proj": (key_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (self.mlp_width, width),
            "mlp.up_proj": (self.mlp_width, width),
            "mlp.down_proj": (width, self.mlp_width),
        }
        shapes = {"model.embed_tokens": (self.vocabulary, width), "model.norm": (width,)}
        shapes |= {f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()}
        shapes |= {} if self.is_tied else {"lm_head": (self.vocabulary, width)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}


SMOLLM2_360M = Shape(32, 960, 2560, 15, 5, 49152, is_tied=True, rotary_base=100000.0)
LLAMA_1B = Shape(16, 2048, 8192, 32, 8, 128256, is_tied=True)
LLAMA_8B = Shape(32, 4096, 14336, 32, 8, 128256, is_tied=False)


def gguf_file(model: str, kind: str, threads: int) -> Path:
    """`kind` is F16 or one of TYPES."""
    path = cache_folder() / f"{model}-{kind}.gguf"
    if path.exists():
        return path
    source = None if kind == "F16" else gguf_file(model, "F16", threads)
    with _making(path) as partial:
        if source:
            _quantise(source, partial, kind, threads)
        elif model == PUBLISHED_NAME:
            _write_float16(partial, SMOLLM2_360M, _published_tensors())
        else:
            _write_float16(partial, LLAMA_1B, _seeded_tensors())
    return path


def seeded_folder(name: str, shape: Shape) -> Path:
    """bfloat16 in Hugging Face's layout, with no tokenizer. PyTorch draws the weights, on a GPU if it has one."""
    path = cache_folder() / name
    if path.exists():
        return path
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    with _making(path) as folder:
        folder.mkdir()
        shards = {}
        for number, (tensor, sizes) in enumerate(shape.tensors().items()):
            values = torch.ones(sizes, dtype=torch.bfloat16, device=generator.device)
            if len(sizes) == 2:
                values.normal_(0, _SPREAD, generator=generator)
            shards[tensor] = f"model-{number:05}.safetensors"
            save_file({tensor: values.cpu()}, folder / shards[tensor], {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        (folder / "config.json").write_text(json.dumps(_configuration(shape)))
    return path


def published_file(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(PUBLISHED, name))


@contextlib.contextmanager
def _making(path: Path) -> Iterator[Path]:
    """What is interrupted is never taken for whole."""
    console.progress(f"making {path}")
    scratch = path.with_name(f"{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch / path.name
        (scratch / path.name).rename(path)
    finally:
        shutil.rmtree(scratch)


def _configuration(shape: Shape) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.is_tied,
        "max_position_embeddings": shape.context,
        "rope_theta": shape.rotary_base,
        "rms_norm_eps": 1e-5,
        "torch_dtype": "bfloat16",
    }


def _published_tensors() -> _Tensors:
    import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16
    from safetensors.numpy import load_file

    stored = load_file(published_file("model.safetensors"))
    return lambda name, _: stored[name].astype("float32")


def _seeded_tensors() -> _Tensors:
    random = np.random.default_rng(0)

    def tensor(_: str, sizes: tuple[int, ...]) -> np.ndarray:
        return np.ones(sizes, "float32") if len(sizes) == 1 else random.standard_normal(sizes, "float32") * _SPREAD

    return tensor


def _write_float16(path: Path, shape: Shape, tensor: _Tensors) -> None:
    import gguf

    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_rope_freq_base(shape.rotary_base)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer, shape.vocabulary)
    for name, sizes in shape.tensors().items():
        values = tensor(name, sizes)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF has the halves of a rotary pair side by side
            values = values.reshape(-1, 2, shape.width // shape.heads // 2, shape.width).swapaxes(1, 2).reshape(sizes)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("float16") if len(sizes) == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, size: int) -> None:
    """SmolLM2's, filled up with unused tokens."""
    from gguf import TokenType

    described, settings = (json.loads(published_file(f"tokenizer{x}.json").read_bytes()) for x in ("", "_config"))
    ids, special = described["model"]["vocab"], {token["id"] for token in described["added_tokens"]}
    kinds = [TokenType.CONTROL if number in special else TokenType.NORMAL for number in range(len(ids))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*sorted(ids, key=ids.get), *(f"[PAD{number}]" for number in range(len(ids), size))])
    writer.add_token_types(kinds + [TokenType.UNUSED] * (size - len(ids)))
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in described["model"]["merges"]])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def _quantise(source: Path, path: Path, kind: str, threads: int) -> None:
    import llama_cpp
    import llama_cpp._logger

    llama_cpp._logger.set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp couldn't quantise {source} to {kind}")
