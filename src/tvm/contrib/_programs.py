"""Running other people's tools."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence

from tvm.error import TVMError


def run(command: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """What it printed. `env` is added to the environment."""
    try:
        done = subprocess.run(
            command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise TVMError(f"can't run {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        raise TVMError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
