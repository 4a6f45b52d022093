"""Tokenizers from GGUF metadata, text a token at a time, and chat templates."""

import json
import random

import pytest
import tokenizers

import tilewright as tw
from tilewright.llm.chat import render
from tilewright.llm.text import TextStream, Tokenizer

HARD_TEXTS = [
    "",
    " ",
    "Hello  world \n\n\t x   \r\n",
    "  I'm 1234567 years, DON'T say 3.14159e-10 or ½ or ١٢٣٤!",
    "नमस्ते 你好，世界 こんにちは Привет e\u0301 \u00a0\u2003x",  # noqa: RUF001
    "👩‍👩‍👧‍👦🏳️‍🌈 \ufffd\ufffd a\ufffd",
    "def f(x):\n        return {'a': x[0]}  # ...\n" + " " * 37 + "end",
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["▁▁", "bc", "ab", "▁a", "▁ab", "▁", "a", "b", "c"]


def named(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def sentencepiece(**changes):
    tokens, kinds = ["<unk>", "<s>", "</s>", "<think>", *BYTES, *PIECES], [2, 3, 3, 4, *[6] * 256, *[1] * len(PIECES)]
    scores = [-float(n) for n in range(len(tokens))]
    return named(model="llama", tokens=tokens, token_type=kinds, scores=scores) | named(**changes)


def byte_level(**changes):
    # "aÃ" is a letter and half of the next one.
    merges = ["1 2", "12 3", "123 4", "Ġ 1", "' T", "a Ã", "Ċ Ċ", "! ĊĊ"]
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(x.replace(" ", "") for x in merges), "xyz"]
    fields = named(tokens=[*tokens, "<s>"], token_type=[1] * len(tokens) + [3], bos_token_id=len(tokens))
    return named(model="gpt2", pre="gpt-2", merges=merges) | fields | named(**changes)


def spelled(metadata, text):
    return " ".join(metadata["tokenizer.ggml.tokens"][n] for n in Tokenizer.from_gguf(metadata).encode(text))


@pytest.fixture(params=[byte_level, sentencepiece])
def tokenizer(request):
    return Tokenizer.from_json(Tokenizer.from_gguf(request.param()).to_json())


def streamed(tokenizer, ids, prompt=(), stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ġ1 ' T ! Ċ Ċ x y z"),
        ("smollm", "1 2 3 4 Ġ 1 ' T ! Ċ Ċ x y z"),
        ("qwen2", "1 2 3 4 Ġ 1 'T !ĊĊ x y z"),
        ("llama-bpe", "<s> 123 4 Ġ 1 'T !ĊĊ xyz"),
        ("tekken", "<s> 1 2 3 4 Ġ 1 'T !ĊĊ xyz"),
        ("gpt-4o", "123 4 Ġ 1 'T !ĊĊ x y z"),
    ],
)
def test_each_kind_of_byte_level_bpe_has_its_own_words(pre, expected):
    assert spelled(byte_level(pre=pre), "1234 1'T!\n\nxyz") == expected


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    assert spelled(sentencepiece(), "abc ab é</s>a<think>") == "<s> ▁a bc ▁ab ▁ <0xC3> <0xA9> </s> ▁a <think>"
    assert spelled(sentencepiece(add_space_prefix=False, add_bos_token=False, add_eos_token=True), "ab") == "ab </s>"
    assert spelled(sentencepiece() | {"general.architecture": "phi3"}, "</s>\n a") == "<s> </s> ▁a"
    assert Tokenizer.from_gguf(sentencepiece()).decode([1, 3, 2]) == "<think>"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "no vocabulary"),
        (byte_level(model="rwkv"), "model is 'rwkv'"),
        (byte_level(pre="kimi-k2"), "pre is 'kimi-k2'"),
        (byte_level(pre=None), "pre is None"),
        (byte_level(merges=["q r"]), "joins 'q' and 'r'"),
        (byte_level(tokens=[1]), "tokens is missing, or"),
        (byte_level(tokens=["a", "a"]), "'a' twice"),
        (sentencepiece(scores=[0.0]), "scores has 1 entries"),
        (sentencepiece(bos_token_id=999), "bos_token_id is 999"),
    ],
)
def test_what_is_unknown_or_damaged_is_named(metadata, message):
    with pytest.raises(tw.Error, match=message):
        Tokenizer.from_gguf(metadata)


def test_bad_text_and_bad_json(tokenizer):
    with pytest.raises(tw.Error, match="not valid Unicode"):
        tokenizer.encode("a\ud800")
    with pytest.raises(tw.Error, match="tokenizer can't be read"):
        Tokenizer.from_json("{}").encode("a")


def test_a_file_cannot_have_prompts_cut(tokenizer):
    cutting = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    cutting.enable_truncation(3), cutting.enable_padding(length=50)
    assert Tokenizer.from_json(cutting.to_str()).encode("a b c d e") == tokenizer.encode("a b c d e")


def test_pieces_add_up_to_the_text_and_split_no_character(tokenizer):
    for text in [*HARD_TEXTS, "aéaé ab  a"]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert "".join(streamed(tokenizer, ids)) == text
    assert [piece for piece in streamed(tokenizer, tokenizer.encode("aé你🌈")) if piece] == list("aé你🌈")


def test_a_continuation_keeps_its_first_space(tokenizer):
    for prompt in ("ab", "你", "ab<s>"):
        ids = tokenizer.encode(prompt)
        new = tokenizer.encode("c ab")[len(tokenizer.encode("c")) :]
        assert "".join(streamed(tokenizer, new, ids)) == " ab"


def test_an_unfinished_character_comes_last_and_spoils_no_other(tokenizer):
    *pieces, rest = streamed(tokenizer, tokenizer.encode("你好")[:-1])
    assert "".join(pieces) == "你" and set(rest) == {"\ufffd"}


def test_the_text_ends_before_the_first_stop(tokenizer):
    chance = random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(chance.choices("abcé ", k=k)) for k in (20, 3, 3))
        end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        assert "".join(streamed(tokenizer, tokenizer.encode(text), stop=stops)) == text[:end]


def test_only_what_may_begin_a_stop_is_held_back():
    tokenizer = Tokenizer.from_gguf(byte_level())
    assert streamed(tokenizer, tokenizer.encode("babbab"), stop=["abc"]) == ["b", "", "", "abb", "", "", "ab"]
    assert "".join(streamed(tokenizer, tokenizer.encode("ba<s>b"), stop=["abc", "<s>"])) == "ba"


MESSAGES = [{"role": "system", "content": "<é> & {{ 1 }}"}, {"role": "user", "content": " Hi\n"}]
TEMPLATE = """{{ bos_token }}{{ unk_token }}
{% for message in messages %}
    {% if loop.index > 5 or tools is not none %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}{{ strftime_now("%%") }}{% endif %}
"""


def test_a_template_has_what_transformers_gives_it():
    lines = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]
    assert render(TEMPLATE, MESSAGES, {"bos_token": "<s>"}) == "\n".join(["<s>", *lines, "%"])


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ raise_exception('no system role') }}", MESSAGES, "refuses these messages: no system role"),
        ("\n{% if %}", MESSAGES, "not valid, at line 2"),
        ("{{ 1 / 0 }}", MESSAGES, "failed: division by zero"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", MESSAGES, "unsafe"),
        ("{{ messages.pop() }}", MESSAGES, "unsafe"),
        ("{% include 'config.json' %}", MESSAGES, "no loader"),
        ("", "Hello", "must be a list"),
        ("", [], "must be a list"),
        ("", ["Hello"], "message 0 must be like"),
        ("", [{"role": "user"}], "message 0 needs a text as its 'content'"),
    ],
)
def test_bad_templates_and_messages(template, messages, message):
    with pytest.raises(tw.Error, match=message):
        render(template, messages, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_published_tokenizers_agree_with_transformers(name, pre):
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    try:
        with open(hub.hf_hub_download(name, "tokenizer.json"), encoding="utf-8") as file:
            document = file.read()
        # The class that AutoTokenizer picks for SmolLM2 drops the splitting of digits that its file asks for.
        reference = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    described = json.loads(document)
    ids, special = described["model"]["vocab"], {token["id"] for token in described["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    kinds = [3 if number in special else 1 for number in range(len(ids))]
    metadata = named(model="gpt2", pre=pre, tokens=sorted(ids, key=ids.get), token_type=kinds, merges=merges)
    for ours in (Tokenizer.from_json(document), Tokenizer.from_gguf(metadata)):
        for text in [*HARD_TEXTS, "a <|im_end|> b<|endoftext|>\n"]:
            expected = reference.encode(text)
            assert ours.encode(text) == expected
            assert "".join(streamed(ours, expected)) == reference.decode(expected, skip_special_tokens=True)
    for template in filter(None, [TEMPLATE, reference.chat_template]):
        for messages in (MESSAGES, MESSAGES[1:]):
            options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
            expected = reference.apply_chat_template(messages, **options)
            assert render(template, messages, reference.special_tokens_map) == expected
