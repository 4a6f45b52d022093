"""What a compilation reads from around it, beside its arguments."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.runtime.device import get_device
from tilewright.runtime.plan import Kernel
from tilewright.target import GpuTarget, Target
from tilewright.target.placement import Placement

_WITHOUT_EFFECT = ("TILEWRIGHT_CACHE", "TILEWRIGHT_BENCH_CACHE", "TILEWRIGHT_RPC_", "TILEWRIGHT_LINKER")
"""How the names of our variables begin that can't change a Plan. Any other is taken to."""

Finish: TypeAlias = Callable[[Sequence[Kernel], GpuTarget], list[Kernel]]
current_finish: contextvars.ContextVar[Finish | None] = contextvars.ContextVar("finish", default=None)


@contextlib.contextmanager
def finishing_kernels(finish: Finish) -> Iterator[None]:
    """Inside it, `finish` may replace the GPU kernels that are compiled. The cache keeps them as they were."""
    token = current_finish.set(finish)
    try:
        yield
    finally:
        current_finish.reset(token)


Definition: TypeAlias = Callable[..., object]
"""A user's operator: from tensors of `tw.te`, and attributes, to such tensors."""
current_operators: contextvars.ContextVar[Mapping[str, Definition]] = contextvars.ContextVar(
    "operators", default=MappingProxyType({})
)


@contextlib.contextmanager
def defining_operators(operators: Mapping[str, Definition]) -> Iterator[None]:
    """Inside it, the importers take these in preference to their own."""
    token = current_operators.set(operators)
    try:
        yield
    finally:
        current_operators.reset(token)


@dataclass(frozen=True)
class Environment:
    variables: tuple[tuple[str, str], ...]
    compilers: tuple[str, ...]
    """The version of the maker's compiler for each GPU, or "" for none."""
    missing_libraries: tuple[str, ...]
    """Of those that the targets name. Their versions don't matter, since a Plan only names their routines."""
    finish: Finish | None
    has_own_operators: bool

    @staticmethod
    def current(placement: Placement) -> Environment:
        targets = placement.targets.values()
        names = (name for name in os.environ if name.startswith("TILEWRIGHT_") and not name.startswith(_WITHOUT_EFFECT))
        return Environment(
            tuple((name, os.environ[name]) for name in sorted(names)),
            tuple(_compiler_version(target) for target in targets if isinstance(target, GpuTarget)),
            tuple(name for target in targets for name in target.libs if _is_missing(name, target)),
            current_finish.get(),
            bool(current_operators.get()),
        )


def _compiler_version(target: GpuTarget) -> str:
    from tilewright.target.compilers import compiler_for

    try:
        compiler = compiler_for(target)
    except Error:  # which compiling reports, if it has a kernel for this GPU
        return ""
    return str(compiler.version) if compiler else ""


def _is_missing(name: str, target: Target) -> bool:
    from tilewright.runtime.vendors import LIBRARIES

    library = LIBRARIES.get(name)
    if library is None or library.kind != target.kind:
        return False
    try:
        library.require(get_device(target.kind))
    except Error:
        return True
    return False
