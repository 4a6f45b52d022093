"""What a `LanguageModel` does with a small Llama. test_architectures.py checks its logits."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from checkpoints import LLAMA, llama_weights, write_folder, write_llama_gguf
from tilewright.llm import compiling, decoder, description
from tilewright.runtime.cache import Cache
from tilewright.runtime.saved import save_plan
from tilewright.runtime.state import HeldState

PROMPT = [5, 200, 17, 3, 99]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def lm(folder):
    return tw.compile_llm(folder, threads=2)


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each run is given."""
    counts, run = [], HeldState.run

    def count_and_run(self, feed, **options):
        counts.append(feed["ids"].size)
        return run(self, feed, **options)

    monkeypatch.setattr(HeldState, "run", count_and_run)
    return counts


def test_greedy_tokens_are_the_likeliest_by_the_logits(lm):
    new = lm.generate(PROMPT, max_tokens=20)
    logits = lm.logits(PROMPT + new)
    assert logits.dtype == np.float32 and logits.shape == (25, lm.vocabulary_size)
    assert new == logits[4:-1].argmax(1).tolist() and len(set(new)) > 5
    assert new == list(lm.stream(np.array(PROMPT), max_tokens=20))
    assert lm.generate(PROMPT, max_tokens=0) == [] and lm.logits([]).shape == (0, 260)


def test_a_long_prompt_goes_in_chunks(lm, fed, monkeypatch):
    ids = np.random.default_rng(0).integers(0, 260, 290).tolist()
    logits, new = lm.logits(ids), lm.generate(ids, max_tokens=2)
    assert fed == [128, 128, 34, 128, 128, 34, 1] and new[0] == logits[-1].argmax()
    monkeypatch.setattr(decoder, "CHUNK", 3)
    np.testing.assert_allclose(lm.logits(ids), logits, atol=1e-4)


@pytest.mark.slow
def test_caches_are_appended_to_in_place_and_a_tied_embedding_is_held_once(tmp_path):
    config = LLAMA | {"vocab_size": 4000}
    plan = tw.compile_llm(write_llama_gguf(tmp_path / "model.gguf", "Q4_0", config), context=8)._model._plan
    assert [(bool(state.capacity), state.current.dtype) for state in plan.states] == [(True, "float16")] * 4
    list_of_ids = 4 * config["vocab_size"]  # with which the likeliest token is found
    assert plan.constants.nbytes - list_of_ids < 1.1 * (tmp_path / "model.gguf").stat().st_size


def test_a_batch_gives_what_each_prompt_gives_alone(lm, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 8)
    prompts = [PROMPT, [7], "a longer prompt"]
    stop = lm.generate(PROMPT, max_tokens=3)[-1]
    alone = [lm.generate(prompt, max_tokens=9, stop=stop) for prompt in prompts]
    assert lm.generate(prompts, max_tokens=9, stop=stop) == alone and len(alone[0]) == 3
    first, _, last = zip(*lm.stream(prompts, max_tokens=9, stop=stop), strict=True)
    assert first == (*alone[0], *[None] * 6) and "".join(last) == alone[2]
    assert lm.generate([PROMPT], max_tokens=3) == [alone[0]]


def test_text_is_the_decoded_ids_up_to_a_stop(lm):
    text = lm.generate("Hello", max_tokens=30)
    assert text == lm.decode(lm.generate(lm.encode("Hello"), max_tokens=30))
    assert text == "".join(lm.stream("Hello", max_tokens=30))
    stop = next(letter for letter in text[5:] if letter.isascii())
    assert lm.generate("Hello", max_tokens=30, stop=["never", stop]) == text[: text.index(stop)]


def test_an_end_token_ends_the_ids_and_is_no_part_of_the_text(lm, folder, tmp_path):
    ids = lm.generate(lm.encode("Hello"), max_tokens=10)
    end = ids.index(ids[4])
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{ids[4]}]}}')
    ending = tw.compile_llm(tmp_path, threads=2)
    assert ending.generate(lm.encode("Hello")) == ids[: end + 1]
    assert ending._end_tokens(is_chat=True) == [ids[4], 257]
    assert ending.generate("Hello") == lm.decode(ids[:end])
    assert ending.generate(lm.encode("Hello"), max_tokens=10, stop_at_end=False) == ids


def test_sampling_follows_the_seed_and_the_logits(lm):
    def sampled(prompt, **options):
        return lm.generate(prompt, **{"max_tokens": 12, "temperature": 1.0, "stop_at_end": False} | options)

    assert sampled(PROMPT, seed=1) == sampled(PROMPT, seed=1) != sampled(PROMPT, seed=2)
    first, second = sampled([PROMPT, PROMPT], seed=1)
    assert first == sampled(PROMPT, seed=1) != second
    assert sampled(PROMPT, top_k=1) == sampled(PROMPT, top_p=1e-6) == sampled(PROMPT, temperature=0)
    logits = lm.logits(PROMPT[:1])[0]
    best = np.argsort(-logits)[:3]
    weights = np.exp(logits[best] / 2)
    drawn = np.ravel(sampled([PROMPT[:1]] * 400, max_tokens=1, temperature=2, top_k=3, seed=0))
    assert set(drawn) == set(best)
    np.testing.assert_allclose([np.mean(drawn == token) for token in best], weights / weights.sum(), atol=0.08)


def test_chat_computes_only_what_is_new(lm, fed):
    def fresh(text):
        return lm.generate(f"<s>user: Hello</s>assistant: {text}", max_tokens=6)

    expected = fresh(""), fresh("Hi</s>user: Bye</s>assistant: "), fresh("Ho</s>assistant: ")
    lm.generate([PROMPT, PROMPT], max_tokens=1)
    fed.clear()
    assert lm.chat(HELLO, max_tokens=6) == expected[0]
    longer = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Bye"}]
    assert "".join(lm.chat(longer, max_tokens=6, stream=True)) == expected[1]
    assert lm.chat([*HELLO, {"role": "assistant", "content": "Ho"}], max_tokens=6) == expected[2]
    assert lm.chat(HELLO, max_tokens=6) == expected[0]
    assert fed[::6] == [24, 24, 13, 1]


def test_a_narrow_max_tokens_does_not_wrap_around(lm):
    with pytest.raises(tw.Error, match="and 255 more are beyond the context"):
        lm.generate([1] * (lm.context - 1), max_tokens=np.uint8(255))


def test_calls_that_overlap_do_not_disturb_each_other(lm):
    prompts = [[n, n + 1] for n in range(6)]
    alone = [lm.generate(prompt, max_tokens=8, stop_at_end=False) for prompt in prompts]
    streams = [lm.stream(prompt, max_tokens=8, stop_at_end=False) for prompt in prompts]
    assert np.transpose(list(zip(*streams, strict=True))).tolist() == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: lm.generate(prompt, max_tokens=8, stop_at_end=False), prompts)) == alone


@pytest.mark.filterwarnings("error")
def test_the_model_outlives_an_interruption(lm, monkeypatch):
    expected, run = lm.chat(HELLO, max_tokens=6), HeldState.run

    def run_and_interrupt(self, feed, **options):
        run(self, feed, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HeldState, "run", run_and_interrupt)
        lm.chat([{"role": "user", "content": "Help"}], max_tokens=6)
    assert lm.chat(HELLO, max_tokens=6) == expected
    next(lm.stream(PROMPT))
    assert lm.chat(HELLO, max_tokens=6) == expected


@pytest.mark.slow
def test_logits_that_are_not_finite_give_no_token(tmp_path):
    weights = llama_weights()
    weights["model.embed_tokens.weight"][200, 0] = np.nan
    lm = tw.compile_llm(write_folder(tmp_path, weights=weights), threads=2)
    for temperature in (0, 1):
        with pytest.raises(tw.Error, match="logits are not finite"):
            lm.generate([1], max_tokens=1, temperature=temperature)


def test_nothing_is_cut_silently(lm):
    with pytest.warns(UserWarning, match="filled the context of 300"):
        assert len(lm.generate([1] * 297, stop_at_end=False)) == 3
    assert len(lm.generate([1] * 297, max_tokens=3, stop_at_end=False)) == 3
    assert len(lm.logits([1] * 300)) == 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate([1] * 300), "prompt's 300 tokens and 1 more are beyond the context of 300"),
        (lambda lm: lm.stream([1] * 297, max_tokens=4), "297 tokens and 4 more are beyond the context"),
        (lambda lm: lm.logits([1] * 301), "301 tokens are beyond the context"),
        (lambda lm: lm.generate([1, 260]), "id 260 is outside the vocabulary"),
        (lambda lm: lm.logits([-1]), "id -1 is outside the vocabulary"),
        (lambda lm: lm.generate([[1], [2**70]]), f"id {2**70} is outside"),
        (lambda lm: lm.generate([1.0]), "must be a whole number, not 1.0"),
        (lambda lm: lm.logits("text"), "list of token ids, not str"),
        (lambda lm: lm.generate(None), "list of token ids, not NoneType"),
        (lambda lm: lm.generate(""), "prompt is empty"),
        (lambda lm: lm.generate([]), "prompt is empty"),
        (lambda lm: lm.generate([1], max_tokens=-1), "max_tokens"),
        (lambda lm: lm.generate([1], temperature=-1), "temperature"),
        (lambda lm: lm.generate([1], stop="x"), "only at ids"),
        (lambda lm: lm.generate("x", stop=[""]), "not empty"),
        (lambda lm: lm.save("model.so"), "library for C"),
    ],
)
def test_bad_calls_are_named(lm, call, message):
    with pytest.raises(tw.Error, match=message):
        call(lm)


@pytest.mark.slow
def test_a_saved_model_needs_neither_its_files_nor_the_compiler(lm, tmp_path):
    lm.save(tmp_path / "model.tw")
    program = f"""if True:
        import sys, tilewright as tw
        lm = tw.load(sys.argv[1], mmap=True)
        print(ascii(lm.chat({HELLO}, max_tokens=9, temperature=1, seed=3)), lm.context)
        assert not {{"torch", "onnx", "gguf", "tilewright.compiler", "tilewright.ops"}} & sys.modules.keys()"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.tw"], text=True)
    assert output == f"{lm.chat(HELLO, max_tokens=9, temperature=1, seed=3)!a} 300\n"
    assert pickle.loads(pickle.dumps(lm)).generate("Hi", max_tokens=5) == lm.generate("Hi", max_tokens=5)


def test_a_later_version_of_the_format_is_refused(lm, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(description, "_VERSION", 2)
        save_plan(replace(lm._model._plan, metadata=lm._description.encode()), tmp_path / "model.tw")
    with pytest.raises(tw.Error, match=r"version 2.*upgrade"):
        tw.load(tmp_path / "model.tw")


@pytest.mark.slow
def test_the_cache_gives_a_model_back_until_any_of_its_files_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "1")
    monkeypatch.setattr("tilewright.model_cache._FEW_BYTES", 0)
    compiled, compile_model = [], compiling.compile_model
    monkeypatch.setattr(compiling, "compile_model", lambda *x, **y: compiled.append(1) or compile_model(*x, **y))
    folder = write_folder(tmp_path / "first", shards=2)

    def logits(source, compilations):
        result = tw.compile_llm(source, threads=2).logits(PROMPT).tolist()
        assert len(compiled) == compilations
        return result

    first = logits(folder, 1)
    assert logits(folder, 1) == first
    with monkeypatch.context() as patch:  # as for weights that are too large for the cache
        patch.setattr(Cache, "read_weights", lambda *_: None)
        assert logits(folder.rename(tmp_path / "moved"), 1) == first
    assert logits(write_folder(tmp_path / "moved", weights=llama_weights(seed=1), shards=2), 2) != first
    (tmp_path / "moved" / "tokenizer.json").unlink()
    with pytest.raises(tw.Error, match=r"only token ids.*no tokenizer\.json"):
        tw.compile_llm(tmp_path / "moved", threads=2).generate("Hello")


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 1])
def test_on_cuda_each_token_is_one_launch_of_the_same_graph(lm, folder, cuda_driver, temperature):
    options = {"max_tokens": 8, "temperature": temperature, "seed": 0, "stop_at_end": False}
    on_cuda = tw.compile_llm(folder, "cuda", context=32)
    tokens = on_cuda.stream(PROMPT, **options)
    first = [next(tokens) for _ in range(3)]
    cuda_driver.calls.clear()
    cuda_driver.waits = 0
    assert [*first, *tokens] == lm.generate(PROMPT, **options)
    assert (cuda_driver.calls["cuGraphLaunch"], cuda_driver.waits) == (4, 5)  # one was under way already
    unwanted = ("cuGraphInstantiate", "cuGraphExecKernelNodeSetParams", "cuLaunchKernel", "cuMemAlloc")
    for call in (*unwanted, "cuStreamSynchronize", "cuMemcpyDtoH"):
        assert cuda_driver.calls[call] == 0

    # A stream that is left has a step under way, whose token the cache must know of.
    for prompts in ([PROMPT], [PROMPT, PROMPT[:2]]):
        on_cuda_and_cpu = []
        for model in (on_cuda, lm):
            own = decoder.Decoder(model._model._executor)
            steps = own.continuation(own.start(prompts), lambda: decoder.NO_DRAWS, 8)
            seen = [next(steps).tolist() for _ in range(3)]
            steps.close()
            longer = [*PROMPT, *(step[0] for step in seen), 5]
            on_cuda_and_cpu.append((seen, next(own.logits(own.start([longer], reuse=True)))[-1]))
        (seen, scores), (expected, expected_scores) = on_cuda_and_cpu
        assert seen == expected
        np.testing.assert_allclose(scores, expected_scores, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "most_bytes", "most_error"), [("int8", 0.35, 0.05), ("int4", 0.25, 0.5)])
def test_weights_are_packed_on_request(tmp_path, weights, most_bytes, most_error):
    config = LLAMA | {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2, "num_hidden_layers": 1}
    folder = write_folder(tmp_path, config, llama_weights(config))
    plain, packed = (tw.compile_llm(folder, weights=each, context=8) for each in (None, weights))
    assert packed._model._plan.constants.nbytes < most_bytes * plain._model._plan.constants.nbytes
    assert {state.current.dtype for state in packed._model._plan.states} == {"float16"}
    expected = plain.logits(PROMPT)
    assert np.linalg.norm(packed.logits(PROMPT) - expected) < most_error * np.linalg.norm(expected)
