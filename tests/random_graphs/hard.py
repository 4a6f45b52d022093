"""The values that gentle random numbers never are."""

import ml_dtypes
import numpy as np


def hard_numbers(g, shape, dtype):
    """Floats of one hard kind, in which a region or a few elements may then be replaced."""
    limits = ml_dtypes.finfo(dtype)
    largest, least = float(limits.max), float(limits.tiny)
    noise = g.rng.standard_normal(shape)
    kinds = {
        "gentle": lambda: noise,
        "huge": lambda: noise * largest ** g.pick(0.25, 0.45, 0.8),
        "tiny": lambda: noise * least ** g.pick(0.25, 0.45, 0.8),
        "large mean": lambda: noise + g.pick(1, -1) * float(limits.eps) ** -g.pick(0.3, 0.6),
        "constant": lambda: np.full(shape, g.pick(0.1, 0.1, 0.7, 0, -0.0, 255, -largest)),
        "ties": lambda: np.round(noise * 2) / 2,
        "mask": lambda: 1.0 * (noise > g.pick(-1, 0, 1)),
        "all sizes": lambda: noise * largest ** g.rng.uniform(-0.4, 0.4, shape),
    }
    is_long = max(shape, default=0) > 5000
    usual = ["constant", "large mean"] * 4 if is_long else ["gentle"]
    numbers = np.array(kinds[g.pick(*usual, *kinds)](), "float64")
    outliers = [0.0, -0.0, largest**0.5, -(largest**0.8), largest, -largest, least]
    outliers += [np.nan, np.nan, np.inf, -np.inf] if g.allows_nan else []
    outliers += [least / 8] if g.allows_denormals else []
    if numbers.size and g.chance(0.1 if is_long else 0.3):
        numbers[_region(g, shape)] = g.pick(0.0, 0.0, 0.0, 1.0, *outliers)
    if numbers.size and g.chance(0.1 if is_long else 0.5):
        for _ in range(g.pick(1, 1, 2, 5)):
            numbers.flat[g.rng.integers(numbers.size)] = g.pick(*outliers)
    return numbers


def _region(g, shape):
    """A box that takes all of an image's channels, as a hole in it would."""
    starts = [g.rng.integers(size) for size in shape]
    box = [slice(start, start + max(size // g.pick(2, 3), 1)) for start, size in zip(starts, shape, strict=True)]
    return (box[0], slice(None), *box[2:]) if len(shape) > 2 else tuple(box)
