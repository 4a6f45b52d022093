"""Applies a model's chat template as `transformers` does. It is a stranger's text, so it runs in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tilewright.errors import Error


def render(template: str, messages: Sequence[Mapping[str, object]], special_tokens: Mapping[str, str]) -> str:
    """The prompt that asks for the assistant's next message. `special_tokens` go by names such as `bos_token`."""
    variables = {"messages": _checked(messages), "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _parsed(template).render({**special_tokens, **variables})
    except Error:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise Error(f"the model's chat template is not valid, at line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise Error(f"the model's chat template failed: {str(error) or type(error).__name__}") from None


def _checked(messages: object) -> list[dict[str, object]]:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f"messages must be a list of one or more, each like {example}, not {messages!r:.80}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise Error(f"message {number} must be like {example}, not {message!r:.80}")
        for name in ("role",) if message.get("tool_calls") else ("role", "content"):
            if not isinstance(message.get(name), str):
                raise Error(f"message {number} needs a text as its {name!r}, not {message.get(name)!r:.80}")
    return [dict(message) for message in messages]


@functools.lru_cache(maxsize=8)
def _parsed(template: str) -> jinja2.Template:
    extensions = [jinja2.ext.LoopControlExtension, _Generation]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _as_json
    return sandbox.from_string(template, {"raise_exception": _refuse, "strftime_now": _now})


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _as_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: object) -> NoReturn:
    raise Error(f"the model's chat template refuses these messages: {message}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
