"""Changes the layouts of some operators. Those after them follow where they can, so that few transforms are left."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from tvm import te
from tvm.error import InvalidValue
from tvm.relay._kinds import unboxed
from tvm.relay._operator import get
from tvm.relay._rewriting import (
    attrs_of,
    call_of,
    fixed_shape,
    has_types,
    is_call,
    open_parts,
    rank_of,
    rebuilt,
    remade,
)
from tvm.relay.expr import Call, Expr, Function, Tuple, TupleGetItem
from tvm.relay.transform._hooks import hook_result
from tvm.relay.transform._layout_rules import Known, Layouts, Move, axes_of, declared, move
from tvm.relay.transform._passes import rewriting
from tvm.relay.ty import TensorType, TupleType
from tvm.transform import Pass


@dataclass(frozen=True)
class _Held:
    """What an expression has become. Without `layouts`, it lies as it did."""

    expr: Expr
    layouts: Layouts | None = None


_State: TypeAlias = "_Held | tuple[_State, ...]"
_Change: TypeAlias = Callable[[Call, list[Expr]], Expr | None]
"""Given a call and its new operands, it gives a call that names other layouts, or any replacement, or None."""


class _Rewriter:
    def __init__(self, change_for: Callable[[Call], _Change | None]) -> None:
        self._change_for = change_for
        self._states: dict[Expr, _State] = {}
        self._transforms: dict[tuple[Expr, str, str], Expr] = {}
        self._expanded: dict[tuple[Expr, str, str], Expr] = {}
        self._tuples: dict[tuple[Expr, ...], Expr] = {}

    def rewrite(self, function: Function) -> Any:
        for part in open_parts(function):
            self._states[part] = self._part(part)
        return self._restored(self._states[function])

    def _state(self, old: Expr) -> _State:
        return self._states[old] if old in self._states else _Held(old)

    def _part(self, old: Expr) -> _State:
        states = [self._state(child) for child in old.children]
        if isinstance(old, Tuple):
            return tuple(states)
        if isinstance(old, TupleGetItem) and isinstance(states[0], tuple):
            return states[0][old.index]
        moved = self._call(old) if is_call(old) and old.args and has_types(old) else None
        return _Held(rebuilt(old, [self._restored(state) for state in states])) if moved is None else moved

    def _transformed(self, expr: Expr, source: str, target: str) -> Expr:
        if source != target and (expr, source, target) not in self._transforms:
            self._transforms[expr, source, target] = call_of("layout_transform", expr, source, target)
        return self._transforms.get((expr, source, target), expr)

    def _restored(self, state: _State) -> Expr:
        if isinstance(state, tuple):
            fields = tuple(map(self._restored, state))
            return self._tuples.setdefault(fields, Tuple(fields))
        return self._transformed(state.expr, state.layouts.new, state.layouts.old) if state.layouts else state.expr

    def _laid(self, held: _Held, wanted: Layouts) -> Expr:
        """Its old axes may go by other letters where it is used."""
        if held.layouts and held.layouts.old == wanted.old:
            return self._transformed(held.expr, held.layouts.new, wanted.new)
        return self._transformed(self._restored(held), wanted.old, wanted.new)

    def _operand(self, old: Expr, wanted: Layouts | None) -> Expr:
        """One that broadcasts gets the axes that it lacks, unless it is a single number."""
        state = self._state(old)
        if wanted is None or isinstance(state, tuple):
            return self._restored(state)
        missing = len(axes_of(wanted.old)) - rank_of(old)
        if not missing:
            return self._laid(state, wanted)
        if math.prod(fixed_shape(old) or [0] * rank_of(old)) == 1:
            return self._restored(state)
        own = "".join(axes_of(wanted.old)[missing:])
        if state.layouts and state.layouts.old == own and state.layouts.is_permutation:
            expr, own = state.expr, state.layouts.new
        else:
            expr = self._restored(state)
        source = "".join(axis for axis in axes_of(wanted.new) if axis.isupper() and axis not in own) + own
        if not wanted.old.isupper():
            source = wanted.old
        if (expr, own, wanted.new) not in self._expanded or source == wanted.new:
            self._expanded[expr, own, wanted.new] = call_of("expand_dims", expr, axis=0, num_newaxis=missing)
        return self._transformed(self._expanded[expr, own, wanted.new], source, wanted.new)

    def _call(self, old: Call) -> _State | None:
        change = self._change_for(old)
        if change and (changed := self._changed(old, change)):
            return changed
        first = old.args[0]
        is_joined = isinstance(first.checked_type, TupleType)
        if is_joined and not isinstance(first, Tuple):
            return None
        operands = first.fields if isinstance(first, Tuple) else old.args
        known = [state.layouts if isinstance(state := self._state(x), _Held) else None for x in operands]
        rule = _registered_move if old.op.has_attr("FInferCorrectLayout") else move
        if not operands or (plan := rule(old, known)) is None:
            return None
        wanted = [*plan.operands, *[None] * len(operands)]
        args = [self._operand(x, layouts) for x, layouts in zip(operands, wanted, strict=False)]
        if is_joined:
            args = [Tuple(args), *(self._operand(x, None) for x in old.args[1:])]
        return _results(remade(old, args, **plan.attrs), old, plan)

    def _changed(self, old: Call, change: _Change) -> _State | None:
        """If the operator names its layouts, the hook gets operands as they lie now, which are transformed after."""
        states = [self._state(arg) for arg in old.args]
        restored = [self._restored(state) for state in states]
        if (before := declared(old)) is None:
            return None if (new := change(old, restored)) is None else _Held(new)
        laid = [state for state in states[: len(before[0])] if isinstance(state, _Held)]
        given = [*(held.expr for held in laid), *restored[len(laid) :]]
        if (new := change(old, given)) is None:
            return None
        after = declared(new) if is_call(new) else None
        if not isinstance(new, Call) or after is None or len(after[0]) != len(laid):
            again = new if given == restored else change(old, restored)
            return None if again is None else _Held(again)
        args = [
            self._laid(_Held(arg, held.layouts), Layouts(source, target))
            for arg, held, source, target in zip(new.args, laid, before[0], after[0], strict=False)
        ]
        return _Held(remade(new, [*args, *new.args[len(args) :]]), Layouts(before[1], after[1]))


def _results(new: Call, old: Call, plan: Move) -> _State:
    layouts = [each if each and each.old else None for each in plan.results]
    if isinstance(old.checked_type, TupleType):
        return tuple(_Held(TupleGetItem(new, n), each) for n, each in enumerate(layouts))
    return _Held(new, layouts[0])


def _registered(call: Call, key: str, last: object) -> _Change | None:
    """The program's own `hook(attrs, operands, placeholders for the old operands, last)`."""
    if (hook := call.op.get_attr(key)) is None:
        return None
    kinds = [arg.checked_type for arg in call.args]
    tensors = [each for kind in kinds for each in (kind.fields if isinstance(kind, TupleType) else [kind])]
    placeholders = [_placeholder(kind) for kind in tensors if isinstance(kind, TensorType)]
    return lambda old, args: hook_result(hook(old.attrs, args, placeholders, last), key, old.op.name)


def _registered_move(call: Call, known: Known) -> Move | None:
    """The program's `hook(attrs, new layouts, old layouts, types)` is asked about the old layouts, then the new."""
    hook, kinds = call.op.get_attr("FInferCorrectLayout"), [arg.checked_type for arg in call.args]
    before = hook(call.attrs, [], [each and each.old for each in known], kinds)
    if not all((*before.input_layouts, *before.output_layouts)):
        return None
    current = [
        each.new if each and each.old == str(old) else old
        for each, old in zip(known, before.input_layouts, strict=False)
    ]
    after = hook(call.attrs, current, before.input_layouts, kinds)
    if not all((*after.input_layouts, *after.output_layouts)):
        return None
    operands, results = (
        [Layouts(str(old), str(new)) for old, new in zip(getattr(before, side), getattr(after, side), strict=True)]
        for side in ("input_layouts", "output_layouts")
    )
    return Move(operands, results, {name: unboxed(value) for name, value in (after.new_attrs or {}).items()})


def _placeholder(kind: TensorType) -> Any:
    return te.placeholder([size if isinstance(size, int) else te.size_var("any") for size in kind.dims], kind.dtype)


def AlterOpLayout() -> Pass:
    """Calls the hooks of `register_alter_op_layout`. Tilewright's own layouts are chosen later, on its graph."""

    def alter(function: Function) -> Function:
        if not any(is_call(part) and part.op.has_attr("FTVMAlterOpLayout") for part in open_parts(function)):
            return function
        return _Rewriter(lambda call: _registered(call, "FTVMAlterOpLayout", call.checked_type)).rewrite(function)

    return rewriting("AlterOpLayout", 3, alter)


class LayoutConfig:
    """Within it, `ConvertLayout` leaves the 2-D convolutions of these numbers as they are. The first is 0."""

    current: ClassVar[LayoutConfig | None] = None

    def __init__(self, skip_layers: Sequence[int] | None = None) -> None:
        self.skip_layers, self.skip_counter = list(skip_layers or ()), 0
        self._around: LayoutConfig | None = None

    def check_skip(self) -> bool:
        """Whether to leave the next one."""
        self.skip_counter += 1
        return self.skip_counter - 1 in self.skip_layers

    def reset(self) -> None:
        self.skip_layers, self.skip_counter = [], 0

    def __enter__(self) -> LayoutConfig:
        self._around, LayoutConfig.current = LayoutConfig.current, self
        return self

    def __exit__(self, *exception: object) -> None:
        LayoutConfig.current = self._around


def _default_kernel_layout(call: Call, data_layout: str) -> str:
    name, attrs = call.op.name, call.attrs
    usual = {"NCHW": "OIHW", "NHWC": "HWIO", "HWNC": "HWOI", "NCDHW": "OIDHW", "NDHWC": "DHWIO"}
    if data_layout not in usual:
        raise InvalidValue(f"{name} has no default kernel layout for {data_layout}; name one")
    if name.endswith("_transpose") and data_layout.startswith("NC"):
        return f"IO{data_layout[2:]}"
    if data_layout == "NHWC" and name in ("nn.conv2d", "qnn.conv2d") and attrs.groups > 1:
        channels = call.args[0].checked_type.dims[attrs.data_layout.index("C")]
        outputs = call.args[1].checked_type.dims[attrs.kernel_layout.index("O")]
        if channels == outputs == attrs.groups:
            return "HWOI"
    return usual[data_layout]


_CONVOLUTIONS = (
    "nn.conv2d", "nn.conv2d_transpose", "nn.conv3d", "nn.conv3d_transpose", "nn.deformable_conv2d", "qnn.conv2d",
    "qnn.conv2d_transpose",
)  # fmt: skip
_POOLS = ("nn.avg_pool2d", "nn.max_pool2d", "nn.global_avg_pool2d", "nn.global_max_pool2d", "qnn.avg_pool2d")
_SAMPLING = ("image.resize1d", "image.resize2d", "vision.roi_align", "vision.roi_pool")


def _converted(call: Call, args: list[Expr], layouts: Sequence[str]) -> Expr | None:
    name, data = call.op.name, layouts[0]
    if name == "nn.conv2d" and LayoutConfig.current and LayoutConfig.current.check_skip():
        return None
    if name in _POOLS or name in _SAMPLING:
        return remade(call, args, layout=data, **({"out_layout": data} if name in _POOLS else {}))
    if name == "nn.conv2d_backward_weight":
        return remade(
            call,
            args,
            grad_layout=data,
            data_layout=data,
            kernel_layout=layouts[-1].replace("default", "OIHW" if data == "NCHW" else "OHWI"),
        )
    if name not in _CONVOLUTIONS:
        return None
    if len(layouts) != 2:
        raise InvalidValue(f'{name} needs a layout for its data and one for its kernel, such as ["{data}", "default"]')
    kernel = _default_kernel_layout(call, data) if layouts[1] == "default" else layouts[1]
    new = remade(call, args, data_layout=data, kernel_layout=kernel)
    is_blocked = name == "nn.conv2d" and data.startswith("NCHW") and not (data.isupper() or kernel.isupper())
    return call_of("nn.contrib_conv2d_NCHWc", *args, **attrs_of(new)) if is_blocked else new


def ConvertLayout(desired_layouts: Mapping[str, Sequence[str]] | str) -> Pass:
    """For each operator's name, the layouts of its operands. In 0.6 it was the one layout of all convolutions' data."""
    desired = {"nn.conv2d": [desired_layouts, "default"]} if isinstance(desired_layouts, str) else desired_layouts
    for name, layouts in desired.items():
        get(name)
        if isinstance(layouts, str) or not layouts or layouts[0] == "default":
            raise InvalidValue(
                f'{name} needs a list of layouts that starts with the data\'s, such as ["NHWC", "default"]'
            )

    def change_for(call: Call) -> _Change | None:
        if (layouts := desired.get(call.op.name)) is None:
            return None
        return _registered(call, "FTVMConvertOpLayout", list(layouts)) or (
            lambda old, args: _converted(old, args, layouts)
        )

    return rewriting("ConvertLayout", 3, lambda function: _Rewriter(change_for).rewrite(function), "CanonicalizeOps")
