"""Small helpers for templates and tuners."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tvm.error import InvalidValue
from tvm.topi import utils as _topi

SI_PREFIXES = "yzafpn\xb5m kMGTPEZY"
YOCTO_EXP10 = -24


class EmptyContext(contextlib.nullcontext[None]):
    pass


def get_const_int(exp: Any) -> int:
    return _topi.get_const_int(exp)


get_const_tuple = _topi.get_const_tuple


def get_func_name(func: Callable[..., object]) -> str:
    return func.__name__


def get_rank(values: ArrayLike) -> np.ndarray:
    """The largest has the rank 0."""
    return np.argsort(np.argsort(-np.asarray(values), kind="stable"))


def format_si_prefix(x: float, si_prefix: str) -> float:
    if len(si_prefix) > 1 or si_prefix not in SI_PREFIXES:
        raise InvalidValue(f"si_prefix must be one of {list(SI_PREFIXES)}, not {si_prefix!r}")
    return x / 10.0 ** (YOCTO_EXP10 + 3 * SI_PREFIXES.index(si_prefix or " "))


def pool_map(
    func: Callable[[Any], Any], args: Sequence[Any], batch_size: int, verbose: bool = False, pool: Any = None
) -> np.ndarray:
    """The results as one array. Without a `pool` they are computed in this process."""
    batches = []
    for start in range(0, len(args), batch_size):
        if verbose:
            print(f"mapping {start}/{len(args)}")
        batches.append((pool.map if pool else map)(func, args[start : start + batch_size]))
    return np.array(list(itertools.chain.from_iterable(batches)))
