"""Random classic programs, whose text runs under Tilewright and under TVM alike, and tables of what TVM gave.

A case depends on its seed alone. A table is JSON lines: a header, and then a seed, a case's digest and TVM's results.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np

from classic_cases.expressions import expression_case
from classic_cases.operators import operator_case
from classic_cases.runner import unpack

TABLE = Path(__file__).with_name("tvm_values.jsonl")
VERSION = 1
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-6}
"""For a Relay operator, relative to its largest result. TVM passes attributes through float32 even for float64."""


def make_case(seed):
    """Every third is Relay's."""
    source = random.Random(seed)
    case = expression_case(source) if seed % 3 else operator_case(source, seed // 3)
    digest = hashlib.sha256(json.dumps([case["program"], case["inputs"]]).encode()).hexdigest()[:8]
    return {**case, "seed": seed, "digest": digest}


def batches(cases, operators=12, expressions=100):
    """Cases that one build can hold."""
    for is_relay, size in [(False, expressions), (True, operators)]:
        alike = [case for case in cases if (case["kind"] == "relay") == is_relay]
        yield from (alike[first : first + size] for first in range(0, len(alike), size))


def read_table(path):
    """TVM's results, or the text of its refusal, by seed and digest."""
    header, *rows = map(json.loads, Path(path).read_text().splitlines())
    if header["version"] != VERSION:
        raise ValueError(f"{path} is a table of version {header['version']}, not {VERSION}")
    return {(seed, digest): results for seed, digest, results in rows}


def write_table(path, table):
    rows = [{"version": VERSION, "source": "TVM 0.19, llvm"}, *([*key, table[key]] for key in sorted(table))]
    Path(path).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def difference(case, ours, theirs):
    """What is wrong with our results, or None."""
    types = [[result[:2] for result in results] for results in (ours, theirs)]
    if types[0] != types[1]:
        return f"we give {types[0]}, and TVM {types[1]}"
    for actual, expected in zip(map(unpack, ours), map(unpack, theirs), strict=True):
        wrong = actual != expected
        if expected.dtype.kind == "f":
            largest = float(np.abs(expected[np.abs(expected.astype(float)) < 1e30]).max(initial=1))
            slack = case.get("slack", TOLERANCES[expected.dtype.name] * largest)
            with np.errstate(invalid="ignore"):
                wrong &= ~(np.abs(actual.astype(float) - expected) <= slack) & ~(np.isnan(actual) & np.isnan(expected))
        if wrong.any():
            places = np.flatnonzero(wrong)[:6]
            return (
                f"at {places.tolist()} we give {actual.flat[places].tolist()}, and TVM {expected.flat[places].tolist()}"
            )
    return None
