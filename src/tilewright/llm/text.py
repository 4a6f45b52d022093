"""Between text and token ids, whole or a token at a time."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence

import tokenizers

from tilewright.errors import Error
from tilewright.llm.gguf_tokenizer import describe_tokenizer
from tilewright.runtime import memory

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character are decoded as."""
_PARSING_BYTES = 16
"""About how much the library uses and frees for each byte of a document."""


class Tokenizer:
    """Parsed at its first use, which a model that is given only ids never comes to."""

    def __init__(self, document: bytes) -> None:
        self._document = document

    @classmethod
    def from_json(cls, document: str | bytes) -> Tokenizer:
        """From the content of a tokenizer.json. Bytes are not copied."""
        return cls(document.encode() if isinstance(document, str) else document)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, object]) -> Tokenizer:
        return cls.from_json(json.dumps(describe_tokenizer(metadata), ensure_ascii=False, separators=(",", ":")))

    def to_json(self) -> str:
        return self._document.decode()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        parsed = self._parsed
        try:
            text.encode()
            return list(parsed.encode(text, add_special_tokens=add_special_tokens).ids)
        except UnicodeEncodeError as error:
            raise Error(f"the text is not valid Unicode: it has {text[error.start]!r} at {error.start}") from None
        except Exception as error:  # the library raises nothing narrower
            raise Error(f"the model's tokenizer can't encode the text: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, such as the one that ends a turn, give no text."""
        return str(self._parsed.decode(list(ids), skip_special_tokens=True))

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Of those texts that are special tokens."""
        added = self._parsed.get_added_tokens_decoder() if texts else {}
        return {number for number, token in added.items() if token.special and token.content in texts}

    @functools.cached_property
    def _parsed(self) -> tokenizers.Tokenizer:
        try:
            parsed = tokenizers.Tokenizer.from_buffer(self._document)
        except Exception as error:
            raise Error(f"the model's tokenizer can't be read: {error}") from None
        # Some files keep these from training, and would have a prompt cut or filled.
        parsed.no_truncation()
        parsed.no_padding()
        memory.return_freed(_PARSING_BYTES * len(self._document))
        return parsed


class TextStream:
    """The text that tokens add to a prompt, up to the first of the `stop` texts.

    It holds back the bytes of an unfinished character, and whatever may turn out to begin a stop text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop, self._stop_ids = tokenizer, stop, tokenizer.special_ids(stop)
        self._before = list(prompt)
        """Tokens that are decoded again with the new ones, since a space may be dropped at the start of a text."""
        self._pending: list[int] = []
        self._taken = 0
        """How many characters of the pending tokens have been passed on."""
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        if self.stopped:
            return ""
        if token in self._stop_ids:
            return self.finish()
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_UNFINISHED)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if text and text == whole:
            self._before, self._pending, self._taken = self._pending, [], 0
        return self._release(new)

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        text = self._release(self._pending_text()[self._taken :]) + self._held
        self.stopped = True
        return text

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode
        before, both = decode(self._before), decode(self._before + self._pending)
        # SentencePiece's decoder gives up on a whole run of byte tokens if its end is no character.
        return both.removeprefix(before) if both.startswith(before) else decode(self._pending)

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        open_ends = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stop))
        safe = next(open_ends, len(text))
        self._held = text[safe:]
        return text[:safe]
