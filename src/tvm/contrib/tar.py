"""Bundling object files without linking them."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, cast

from tilewright.files import atomic_write
from tvm.contrib.utils import TempDirectory
from tvm.error import TVMError


def tar(output: str, files: Iterable[str]) -> None:
    with atomic_write(output) as file, tarfile.open(fileobj=file, mode="w") as bundle:
        for path in files:
            bundle.add(path, os.path.basename(path))


vars(tar)["output_format"] = "tar"


def untar(tar_file: str, directory: str) -> None:
    """Only plain files are unpacked, and none may lie outside the directory."""
    root = Path(directory).resolve()
    try:
        with tarfile.open(tar_file) as bundle:
            places = {member: (root / member.name).resolve() for member in bundle if member.isfile()}
            if outside := [member.name for member, path in places.items() if not path.is_relative_to(root)]:
                raise TVMError(f"can't unpack '{tar_file}': {outside[0]!r} would lie outside '{directory}'")
            for member, path in places.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path, durable=False) as file:
                    shutil.copyfileobj(cast(IO[bytes], bundle.extractfile(member)), file)
    except (OSError, EOFError, tarfile.TarError) as error:
        raise TVMError(f"can't unpack '{tar_file}': {error}") from None


def normalize_file_list_by_unpacking_tars(temp: TempDirectory, file_list: Iterable[str]) -> list[Path]:
    paths = []
    for path in map(Path, file_list):
        if path.suffix == ".tar":
            folder = tempfile.mkdtemp(prefix=path.stem, dir=temp.temp_dir)
            untar(str(path), folder)
            paths += sorted(Path(folder).iterdir())
        else:
            paths.append(path)
    return paths
