"""The data that a model is quantised on. It is read and digested without importing the compiler."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.array import Array

MOST_FEEDS = 1 << 16
MOST_BYTES = 4 << 30
Feed: TypeAlias = Mapping[str, object]


@dataclass(frozen=True)
class Calibration:
    """Two are equal if their data are."""

    digest: str
    feeds: tuple[Feed, ...] = field(compare=False, repr=False)

    @staticmethod
    def read(feeds: object) -> Calibration:
        """Goes through `feeds` once, and copies them, since a generator may fill one buffer again and again."""
        if isinstance(feeds, Mapping | str | bytes | os.PathLike) or not isinstance(feeds, Iterable):
            raise Error(
                "calibration must be an iterable of dictionaries from input names to arrays, such as a list of them, "
                f"not a {type(feeds).__name__}"
            )
        digest, copies, nbytes = hashlib.sha256(), list[Feed](), 0
        for number, feed in enumerate(feeds):
            if not isinstance(feed, Mapping) or not all(isinstance(name, str) for name in feed):
                raise Error(
                    f"calibration feed {number} must be a dictionary from input names to arrays, "
                    f"not a {type(feed).__name__}{' with other keys' if isinstance(feed, Mapping) else ''}"
                )
            copy: dict[str, object] = {}
            for name in sorted(feed):
                array = _copied(feed[name], f"input {name!r} of calibration feed {number}")
                # Python's numbers have no width: they take the input's type, as they do in a run.
                is_plain = isinstance(feed[name], list | tuple | int | float)
                copy[name] = array.tolist() if is_plain else array
                digest.update(json.dumps([number, name, is_plain, str(array.dtype), array.shape]).encode())
                digest.update(array.reshape(-1).view(np.uint8).data)
                nbytes += array.nbytes
            copies.append(copy)
            if len(copies) > MOST_FEEDS or nbytes > MOST_BYTES:
                raise Error(
                    f"calibration takes at most {MOST_FEEDS:,} feeds and {MOST_BYTES >> 30} GiB; "
                    "a few hundred samples are enough"
                )
        if not copies:
            raise Error("the calibration data is empty; if it is a generator, it may have been used up already")
        return Calibration(digest.hexdigest(), tuple(copies))


def _copied(value: object, what: str) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            if hasattr(value, "resolve_neg") and hasattr(value, "detach"):  # PyTorch's
                value = value.detach().resolve_neg().contiguous()
            value = Array.from_dlpack(value).numpy()
        array = np.array(value, order="C")
    except (Error, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} can't be read as an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise Error(f"{what} must be an array of numbers, not a {type(value).__name__} of anything else")
    return array
