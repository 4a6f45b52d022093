"""All that isn't compared with eager, each with its reason. Types and shapes are always compared."""

import fnmatch

import torch


def _all(case, ours, eager):
    return True


def _random(case, ours, eager):
    return case.draws


def _ties(case, ours, eager):
    """Of topk: other positions of the same values."""
    x, (_, *rest), keywords = case.tensors[0], case.sample.args, case.sample.kwargs
    axis = rest[0] if rest else keywords.get("dim", -1)
    return ours.dtype == torch.int64 and x.gather(axis, ours) == x.gather(axis, eager)


def _unsorted(case, ours, eager):
    boundaries = case.tensors[case.op.name == "bucketize"]
    return not (boundaries.diff() >= 0).all()


def _spoilt_by_zero_weights(case, ours, eager):
    has_zero_weights = "attention" not in case.op.name or case.sample.kwargs.get("is_causal", False)
    is_salted = not all(x.isfinite().all() for x in case.tensors)
    return (is_salted and has_zero_weights) & eager.isnan()


def _zeros(case, ours, eager):
    return (ours == 0) & (eager == 0)


def _infinite_by_a_vanishing_weight(case, ours, eager):
    is_salted = not all(x.isfinite().all() for x in case.tensors)
    return is_salted & ~eager.isfinite() & ~ours.isfinite()


def _spoilt_by_a_transform(case, ours, eager):
    return (not all(x.isfinite().all() for x in case.tensors)) & ~ours.isfinite()


def _out_of_range(case, ours, eager):
    x = case.tensors[0]
    return x.is_floating_point() and ~(x.double().abs() < 2.0 ** (63 if eager.dtype == torch.int64 else 31))


# The operators, which elements of a result are meant, and why eager's may differ from any others.
EXCLUSIONS = [
    ("*", _random, "Random numbers follow eager's distribution, but not its generator."),
    ("empty empty_* new_empty new_empty_*", _all, "The memory isn't initialised."),
    ("topk", _ties, "The order of equal elements is unspecified."),
    ("bucketize searchsorted", _unsorted, "A search is undefined if --special has put its boundaries out of order."),
    (
        "_upsample_*_aa *.interpolate.*linear *.interpolate.bicubic *.scaled_dot_product_attention",
        _spoilt_by_zero_weights,
        "A pixel outside the window or a hidden key has no effect, but eager multiplies its NaN or infinity by zero.",
    ),
    ("*.softshrink", _zeros, "Eager's vector loop gives +0 where its scalar loop gives -0."),
    (
        "*.grid_sample grid_sampler_2d *.scaled_dot_product_attention",
        _infinite_by_a_vanishing_weight,
        "An infinity under a weight that may round to zero is infinite or NaN, in eager too as its precision decides.",
    ),
    (
        "native_*_norm _native_batch_norm_legit",
        _infinite_by_a_vanishing_weight,
        "The mean of values with an infinity is infinite, but eager's running mean may be NaN.",
    ),
    (
        "fft.* stft",
        _spoilt_by_a_transform,
        "A NaN or an infinity spoils its whole transform, but for the terms that an algorithm happens to skip.",
    ),
    ("byte char short int long", _out_of_range, "The cast of a float that is out of range is undefined."),
]


def excluded(case, ours, eager):
    """Where in one result any value will do."""
    found = torch.tensor(False)
    for patterns, elements, _ in EXCLUSIONS:
        if any(fnmatch.fnmatchcase(case.op.full_name, pattern) for pattern in patterns.split()):
            found = found | elements(case, ours, eager)
    return found
