"""Weights that lie in a file as plain bytes."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.dtype import DType
from tilewright.errors import Error


@dataclass(frozen=True)
class WeightsFile:
    """A file as it was when a model was read from it. Weights are fetched later, and must still be that model's."""

    path: Path
    stamp: tuple[int, ...]

    @staticmethod
    def of(path: Path, status: os.stat_result) -> WeightsFile:
        return WeightsFile(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def require_unchanged(self) -> None:
        if WeightsFile.of(self.path, self.path.stat()) != self:
            raise Error(f"'{self.path}' changed while the model was being compiled")

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        try:
            octets = np.fromfile(self.path, np.uint8, nbytes, offset=offset)
            self.require_unchanged()
        except OSError as error:
            raise Error(f"can't read '{self.path}': {error.strerror or error}") from None
        if len(octets) != nbytes:
            raise Error(f"'{self.path}' is cut short")
        return octets


def data_path(model: Path, location: object, what: str) -> Path:
    """The file that a model names as holding `what`, which must lie in the model's own folder."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise Error(f"{what} is in {location!r}, which is not the name of a file")
    relative = Path(location.replace("\\", "/"))  # as a model from Windows spells it
    if relative.is_absolute() or ".." in relative.parts:
        raise Error(f"{what} is in {location!r}, which is outside the model's folder")
    path = model.parent / relative
    if not os.path.isfile(path):
        raise Error(f"{what} is missing: there is no file '{path}'")
    # A download cache links the model and its data into one store.
    homes, real = (model.parent.resolve(), model.resolve().parent), path.resolve()
    if not any(map(real.is_relative_to, homes)):
        raise Error(f"{what} is in {location!r}, a link that leads outside the model's folder; copy the file there")
    return path


def read_array(file: WeightsFile, dtype: DType, shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
    octets = file.read(offset, math.prod(shape) * dtype.bytes)
    try:
        return octets.view(dtype.numpy).reshape(shape)
    except ValueError:
        raise Error(f"'{file.path}' holds an array of the impossible shape {shape}") from None
