"""Restates the tokenizer of a GGUF file in the form of a tokenizer.json."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tilewright.errors import Error

_Json: TypeAlias = dict[str, object]
_Item = TypeVar("_Item")
_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class _Words:
    """What a file only names: how byte-level BPE cuts a text into words, by one pattern after another."""

    patterns: tuple[str, ...]
    prefers_whole: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_start: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _THREE_DIGITS, _SIGNS = r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|{_BLANKS}" for number in (_THREE_DIGITS, _DIGIT)
)
_GPT4O = rf"(?:{_CASED})(?i:{_CONTRACTION})?|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_TEKKEN = rf"{_CASED}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_WORDS = {
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Words((_LLAMA3,))),
    **dict.fromkeys(["deepseek-r1-qwen", "qwen2"], _Words((_QWEN2,))),
    **dict.fromkeys(["llama-bpe", "llama-v3", "llama3"], _Words((_LLAMA3,), prefers_whole=True, adds_start=True)),
    **dict.fromkeys(["refact", "smollm", "starcoder"], _Words((_DIGIT, _GPT2))),
    "gpt-2": _Words((_GPT2,)),
    "gpt-4o": _Words((_GPT4O,)),
    "tekken": _Words((_TEKKEN,), prefers_whole=True, adds_start=True),
}


def describe_tokenizer(metadata: Mapping[str, object]) -> _Json:
    model = metadata.get(f"{_PREFIX}model")
    if model in (None, "none", "no_vocab"):
        raise Error("its file has no vocabulary")
    if model not in ("gpt2", "llama"):
        raise Error(f"{_PREFIX}model is {model!r}; the choices are 'gpt2' (byte-level BPE) and 'llama' (SentencePiece)")
    vocabulary = _Vocabulary(metadata)
    return _byte_level(vocabulary) if model == "gpt2" else _sentencepiece(vocabulary)


class _Vocabulary:
    def __init__(self, metadata: Mapping[str, object]) -> None:
        self.metadata = metadata
        self.tokens = self.array("tokens", str)
        self.ids = {token: number for number, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            repeated = next(token for number, token in enumerate(self.tokens) if self.ids[token] != number)
            raise Error(f"{_PREFIX}tokens has {repeated!r} twice")
        self.kinds = self.for_each_token("token_type", int, _Kind.NORMAL)

    def get(self, name: str, default: object = None) -> object:
        return self.metadata.get(_PREFIX + name, default)

    def array(self, name: str, kind: type[_Item]) -> list[_Item]:
        items = self.get(name)
        if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
            raise Error(f"{_PREFIX}{name} is missing, or is not a list of {kind.__name__}")
        return items

    def for_each_token(self, name: str, kind: type[_Item], default: _Item) -> list[_Item]:
        items = [default] * len(self.tokens) if self.get(name) is None else self.array(name, kind)
        if len(items) != len(self.tokens):
            raise Error(f"{_PREFIX}{name} has {len(items)} entries for {len(self.tokens)} tokens")
        return items

    def added_tokens(self, swallow_spaces: bool = False) -> list[_Json]:
        """Those that are found in a text before anything else is done to it."""
        plain = {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {
                "id": number,
                "content": token,
                "special": kind != _Kind.USER_DEFINED,
                "rstrip": swallow_spaces and token not in ("<unk>", "<s>", "<|endoftext|>"),
                **plain,
            }
            for number, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True))
            if token and kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]

    def framing(self, adds_start: bool, default_ids: Mapping[str, int]) -> _Json:
        """Puts the start and end tokens around a prompt, if the file wants them."""
        special: dict[str, _Json] = {}

        def marker(role: str, is_usual: bool) -> list[_Json]:
            if not self.get(f"add_{role}_token", is_usual):
                return []
            number = self.get(f"{role}_token_id", default_ids.get(role))
            if not isinstance(number, int) or not 0 <= number < len(self.tokens):
                raise Error(f"{_PREFIX}{role}_token_id is {number!r}, which is not in the vocabulary")
            special[role] = {"id": role, "ids": [number], "tokens": [self.tokens[number]]}
            return [{"SpecialToken": {"id": role, "type_id": 0}}]

        single = [*marker("bos", adds_start), {"Sequence": {"id": "A", "type_id": 0}}, *marker("eos", False)]
        pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def _byte_level(vocabulary: _Vocabulary) -> _Json:
    name = vocabulary.get("pre")
    if not isinstance(name, str) or name not in _WORDS:
        raise Error(f"{_PREFIX}pre is {name!r}; the choices are {', '.join(sorted(_WORDS))}")
    words, ids = _WORDS[name], vocabulary.ids
    merges = [merge.partition(" ")[::2] for merge in vocabulary.array("merges", str)]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise Error(f"{_PREFIX}merges joins {left!r} and {right!r}, but the vocabulary lacks one of the three")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in words.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "added_tokens": vocabulary.added_tokens(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": words.prefers_whole},
        "post_processor": vocabulary.framing(words.adds_start, {}),
        "decoder": as_bytes,
    }


def _sentencepiece(vocabulary: _Vocabulary) -> _Json:
    normalizers: list[_Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[_Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.get("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    kinds = vocabulary.kinds
    unknown = vocabulary.tokens[kinds.index(_Kind.UNKNOWN)] if _Kind.UNKNOWN in kinds else None
    model = {"vocab": vocabulary.ids, "merges": _merges_by_score(vocabulary), "unk_token": unknown}
    # Phi-3 was trained so, though its files don't say it.
    swallow_spaces = vocabulary.metadata.get("general.architecture") == "phi3"
    return {
        "added_tokens": vocabulary.added_tokens(swallow_spaces),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True, **model},
        "post_processor": vocabulary.framing(True, {"bos": 1, "eos": 2}),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the best score, and of equals the leftmost.

    Equal scores are those of runs of spaces. There, the leftmost pair is the one whose left part has grown longest.
    """
    ids, scores = vocabulary.ids, vocabulary.for_each_token("scores", float, 0.0)
    found = [
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(vocabulary.tokens, scores, strict=True)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(found)]
