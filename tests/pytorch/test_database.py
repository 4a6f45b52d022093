"""A seeded share of PyTorch's operator database. It runs apart, since importing it changes PyTorch's settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "check-operators"


@pytest.mark.parametrize(
    ("options", "fewest_right"),
    [
        ("--share 10 --most 1", 30),
        ("--share 80 --most 2 --seed 1 --dtypes float32 --sizes fixed --special", 60),
        ("--share 12 --most 1 --seed 2 --dtypes float16 --ways exported compiled", 12),
    ],
    ids=["types", "special", "ways"],
)
@pytest.mark.slow
def test_operators_give_what_eager_does(options, fewest_right, tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("expecttest")
    log = tmp_path / "log.jsonl"
    done = subprocess.run([sys.executable, TOOL, *options.split(), "--log", log], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # Refusing everything is no way to pass.
    assert sum(json.loads(line)["counts"].get("right", 0) for line in log.read_text().splitlines()) >= fewest_right
