"""Writes small language models with seeded weights, as a Hugging Face folder or as a GGUF file."""

import json

import gguf
import numpy as np
import safetensors.numpy
import tokenizers

LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 300,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": 257,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def llama_weights(config=LLAMA, seed=0):
    rng, width, mlp = np.random.default_rng(seed), config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width), "mlp.down_proj": (width, mlp)}
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, width))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (mlp, width))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
    shapes = {f"layers.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    scales = {name: 1.5 * shape[1] ** -0.5 if len(shape) == 2 else 1 for name, shape in shapes.items()}
    return {f"model.{name}.weight": rng.normal(0, scales[name], shapes[name]).astype("float32") for name in shapes}


def write_folder(folder, config=LLAMA, weights=None, shards=1):
    """Its tokenizer has a token for each byte, and four special ones."""
    folder.mkdir(exist_ok=True)
    weights = weights or llama_weights()
    (folder / "config.json").write_text(json.dumps(config))
    homes = {
        name: f"part{n % shards}.safetensors" if shards > 1 else "model.safetensors" for n, name in enumerate(weights)
    }
    for file in set(homes.values()):
        safetensors.numpy.save_file({name: weights[name] for name in homes if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def write_gguf(path, architecture, settings, tensors, kind="F32"):
    """`settings` lack the architecture's prefix, and `tensors` have GGUF's names. Matrices get the type `kind`."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for name, value in settings.items():
        adders[type(value)](f"{architecture}.{name}", value)
    writer.add_tokenizer_model("none")
    for name, array in tensors.items():
        own = (kind(name) if callable(kind) else kind) if array.ndim == 2 else "F32"
        stored = gguf.GGMLQuantizationType[own]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(array), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_tensors(architecture, weights, layers, head_size):
    """From a Hugging Face model's weights, with the `gguf` package's own table of names."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, layers), {}
    for source, array in weights.items():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            array = array.reshape(-1, 2, head_size // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array = array + 1
        tensors[name] = array.T if architecture == "gpt2" and name.startswith("blk.") else array
    return tensors


def gguf_settings(config):
    """Those that all architectures but GPT-2 have."""
    names = {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "rope.freq_base": "rope_theta",
    }
    return {name: config[source] for name, source in names.items() if source in config}


def write_llama_gguf(path, kind="F32", config=LLAMA, weights=None, **settings):
    head_size = config["hidden_size"] // config["num_attention_heads"]
    tensors = gguf_tensors("llama", weights or llama_weights(config), config["num_hidden_layers"], head_size)
    return write_gguf(path, "llama", gguf_settings(config) | settings, tensors, kind)
