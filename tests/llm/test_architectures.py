"""Every architecture against `transformers`, with seeded weights; and two published models."""

import json
import os
import re
import sys
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest

import tilewright as tw
from checkpoints import gguf_settings, gguf_tensors, write_gguf

pytestmark = pytest.mark.slow

VOCABULARY, WINDOW = 101, 8
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 37).tolist()
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SHORT, LONG = [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], [3.0] * 6


@dataclass(frozen=True)
class Case:
    config: dict
    """As published models spell it."""
    architecture: str | None
    """GGUF's name for it, if a GGUF file can say the same."""
    settings: dict = field(default_factory=dict)


CASES = {
    "llama": Case(
        SIZES | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}, "llama"
    ),
    "mistral": Case(SIZES | {"sliding_window": WINDOW}, "llama", {"attention.sliding_window": WINDOW}),
    "qwen2": Case(SIZES | {"tie_word_embeddings": True, "sliding_window": WINDOW}, "qwen2"),
    "qwen2 sliding": Case(SIZES | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}, None),
    "qwen3": Case(SIZES | {"head_dim": 32}, "qwen3"),
    "gemma3_text": Case(
        SIZES
        | {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 5.0},
        "gemma3",
        {"attention.sliding_window": WINDOW, "final_logit_softcapping": 5.0}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "gemma3_text scaled": Case(
        SIZES
        | {"head_dim": 32, "query_pre_attn_scalar": 12, "sliding_window": WINDOW, "sliding_window_pattern": 2}
        | {"rope_local_base_freq": 50.0, "attention_bias": True},
        None,
    ),
    "phi3": Case(
        SIZES
        | {"sliding_window": WINDOW, "partial_rotary_factor": 0.75, "max_position_embeddings": 256}
        | {"original_max_position_embeddings": 64}
        | {"rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}},
        "phi3",
        {"attention.sliding_window": WINDOW, "rope.dimension_count": 12, "rope.scaling.original_context_length": 64}
        | {"rope.scaling.attn_factor": (1 + 1 / 3) ** 0.5},
    ),
    "gpt2": Case(
        {"vocab_size": VOCABULARY, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 64, "eos_token_id": 2},
        "gpt2",
        {"context_length": 64, "embedding_length": 64, "feed_forward_length": 256, "block_count": 2}
        | {"attention.head_count": 4, "attention.layer_norm_epsilon": 1e-5},
    ),
    "gpt2 scaled": Case(
        {"vocab_size": VOCABULARY, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 64, "n_inner": 96}
        | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "tie_word_embeddings": False},
        None,
    ),
}
IN_GGUF = [name for name, case in CASES.items() if case.architecture]


@pytest.fixture(scope="module", autouse=True)
def import_references():
    global torch, transformers
    if not os.environ.get("CI"):
        pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision", None)  # transformers would import it, which takes seconds
        import torch
        import transformers

        yield


def seeded(name):
    """No weight keeps the zero or the one with which `transformers` starts it, and attention is far from even."""
    config = transformers.AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(CASES[name].config)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = noise * 0.15 if weight.ndim == 2 or key.endswith("bias") else weight.data + noise * 0.3
    return model


def logits_of(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def as_gguf(name, model, path, kind="F32"):
    case, config = CASES[name], model.config
    weights = {key: weight.detach().numpy() for key, weight in model.named_parameters()}
    tensors = gguf_tensors(case.architecture, weights, config.num_hidden_layers, 16)
    if name == "llama":
        plain = 500.0 ** -(np.arange(8) / 8)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype("float32")
    if name == "phi3":
        tensors |= {"rope_factors_short.weight": np.float32(SHORT), "rope_factors_long.weight": np.float32(LONG)}
    return write_gguf(path, case.architecture, gguf_settings(case.config) | case.settings, tensors, kind)


def assert_matches(lm, model, tolerance=1e-4):
    """In prefill, and token by token in a batch with padding."""
    np.testing.assert_allclose(lm.logits(IDS), logits_of(model), atol=tolerance, rtol=0)
    prompts = [IDS[: WINDOW - 2], IDS[: WINDOW + 3]]
    for prompt, new in zip(prompts, lm.generate(prompts, 5, stop_at_end=False), strict=True):
        expected = logits_of(model, prompt + new)[len(prompt) - 1 : -1]
        assert len(new) == 5 and (expected.max(1) - expected[range(5), new]).max() <= 2 * tolerance


@pytest.mark.parametrize("name", CASES)
def test_safetensors_match_with_either_spelling_of_the_settings(name, tmp_path):
    model = seeded(name)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_matches(tw.compile_llm(tmp_path), model)
    (tmp_path / "config.json").write_text(json.dumps(CASES[name].config | {"model_type": name.split()[0]}))
    assert_matches(tw.compile_llm(tmp_path), model)


@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf_matches(name, tmp_path):
    model = seeded(name)
    assert_matches(tw.compile_llm(as_gguf(name, model, tmp_path / "model.gguf")), model)


@pytest.mark.parametrize("name", IN_GGUF)
def test_cuda_matches(name, tmp_path, require_gpu):
    model = seeded(name)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, as_gguf(name, model, tmp_path / "model.gguf")):
        assert_matches(tw.compile_llm(source, require_gpu("cuda")), model)


def test_tensor_cores_match_with_five_steps_a_layer(tmp_path, require_gpu, monkeypatch):
    monkeypatch.setitem(CASES, "llama", Case(CASES["llama"].config | {"head_dim": 32, "num_hidden_layers": 1}, None))
    model = seeded("llama")
    model.half().save_pretrained(tmp_path)
    lm = tw.compile_llm(tmp_path, f"{require_gpu('cuda')} -arch=sm_90a")
    assert_matches(lm, model.float(), 0.03)
    names = [step.name for step in lm._model._plan.steps]
    assert (names.count("matmul"), names.count("attention"), names.count("norm")) == (5, 1, 0)


def test_gemma_with_a_vision_tower_runs_its_text_part(tmp_path):
    text = seeded("gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_matches(tw.compile_llm(tmp_path), text)


@pytest.mark.parametrize(("target", "tolerance"), [("cpu", 1e-4), ("cuda -arch=sm_80", 0.15)])
def test_bfloat16_weights_keep_their_values(target, tolerance, tmp_path, require_gpu):
    """Tensor cores round the activations too."""
    if target != "cpu":
        require_gpu("cuda")
    model = seeded("mistral")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(tmp_path)
    for weight in model.parameters():
        weight.data = weight.data.float()
    assert_matches(tw.compile_llm(tmp_path, target), model, tolerance)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_blocks_of_mixed_types_match_their_values(target, tmp_path, require_gpu):
    """But for the rounding of the cache to float16, and on a CPU of the activations to int8."""

    def kind(name):
        return "Q8_0" if re.search("attn_v|v_proj|token_embd|embed_tokens", name) else "Q4_0"

    model = seeded("qwen2")
    path = as_gguf("qwen2", model, tmp_path / "model.gguf", kind)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            stored = gguf.GGMLQuantizationType[kind(name)]
            weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.data.numpy(), stored), stored))
    assert_matches(tw.compile_llm(path, target if target == "cpu" else require_gpu(target)), model, 0.2)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_models_give_the_same_100_greedy_tokens(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    lm, prompt = tw.compile_llm(name, context=128), "The three laws of motion are"
    ids = tokenizer(prompt)["input_ids"]
    new = lm.generate(ids, 100, stop_at_end=False)
    # Each is the likeliest after those before it, which is what a loop of 100 runs would find.
    assert new == logits_of(model, ids + new)[len(ids) - 1 : -1].argmax(1).tolist() and len(new) == 100
    assert lm.generate(prompt, 10, stop_at_end=False) == tokenizer.decode(new[:10])
