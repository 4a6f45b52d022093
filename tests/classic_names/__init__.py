"""Compares our classic API with the names and signatures of TVM 0.19, which `recorder.py` wrote down."""

import functools
import gzip
import importlib
import inspect
from pathlib import Path

from classic_names import recorder
from tvm._modules import left_out

RECORD = Path(__file__).with_name("tvm-0.19.txt.gz")
ABSENT = object()


@functools.cache
def recorded():
    """Each full name, and what it is. A module or a class comes before its members."""
    names, path = {}, []
    for line in gzip.decompress(RECORD.read_bytes()).decode().splitlines():
        name, kind = line.split(maxsplit=1)
        path[len(line) - len(line.lstrip()) :] = [name]
        full = ".".join(path)
        names[f"{full}:" if kind == "module" else full] = kind
    return names


@functools.cache
def _sample_scope():
    scope = {}
    exec(recorder.SAMPLE_SCOPE, scope)
    return scope


def _import(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return ABSENT


def _has_field(cls, name):
    """Whether instances have it, though the class does not."""
    path = next((path for path in recorder.SAMPLES if path.endswith(f".{cls.__name__}")), None)
    if path and isinstance(sample := eval(recorder.SAMPLES[path], _sample_scope()), cls):
        return hasattr(sample, name)
    return any(
        name in inspect.get_annotations(base)
        or (inspect.isfunction(base.__init__) and name in base.__init__.__code__.co_names)
        for base in cls.__mro__
    )


def signature_fault(theirs, ours):
    """Every call that TVM takes must bind here in the same way. We may take more."""
    bare = [word.strip("=?") for word in ours]
    for position, word in enumerate(theirs):
        name = word.strip("=?")
        if word in ("*", "**"):
            continue
        is_positional = not word.startswith("=")
        if (
            is_positional
            and "*" not in ours[: position + 1]
            and ours[position : position + 1]
            not in (
                [name],
                [f"{name}?"],
            )
        ):
            return f"parameter {position + 1} should be {name}"
        if name not in bare and "**" not in ours:
            return f"lacks the parameter {name}"
        if word.endswith("?") and name in bare and not ours[bare.index(name)].endswith("?"):
            return f"{name} should be optional"
    known = {word.strip("=?") for word in theirs}
    if "*" not in theirs and (extra := [w for w in ours if w[-1] not in "?*" and w.strip("=") not in known]):
        return f"requires {extra[0]}"
    return None


def _fault(kind, owner, name, value):
    if kind.startswith("="):
        kind = recorded()[kind[1:]]
    if not kind.endswith(")"):
        return None
    if not callable(value):
        return "should be callable"
    ours = recorder.member_parameters(owner, name) if inspect.isclass(owner) else recorder.parameters(value)
    fault = ours is not None and signature_fault(kind[kind.index("(") + 1 : -1].split(), ours)
    return f"{fault}: TVM has {kind.removeprefix('class')}" if fault else None


def survey(prefix="tvm"):
    """Yields (name, what is wrong, why it is left out) for all that we lack, but not for the members of those."""
    values, module = {}, ABSENT
    for key, kind in recorded().items():
        full = key.removesuffix(":")
        if not recorder.is_under(full, prefix) and not recorder.is_under(prefix, full):
            continue
        parent, _, name = full.rpartition(".")
        if kind == "module":
            owner = values.get(f"{parent}:") if parent else None
            module = values[key] = value = ABSENT if owner is ABSENT else _import(full)
            module_name = full
        else:
            owner = module if parent == module_name else values[parent]
            values[key] = value = ABSENT if owner is ABSENT else getattr(owner, name, ABSENT)
        if owner is ABSENT:
            continue
        if value is not ABSENT:
            if fault := _fault(kind, owner, name, value):
                yield full, fault, None
        elif not (inspect.isclass(owner) and _has_field(owner, name)):
            yield full, f"absent: {kind}", left_out(full)


def unexplained(prefix="tvm"):
    return {name: fault for name, fault, reason in survey(prefix) if reason is None}
