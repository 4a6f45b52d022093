"""What the readers of users' files share. docs/robustness.md states the limits."""

from __future__ import annotations

import codecs
import json
from typing import Any

MOST_NESTING = 64
MOST_JSON_BYTES = 256 << 20
MOST_ARRAYS = 1_000_000


def parse_json(
    text: str | bytes | bytearray, most_nesting: int = MOST_NESTING, most_bytes: int = MOST_JSON_BYTES
) -> Any:
    """In any of Unicode's encodings. Raises ValueError, also for nesting that could overflow a later recursion."""
    if len(text) > most_bytes:
        raise ValueError(f"it is longer than the limit of {most_bytes >> 20} MiB")
    too_deep = ValueError(f"it is nested deeper than the limit of {most_nesting} levels")
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        start = text[:256].encode(errors="replace") if isinstance(text, str) else bytes(text[:256])
        raise ValueError(impostor(start) or str(error)) from None
    level = [document] if isinstance(document, list | dict) else []
    for _ in range(most_nesting):
        members = (container.values() if type(container) is dict else container for container in level)
        if not (level := [x for each in members for x in each if type(x) in (list, dict)]):
            return document
    raise too_deep


def impostor(start: bytes) -> str | None:
    """Given a file's first bytes, what it is, if that is one of the things that people get in place of a file."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not start:
        return "it is empty"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with 'git lfs pull'"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "it is a web page; download the file that the page shows"
    return None
