"""Reports go to standard output as plain text or JSON, and progress to standard error."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

Progress = Callable[[str, int, int], None]
Facts: TypeAlias = dict[str, Any]
Lines: TypeAlias = list[tuple[str, str]]


def printable(text: str) -> str:
    """Escapes control characters, which a name in a model could use to drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def brief_target(target: str, threads: int | None = None) -> str:
    """Without a CPU's long list of features, which the JSON has."""
    from tilewright.runtime.cpu import host

    text = re.sub(r" -mattr=\S+", "", target).replace(f" -mtriple={host.triple()}", "")
    return text if threads is None else f"{text}, {threads} {'thread' if threads == 1 else 'threads'}"


def report(lines: Sequence[tuple[str, str]], document: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(document, indent=2))
        return
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:{width}}  {printable(text)}")


@contextmanager
def progress_bar(first_stage: str) -> Iterator[Progress]:
    """Yields a function of (stage, done, total). The bar shows only on a terminal, and leaves nothing behind."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return

    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(first_stage), total=None)

        def advance(stage: str, done: int, total: int) -> None:
            bar.reset(task, description=printable(stage), completed=done, total=max(total, 1))

        yield advance
