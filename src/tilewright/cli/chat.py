"""`tilewright chat`: a conversation on a terminal, or through pipes."""

from __future__ import annotations

import contextlib
import io
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import tilewright as tw
from tilewright.cli.terminal import printable
from tilewright.llm.settings import Sampling


def converse(model: tw.LanguageModel, system: str | None, sampling: Sampling, max_tokens: int | None) -> None:
    """Each line is a message. On a terminal, one that is refused is forgotten and the conversation goes on."""
    if not model._description.vocabulary.template:
        problem = model._description.vocabulary.problem
        raise tw.Error(f"the model has no tokenizer: {problem}" if problem else "the model has no chat template")
    messages = [] if system is None else [{"role": "system", "content": system}]
    is_interactive = sys.stdin.isatty()
    for line in _typed_lines() if is_interactive else _piped_lines():
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _reply(model, asked, sampling, max_tokens)}]
        except tw.Error as error:
            if not is_interactive:
                raise
            print("error:", printable(str(error)), file=sys.stderr)


def _reply(
    model: tw.LanguageModel, messages: Sequence[Mapping[str, str]], sampling: Sampling, max_tokens: int | None
) -> str:
    """Prints it as it comes. After Ctrl-C, it is what had come by then."""
    pieces, is_on_terminal = [], sys.stdout.isatty()
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(model.chat(messages, max_tokens, stream=True, **asdict(sampling))) as stream,
    ):
        for piece in stream:
            pieces.append(piece)
            print(_harmless(piece) if is_on_terminal else piece, end="", flush=True)
    print(flush=True)
    return "".join(pieces)


def _harmless(text: str) -> str:
    """A model's words must not drive the terminal."""
    return "".join(printable(c) if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then names a byte that is no text
    return (line.rstrip("\r\n") for line in sys.stdin)


def _typed_lines() -> Iterator[str]:
    is_on_terminal = sys.stdout.isatty()
    if is_on_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` editing and a history
    print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            print("" if is_on_terminal else "> ", end="", file=sys.stderr, flush=True)
            yield input("> " if is_on_terminal else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
