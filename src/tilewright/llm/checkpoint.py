"""A model as it is stored, in the same terms for every format. Tensors go by GGUF's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.llm.description import Vocabulary


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """The angle for each pair, at position 1."""
    interleaved: bool = False
    """Whether pairs are neighbours."""
    magnitude: float = 1.0


def frequencies(base: float, size: int, divisors: float | Sequence[float] | np.ndarray = 1.0) -> tuple[float, ...]:
    """Rounded as in training, since a late position multiplies any difference."""
    if size % 2 or np.shape(divisors) not in ((), (size // 2,)) or not np.all(np.greater(divisors, 0)):
        raise Error(f"rotary positions over {size} elements need that to be even, and a positive factor for each pair")
    powers = (base ** (np.arange(0, size, 2, dtype="float32") / np.float32(size)).astype("float64")).astype("float32")
    return tuple((1 / powers / np.asarray(divisors, "float32")).tolist())


def longrope_magnitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(max(original_context, 2))) if factor > 1 else 1.0


@dataclass(frozen=True)
class AttentionConfig:
    """Of one layer."""

    scale: float
    rotary: Rotary | None
    window: int | None = None
    """How many keys a query sees, its own included."""


@dataclass(frozen=True)
class Config:
    architecture: str
    vocabulary_size: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    layers: tuple[AttentionConfig, ...]
    epsilon: float
    activation: str
    context: int
    context_setting: str
    """What limits the context, in the user's terms."""
    biases: frozenset[str] = frozenset()
    """The dense layers that have one."""
    norm_offset: float = 0.0
    """What the norms' weights are stored without."""
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise Error(f"its {self.heads} heads can't share {self.key_heads} heads of keys and values")
        for rotary in {layer.rotary for layer in self.layers}:
            if rotary is not None and not 0 < 2 * len(rotary.frequencies) <= self.head_size:
                raise Error(f"its rotary positions turn {2 * len(rotary.frequencies)} of {self.head_size} elements")


@dataclass(frozen=True)
class Stored:
    """A tensor that stays on disk until `load` is called."""

    name: str
    """As its file has it."""
    shape: tuple[int, ...]
    kind: DType | str
    """Its type, or the name of a format of blocks, for which `load` gives a row of bytes for each block."""
    load: Callable[[], np.ndarray]
    transposed: bool = False
    """Whether a dense layer's weights have a row for each input, rather than for each output."""


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Mapping[str, Stored]
    vocabulary: Vocabulary
    files: Sequence[WeightsFile]


@dataclass
class Settings:
    """A file's settings, checked as they are read. The default stands in for one that is missing or null."""

    values: Mapping[str, object]
    prefix: str = ""
    """For messages."""
    read: set[str] = field(default_factory=set)

    def get(self, name: str, default: object = None) -> object:
        self.read.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def count(self, name: str, default: int | None = None, most: int = 1 << 30) -> int:
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= most:
            raise self.invalid(name, f"a whole number from 1 to {most:,}")
        return value

    def optional_count(self, name: str) -> int | None:
        return self.count(name) if self.get(name) else None

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.invalid(name, "a positive number")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.get(name) else None

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.get(name, default)
        if value is None:
            raise self.invalid(name, "a name")
        if not isinstance(value, str) or value not in choices:
            raise self.unsupported(name, f"; the choices are {', '.join(map(repr, choices))}")
        return value

    def section(self, name: str) -> Settings:
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.invalid(name, "an object")
        return Settings(values, f"{self.prefix}{name}.")

    def refuse(self, name: str, *neutral: object) -> None:
        """Unless it is missing, or has one of the values that change nothing."""
        if self.get(name) not in (None, *neutral):
            raise self.unsupported(name)

    def refuse_unread(self) -> None:
        for name in sorted(self.values.keys() - self.read):
            self.refuse(name)

    def unsupported(self, name: str, hint: str = "") -> Error:
        return Error(f"the setting {self.prefix}{name} = {self.values.get(name)!r:.120} is not implemented{hint}")

    def invalid(self, name: str, wanted: str) -> Error:
        if self.values.get(name) is None:
            return Error(f"the setting {self.prefix}{name} is missing")
        return Error(f"the setting {self.prefix}{name} must be {wanted}, not {self.values[name]!r:.120}")


MOST_LAYERS, MOST_HEAD_SIZE = 1024, 4096
