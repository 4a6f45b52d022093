"""Complex tensors, each as two real ones, and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tilewright import ops
from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import (
    CONVERTERS,
    Result,
    converted,
    converts,
    element_type,
    expanded,
    tensor_constant,
)
from tilewright.frontends.pytorch.maths import hypotenuse, scaled
from tilewright.frontends.pytorch.shaping import positions
from tilewright.graph import Value
from tilewright.ir import Dim
from tilewright.ir.shapes import Shape, product


class Complex(NamedTuple):
    real: Value
    imag: Value

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim


def part_type(dtype: torch.dtype) -> DType:
    return element_type(dtype.to_real() if dtype in (torch.complex64, torch.complex128) else dtype)


def any_constant(tensor: torch.Tensor, name: str = "") -> Value | Complex:
    if tensor.dtype not in (torch.complex64, torch.complex128):
        return tensor_constant(tensor, name)
    return Complex(tensor_constant(tensor.real, f"{name}.real"), tensor_constant(tensor.imag, f"{name}.imag"))


@converts("aten.view_as_complex", "complex.view_as_complex")
def from_pairs(x: Value) -> Complex:
    return Complex(*(ops.squeeze(part, [-1]) for part in ops.split(x, x.ndim - 1, [1, 1])))


@converts("aten.view_as_real", "complex.view_as_real")
def as_pairs(z: Complex) -> Value:
    return ops.stack(list(z), axis=z.ndim)


def _is_complex(example: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in pytree.tree_leaves(example))


def involves_complex(node: fx.Node) -> bool:
    return _is_complex([each.meta.get("val") for each in (node, *node.all_input_nodes)])


class PartResult(Result):
    """What PyTorch has inferred of each part of a complex result."""

    @property
    def dtype(self) -> DType:
        return part_type(self.example.dtype)


_REARRANGING = """_to_copy _unsafe_view alias cat clone detach diagonal expand flip gather index index_select
    lift_fresh_copy permute repeat reshape.default roll select slice split_with_sizes squeeze unfold unsqueeze
    view.default"""
_BY_PARTS = {
    **dict.fromkeys([*_REARRANGING.split(), "cumsum", "empty_like", "mean", "neg", "scalar_tensor", "sum"], (0,)),
    **dict.fromkeys(["add", "copy", "fill", "full_like", "select_scatter", "slice_scatter", "sub"], (0, 1)),
    **dict.fromkeys(["empty", "empty_permuted", "empty_strided"], ()),
    "full": (1,),
    "constant_pad_nd": (0, 2),
    "where": (1, 2),
}
"""Operators that treat the two parts alike, each with the positions of its operands that have parts."""


def convert(operator: str, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], out: PartResult) -> Any:
    """A call that takes or gives a complex tensor."""
    short, attributes, example = operator.removeprefix("aten."), {**keywords, "out": out}, out.node.meta.get("val")
    if f"complex.{short}" in CONVERTERS:
        results = CONVERTERS.convert(f"complex.{short}", name, arguments, attributes)
        return Complex(*results) if _is_complex(example) else results[0]
    if short in _BY_PARTS and _is_complex(example):
        operands = [[_part(x, n) if at in _BY_PARTS[short] else x for at, x in enumerate(arguments)] for n in (0, 1)]
        if not any(isinstance(x, complex | Complex) for x in (*operands[0], *keywords.values())):
            parts = list(map(Complex, *(CONVERTERS.convert(operator, name, each, attributes) for each in operands)))
            return parts if isinstance(example, tuple | list) else parts[0]
    raise Error(f"node {name!r} ({operator}): it isn't supported for complex numbers")


def _part(x: Any, n: int) -> Any:
    """The real part, or if `n` is 1 the imaginary one, of a tensor, a number or a list of tensors."""
    if isinstance(x, Complex | complex):
        return x.imag if n else x.real
    if isinstance(x, list | tuple):
        return [_part(each, n) for each in x]
    if not n:
        return x
    return expanded(converted(0, x.dtype), x.shape) if isinstance(x, Value) else 0


def _promoted(x: Any, out: Result) -> Complex:
    return Complex(*(converted(_part(x, n), out.dtype) for n in (0, 1)))


def _turned(size: Value, angle: Value) -> Complex:
    return Complex(ops.multiply(size, ops.cos(angle)), ops.multiply(size, ops.sin(angle)))


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, ops.negative(z.imag))


# These have no form for real numbers.
_ONLY_COMPLEX: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag, *, out: Complex(expanded(real, out.shape), expanded(imag, out.shape)),
    "polar": _turned,
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
}
CONVERTERS.update({f"{kind}.{name}": each for name, each in _ONLY_COMPLEX.items() for kind in ("aten", "complex")})
CONVERTERS.update({"complex.abs": lambda z: hypotenuse(*z), "complex.angle": lambda z: ops.atan2(z.imag, z.real)})


@converts("aten.angle")
def _angle_of_real(x: Value, *, out: Result) -> Value:
    x = converted(x, out.dtype)
    return ops.where(ops.isnan(x), x, ops.where(ops.less(x, 0), converted(math.pi, x.dtype), 0))


@converts("complex.exp")
def _exp(z: Complex) -> Complex:
    y = _turned(ops.exp(z.real), z.imag)
    return Complex(y.real, ops.where(ops.equal(z.imag, 0), z.imag, y.imag))


@converts("complex.mul")
def _multiply(left: Any, right: Any, *, out: Result) -> Complex:
    (a, b), (c, d) = _promoted(left, out), _promoted(right, out)
    return Complex(
        ops.subtract(ops.multiply(a, c), ops.multiply(b, d)), ops.add(ops.multiply(a, d), ops.multiply(b, c))
    )


@converts("complex.div")
def _divide(left: Any, right: Any, *, out: Result) -> Complex:
    """Smith's method, which squares nothing and so doesn't overflow."""
    (a, b), (c, d) = _promoted(left, out), _promoted(right, out)
    is_wide = ops.greater_equal(ops.absolute(c), ops.absolute(d))
    # Otherwise both are first multiplied by -i.
    a, b, c, d = (ops.where(is_wide, *pair) for pair in ((a, b), (b, ops.negative(a)), (c, d), (d, ops.negative(c))))
    ratio = ops.where(ops.equal(c, 0), 0, ops.divide(d, c))
    below = ops.add(c, ops.multiply(d, ratio))
    above = ops.add(a, ops.multiply(b, ratio)), ops.subtract(b, ops.multiply(a, ratio))
    return Complex(*(ops.divide(part, below) for part in above))


def _normalised(y: Value, lengths: Sequence[Dim], normalisation: int, inverse: bool) -> Value:
    """PyTorch divides by nothing, by the root of the length, or by the length. Our inverse has done the last."""
    power = inverse - normalisation / 2
    count = product(lengths)
    if isinstance(count, int):
        return scaled(y, count**power)
    return ops.multiply(y, ops.power(converted(count, y.dtype), power)) if power else y


def _transformed(pairs: Value, axes: Sequence[int], inverse: bool) -> Value:
    for axis in axes:
        pairs = ops.dft(pairs, axis=axis, length=pairs.shape[axis], inverse=inverse)
    return pairs


@converts("aten._fft_c2c", "complex._fft_c2c")
def _fft(z: Complex, axes: Sequence[int], normalisation: int, forward: bool) -> Complex:
    y = _transformed(as_pairs(z), axes, inverse=not forward)
    return from_pairs(_normalised(y, [z.shape[axis] for axis in axes], normalisation, inverse=not forward))


@converts("aten._fft_r2c", "complex._fft_r2c")
def _real_fft(x: Value, axes: Sequence[int], normalisation: int, onesided: bool) -> Complex:
    y = ops.dft(ops.expand_dims(x, [-1]), axis=axes[-1], length=x.shape[axes[-1]], onesided=onesided)
    y = _transformed(y, axes[:-1], inverse=False)
    return from_pairs(_normalised(y, [x.shape[axis] for axis in axes], normalisation, inverse=False))


@converts("aten._fft_c2r", "complex._fft_c2r")
def _inverse_real_fft(z: Complex, axes: Sequence[int], normalisation: int, length: Dim) -> Value:
    z = from_pairs(_transformed(as_pairs(z), axes[:-1], inverse=True)) if axes[:-1] else z
    # The first bin and the middle one are their own mirror images, so their imaginary parts are never read.
    twice = ops.along_axis(ops.multiply(positions(z.shape[axes[-1]]), 2), axes[-1], z.ndim)
    is_real = ops.equal(ops.floor_mod(twice, converted(length, "int64")), 0)
    y = as_pairs(Complex(z.real, ops.where(is_real, 0, z.imag)))
    y = ops.squeeze(ops.dft(y, axis=axes[-1], length=length, inverse=True, onesided=True), [-1])
    return _normalised(y, [y.shape[axis] for axis in axes], normalisation, inverse=True)
