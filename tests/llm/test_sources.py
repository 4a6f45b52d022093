"""Files that can't be used are refused by name, before anything is compiled."""

import shutil
import struct
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest

import tilewright as tw
from checkpoints import LLAMA, llama_weights, write_folder, write_gguf, write_llama_gguf
from tilewright.llm.gguf_file import _Reader
from tilewright.llm.hf_folder import read_folder
from tilewright.llm.sources import find_files


def refused(source, message, **options):
    with pytest.raises(tw.Error, match=message):
        tw.compile_llm(source, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba' is not implemented; the choices are 'gemma3'"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling.rope_type = 'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.type = 'dynamic'"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"sliding_window": 4}, "sliding_window = 4"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 3}, "2 heads can't share 3"),
        ({"intermediate_size": 48}, r"layers.0.mlp.gate_proj.weight' has the shape \(64, 32\)"),
        ({"num_hidden_layers": 1}, "has the tensor 'model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'blk.2"),
        ({"attention_bias": True}, r"lacks the tensor 'blk.0.attn_q.bias'"),
        ({"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
    ],
)
def test_settings_of_a_folder(tmp_path, settings, message):
    refused(write_folder(tmp_path, LLAMA | settings), message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert_count": 8}, "llama.expert_count = 8"),
        ({"rope.scaling.type": "yarn"}, "llama.rope.scaling.type = 'yarn'"),
        ({"attention.causal": False}, "llama.attention.causal"),
        ({"something_new": 1.5}, "llama.something_new = 1.5 is not implemented"),
        ({"rope.dimension_count": 32}, "turn 32 of 16"),
    ],
)
def test_settings_of_a_gguf_file(tmp_path, settings, message):
    refused(write_llama_gguf(tmp_path / "model.gguf", **settings), message)


def test_arguments(tmp_path):
    folder = write_folder(tmp_path)
    refused(folder, r"context is 301.* at most 300 \(max_position_embeddings\)", context=301)
    refused(folder, "context must be", context=0)
    refused(folder, "weights", weights="int3")
    refused(7, "expected the path")
    refused(tmp_path / "absent", "no file or folder")
    refused("absent.gguf", "no file or folder 'absent.gguf'$")
    refused(folder / "model.safetensors", "give the folder")


def test_damaged_folders(tmp_path):
    folder = write_folder(tmp_path, shards=2)
    shard, index = folder / "part1.safetensors", folder / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(folder, "part1.safetensors' is cut short")
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    refused(folder, "Git LFS pointer")
    shard.unlink()
    refused(folder, "shard .*part1.safetensors' is missing")
    index.write_text('{"weight_map": {"x": "../other.safetensors"}}')
    refused(folder, "not a safetensors file of the same folder")
    index.unlink()
    refused(folder, "safetensors only")
    write_folder(folder, weights=llama_weights() | {"model.norm.weight": np.ones(32, "int8")})
    refused(folder, "'model.norm.weight' has the type I8")
    (folder / "config.json").write_text("{")
    refused(folder, "config.json' is not valid JSON")
    (folder / "config.json").unlink()
    refused(folder, "has no config.json")


def test_damaged_gguf_files(tmp_path):
    path = write_llama_gguf(tmp_path / "model.gguf", "Q8_0")
    whole = path.read_bytes()
    for size in (*range(4, 1500, 97), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        refused(path, "model.gguf': it is cut short")
    kind = whole.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight") + 4 + 2 * 8
    for number, message in ((999, "unknown block type 999"), (gguf.GGMLQuantizationType.I8, "block type I8")):
        path.write_bytes(whole[:kind] + struct.pack("<I", number) + whole[kind + 4 :])
        refused(path, f"'blk.0.attn_q.weight' has the {message}")
    path.write_bytes(b"PK\3\4" + whole)
    refused(path, "not a GGUF file")
    refused(write_gguf(path, "mamba", {}, {}), "general.architecture = 'mamba' is not implemented")


def test_arrays_of_metadata_are_read_as_the_library_reads_them(tmp_path):
    writer, arrays = gguf.GGUFWriter(tmp_path / "x.gguf", "llama"), [["a", "", "é\0"], [1, -2], [0.5], [True, False]]
    for n, array in enumerate(arrays):
        writer.add_array(f"array{n}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    for reader in (_Reader, gguf.GGUFReader):
        assert [field.contents() for field in reader(tmp_path / "x.gguf").fields.values()][-4:] == arrays


def test_an_older_folder_names_its_special_tokens_in_a_file_of_their_own(tmp_path):
    folder = write_folder(tmp_path)
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}')
    for options, expected in (
        ('{"eos_token": "<pad>"}', {"bos_token": "<s>", "eos_token": "</s>"}),
        ('{"eos_token": "<pad>", "added_tokens_decoder": {}}', {"eos_token": "<pad>"}),
    ):
        (folder / "tokenizer_config.json").write_text(options)
        assert read_folder(find_files(folder)).vocabulary.special_tokens == expected


def test_the_hub_is_asked_only_for_what_is_read_and_not_yet_here(tmp_path, monkeypatch):
    remote, local, asked = write_folder(tmp_path / "remote", shards=2), tmp_path / "local", []
    local.mkdir()
    for name in ("modeling.py", "model.gguf"):
        (remote / name).touch()

    def download(repository, name):
        asked.append(name)
        if repository != "owner/name" or not (remote / name).exists():
            error = OSError("not found")
            error.response = SimpleNamespace(status_code=404)
            raise error
        return str(shutil.copy(remote / name, local))

    def cached(repository, name):
        return str(local / name) if repository == "owner/name" and (local / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    files = find_files("owner/name")
    assert files.shards == ("part0.safetensors", "part1.safetensors") and "modeling.py" not in asked
    assert find_files("owner/name/model.gguf").main == local / "model.gguf"
    asked.clear()
    assert find_files("owner/name") == files and find_files("owner/name/model.gguf").is_gguf and not asked
    refused("owner/other", "no file or folder 'owner/other', and the Hub didn't give its config.json: not found")
