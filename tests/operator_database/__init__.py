"""PyTorch's operator database against eager PyTorch. `tools/check-operators` runs all of it, and the tests a share."""

import collections
import warnings
from dataclasses import dataclass, field

import torch

import tilewright as tw
from operator_database.cases import DTYPES, OPERATORS, cases_of
from operator_database.judging import judge
from operator_database.ways import WAYS, Untraceable

__all__ = ["DTYPES", "OPERATORS", "SIZES", "WAYS", "Tally", "check"]

SIZES = ("fixed", "dynamic")
_PATIENCE = 5
"""After so many refusals and no right result, the other samples are taken to be refused too."""


@dataclass
class Tally:
    """What became of the samples of one operator, in one type."""

    counts: collections.Counter = field(default_factory=collections.Counter)
    refusals: collections.Counter = field(default_factory=collections.Counter)
    faults: list[str] = field(default_factory=list)


def check(name, dtype, sizes="fixed", way="traced", most=None, skip=0, seed=0, special=False):
    """Of the operator's samples in the order that `seed` gives, this tries the `most` after the first `skip`."""
    tally, run = Tally(), WAYS[way](dynamic=sizes == "dynamic")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        cases = cases_of(name, getattr(torch, dtype), seed, special)
        chosen = cases[skip:][:most]
        tally.counts["not tried"] = len(cases) - len(chosen)
        for case in chosen:
            hopeless = tally.counts["refused"] >= _PATIENCE and not tally.counts["right"]
            outcome, detail = ("not tried", "") if hopeless else _try(case, run)
            tally.counts[outcome] += 1
            if outcome == "refused":
                tally.refusals[detail] += 1
            elif outcome == "fault":
                tally.faults.append(f"{case}: {detail}")
    return tally


def _try(case, run):
    """The outcome, and what there is to say about it."""
    if case.eager is None:
        return "invalid", ""
    try:
        actual = run(case)
    except (tw.Error, Untraceable) as error:
        return "refused", " ".join(str(error).split())[:200]
    except Exception as error:
        return "fault", f"{type(error).__name__}: {str(error)[:300]}"
    return judge(case, actual)
