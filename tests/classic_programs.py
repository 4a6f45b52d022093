"""Compares what a program in tests/tvm/programs prints here with what it printed under TVM 0.19."""

import contextlib
import io
import math
import re
import runpy
from itertools import zip_longest
from pathlib import Path

PROGRAMS = Path(__file__).parent / "tvm" / "programs"
_TOKEN = re.compile(r"[A-Za-z_]\w*|-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|\S")


def printed(program):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(program), run_name="__main__")
    return output.getvalue()


def _same(ours, theirs):
    """Words and integers are equal. Floats agree to 1e-4, or in all but the last of three or more decimals."""
    if ours == theirs:
        return True
    if not all(
        token and re.fullmatch(r"-?[\d.]+(e.*)?", token) and not token.lstrip("-").isdigit() for token in (ours, theirs)
    ):
        return False
    decimals = max(len(token.partition(".")[2]) for token in (ours, theirs))
    last_digit = 1.01 * 10.0**-decimals if decimals >= 3 and "e" not in ours + theirs else 0
    return math.isclose(float(ours), float(theirs), rel_tol=1e-4, abs_tol=max(1e-6, last_digit))


def difference(ours, theirs):
    """The first place where they differ, if any. Spaces and line breaks don't count."""
    streams = [
        [(token, line) for line in text.splitlines() for token in _TOKEN.findall(line)] for text in (ours, theirs)
    ]
    for (mine, my_line), (other, other_line) in zip_longest(*streams, fillvalue=("", "(the end)")):
        if not _same(mine, other):
            return f"{mine!r} should be {other!r}\n  here: {my_line}\n  TVM:  {other_line}"
    return None
