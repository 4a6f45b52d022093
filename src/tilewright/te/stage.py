"""A stage: how one operation's loops are cut, ordered and run, and where it is computed."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tilewright.dtype import BOOL, INT32
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, ExprLike, Loop, as_dim, as_expr, cast
from tilewright.ir.expr import Arithmetic, constant_value
from tilewright.te import fragments
from tilewright.te.intrinsic import IntrinsicOp, TensorIntrin
from tilewright.te.layout import Layout, find_layout, laid_out
from tilewright.te.recurrence import ScanOp
from tilewright.te.reduction import can_regroup, principal_reduction
from tilewright.te.relations import Fuse, Relation, Split, derived_from, fused_extent, split_extents
from tilewright.te.tensor import Axis, ComputeOp, Operation, PlaceholderOp, Tensor

SCOPES = ("global", "shared", "warp", "local", *fragments.SCOPES)
_PRAGMAS = (
    "auto_unroll_max_step",
    "import_llvm",
    "parallel_barrier_when_finish",
    "parallel_launch_point",
    "parallel_stride_pattern",
    "unroll_explicit",
)


class ScheduleError(Error, ValueError):
    """A schedule that can't be carried out, or that would change the result."""


class ThreadAxis(Axis):
    """An index of a GPU's launch, or a virtual thread. Its extent comes from the loops that are bound to it."""

    __slots__ = ("tag",)
    tag: str

    @property
    def is_virtual(self) -> bool:
        return "Idx" not in self.tag


def thread_axis(tag: str, name: str = "", extent: ExprLike | None = None) -> ThreadAxis:
    if not (isinstance(tag, str) and re.fullmatch(r"(block|thread)Idx\.[xyz]|[vc]thread(\.[xyz])?", tag)):
        raise ScheduleError(f"there is no thread axis {tag!r}; use blockIdx.x|y|z, threadIdx.x|y|z or vthread")
    axis = ThreadAxis(name or tag, 1 if extent is None else extent, dtype=INT32)
    axis.tag = tag
    return axis


def list_axes(axes: Iterable[Axis]) -> str:
    return ", ".join(f"'{axis.name}'" for axis in axes) or "none"


class Stage:
    """`op` is what the stage computes now; caching and `rfactor` change it. Other stages read `origin_op`'s tensors."""

    def __init__(self, op: Operation, *, is_output: bool = False) -> None:
        self.op = self.origin_op = op
        self.is_output = is_output
        self.leaves: list[Axis] = [op.scan_axis] if isinstance(op, ScanOp) else []
        """The loops, outermost first."""
        if isinstance(op, ComputeOp):
            self.leaves = [*op.axis, *op.reduce_axis]
        self.relations: list[Relation] = []
        self.kinds: dict[Axis, Loop] = {}
        self.threads: dict[Axis, ThreadAxis] = {}
        self.pragmas: list[tuple[Axis, str, Any]] = []
        self.prefetches: list[tuple[Tensor, Axis, Dim]] = []
        self.alignments: dict[Axis, tuple[int, int]] = {}
        self.storage_order: tuple[Axis, ...] = ()
        self.tensorized: tuple[Axis, TensorIntrin] | None = None
        if isinstance(op, IntrinsicOp):
            self.leaves = [*(axis for axis in self.leaves if axis not in op.inner), *op.inner]
            self.tensorized = op.inner[0], op.intrinsic
        self.layouts: list[Layout] = []
        self.attachment: tuple[Stage, Axis] | None = None
        self._layout_loops: list[Axis] = []
        self.inlined = self.double_buffered = False
        self.scope = ""
        self.store_predicate: Expr | None = None
        self.launched_threads: tuple[ThreadAxis, ...] = ()

    @property
    def name(self) -> str:
        return self.op.name

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, loops=[{', '.join(axis.name for axis in self.leaves)}])"

    # Cutting and ordering loops

    def split(
        self, parent: Axis, factor: ExprLike | None = None, nparts: ExprLike | None = None, *, shift: bool = False
    ) -> tuple[Axis, Axis]:
        """An outer and an inner loop. `factor` is the extent of the inner, or `nparts` that of the outer.

        With `shift`, the last part is moved back to fit, so the stages that are computed inside it need no guard.
        """
        position = self._free_position("split", parent)
        if shift and self.require_compute("split").reduce_axis:
            reason = (
                "shift=True could count a reduction's terms twice. Use cache_write, and split the stage that copies"
            )
            raise self.refusal("split", parent, reason)
        given = nparts if factor is None else factor
        if given is None or (factor is not None and nparts is not None):
            raise self.refusal("split", parent, "give either factor or nparts")
        count = self._count("split", parent, given)
        outer, inner = (
            Axis(f"{parent.name}.{part}", extent, is_reduction=parent.is_reduction, dtype=parent.dtype)
            for part, extent in zip(
                ("outer", "inner"), split_extents(parent.extent, count, factor is None), strict=True
            )
        )
        self.relations.append(Split(parent, outer, inner, count, counts_parts=factor is None, shifts=shift))
        self.leaves[position : position + 1] = outer, inner
        if parent in self.kinds:
            kind = self.kinds.pop(parent)
            self.kinds[outer if kind is Loop.PARALLEL else inner] = kind
        return outer, inner

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: ExprLike, y_factor: ExprLike
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """The loops (x outer, y outer, x inner, y inner), in that order."""
        self._free_position("tile", y_parent)
        self._count("tile", y_parent, y_factor)
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def fuse(self, *axes: Axis) -> Axis:
        """One loop for several adjacent ones. With none, a new outermost loop that runs once."""
        self.require_compute("fuse axes of")
        positions = sorted(self._free_position("fuse", axis) for axis in axes)
        first = positions[0] if axes else 0
        if positions != list(range(first, first + len(axes))):
            order = list_axes(self.leaves)
            raise self.refusal("fuse", axes, f"they are not adjacent. The loops are {order}; reorder them first")
        if len({axis.is_reduction for axis in axes}) > 1:
            raise self.refusal("fuse", axes, "a reduction axis can only be fused with other reduction axes")
        if len(axes) == 1:
            return axes[0]
        parents = tuple(self.leaves[first : first + len(axes)])
        name = ".".join([*(axis.name for axis in parents), "fused"])
        extent = fused_extent([axis.extent for axis in parents])
        fused = Axis(name, extent, is_reduction=any(axis.is_reduction for axis in parents))
        self.relations.append(Fuse(parents, fused))
        self.leaves[first : first + len(axes)] = [fused]
        if any([self.kinds.pop(axis, None) is Loop.PARALLEL for axis in parents]):
            self.kinds[fused] = Loop.PARALLEL
        return fused

    def reorder(self, *axes: Axis) -> None:
        """Puts the named loops in this order, in the places that they have among the others."""
        positions = sorted(self.position("reorder", axis) for axis in axes)
        if len(set(positions)) != len(axes):
            raise self.refusal("reorder", axes, "one of them is named twice")
        before = [self.leaves[position] for position in positions]
        if [axis for axis in before if axis.is_reduction] != [axis for axis in axes if axis.is_reduction]:
            self.require_regroupable("reorder", axes, only_reordered=True)
        for position, axis in zip(positions, axes, strict=True):
            self.leaves[position] = axis

    # How loops run

    def vectorize(self, var: Axis) -> None:
        self._mark("vectorize", var, Loop.VECTORIZED)

    def unroll(self, var: Axis) -> None:
        self._mark("unroll", var, Loop.UNROLLED)

    def parallel(self, var: Axis) -> None:
        self._mark("parallelize", var, Loop.PARALLEL)

    def bind(self, ivar: Axis, thread_ivar: ThreadAxis) -> None:
        """Maps a loop to a `thread_axis`. A reduction axis on threadIdx is reduced across the block's threads."""
        self.require_compute("bind axes of")
        self.position("bind", ivar)
        if not isinstance(thread_ivar, ThreadAxis):
            raise self.refusal("bind", ivar, f"{thread_ivar!r} was not made by thread_axis()")
        tag = thread_ivar.tag
        if ivar in self.threads and self.threads[ivar].tag != tag:
            raise self.refusal("bind", ivar, f"it is bound to {self.threads[ivar].tag} already")
        taken = [axis for axis, thread in self.threads.items() if thread.tag == tag and axis is not ivar]
        if taken and not thread_ivar.is_virtual:
            raise self.refusal(
                "bind", ivar, f"{tag} is taken by {list_axes(taken)}. Fuse the two, or use another index"
            )
        if ivar.is_reduction and not tag.startswith("threadIdx"):
            raise self.refusal("bind", ivar, f"a reduction axis can't run on {tag}. Use threadIdx, or rfactor it first")
        if ivar.is_reduction:
            self.require_regroupable("bind", ivar)
        self.threads[ivar] = thread_ivar

    def env_threads(self, threads: ThreadAxis | Sequence[ThreadAxis]) -> None:
        """Names threads as places for `compute_at`, outside all of this stage's loops."""
        self.launched_threads = (threads,) if isinstance(threads, Axis) else tuple(threads)
        if not all(isinstance(thread, ThreadAxis) for thread in self.launched_threads):
            raise ScheduleError(f"env_threads of stage '{self.name}' takes axes made by thread_axis()")

    def pragma(self, var: Axis, pragma_type: str, pragma_value: Any = None) -> None:
        if pragma_type in ("unroll", "vectorize"):
            return getattr(self, pragma_type)(var)
        self.position("put a pragma on", var)
        if pragma_type not in _PRAGMAS:
            known = ", ".join(_PRAGMAS)
            raise self.refusal("put a pragma on", var, f"{pragma_type!r} is unknown. The pragmas are {known}")
        value = constant_value(pragma_value)
        wanted = {"auto_unroll_max_step": numbers.Integral, "import_llvm": str}.get(pragma_type, object)
        if not isinstance(value, wanted):
            raise self.refusal("put a pragma on", var, f"{pragma_type} can't have the value {pragma_value!r}")
        if pragma_type == "import_llvm" and os.path.isfile(str(value)):
            value = Path(str(value)).read_text()
        self.pragmas.append((var, pragma_type, value))

    def prefetch(self, tensor: Tensor, var: Axis, offset: ExprLike) -> None:
        """In each iteration of `var`, asks the cache for what the one `offset` later will read of `tensor`."""
        self.position("prefetch at", var)
        self.prefetches.append((tensor, var, as_dim(offset)))

    def tensorize(self, var: Axis, tensor_intrin: TensorIntrin) -> None:
        """Replaces the loops from `var` inward with an intrinsic that computes the same."""
        self.require_compute("tensorize")
        self.position("tensorize", var)
        if not isinstance(tensor_intrin, TensorIntrin):
            raise self.refusal("tensorize", var, f"{tensor_intrin!r} was not made by decl_tensor_intrin()")
        self.tensorized = var, tensor_intrin

    # Where the stage is computed and stored

    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """Computes, inside that loop of `parent`, only what is needed there."""
        self.require_compute("move")
        if not isinstance(parent, Stage):
            raise ScheduleError(f"compute_at of stage '{self.name}' takes a stage, such as s[tensor], not {parent!r}")
        if parent is self or (parent.depth_of(scope) is None and scope not in parent.launched_threads):
            reason = (
                "a stage can't lie inside itself" if parent is self else f"its loops are {list_axes(parent.leaves)}"
            )
            raise ScheduleError(f"can't compute stage '{self.name}' at axis '{scope}' of '{parent.name}': {reason}")
        self.attachment, self.inlined = (parent, scope), False

    def compute_inline(self) -> None:
        """Puts the definition in the place of each read."""
        if self.require_compute("inline").reduce_axis:
            raise ScheduleError(f"can't inline stage '{self.name}': it is a reduction. Use compute_at instead")
        self.attachment, self.inlined = None, True

    def compute_root(self) -> None:
        self.attachment, self.inlined = None, False

    def set_scope(self, scope: str) -> None:
        kind = scope if scope in SCOPES or not isinstance(scope, str) else scope.partition(".")[0]
        if kind not in (*SCOPES, ""):
            raise ScheduleError(f"stage '{self.name}' can't be stored in {scope!r}; the scopes are {', '.join(SCOPES)}")
        self.scope = kind

    @property
    def holds_fragments(self) -> bool:
        return self.scope in fragments.SCOPES

    @property
    def runs_in_warps(self) -> bool:
        """Whether its intrinsic works on fragments, so that the threads of a warp must all run it."""
        return self.tensorized is not None and self.tensorized[1].uses_fragments

    def set_store_predicate(self, predicate: ExprLike) -> None:
        """Stores the result only where `predicate` holds, such as in one thread of those that reduced it."""
        self.store_predicate = cast(predicate, BOOL)

    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pads the stride of one of the operation's own axes to a multiple of `factor`, plus `offset`."""
        own = self.require_compute("align").axis
        if axis not in own:
            raise self.refusal("align", axis, f"only the axes of its storage have strides: {list_axes(own)}")
        self.alignments[axis] = int(self._count("align", axis, factor)), int(offset)  # type: ignore[arg-type]

    def reorder_storage(self, *axes: Axis) -> None:
        """Lays the operation's own axes out in this order, the last one contiguous. An argument stays row-major."""
        own = self.require_compute("reorder the storage of").axis
        if len(axes) != len(own) or set(axes) != set(own):
            raise self.refusal("store", axes, f"name each axis of its storage once: {list_axes(own)}")
        self.storage_order = axes

    def transform_layout(self, mapping: Callable[..., Sequence[ExprLike]]) -> list[Axis] | None:
        """Stores the element at some indices at `mapping(*indices)`, so an argument's array takes that shape.

        A compute's spatial loops then follow the new order, and are returned.
        """
        if not isinstance(self.op, ComputeOp | PlaceholderOp):
            self.require_compute("lay out")
        shape = laid_out(self.layouts, self.op.outputs[0].shape)
        layout, loops = find_layout(mapping, shape), None
        if isinstance(self.op, ComputeOp):
            spatial = [axis for axis in self.leaves if not axis.is_reduction]
            if list(map(id, spatial)) != list(map(id, self._layout_loops or self.op.axis)):
                raise self.refusal("lay out", spatial, "they have been changed. Transform the layout first")
            loops = self._layout_loops = self._follow(layout, spatial)
        self.layouts.append(layout)
        return loops

    def _follow(self, layout: Layout, spatial: Sequence[Axis]) -> list[Axis]:
        parts, unused = {}, []
        for number, axis in enumerate(spatial):
            digits = layout.digits_of(number)
            for digit in digits[:-1]:
                axis, parts[digit] = self.split(axis, digit.count)
            if digits:
                parts[digits[-1]] = axis
            else:
                unused.append(axis)
        groups = [[parts[digit] for digit in digits] for digits in layout.axes]
        groups[0][:0] = unused
        self.reorder(*(axis for group in groups for axis in group), *(x for x in self.leaves if x.is_reduction))
        return [self.fuse(*group) for group in groups]

    def double_buffer(self) -> None:
        """Alternates between two copies of a shared buffer, which saves one of the two barriers around a refill."""
        self.double_buffered = True

    # Queries and checks

    def depth_of(self, axis: Axis) -> int | None:
        """How many loops lie around the place where `axis` has one value, even if it has been split or fused since."""
        family = derived_from(axis, self.relations)
        return max((n + 1 for n, leaf in enumerate(self.leaves) if leaf in family), default=None)

    def refusal(self, verb: str, axes: Any, reason: str) -> ScheduleError:
        what = f"axes {list_axes(axes)}" if isinstance(axes, tuple | list) else f"axis '{axes}'"
        return ScheduleError(f"can't {verb} {what} of stage '{self.name}': {reason}")

    def position(self, verb: str, axis: Axis) -> int:
        if not (isinstance(axis, Axis) and axis in self.leaves):
            used = isinstance(axis, Axis) and any(axis in relation.parents for relation in self.relations)
            reason = "it has been split or fused" if used else "it is not one of this stage's loops"
            raise self.refusal(verb, axis, f"{reason}. The loops are {list_axes(self.leaves)}")
        return self.leaves.index(axis)

    def require_regroupable(self, verb: str, axes: Any, *, only_reordered: bool = False) -> None:
        reduction = principal_reduction(self.require_compute(verb).body)
        if reduction is not None and not can_regroup(reduction.reducer, only_reordered=only_reordered):
            reason = f"the reducer '{reduction.reducer.name}' gives another result when its values are regrouped"
            raise self.refusal(verb, axes, f"{reason}. Keep its reduction loops serial and in their order")

    def require_compute(self, verb: str) -> ComputeOp:
        if not isinstance(self.op, ComputeOp):
            kind = "a placeholder" if isinstance(self.op, PlaceholderOp) else "a scan or an extern"
            raise ScheduleError(f"can't {verb} stage '{self.name}': it is {kind}, not a compute()")
        return self.op

    def _free_position(self, verb: str, axis: Axis) -> int:
        position = self.position(verb, axis)
        if isinstance(self.op, ScanOp):
            raise self.refusal(verb, axis, "a scan's steps run one by one. Schedule its update instead")
        if axis in self.threads:
            raise self.refusal(verb, axis, f"it is bound to {self.threads[axis].tag}. Bind it afterwards")
        return position

    def _count(self, verb: str, axis: Axis, count: Any) -> Dim:
        is_number = isinstance(count, Arithmetic) or hasattr(count, "__index__")
        size = as_dim(count) if is_number and as_expr(count).dtype.is_integer else 0
        if isinstance(size, int) and size < 1:
            raise self.refusal(verb, axis, f"the factor must be a positive integer, not {count!r}")
        return size

    def _mark(self, verb: str, axis: Axis, kind: Loop) -> None:
        self.position(verb, axis)
        if isinstance(self.op, ScanOp) and kind is not Loop.UNROLLED:
            raise self.refusal(verb, axis, "a scan's steps run one by one. Schedule its update instead")
        if axis.is_reduction and kind is not Loop.UNROLLED:
            advice = f"Use s.rfactor({self.name}, {axis.name}) first, then {verb} the new spatial axis"
            raise self.refusal(verb, axis, f"it is a reduction axis. {advice}")
        self.kinds[axis] = kind
