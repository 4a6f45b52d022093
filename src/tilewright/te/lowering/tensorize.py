"""Checks that a nest's inner loops compute what an intrinsic does, and puts the intrinsic in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import Buffer, Dim, Expr, Var, all_of, as_dim, as_index
from tilewright.ir.buffer import row_major_strides
from tilewright.ir.shapes import format_shape, is_one, product, ravel, same_shape
from tilewright.ir.stmt import Block, If
from tilewright.ir.traverse import rewriter, substitute_block, substituter
from tilewright.te.external import DeclaredBuffer, redirect
from tilewright.te.lowering.bounds import Bounds, Box
from tilewright.te.lowering.nest import Level, Nest, Place
from tilewright.te.lowering.threads import Launch
from tilewright.te.reduction import Reducer, principal_reduction
from tilewright.te.stage import ScheduleError
from tilewright.te.tensor import Axis, Read, Tensor, tensors_read


def tensorize(nest: Nest, bounds: Bounds, launch: Launch, around: Callable[..., Block]) -> tuple[int, Block]:
    """How many of the nest's loops are left to write, and what goes inside them. `around` writes loops."""
    match = _Match(nest, bounds)
    intrinsic, depth = match.intrinsic, match.depth
    guards, where = launch.storing(nest), nest.where[:-1]
    if not all(guard.free_vars.isdisjoint(match.moving) for guard in guards + where):
        raise match.refusal("the intrinsic would reach past the end of an axis. Choose factors that divide the extents")
    body, reset, update = map(match.bind, (intrinsic.body, intrinsic.reset, intrinsic.update))
    outer = [level for level in nest.levels[:depth] if level.axis.is_reduction and not level.runs_once]
    if any(level.thread for level in outer):
        raise match.refusal("it can't be combined with a reduction across threads")
    if not outer and body is not None:
        return depth, nest.guarded(guards + where, body)
    if update is None or (reset is None and body is None):
        raise match.refusal("a reduction loop lies outside it, so the intrinsic must give (body, reset, update)")
    if reset is None:
        assert body is not None
        starting = all_of(*(level.var.equal(0) for level in outer))
        return depth, nest.guarded(guards + where, (If(starting, body, update),))
    start = min(nest.first_reducing, depth)
    inside = nest.levels[start:depth]
    resets = around(nest, [x for x in inside if not x.axis.is_reduction], nest.guarded(guards, reset), bare=True)
    return start, resets + around(nest, inside, nest.guarded(guards + where, update))


class _Match:
    """Finds the view of the stage's tensors that each of the intrinsic's buffers stands for."""

    def __init__(self, nest: Nest, bounds: Bounds) -> None:
        assert nest.stage.tensorized is not None
        self.nest, self.bounds = nest, bounds
        self.axis, self.intrinsic = nest.stage.tensorized
        family_start = [n for n, level in enumerate(nest.levels) if level.axis is self.axis]
        if not family_start:
            raise self.refusal("it has been split or fused since. Tensorize last")
        self.depth = family_start[0]
        self.inner: list[Level] = nest.levels[self.depth :]
        if any(level.thread for level in self.inner):
            raise self.refusal("a loop inside it is bound to a thread")
        self.moving: dict[Var, tuple[Dim, Dim]] = {level.var: (0, level.extent) for level in self.inner}
        at_point = substituter(nest.point)
        self.values: dict[Var, Dim] = {var: at_point(value) for var, value in self.intrinsic.scalars.items()}
        self.views: dict[Buffer, tuple[Buffer, Expr]] = {}
        self._compare()

    def refusal(self, reason: str) -> ScheduleError:
        return self.nest.stage.refusal("tensorize", self.axis, reason)

    def bind(self, block: Block | None) -> Block | None:
        return None if block is None else redirect(substitute_block(block, self.values), self.views)

    def _compare(self) -> None:
        nest, op = self.nest, self.intrinsic.op
        reduction = principal_reduction(op.body)
        ours = nest.values if nest.reducer is None else [*nest.sources, nest.where[-1]]
        theirs = list(op.body) if reduction is None else [*reduction.sources, reduction.condition]
        different = self.refusal(
            f"the intrinsic '{self.intrinsic.name}' computes {op.body[0]}, which these loops don't"
        )
        inputs = tensors_read(*ours)
        if (
            len(inputs) != len(op.input_tensors)
            or len(ours) != len(theirs)
            or (nest.reducer is None) != (reduction is None)
        ):
            raise different
        if reduction is not None and nest.reducer is not None:
            plain = nest.values == nest.totals and all(x is reduction.sibling(n) for n, x in enumerate(op.body))
            if not (plain and _same_reducer(nest.reducer, reduction.reducer)):
                raise different

        origins: dict[Tensor, tuple[Tensor, list[Expr]]] = {}
        for tensor, model, declared in zip(inputs, op.input_tensors, self.intrinsic.inputs, strict=True):
            reads = [read.operands for read in nest.reads([tensor])]
            origins[model] = tensor, self._view(tensor, self.bounds.places[tensor], reads, model, declared)
        point: dict[Axis, Expr] = {}
        for tensor, place, model, declared in zip(
            nest.stage.op.outputs, nest.places, op.outputs, self.intrinsic.outputs, strict=True
        ):
            origin = self._view(tensor, place, [nest.indices], model, declared)
            offsets = [index - first for index, first in zip(nest.indices, origin, strict=True)]
            point.update(zip(op.axis, offsets[len(offsets) - model.ndim :], strict=True))
        spatial = [level.extent for level in self.inner if not level.axis.is_reduction]
        if not same_shape([product(spatial)], [product(self._sizes(op.outputs[0].shape))]):
            raise self.refusal("these loops don't cover a whole box of the output")
        loops = [level for level in self.inner if level.axis.is_reduction and not level.runs_once]
        axes = [axis for axis in op.reduce_axis if not is_one(axis.extent)]
        self._unify([axis.extent for axis in axes], [level.extent for level in loops], "the reduction")
        point.update({axis: as_index(axis.begin) for axis in op.reduce_axis})
        point.update((axis, level.var + as_index(axis.begin)) for axis, level in zip(axes, loops, strict=True))

        def move(node: Expr) -> Expr:
            if not (isinstance(node, Read) and node.tensor in origins):
                return node
            tensor, origin = origins[node.tensor]
            indices = [0] * (tensor.ndim - node.tensor.ndim) + [*node.operands]
            return tensor[[first + index for first, index in zip(origin, indices, strict=True)]]

        simplify, place_axes = self.bounds.analyzer.simplify, substituter({**self.values, **point})
        if any(simplify(a) is not simplify(rewriter(move)(place_axes(b))) for a, b in zip(ours, theirs, strict=True)):
            raise different

    def _view(
        self, tensor: Tensor, place: Place, reads: Sequence[Sequence[Expr]], model: Tensor, declared: DeclaredBuffer
    ) -> list[Expr]:
        """The first element of the part of `tensor` that the inner loops touch."""
        box = self.bounds.box(reads, tensor.shape, self.moving)
        extents, leading = [extent for _, extent in box], tensor.ndim - model.ndim
        if leading < 0 or not all(map(is_one, extents[:leading])) or tensor.dtype != model.dtype:
            wanted, found = f"{model.dtype}{format_shape(model.shape)}", f"{tensor.dtype}{format_shape(extents)}"
            raise self.refusal(f"the intrinsic takes a {wanted}, but these loops touch a {found} of '{tensor.name}'")
        for shape in (model.shape, declared.shape):
            self._unify(shape, extents[leading:], f"the part of '{tensor.name}'")
        origin = [first for first, _ in box]
        if declared.elem_offset is not None:
            self.values[declared.elem_offset] = 0
        if self.intrinsic.uses_fragments and self.bounds.schedule[tensor].holds_fragments:
            self._view_fragments(tensor, place, box, declared)
            return origin
        strides = self._strides(tensor, place, box)[leading:]
        pairs = zip(declared.strides, strides, extents[leading:], strict=True)
        used = [(wanted, found) for wanted, found, extent in pairs if isinstance(wanted, Var) or not is_one(extent)]
        hint = "; declare the intrinsic's buffer with variables as strides"
        self._unify(
            [wanted for wanted, _ in used], [found for _, found in used], f"the strides of '{tensor.name}'", hint
        )
        self.views[declared] = place.buffer, place[origin].operands[0]
        return origin

    def _strides(self, tensor: Tensor, place: Place, box: Box) -> Sequence[Dim]:
        if not place.layouts:
            return place.buffer.strides[len(place.copy) :]
        analyzer, steps = self.bounds.analyzer, [Var("step", is_size=True) for _ in box]
        for step, (_, extent) in zip(steps, box, strict=True):
            analyzer.bind(step, extent)
        moved = place[[first + step for (first, _), step in zip(box, steps, strict=True)]].operands[0]
        terms = analyzer.polynomial(moved).terms
        strides = [terms.get((step,), 0) for step in steps]
        rest = moved - sum(step * stride for step, stride in zip(steps, strides, strict=True))
        if not analyzer.simplify(rest).free_vars.isdisjoint(steps):
            raise self.refusal(f"in its transformed layout, that part of '{tensor.name}' has no strides")
        return strides

    def _view_fragments(self, tensor: Tensor, place: Place, box: Box, declared: DeclaredBuffer) -> None:
        """Fragments have no layout, so the parts that an intrinsic takes are simply kept one after another."""
        firsts = [*place.copy, *(first - start for (first, _), start in zip(box, place.origin, strict=True))]
        extents = [1] * len(place.copy) + [extent for _, extent in box]
        if not all(self.bounds.analyzer.prove((i % n).equal(0)) for i, n in zip(firsts, extents, strict=True)):
            raise self.refusal(f"the parts of '{tensor.name}' that it takes overlap, which fragments can't")
        if self.bounds.fragment_parts.setdefault(place.buffer, extents) != extents:
            raise self.refusal(f"another intrinsic cuts '{tensor.name}' into other parts than {format_shape(extents)}")
        counts = [size // extent for size, extent in zip(place.buffer.shape, extents, strict=True)]
        part = ravel([first // extent for first, extent in zip(firsts, extents, strict=True)], counts)
        self.views[declared] = place.buffer, as_index(part) * product(extents)
        dense = row_major_strides(self._sizes(declared.shape))
        self.values.update((x, n) for x, n in zip(declared.strides, dense, strict=True) if isinstance(x, Var))

    def _sizes(self, sizes: Sequence[Dim]) -> list[Dim]:
        return [as_dim(substituter(self.values)(as_index(size))) for size in sizes]

    def _unify(self, wanted: Sequence[Dim], found: Sequence[Dim], what: str, hint: str = "") -> None:
        for size, actual in zip(wanted, found, strict=False):
            if isinstance(size, Var):
                self.values.setdefault(size, actual)
        if not same_shape(self._sizes(wanted), [as_dim(as_index(size)) for size in found]):
            raise self.refusal(
                f"for {what}, the intrinsic needs {format_shape(wanted)}, not {format_shape(found)}{hint}"
            )


def _same_reducer(a: Reducer, b: Reducer) -> bool:
    return a.identity == b.identity and tuple(b.combine(a.left, a.right)) == a.combined
