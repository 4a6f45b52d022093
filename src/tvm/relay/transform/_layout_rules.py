"""How each operator works on operands that lie in another layout than the program was written for.

A rule gives a `Move`, or None if the operands must go back to their old layouts first.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tvm.relay._kinds import OpPattern, pattern_of
from tvm.relay._rewriting import attrs_of, fixed_shape, rank_of
from tvm.relay.expr import Call
from tvm.relay.ty import TensorType


def axes_of(layout: str) -> list[str]:
    """Such as N, C, H, W and 8c."""
    return re.findall(r"\d*[A-Za-z]", layout)


@dataclass(frozen=True)
class Layouts:
    """A tensor that the program has in the layout `old` now lies in `new`."""

    old: str
    new: str

    @property
    def is_permutation(self) -> bool:
        return (self.old + self.new).isupper()

    def block(self, letter: str) -> int | None:
        """The size of the block that has been split from that axis."""
        return next((int(axis[:-1]) for axis in axes_of(self.new) if axis[-1] == letter.lower()), None)

    def position(self, axis: int) -> int:
        return axes_of(self.new).index(self.old[axis])

    def positions(self, axes: Sequence[int]) -> list[int]:
        """Blocks included."""
        letters = {self.old[axis] for axis in axes}
        return [n for n, axis in enumerate(axes_of(self.new)) if axis[-1].upper() in letters]

    def without(self, letters: Sequence[str]) -> Layouts:
        old, new = ("".join(x for x in axes_of(each) if x[-1].upper() not in letters) for each in (self.old, self.new))
        return Layouts(old, new)

    def with_single(self, letters: Sequence[str]) -> Layouts:
        """For a tensor whose size along these axes is 1."""
        axes = [f"1{x[-1]}" if x[-1].islower() and x[-1].upper() in letters else x for x in axes_of(self.new)]
        return Layouts(self.old, "".join(axes))


Known: TypeAlias = Sequence[Layouts | None]


@dataclass(frozen=True)
class Move:
    """The layouts of the first operands and of the results, and the attributes that change. None is "as it was"."""

    operands: Known
    results: Known
    attrs: dict[str, Any] = field(default_factory=dict)


def declared(call: Call) -> tuple[list[str], str] | None:
    """The layouts of the first operands and of the result, for an operator whose attributes say them."""
    name, attrs = call.op.name, call.attrs
    if "grad_layout" in attrs:
        return [attrs.grad_layout, attrs.data_layout], attrs.get("out_layout") or attrs.kernel_layout
    if "kernel_layout" in attrs and "data_layout" in attrs:
        data, kernel = attrs.data_layout, attrs.kernel_layout
        if name.endswith("_transpose") and kernel in ("OIW", "OIDHW"):  # which have the input channels first
            kernel = f"IO{kernel[2:]}"
        return [data, data, kernel] if "deformable" in name else [data, kernel], attrs.get("out_layout") or data
    if "weight_layout" in attrs:
        return ["NC", attrs.weight_layout], "NC"
    if name in ("nn.dense", "nn.matmul", "qnn.dense"):
        is_matrix = call._checked_type_ is None or all(rank_of(x) == 2 for x in call.args[:2])
        return (["NC", "NC"], "NC") if is_matrix else None
    if "layout" in attrs and re.search(r"_pool\dd$|\.resize[12]d$|upsampling|roi_(align|pool)$", name):
        return [attrs.layout], attrs.get("out_layout") or attrs.layout
    return None


def move(call: Call, known: Known) -> Move | None:
    """`known` has an entry for each operand, and for each field of one that is a tuple."""
    name = call.op.name
    if (layouts := declared(call)) is not None:
        return _windowed(call, known[0], *layouts)
    if name in _JOINING:
        return _JOINING[name](call, known)
    if pattern_of(name) == OpPattern.BROADCAST and call.op.inputs[:2] == ["lhs", "rhs"]:
        return _broadcast(call, known)
    if not known or (first := known[0]) is None:
        return None
    is_unary = pattern_of(name) == OpPattern.ELEMWISE and len(call.args) == 1 and name not in _FILLING
    if is_unary or name in _UNCHANGING:
        return Move([first], [first] * (1 + (name == "nn.dropout")))
    return _ALONG_AXES[name](call, attrs_of(call), first) if name in _ALONG_AXES and first.old.isupper() else None


def _windowed(call: Call, data: Layouts | None, operands: Sequence[str], result: str) -> Move:
    """Pooling and resizing follow their operand. The rest keep the layouts that they name."""
    name = call.op.name
    if data is not None and data.old == operands[0] and "layout" in call.attrs and not call.attrs.get("out_layout"):
        spatial = [letter for letter in "DHW" if letter in data.old]
        stays = all(axes_of(data.new).index(x) == axes_of(data.old).index(x) for x in spatial)
        follows = stays if "upsampling" in name else "roi_" not in name
        if follows and not any(map(data.block, spatial)):
            return Move([data], [data], {"layout": data.new})
    return Move([Layouts(each, each) for each in operands], [Layouts(result, result)])


def _broadcast(call: Call, known: Known) -> Move | None:
    """The first operand that has all the axes leads. Quantised ones must have one scale each."""
    leaders = [each for each, x in zip(known, call.args[:2], strict=False) if each and rank_of(x) == rank_of(call)]
    if not leaders or any(rank_of(x) for x in call.args[2:]):
        return None
    stays = known[0] is None and rank_of(call.args[0]) == rank_of(call)
    leader = Layouts(leaders[0].old, leaders[0].old) if stays else leaders[0]
    if leader.old == leader.new or leader.is_permutation:
        return Move([leader, leader], [leader])
    shapes = [fixed_shape(x) for x in call.args[:2]]
    if None in shapes or not leader.old.isupper():
        return None
    singles = [
        [x for x, size in zip(leader.old[::-1], (*shape[::-1], *[1] * rank_of(call)), strict=False) if size == 1]
        for shape in shapes
        if shape is not None
    ]
    return Move([leader.with_single(letters) for letters in singles], [leader])


def _concatenate(call: Call, known: Known) -> Move | None:
    first = next(filter(None, known), None)
    if first is None or not first.old.isupper():
        return None
    if any(other != first for other in known):
        first = Layouts(first.old, first.old)
    return Move([first] * len(known), [first], {"axis": first.position(call.attrs.axis)})


def _slice_like(call: Call, known: Known) -> Move | None:
    data, axes = known[0], call.attrs.axes
    if data is None or data != known[1] or not axes or not data.is_permutation:
        return None
    return Move([data, data], [data], {"axes": tuple(map(data.position, axes))})


def _listed(axis: int | Sequence[int]) -> Sequence[int]:
    return [axis] if isinstance(axis, int) else axis


def _reduce(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    if not (axes := _listed(attrs["axis"]) if attrs["axis"] is not None else ()):
        return None
    named = {data.old[axis] for axis in axes}
    reduced = [letter for letter in data.old if (letter in named) != bool(attrs["exclude"])]
    if call.op.name.startswith("arg") and reduced != [x for x in axes_of(data.new) if x[-1].upper() in reduced]:
        return None  # the position that it finds counts through the axes in their order
    single = data.with_single(reduced)
    result = single if attrs["keepdims"] else data.without(reduced)
    is_mean_kept = len(call.args) == 1 or rank_of(call.args[1]) == len(data.old)
    return Move([data, single], [result], {"axis": tuple(data.positions(axes))}) if is_mean_kept else None


def _one_axis(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    axis, name = attrs["axis"], call.op.name
    if data.block(data.old[axis]) and not (name == "split" and _splits_between_blocks(call, attrs, data)):
        return None
    if name == "nn.instance_norm" and not (data.is_permutation and data.position(0) == 0):
        return None
    count = 1 if isinstance(call.checked_type, TensorType) else len(call.checked_type.fields)
    results = [data, None, None] if name == "nn.batch_norm" else [data] * count
    return Move([data], results, {"axis": data.position(axis)})


def _splits_between_blocks(call: Call, attrs: dict[str, Any], data: Layouts) -> bool:
    size = call.checked_type.fields[0].dims[attrs["axis"]]
    block = data.block(data.old[attrs["axis"]]) or 1
    return isinstance(attrs["indices_or_sections"], int) and isinstance(size, int) and size % block == 0


def _l2_normalize(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    return (
        None if attrs["axis"] is None else Move([data], [data], {"axis": tuple(data.positions(_listed(attrs["axis"])))})
    )


def _pad(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    widths = dict(zip(data.old, attrs["pad_width"], strict=True))
    if any(data.block(letter) and any(pair) for letter, pair in widths.items()):
        return None
    return Move([data], [data], {"pad_width": tuple(widths.get(axis, (0, 0)) for axis in axes_of(data.new))})


def _squeeze(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    shape = fixed_shape(call.args[0])
    if attrs["axis"] in (None, ()) and (shape is None or attrs["axis"] is not None):
        return None
    axes = [n for n, size in enumerate(shape or ()) if size == 1] if attrs["axis"] is None else _listed(attrs["axis"])
    if not axes:
        return None
    return Move([data], [data.without([data.old[axis] for axis in axes])], {"axis": tuple(data.positions(axes))})


def _transpose(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    if not data.is_permutation:
        return None
    axes = attrs["axes"] or range(len(data.old))[::-1]
    result = "".join(data.old[axis] for axis in axes)
    return Move([data], [Layouts(result, result)], {"axes": tuple(map(data.position, axes))})


def _strided_slice(call: Call, attrs: dict[str, Any], data: Layouts) -> Move | None:
    shape = fixed_shape(call.args[0])
    if not data.is_permutation:
        return None
    if attrs["axes"] is not None:
        return Move([data], [data], {"axes": tuple(map(data.position, attrs["axes"]))})
    bounds = {name: tuple(_listed(attrs[name] or ())) for name in ("begin", "end", "strides")}
    is_open_backwards = any(step < 0 for step in bounds["strides"][min(len(bounds["begin"]), len(bounds["end"])) :])
    if shape is None or is_open_backwards:
        return None
    whole = {"begin": (0,) * len(shape), "end": shape, "strides": (1,) * len(shape)}
    whole["end"] = (-1,) * len(shape) if attrs["slice_mode"] == "size" else shape
    full = {name: given + whole[name][len(given) :] for name, given in bounds.items()}
    return Move([data], [data], {name: tuple(full[name][data.old.index(x)] for x in data.new) for name in full})


_FILLING = ("full", "dyn.ones", "dyn.zeros")
_UNCHANGING = ("nn.dropout", "cast_like", "on_device", "device_copy", "annotation.stop_fusion", "annotation.checkpoint")
_JOINING: dict[str, Callable[[Call, Known], Move | None]] = {
    "concatenate": _concatenate,
    "qnn.concatenate": _concatenate,
    "slice_like": _slice_like,
}
_ALONG_AXES: dict[str, Callable[[Call, dict[str, Any], Layouts], Move | None]] = {
    **dict.fromkeys(("sum", "prod", "max", "min", "mean", "all", "variance", "argmax", "argmin"), _reduce),
    **dict.fromkeys(
        ("nn.batch_norm", "nn.layer_norm", "nn.instance_norm", "split", "topk", "qnn.requantize"), _one_axis
    ),
    "nn.l2_normalize": _l2_normalize,
    "nn.pad": _pad,
    "squeeze": _squeeze,
    "strided_slice": _strided_slice,
    "transpose": _transpose,
}
