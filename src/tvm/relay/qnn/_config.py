"""How `requantize`, and the operators that are made of it, round when their calls don't say."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from tilewright.ops.rules import one_of
from tvm._views import Object

ROUNDINGS = ("UPWARD", "TONEAREST")
COMPUTE_TYPES = ("int64", "float32", "float64")


@dataclass(frozen=True)
class RequantizeConfig(Object):
    """It holds for what is built within its `with` block."""

    rounding: str = "UPWARD"
    compute_dtype: str = "int64"

    def __post_init__(self) -> None:
        one_of(self.rounding, ROUNDINGS, "rounding")
        one_of(self.compute_dtype, COMPUTE_TYPES, "compute_dtype")

    def __enter__(self) -> RequantizeConfig:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])


_entered: ContextVar[tuple[RequantizeConfig, ...]] = ContextVar("requantize_configs", default=())


def requantize_config(**kwargs: str) -> RequantizeConfig:
    return RequantizeConfig(**kwargs)


def current_requantize_config() -> RequantizeConfig:
    return _entered.get()[-1] if _entered.get() else RequantizeConfig()
