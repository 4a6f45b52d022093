"""What an ONNX or TFLite model holds at some time, found without importing its reader."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from blake3 import blake3

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.frontends.arrays import WeightsFile, data_path
from tilewright.runtime.digests import digest_file

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "Path | bytes | onnx.ModelProto"


def as_source(model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Source:
    return Path(as_path(model)).absolute() if isinstance(model, str | os.PathLike) else model


@dataclass(frozen=True)
class Snapshot:
    """Digests go by content alone: a file may change and keep its size and its time."""

    model: str | None
    """None if it can't be read."""
    data: dict[str, str | None] = field(default_factory=dict)
    """For each location of external data. None where that can't be read, or may not be."""
    files: dict[str, WeightsFile] = field(default_factory=dict)
    """By location, which is "" for the model's own."""

    @staticmethod
    def of(source: Source, locations: Iterable[str] = ()) -> Snapshot:
        if not isinstance(source, Path):
            digest = blake3()
            for part in [source] if isinstance(source, bytes) else _parts(source):
                digest.update(len(part).to_bytes(8, "little")).update(part)
            return Snapshot(digest.hexdigest())
        with contextlib.suppress(OSError):
            content, file = _read(source)
            return Snapshot(content, {}, {"": file}).with_data(source, locations)
        return Snapshot(None)

    def with_data(self, source: Source, locations: Iterable[str]) -> Snapshot:
        if not isinstance(source, Path):
            return self
        data, files = dict(self.data), dict(self.files)
        for location in sorted(set(locations) - data.keys()):
            data[location] = None
            with contextlib.suppress(Error, OSError):
                data[location], files[location] = _read(data_path(source, location, "external data"))
        return replace(self, data=data, files=files)

    def again(self, source: Source) -> Snapshot:
        return Snapshot.of(source, self.data)


def _read(path: Path) -> tuple[str, WeightsFile]:
    if not path.is_file():  # opening a pipe could wait for ever, and reading it would use it up
        raise FileNotFoundError(path)
    with io.FileIO(path) as file:
        status = os.fstat(file.fileno())
        return digest_file(file, status.st_size), WeightsFile.of(path, status)


def _parts(message: onnx.ModelProto | onnx.GraphProto) -> Iterator[bytes]:
    """One tensor at a time: the whole would hold the weights twice, and protobuf can't write more than 2 GiB."""
    for descriptor, value in message.ListFields():
        for item in value if isinstance(value, MutableSequence) else [value]:
            yield descriptor.full_name.encode()
            if descriptor.name == "graph":
                yield from _parts(item)
            elif descriptor.message_type is None:
                yield repr(item).encode()
            else:
                yield item.SerializeToString(deterministic=True)
