"""Bundling object files without linking them."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterable

from tilewright.files import atomic_write


def tar(output: str, files: Iterable[str]) -> None:
    with atomic_write(output) as file, tarfile.open(fileobj=file, mode="w") as bundle:
        for path in files:
            bundle.add(path, os.path.basename(path))


vars(tar)["output_format"] = "tar"
