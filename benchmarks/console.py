"""What the benchmark commands share: their options and their tables."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import Model
from benchmarks.remote import can_isolate


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_names(parser: argparse.ArgumentParser, flag: str, known: Iterable[str], default: Sequence[str] = ()) -> None:
    """Adds an option that takes names, separated by commas."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
        return names

    parser.add_argument(flag, type=parse, default=list(default), metavar="A,B", help=f"some of: {', '.join(known)}")


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, default=2, help="for every engine (default: 2)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement there")
    return parser


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def print_conditions(models: list[Model], threads: int, precision: str = "float32") -> None:
    network = "loopback only" if can_isolate() else "NOT isolated (tools/loopback-only doesn't work here)"
    print(f"{cpu_name()}, {threads} threads, {precision}. Network: {network}.")
    weights = {model.name: model.facts().weights for model in models}
    if published := [f"{name} ({source})" for name, source in weights.items() if source != "seeded"]:
        print(f"Published weights: {', '.join(published)}.")
    if seeded := [name for name, source in weights.items() if source == "seeded"]:
        print(f"Seeded weights: {', '.join(seeded)}.")


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Prints Markdown, aligned so that it reads as plain text too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print(f"\n{title}\n")
    for first, *rest in (header, rule, *rows):
        cells = [first.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))]
        print(f"| {' | '.join(cells)} |")


def mebibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:.0f}"


def write_json(path: Path | None, document: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(document, indent=2) + "\n")
