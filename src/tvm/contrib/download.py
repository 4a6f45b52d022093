"""Fetching the models and images that tutorials use."""

from __future__ import annotations

import http.client
import os
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tilewright.files import atomic_write
from tvm.error import TVMError


def download(
    url: str, path: str, overwrite: bool = False, size_compare: bool = False, retries: int = 3, *, verbose: int = 0
) -> None:
    """A file that is there already is kept. One that arrives in part is not written."""
    if os.path.isfile(path) and not (overwrite or size_compare):
        return
    if verbose:
        print(f"Downloading {url} to {path}")
    for attempts_left in reversed(range(max(retries, 1))):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            break
        except (OSError, ValueError, http.client.HTTPException) as error:
            if not attempts_left:
                raise TVMError(f"can't download {url}: {error}") from None
    with atomic_write(path) as file:
        file.write(content)


def download_testdata(
    url: str, relpath: str, module: str | Sequence[str] | None = None, overwrite: bool = False
) -> str:
    """The path of a copy under TEST_DATA_ROOT_PATH, or under ~/.tvm_test_data."""
    root = os.environ.get("TEST_DATA_ROOT_PATH") or Path.home() / ".tvm_test_data"
    path = os.path.join(root, *([module] if isinstance(module, str) else module or ()), relpath)
    download(url, path, overwrite)
    return path
