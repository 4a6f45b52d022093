"""Convolution and pooling over any number of spatial axes, on tensors of shape (batch, channels, *spatial).

That order is only their meaning. How they lie in memory is chosen when a graph is compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright import ir, te
from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_dim
from tilewright.ir.shapes import Shape, ceil_div, format_shape, is_one, larger, product, same_shape, smaller
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.linear import matmul
from tilewright.ops.movement import pad, reshape, transpose
from tilewright.ops.pointwise import cast
from tilewright.ops.products import Contraction, Index, IndexMap
from tilewright.ops.properties import Application, Arrangement, Backward, Channels, Magnitude, Properties, TensorLike
from tilewright.ops.rules import Requirements, accumulator, same_dtype, widen
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Axis


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. With `ceil`, a last window that overhangs the padding counts too."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    ceil: bool = False

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise Error("a window's size, stride and dilation must be positive")

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: Dim) -> Dim:
        room = extent + self.before + self.after - self.reach
        if not self.ceil:
            return as_dim(room // self.stride + 1)
        # A window must not start in the padding after the data.
        return smaller(as_dim(ceil_div(room, self.stride) + 1), ceil_div(extent + self.before, self.stride))

    def source(self, position: Dim, tap: Dim) -> Expr:
        return ir.as_index(position * self.stride + tap * self.dilation - self.before)

    def shared_sources(self, count: int) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each offset in the input under `count` neighbouring positions, with the positions and taps that use it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for position in range(count):
            for tap in range(self.size):
                uses.setdefault(position * self.stride + tap * self.dilation, []).append((position, tap))
        return sorted(uses.items())

    def padded_to_same(self, extent: Dim, *, extra_before: bool = False) -> Slide:
        """With the padding that gives ceil(extent / stride) positions."""
        total = larger(as_dim((ceil_div(extent, self.stride) - 1) * self.stride + self.reach - extent), 0)
        small, large = as_dim(total // 2), as_dim(total - total // 2)
        return Slide(self.size, self.stride, self.dilation, *((large, small) if extra_before else (small, large)))


ON_IMAGES = Properties(arrangement=Arrangement.CHANNELS_LAST)


def inside(indices: Sequence[Expr], extents: Sequence[Dim]) -> Expr:
    return ir.all_of(*((index >= 0) & (index < extent) for index, extent in zip(indices, extents, strict=True)))


def _positions(x: Tensor, window: Sequence[Slide], requires: Requirements) -> Shape:
    if x.ndim != len(window) + 2:
        raise Error(f"a {len(window)}-D window needs a tensor with {len(window) + 2} axes, not {format_shape(x.shape)}")
    counts = tuple(slide.positions(extent) for slide, extent in zip(window, x.shape[2:], strict=True))
    sizes = format_shape([slide.reach for slide in window])
    requires.that(ir.all_of(*(count > 0 for count in counts)), f"a {sizes} window doesn't fit {format_shape(x.shape)}")
    return counts


def _taps(window: Sequence[Slide], position: Sequence[Expr]) -> tuple[list[Axis], list[Expr]]:
    """Reduction axes over the window, and the input's indices under them."""
    taps = [te.reduce_axis(slide.size, f"r{n}") for n, slide in enumerate(window)]
    return taps, [slide.source(at, tap) for slide, at, tap in zip(window, position, taps, strict=True)]


def _require_weights_fit(
    fits: Callable[[], Expr], x: Tensor, w: Tensor, window: Sequence[Slide], groups: int
) -> Requirements:
    requires = Requirements()
    message = f"weights of shape {format_shape(w.shape)} don't fit an input of shape {format_shape(x.shape)}"
    message += f" in {groups} groups" * (groups != 1)
    requires.that(x.ndim == w.ndim > 2 and groups > 0 and same_shape(w.shape[2:], [s.size for s in window]), message)
    requires.that(fits() & ir.equal(w.shape[0] % groups, 0), message)
    return requires


def describe_conv(call: Application, *, is_transposed: bool = False) -> Contraction:
    # Channels are counted by the weights, whose sizes may be known where the input's are only checked to equal them.
    w, window, groups = call.operands[1], call.attrs["window"], call.attrs.get("groups", 1)
    group, first, second = Index(groups), Index(as_dim(w.shape[0] // groups)), Index(w.shape[1])
    inner, column = (first, second) if is_transposed else (second, first)
    image, _, *positions = map(Index, call.output.shape)
    taps = [Index(slide.size) for slide in window]
    return Contraction(
        batch=[group],
        rows=[image, *positions],
        column=column,
        inner=inner,
        left=IndexMap(image, (group, inner), *positions),
        right=IndexMap((group, first), second, *taps),
        result=IndexMap(image, (group, column), *positions),
        window=window,
        taps=taps,
        is_transposed=is_transposed,
    )


@operator(Kind.HEAVY, Properties(arrangement=Arrangement.ROW_MAJOR))
def _patches(x: Tensor, *, window: Sequence[Slide], positions: Shape, groups: int) -> Tensor:
    """What each tap reads: (groups, batch, *positions, *window, channels of a group)."""
    rank, channels = len(window), as_dim(x.shape[1] // groups)

    def element(group: Expr, n: Expr, *i: Expr) -> Expr:
        at = list(map(Slide.source, window, i[:rank], i[rank:-1]))
        return ir.if_then_else(inside(at, x.shape[2:]), x[(n, group * channels + i[-1], *at)], 0)

    return compute((groups, x.shape[0], *positions, *(slide.size for slide in window), channels), element, "patches")


def conv_weight_gradient(cotangent: AnyTensor, x: AnyTensor, window: Sequence[Slide], groups: int = 1) -> AnyTensor:
    """The gradient at the weights of `conv`, as a matrix product that sums over the batch and the positions."""
    (batch, outputs, *positions), rank = cotangent.shape, len(window)
    depth, taps, inputs = product([batch, *positions]), [slide.size for slide in window], as_dim(x.shape[1] // groups)
    patches = _patches(x, window=tuple(window), positions=tuple(positions), groups=groups)
    rows = reshape(transpose(cotangent, axes=(1, 0, *range(2, rank + 2))), shape=(groups, outputs // groups, depth))
    sums = matmul(rows, reshape(patches, shape=(groups, depth, product([*taps, inputs]))))
    return transpose(reshape(sums, shape=(outputs, *taps, inputs)), axes=(0, rank + 1, *range(1, rank + 1)))


def _conv_gradient(call: Backward, position: int) -> TensorLike | None:
    g, window, groups = call.cotangent, call.attrs["window"], call.attrs.get("groups", 1)
    x, w = (cast(operand, dtype=g.dtype) for operand in call.operands)
    if groups > 1 and is_one(w.shape[1]):
        return None  # a depthwise convolution has no matrices to multiply
    if position == 1:
        return conv_weight_gradient(g, x, window, groups)
    # The end of the input that no window reached is padding that the transposed convolution must not cut.
    ends = zip(window, g.shape[2:], x.shape[2:], strict=True)
    back = [
        Slide(s.size, s.stride, s.dilation, s.before, as_dim((n - 1) * s.stride + s.reach - s.before - size))
        for s, n, size in ends
    ]
    return conv_transpose(g, w, window=tuple(back), groups=groups)


def _conv_transpose_gradient(call: Backward, position: int) -> TensorLike:
    g, window, groups = call.cotangent, call.attrs["window"], call.attrs.get("groups", 1)
    x, w = (cast(operand, dtype=g.dtype) for operand in call.operands)
    if position == 1:
        return conv_weight_gradient(x, g, window, groups)
    cropped = pad(g, widths=((0, 0), (0, 0), *((smaller(s.before, 0), smaller(s.after, 0)) for s in window)))
    forth = [Slide(s.size, s.stride, s.dilation, larger(s.before, 0), larger(s.after, 0)) for s in window]
    return conv(cropped, w, window=tuple(forth), groups=groups)


@operator(
    Kind.HEAVY,
    Properties(
        contraction=describe_conv,
        arrangement=Arrangement.CHANNELS_LAST,
        channels=Channels(of_result=1, of_weights=0),
        magnitude=Magnitude.PRODUCT,
        factors=2,
        keeps_wide_sums=True,
        gradient=_conv_gradient,
    ),
)
def conv(x: Tensor, w: Tensor, *, window: Sequence[Slide], groups: int = 1, out_dtype: str | None = None) -> Tensor:
    """`w` has the shape (output channels, input channels of a group, *window)."""
    dtype = as_dtype(out_dtype) if out_dtype else same_dtype(x, w)
    requires = _require_weights_fit(lambda: ir.equal(x.shape[1], w.shape[1] * groups), x, w, window, groups)
    wide = accumulator(dtype)

    def element(n: Expr, channel: Expr, *position: Expr) -> Expr:
        c = te.reduce_axis(w.shape[1], "rc")
        taps, at = _taps(window, position)
        first = channel // (w.shape[0] // groups) * w.shape[1] if groups > 1 else 0
        value = ir.if_then_else(inside(at, x.shape[2:]), ir.cast(x[(n, first + c, *at)], wide), 0)
        return ir.cast(te.sum(value * ir.cast(w[(channel, c, *taps)], wide), [c, *taps]), dtype)

    return compute((x.shape[0], w.shape[0], *_positions(x, window, requires)), element, "conv", requires)


@operator(
    Kind.HEAVY,
    Properties(
        contraction=lambda call: describe_conv(call, is_transposed=True),
        flops=lambda call: 2 * product(call.operands[0].shape) * product(call.operands[1].shape[1:]),
        arrangement=Arrangement.CHANNELS_LAST,
        magnitude=Magnitude.PRODUCT,
        factors=2,
        keeps_wide_sums=True,
        gradient=_conv_transpose_gradient,
    ),
)
def conv_transpose(
    x: Tensor, w: Tensor, *, window: Sequence[Slide], groups: int = 1, out_dtype: str | None = None
) -> Tensor:
    """`w` has the shape (input channels, output channels of a group, *window). The padding is cut from the result."""
    dtype = as_dtype(out_dtype) if out_dtype else same_dtype(x, w)
    requires = _require_weights_fit(lambda: ir.equal(x.shape[1], w.shape[0]), x, w, window, groups)
    per_group = w.shape[0] // groups

    def element(n: Expr, channel: Expr, *position: Expr) -> Expr:
        c = te.reduce_axis(per_group, "rc")
        taps = [te.reduce_axis(slide.size, f"r{axis}") for axis, slide in enumerate(window)]
        spread = [at + s.before - tap * s.dilation for s, at, tap in zip(window, position, taps, strict=True)]
        at = [index // slide.stride for index, slide in zip(spread, window, strict=True)]
        hits = ir.all_of(*((index % slide.stride).equal(0) for index, slide in zip(spread, window, strict=True)))
        source = channel // w.shape[1] * per_group + c
        term = widen(x[(n, source, *at)]) * widen(w[(source, channel % w.shape[1], *taps)])
        return ir.cast(te.sum(term, [*taps, c], where=hits & inside(at, x.shape[2:])), dtype)

    spatial = [
        (size - 1) * s.stride + s.reach - s.before - s.after for size, s in zip(x.shape[2:], window, strict=True)
    ]
    return compute((x.shape[0], w.shape[1] * groups, *spatial), element, "conv_transpose", requires)


def _has_one_tap(call: Application) -> bool:
    return all(slide == Slide(1) for slide in call.attrs["window"])


@operator(Kind.HEAVY, replace(ON_IMAGES, selects=True, is_identity=_has_one_tap))
def max_pool(x: Tensor, *, window: Sequence[Slide]) -> Tensor:
    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        taps, at = _taps(window, position)
        return te.max(x[(n, c, *at)], taps, where=inside(at, x.shape[2:]))

    requires = Requirements()
    return compute((*x.shape[:2], *_positions(x, window, requires)), element, "max_pool", requires)


def averaged_count(window: Sequence[Slide], position: Sequence[Dim], extents: Shape, count_padding: bool) -> Expr:
    """How many taps of the window at `position` an average counts."""
    count = ir.as_index(1)
    for slide, at, extent in zip(window, position, extents, strict=True):
        low, high = (-slide.before, extent + slide.after) if count_padding else (0, extent)
        first = ir.maximum(ceil_div(low - slide.source(at, 0), slide.dilation), 0)
        count = count * (ir.minimum(ceil_div(high - slide.source(at, 0), slide.dilation), slide.size) - first)
    return count


@operator(Kind.HEAVY, replace(ON_IMAGES, is_identity=_has_one_tap))
def average_pool(x: Tensor, *, window: Sequence[Slide], count_padding: bool = False) -> Tensor:
    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        taps, at = _taps(window, position)
        total = te.sum(widen(x[(n, c, *at)]), taps, where=inside(at, x.shape[2:]))
        count = ir.cast(averaged_count(window, position, x.shape[2:], count_padding), total.dtype)
        return ir.cast(ir.binary("div", total, count), x.dtype)

    requires = Requirements()
    return compute((*x.shape[:2], *_positions(x, window, requires)), element, "average_pool", requires)
