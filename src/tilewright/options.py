"""Everything but the model that decides what a compilation gives. It can be known without importing the compiler."""

from __future__ import annotations

import codecs
import json
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import TypeAlias

from tilewright.calibration import Calibration
from tilewright.dtype import DType, as_dtype
from tilewright.environment import Definition, Environment
from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.target import GpuTarget, Target
from tilewright.target.placement import Placement

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
QUANTISED = ("int8", "float8")
"""The precisions that need calibration data."""
DEFAULT_MAX_ERROR = 0.1
WEIGHT_BITS = {"int8": 8, "int4": 4}
Shapes: TypeAlias = tuple[tuple[str, tuple[int | str | None, ...]], ...]
"""Inputs' names and shapes. A name in a shape is a symbolic size, and None one that stays as the model has it."""


@dataclass(frozen=True)
class Quantise:
    precision: str
    calibration: Calibration
    max_error: float


@dataclass(frozen=True)
class Options:
    placement: Placement
    threads: int
    level: int = 2
    """At 0 nothing is rewritten or fused."""
    late_weights: bool = False
    """Whether inputs that look like weights are packed too."""
    narrow: DType | None = None
    """The 16-bit type that stands in for float32 where it safely can."""
    weights: str | None = None
    """The type, one of `WEIGHT_BITS`, to which dense layers and embeddings are quantised."""
    quantise: Quantise | None = None
    """What `quantising.pipeline` does to the graph before it is compiled."""
    state: tuple[tuple[str, str], ...] = ()
    """The name of each input that is state, with the name of the output that replaces it."""
    max_sizes: tuple[tuple[str, int], ...] = ()
    """The name of each bounded size, with the most that it may be."""
    shapes: Shapes = ()
    """What the model is imported with."""
    log: bytes | None = None
    """The content of a tuning log."""
    environment: Environment = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "environment", Environment.current(self.placement))

    def key(self) -> str | None:
        """A text that is the same in every process, and only for equal options. None if they hold a function."""
        if self.environment.finish is not None or self.environment.has_own_operators:
            return None
        return json.dumps(self, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, Calibration):
        return value.digest
    if is_dataclass(value):
        return [type(value).__qualname__, {each.name: getattr(value, each.name) for each in fields(value)}]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    raise TypeError(f"a {type(value).__name__} can't be part of a key")


def parse_shapes(shapes: object) -> Shapes:
    if shapes is None:
        return ()
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must be a dictionary from input names to shapes, not {shapes!r}")
    return tuple((_parse_name(name), _parse_shape(name, shape)) for name, shape in shapes.items())


def _parse_name(name: object) -> str:
    if not isinstance(name, str):
        raise Error(f"a shape is given for {name!r}, but shapes go by the inputs' names")
    return name


def _parse_shape(name: str, shape: object) -> tuple[int | str | None, ...]:
    mistake = Error(f"the shape of {name!r} must be a sequence of sizes, such as (1, 3, 224, 224), not {shape!r}")
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise mistake
    sizes: list[int | str | None] = []
    for size in shape:
        if size is None or isinstance(size, str):
            sizes.append(size)
        elif isinstance(size, numbers.Integral) and int(size) >= -1:
            sizes.append(None if size == -1 else int(size))
        else:
            raise mistake
    return tuple(sizes)


def log_content(path: str | os.PathLike[str]) -> bytes:
    """A tuning log's lines, in UTF-8."""
    try:
        with open(as_path(path), "rb") as file:
            content = file.read()
    except OSError as error:
        raise Error(f"can't read the log '{path}': {error.strerror or error}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    return content


def parse_precision(precision: object, target: Target) -> tuple[Target, DType | None]:
    """The target to compile for, and the 16-bit type, if any, to which float32 values are narrowed."""
    if not isinstance(precision, str) or precision not in PRECISIONS + QUANTISED:
        raise Error(f"precision must be one of {', '.join(map(repr, PRECISIONS + QUANTISED))}, not {precision!r}")
    if precision in QUANTISED:
        raise Error(f"the precision {precision!r} needs calibration data, which only tilewright.compile takes")
    if precision != "tf32":
        return target, None if precision == "float32" else as_dtype(precision)
    if not isinstance(target, GpuTarget) or target.capability < 80:
        raise Error(f"the precision 'tf32' needs an NVIDIA GPU from sm_80 on, but the target is '{target}'")
    return replace(target, tf32=True), None


def parse_quantise(
    precision: object, calibration: object, max_error: object, weights: object, target: Target
) -> Quantise | None:
    """None for a precision that needs no calibration. The data is read last, so a mistake doesn't use it up."""
    if not isinstance(precision, str) or precision not in QUANTISED:
        if calibration is not None or max_error is not None:
            given = "max_error" if calibration is None else "calibration"
            raise Error(f"{given} is for the precisions 'int8' and 'float8', but the precision is {precision!r}")
        return None
    if precision == "float8" and not (isinstance(target, GpuTarget) and target.capability >= 89):
        raise Error(f"the precision 'float8' needs an NVIDIA GPU from sm_89 on, but the target is '{target}'")
    if weights is not None:
        raise Error(f"the precision {precision!r} quantises the weights itself, so weights={weights!r} can't apply")
    if calibration is None:
        raise Error(
            f"the precision {precision!r} needs calibration data: some typical inputs, "
            "as calibration=[{name: array}, ...] or --calibration FILE.npz"
        )
    limit = DEFAULT_MAX_ERROR if max_error is None else max_error
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise Error(f"max_error must be a positive number, such as 0.02 for 2%, not {max_error!r}")
    return Quantise(precision, Calibration.read(calibration), float(limit))


def parse_weights(weights: object) -> str | None:
    if weights is None or (isinstance(weights, str) and weights in WEIGHT_BITS):
        return weights
    raise Error(f"weights must be {' or '.join(map(repr, WEIGHT_BITS))}, not {weights!r}")


def parse_state(state: object) -> tuple[tuple[str, str], ...]:
    if state is None:
        return ()
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise Error(f"state must map the name of an input to the name of the output that replaces it, not be {state!r}")
    return tuple(state.items())


def parse_operators(operators: object) -> dict[str, Definition]:
    """PyTorch writes a name both as library::operator and as library.operator."""
    if operators is None:
        return {}
    if not isinstance(operators, Mapping) or not all(isinstance(k, str) and callable(v) for k, v in operators.items()):
        raise Error(f"operators must map the name of an operator to the function that defines it, not be {operators!r}")
    return {name.replace("::", "."): define for name, define in operators.items()}


def parse_max_sizes(max_sizes: object) -> tuple[tuple[str, int], ...]:
    if max_sizes is None:
        return ()
    if not isinstance(max_sizes, Mapping) or not all(isinstance(name, str) for name in max_sizes):
        raise Error(f"max_sizes must map the name of a size to the most that it may be, not be {max_sizes!r}")
    for name, bound in max_sizes.items():
        if isinstance(bound, bool) or not hasattr(bound, "__index__") or not 1 <= operator.index(bound) < 2**63:
            raise Error(f"the bound of {name!r} in max_sizes must be a positive whole number, not {bound!r}")
    return tuple(sorted((name, operator.index(bound)) for name, bound in max_sizes.items()))
