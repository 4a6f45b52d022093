"""A compiled language model, as users hold it."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.llm.decoder import NO_DRAWS, Decoder
from tilewright.llm.description import Description
from tilewright.llm.prompts import Continuation, Ids, Stop, as_batch, as_ids, as_stops, is_whole
from tilewright.llm.settings import Sampling
from tilewright.llm.text import TextStream, Tokenizer
from tilewright.model import Model

Prompt: TypeAlias = str | Ids | Sequence[str | Ids]
_Piece: TypeAlias = str | int | None


@dataclass(frozen=True)
class _Request:
    sequences: Sequence[Continuation]
    is_batch: bool
    sampling: Sampling
    max_tokens: int | None
    reuses_cache: bool


class LanguageModel:
    """Made by `compile_llm` and `load`. Calls that overlap, as from several threads, each get a cache of their own."""

    def __init__(self, model: Model) -> None:
        self._model, self._description = model, Description.decode(model._plan.metadata)
        self._idle: deque[Decoder] = deque(maxlen=1)

    @property
    def architecture(self) -> str:
        return self._description.architecture

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its continuation together."""
        return self._description.context

    @property
    def vocabulary_size(self) -> int:
        return self._description.vocabulary_size

    @property
    def target(self) -> str:
        return self._model.target

    @property
    def threads(self) -> int:
        return self._model.threads

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        vocabulary = self._description.vocabulary
        if not vocabulary.tokenizer:
            raise Error(f"the model takes only token ids, since it has no tokenizer: {vocabulary.problem}")
        return Tokenizer.from_json(vocabulary.tokenizer)

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with any that the tokenizer puts at its start."""
        if not isinstance(text, str):
            raise Error(f"expected a text, not {type(text).__name__}")
        return self._tokenizer.encode(text)

    def decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(as_ids(ids, self.vocabulary_size))

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        stop_at_end: bool = True,
    ) -> Any:
        """The new text for a text, or the new ids for a list of ids. A list of prompts runs as a batch.

        At a `temperature` of 0, each token is the likeliest. `stop` has texts or ids that end a continuation, as do the
        model's end tokens if it is to `stop_at_end`.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        return self._whole(self._request(prompt, sampling, max_tokens, stop, stop_at_end))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        stop_at_end: bool = True,
    ) -> Iterator[Any]:
        """Yields what `generate` gives, as pieces of text or single ids. For a batch, it yields a list at each step."""
        sampling = Sampling(temperature, top_k, top_p, seed)
        return self._pieces(self._request(prompt, sampling, max_tokens, stop, stop_at_end))

    def chat(
        self,
        messages: Sequence[Mapping[str, str]],
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        stop_at_end: bool = True,
        stream: bool = False,
    ) -> Any:
        """The reply to messages such as {"role": "user", "content": "Hello"}; with `stream`, an iterator of its pieces.

        Tokens with which the previous call also began are not computed again.
        """
        from tilewright.llm.chat import render

        tokenizer, vocabulary = self._tokenizer, self._description.vocabulary
        if not vocabulary.template:
            raise Error("the model has no chat template; give it a prompt with generate or stream")
        ids = tokenizer.encode(render(vocabulary.template, messages, vocabulary.special_tokens), False)
        request = self._request(ids, Sampling(temperature, top_k, top_p, seed), max_tokens, stop, stop_at_end, True)
        return self._pieces(request) if stream else self._whole(request)

    def logits(self, ids: Ids) -> np.ndarray:
        """Those of the token after each, as float32 of the shape (len(ids), vocabulary_size)."""
        prompt = as_ids(ids, self.vocabulary_size)
        if len(prompt) > self.context:
            raise self._beyond_context(f"{len(prompt)} tokens are")
        result, done = np.empty((len(prompt), self.vocabulary_size), "float32"), 0
        with self._borrowed() as decoder:
            for rows in decoder.logits(decoder.start([prompt])):
                result[done : done + len(rows)] = rows
                done += len(rows)
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the tokenizer and the chat template, that `load` reads."""
        if as_path(path).lower().endswith(".so"):
            raise Error("a language model can't be saved as a library for C; give it a name that ends in .tw")
        self._model.save(path)

    def __reduce__(self) -> tuple[type[LanguageModel], tuple[Model]]:
        return LanguageModel, (self._model,)

    def __repr__(self) -> str:
        sizes = f"{self._model._plan.constants.nbytes / 2**20:,.0f} MiB, context {self.context}"
        return f"<tilewright.LanguageModel {self.architecture}, {sizes}>"

    def _request(
        self,
        prompt: object,
        sampling: Sampling,
        max_tokens: int | None,
        stop: Stop,
        stop_at_end: bool,
        is_chat: bool = False,
    ) -> _Request:
        if max_tokens is not None and (not is_whole(max_tokens) or max_tokens < 0):
            raise Error(f"max_tokens must be a whole number that is not negative, not {max_tokens!r}")
        max_tokens = None if max_tokens is None else int(max_tokens)  # sums of NumPy's integers may wrap around
        (prompts, is_batch), (texts, ends) = as_batch(prompt), as_stops(stop, self.vocabulary_size)
        if stop_at_end:
            ends += self._end_tokens(is_chat)
        sequences = []
        for each in prompts:
            ids = as_ids(self.encode(each) if isinstance(each, str) else each, self.vocabulary_size)
            self._require_room(ids, max_tokens)
            is_text = is_chat or isinstance(each, str)
            if texts and not is_text:
                raise Error(f"a prompt of ids can stop only at ids, not at the text {texts[0]!r}")
            sequences.append(Continuation(ids, ends, TextStream(self._tokenizer, ids, texts) if is_text else None))
        return _Request(sequences, is_batch, sampling, max_tokens, reuses_cache=is_chat)

    def _end_tokens(self, is_chat: bool) -> list[int]:
        """A template may end each turn with the tokenizer's end token, though the model's settings name another."""
        vocabulary = self._description.vocabulary
        of_turns = self._tokenizer.special_ids([vocabulary.special_tokens.get("eos_token", "")]) if is_chat else ()
        return [*vocabulary.end_tokens, *of_turns]

    def _require_room(self, prompt: Sequence[int], max_tokens: int | None) -> None:
        if not prompt:
            raise Error("the prompt is empty; it needs at least one token")
        new = 1 if max_tokens is None else max_tokens
        if len(prompt) + new > self.context:
            raise self._beyond_context(f"the prompt's {len(prompt)} tokens and {new} more are")

    def _beyond_context(self, subject: str) -> Error:
        return Error(f"{subject} beyond the context of {self.context}, which compile_llm(context=...) sets")

    def _whole(self, request: _Request) -> object:
        steps, results = list(self._steps(request)), list[object]()
        for n, sequence in enumerate(request.sequences):
            pieces = [step[n] for step in steps if step[n] is not None]
            results.append("".join(map(str, pieces)) if sequence.is_text else pieces)
        return results if request.is_batch else results[0]

    def _pieces(self, request: _Request) -> Iterator[object]:
        for step in self._steps(request):
            if request.is_batch:
                yield step
            elif step[0] != "":
                yield step[0]

    def _steps(self, request: _Request) -> Iterator[list[_Piece]]:
        """What each token adds to each sequence."""
        sequences, draw = request.sequences, self._drawer(request)
        prompts = [sequence.prompt for sequence in sequences]
        count = self.context - max(map(len, prompts)) if request.max_tokens is None else request.max_tokens
        with self._borrowed() as decoder:
            ids = decoder.start(prompts, request.reuses_cache)
            with contextlib.closing(decoder.continuation(ids, draw, count)) as steps:
                for step, tokens in enumerate(steps):
                    yield [each.push(t, step == count - 1) for each, t in zip(sequences, tokens.tolist(), strict=True)]
                    if all(sequence.has_stopped for sequence in sequences):
                        return
        if request.max_tokens is None:
            filler = "its batch" if request.is_batch else "it"
            message = f"the continuation is unfinished: {filler} has filled the context of {self.context}"
            warnings.warn(message, stacklevel=4)

    def _drawer(self, request: _Request) -> Callable[[], np.ndarray]:
        """Gives the `draws` of each step. A sequence's random numbers don't depend on how many others there are."""
        sampling, size = request.sampling, self.vocabulary_size
        if sampling.temperature == 0:
            return lambda: NO_DRAWS
        seeds = np.random.SeedSequence(sampling.seed).spawn(len(request.sequences))
        sources = list(map(np.random.default_rng, seeds))
        settings = sampling.temperature, min(sampling.top_k or size, size), sampling.top_p or 1.0
        return lambda: np.array([(*settings, source.random(dtype="float32")) for source in sources], "float32")

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Decoder]:
        """A decoder that was interrupted is dropped, since nobody knows how far it got."""
        try:
            decoder = self._idle.pop()
        except IndexError:
            decoder = Decoder(self._model._executor)
        try:
            yield decoder
        except GeneratorExit:  # a stream was left early, which is between two runs
            self._idle.append(decoder)
            raise
        self._idle.append(decoder)
