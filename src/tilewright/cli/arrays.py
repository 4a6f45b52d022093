"""A model's inputs and outputs as .npy and .npz files."""

from __future__ import annotations

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.calibration import MOST_FEEDS
from tilewright.cli.shapes import format_shape
from tilewright.dtype import as_dtype
from tilewright.files import atomic_write
from tilewright.parsing import impostor
from tilewright.tuning.samples import made_up

Arrays = dict[str, np.ndarray]
GivenArrays = list[tuple[str | None, np.ndarray]]  # None where the user gave no name.


def read_file(path: str) -> np.ndarray | Arrays:
    try:
        with open(path, "rb") as file:
            if mistake := impostor(file.peek(256)):
                raise tw.Error(f"can't read {path}: {mistake}.")
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return contents
            arrays = dict(contents)
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
    except OSError as error:
        raise tw.Error(f"can't read {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise tw.Error(f"can't read {path}: its array doesn't fit in memory.") from None
    except (ValueError, EOFError, NotImplementedError, tokenize.TokenError, zipfile.BadZipFile, zlib.error):
        pass
    raise tw.Error(f"can't read {path}: expected a complete .npy or .npz file of numbers.")


def read_inputs(arguments: Sequence[str]) -> GivenArrays:
    given: GivenArrays = []
    for argument in arguments:
        is_named = "=" in argument and not os.path.exists(argument)
        name, path = argument.split("=", 1) if is_named else (None, argument)
        contents = read_file(path)
        if isinstance(contents, np.ndarray):
            given.append((name, contents))
        elif is_named:
            raise tw.Error(f"{path} names its own arrays: pass it without '{name}='.")
        else:
            given.extend(contents.items())
    return given


def name_inputs(given: GivenArrays, specs: Sequence[tw.TensorSpec]) -> Arrays:
    """Arrays without a name take the remaining inputs, in order."""
    _require_arrays("input", [spec for spec in specs if spec.sequence])
    named = {name for name, _ in given}
    remaining = [spec.name for spec in specs if spec.name not in named]
    inputs: Arrays = {}
    for name, array in given:
        if name is None:
            if not remaining:
                raise tw.Error(f"too many inputs: the model takes {[spec.name for spec in specs]}.")
            name = remaining.pop(0)
        if name in inputs:
            raise tw.Error(f"input {name!r} is given twice.")
        inputs[name] = array
    for spec in specs:
        if spec.name in inputs and inputs[spec.name].dtype == _in_files(dtype := as_dtype(spec.dtype).numpy):
            inputs[spec.name] = inputs[spec.name].view(dtype)
    return inputs


def read_calibration(path: Path, specs: Sequence[tuple[str, str, Sequence[int | None]]]) -> list[Arrays]:
    """Feeds for inputs of these names, types and shapes, in which None is an open size.

    An array with one more axis than its input holds a feed at each index. Any other is cut into batches.
    """
    contents = read_file(str(path))
    if isinstance(contents, np.ndarray):
        if len(specs) != 1:
            raise tw.Error(f"{path} holds one array, but the model has {len(specs)} inputs: name a .npz file.")
        contents = {specs[0][0]: contents}
    if contents.keys() != {name for name, _, _ in specs}:
        raise tw.Error(f"{path} holds {list(contents)}, but the model's inputs are {[name for name, _, _ in specs]}.")
    parts = {}
    for name, dtype, shape in specs:
        array, wanted = contents[name], as_dtype(dtype).numpy
        array = array.view(wanted) if array.dtype == _in_files(wanted) else array
        batch = (shape[0] or 1) if shape else 1
        if shape and array.ndim == len(shape) and len(array) % batch == 0:
            array = array.reshape(len(array) // batch, batch, *array.shape[1:])
        if array.ndim != len(shape) + 1:
            raise tw.Error(
                f"{name!r} in {path} has the shape {format_shape(array.shape)}, which is neither whole batches nor a "
                f"stack of inputs of shape {format_shape(['?' if size is None else size for size in shape])}."
            )
        parts[name] = array
    counts = {name: len(array) for name, array in parts.items()}
    if len(set(counts.values())) > 1:
        raise tw.Error(f"the arrays in {path} must hold equally many feeds, but hold {counts}.")
    if max(counts.values(), default=0) > MOST_FEEDS:
        raise tw.Error(f"{path} holds more than {MOST_FEEDS:,} feeds; a few hundred are enough.")
    return [{name: array[n, ...] for name, array in parts.items()} for n in range(max(counts.values(), default=0))]


def name_outputs(values: Sequence[Any], specs: Sequence[tw.TensorSpec]) -> Arrays:
    _require_arrays("output", [spec for spec, y in zip(specs, values, strict=True) if not isinstance(y, np.ndarray)])
    return {spec.name: y for spec, y in zip(specs, values, strict=True)}


def _require_arrays(role: str, others: Sequence[tw.TensorSpec]) -> None:
    if others:
        what = "is a sequence" if others[0].sequence else "holds nothing"
        raise tw.Error(f"{role} {others[0].name!r} {what}, but the command handles only arrays. Run it from Python.")


def _in_files(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's files have no names for the types of ml_dtypes, so they hold those as raw bytes."""
    return dtype if issubclass(dtype.type, np.number | np.bool_) else np.dtype(f"V{dtype.itemsize}")


def make_up_missing(specs: Sequence[tw.TensorSpec], given: Arrays, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """A size that one input's array or shape fixes is fixed in every input that has a size of that name."""
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    sizes = {size: n for spec in specs for size, n in zip(spec.shape, known.get(spec.name, ()), strict=False)}
    wanted = {
        spec: known.get(spec.name, [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape])
        for spec in specs
        if spec.name not in given
    }
    _require_fixed({spec.name: shape for spec, shape in wanted.items()})
    return {spec.name: _make_up(spec, list(map(int, shape))) for spec, shape in wanted.items()}


def _require_fixed(shapes: Mapping[str, Sequence[int | str]]) -> None:
    problems, options, covered = [], [], set[str]()
    for name, shape in shapes.items():
        symbols = {size for size in shape if isinstance(size, str)}
        if symbols:
            problems.append(f"input {name!r} has the symbolic shape {format_shape(shape)}")
        if not symbols <= covered:
            options.append(f"--shape {name}=" + "x".join("1" if size in symbols else str(size) for size in shape))
            covered |= symbols
    if problems:
        raise tw.Error(f"{'; '.join(problems)}. Give files, or sizes as in {' '.join(options)}.")


def _make_up(spec: tw.TensorSpec, shape: Sequence[int]) -> np.ndarray:
    try:
        return made_up(tuple(shape), as_dtype(spec.dtype), seed=0, scale=2)
    except (MemoryError, ValueError):
        raise tw.Error(f"input {spec.name!r} of shape {format_shape(shape)} doesn't fit in memory.") from None


def check_output_file(path: Path, specs: Sequence[tw.TensorSpec]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise tw.Error(f"the output file must end in .npy or .npz, but is {path}.")
    if path.suffix.lower() == ".npy" and len(specs) != 1:
        raise tw.Error(f"a .npy file holds one array, but the model has {len(specs)} outputs: name a .npz file.")


def write_outputs(path: Path, outputs: Arrays) -> None:
    outputs = {name: array.view(_in_files(array.dtype)) for name, array in outputs.items()}
    with atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            (array,) = outputs.values()
            np.save(file, array, allow_pickle=False)
            return
        # np.savez would take an output called "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
