"""The database's samples, each as a function of a list of tensors."""

import contextlib
import functools
import math
import random

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

DTYPES = ("float32", "float16", "bfloat16", "int64", "uint8")
OPERATORS = {op.full_name: op for op in common_methods_invocations.op_db}

# The database seeds some operators at each call, which can't be traced, and would hide that they draw numbers.
common_methods_invocations.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)


def _wide(argument):
    return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def _salted(x):
    """With a few values that aren't finite, zeros of both signs, and ties."""
    if not x.is_floating_point() or x.layout != torch.strided:
        return x
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 1.0, -1.0], dtype=x.dtype)
    share = max(0.03, min(0.3, 4 / (x.numel() + 1)))
    return torch.where(torch.rand(x.shape) < share, special[torch.randint(len(special), x.shape)], x)


def real_tensors(results):
    """Those that are tensors, with sparse ones dense and complex ones as pairs."""
    tensors = [y.to_dense() for y in pytree.tree_leaves(results) if isinstance(y, torch.Tensor)]
    return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in tensors]


class Case:
    def __init__(self, op, sample, special=False):
        self.op, self.sample = op, sample
        self._leaves, self._structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [_salted(x) if special else x for x in self._leaves if isinstance(x, torch.Tensor)]

    def arguments(self, tensors, other=lambda x: x):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, torch.Tensor) else other(x) for x in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def __call__(self, *tensors):
        return self._results(*self.arguments(tensors))

    def _results(self, arguments, keywords):
        return real_tensors(self.op.op(*arguments, **keywords))

    @functools.cached_property
    def eager(self):
        """Its results, or None if eager refuses the sample."""
        with contextlib.suppress(Exception):
            return self(*map(torch.clone, self.tensors))
        return None

    @functools.cached_property
    def exact(self):
        """Eager's results from float64 operands, or None."""
        wide = [x.to(_wide(x.dtype), copy=True) for x in self.tensors]
        with contextlib.suppress(Exception):
            return self._results(*self.arguments(wide, _wide))
        return None

    @property
    def draws(self):
        """Whether eager draws random numbers for it."""
        state = torch.get_rng_state()
        self(*map(torch.clone, self.tensors))
        return not torch.equal(state, torch.get_rng_state())

    def signature(self, size=lambda size: size):
        """All but the tensors' values."""
        types = [f"{str(x.dtype).removeprefix('torch.')}{list(map(size, x.shape))}" for x in self.tensors]
        arguments, keywords = self.arguments(types)
        return ", ".join([*map(str, arguments), *(f"{key}={value}" for key, value in keywords.items())])

    def __str__(self):
        return f"{self.op.full_name}({self.signature()})"

    @property
    def is_hard(self):
        """Whether it has huge values, or some that aren't finite."""
        dense = [x for x in self.tensors if x.layout == torch.strided and x.numel() < 10_000]
        return any(not (x.cdouble().abs() < 100).all() for x in dense)


@functools.lru_cache(maxsize=1)
def cases_of(name, dtype, seed, special):
    """The reference inputs, which include the ordinary samples. Hard ones take turns with the others."""
    op = OPERATORS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    cases = []
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    # Some generators fail part of the way, in a type that PyTorch's own tests skip.
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        for sample in op.reference_inputs("cpu", dtype, set_seed=False):
            cases.append(Case(op, sample, special))
    random.Random(f"{seed} {op.full_name} {dtype}").shuffle(cases)
    kinds = {True: [], False: []}
    for case in cases:
        kinds[case.is_hard].append(case)
    turns = {case: (n, not hard) for hard, kind in kinds.items() for n, case in enumerate(kind)}
    return sorted(cases, key=turns.get)
