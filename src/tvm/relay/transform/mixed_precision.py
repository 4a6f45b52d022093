"""Rewrites a program to compute in a narrower float type wherever its operators allow."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tilewright.dtype import as_dtype
from tvm.error import InvalidValue, TVMError
from tvm.ir import IRModule
from tvm.relay._rewriting import call_of, is_call, open_parts, rebuilt, remade, users_of, with_types
from tvm.relay.expr import Call, Constant, Expr, Function, GlobalVar, If, Let, Tuple, TupleGetItem, Var, post_order
from tvm.relay.op.op import register_mixed_precision_conversion as register_mixed_precision_conversion
from tvm.relay.transform._passes import FunctionPass
from tvm.relay.ty import TensorType, TupleType, Type
from tvm.transform import Pass, PassContext, PassInfo

MIXED_PRECISION_ALWAYS, MIXED_PRECISION_FOLLOW, MIXED_PRECISION_NEVER = 0, 1, 2
"""An operator computes in the narrow type always, or if its computed operands have that type, or never."""

DEFAULT_ALWAYS_LIST = [
    *(f"nn.conv{rank}d{kind}" for kind in ("", "_transpose") for rank in (1, 2, 3)), "nn.dense", "nn.batch_matmul",
]  # fmt: skip
DEFAULT_FOLLOW_LIST = [
    "add", "argmax", "argmin", "argwhere", "broadcast_to_like", "cast", "cast_like", "clip", "concatenate", "copy",
    "divide", "dyn.broadcast_to", "dyn.full", "dyn.reshape", "dyn.strided_slice", "dyn.tile", "expand_dims", "fast_erf",
    "fast_exp", "fast_tanh", "full", "greater", "greater_equal", "image.resize2d", "less", "less_equal", "max",
    "maximum", "min", "minimum", "multiply", "nn.batch_flatten", "nn.batch_norm", "nn.bias_add", "nn.depth_to_space",
    "nn.dropout", "nn.global_max_pool2d", "nn.leaky_relu", "nn.pad", "nn.prelu", "nn.relu", "reshape", "scatter",
    "scatter_elements", "scatter_nd", "shape_of", "sigmoid", "split", "sqrt", "squeeze", "strided_slice", "subtract",
    "take", "tanh", "tile", "transpose", "where", "zeros",
    *(f"nn.{kind}_pool{rank}d" for kind in ("adaptive_max", "avg", "max") for rank in (1, 2, 3)),
]  # fmt: skip
DEFAULT_NEVER_LIST = [
    "arange", "erf", "exp", "mean", "nn.cross_entropy", "nn.cross_entropy_with_logits", "nn.global_avg_pool2d",
    "nn.l2_normalize", "nn.layer_norm", "nn.softmax", "power", "sum", "variance",
    *(f"nn.adaptive_avg_pool{rank}d" for rank in (1, 2, 3)),
]  # fmt: skip

_KEY = "FTVMMixedPrecisionConversionType"
_ACCUMULATING = (*DEFAULT_ALWAYS_LIST, "nn.deformable_conv2d")
_FILLING = ("zeros", "ones", "full", "dyn.zeros", "dyn.ones", "dyn.full")

Conversion: TypeAlias = Callable[[Call, str], Sequence[Any]]
"""Gives a call's category, the type to accumulate in, and that of the result."""
_Floats: TypeAlias = "str | tuple[_Floats, ...] | None"
"""The float types in a value, with None for whatever else it holds."""


def get_generic_out_dtypes(call_node: Call, mixed_precision_type: str) -> list[str]:
    return [mixed_precision_type, mixed_precision_type]


def _always_of(category: int) -> Conversion:
    return lambda call_node, mixed_precision_type: [category, *get_generic_out_dtypes(call_node, mixed_precision_type)]


generic_always_op = _always_of(MIXED_PRECISION_ALWAYS)
generic_follow_op = _always_of(MIXED_PRECISION_FOLLOW)
generic_never_op = _always_of(MIXED_PRECISION_NEVER)


def register_func_to_op_list(list_ops: Iterable[str]) -> Callable[[Conversion], Conversion]:
    def register(func: Conversion) -> Conversion:
        for name in list_ops:
            register_mixed_precision_conversion(name, func)
        return func

    return register


_DEFAULTS = dict.fromkeys(DEFAULT_ALWAYS_LIST, generic_always_op)
_DEFAULTS |= dict.fromkeys(DEFAULT_FOLLOW_LIST, generic_follow_op) | dict.fromkeys(DEFAULT_NEVER_LIST, generic_never_op)


def _floats(kind: Type | None) -> _Floats:
    if isinstance(kind, TupleType):
        return tuple(map(_floats, kind.fields))
    return str(kind.dtype) if isinstance(kind, TensorType) and kind.dtype.is_float else None


def _all_as(floats: _Floats, dtype: str) -> _Floats:
    return tuple(_all_as(field, dtype) for field in floats) if isinstance(floats, tuple) else floats and dtype


def _has_floats(floats: _Floats) -> bool:
    return any(map(_has_floats, floats)) if isinstance(floats, tuple) else floats is not None


class _Converter:
    def __init__(self, narrow: str) -> None:
        self._narrow = narrow
        self._new: dict[Expr, Expr] = {}
        self._floats: dict[Expr, _Floats] = {}
        """Of the new parts. For a function, they are those of its result."""
        self._casts: dict[tuple[Expr, str], Expr] = {}
        self._values: dict[Expr, Expr] = {}
        self.unlisted: set[str] = set()

    def convert(self, function: Function, keeps_result: bool) -> Any:
        parts = open_parts(function)
        users = users_of(parts)
        self._values = {part.var: part.value for part in parts if isinstance(part, Let)}
        for part in parts:
            if isinstance(part, Function):
                is_only_called = all(isinstance(user, Call) and user.op is part for user in users[part])
                self._new[part] = self._function(part, keeps_result if part is function else not is_only_called)
            elif not isinstance(part, Var):
                self._new[part] = self._part(part)
        return self._new[function]

    def _get(self, old: Expr) -> Expr:
        """A variable that a `Let` binds takes the new type of its value."""
        if old not in self._new:
            new, floats = old, _floats(old._checked_type_)
            if isinstance(old, Var) and old in self._values and floats is not None:
                new, floats = Var(old.name_hint), self._floats[self._get(self._values[old])]
            self._new[old], self._floats[new] = new, floats
        return self._new[old]

    def _cast(self, new: Expr, wanted: _Floats) -> Expr:
        floats = self._floats[new]
        if floats == wanted or floats is None or wanted is None:
            return new
        if isinstance(floats, tuple):
            fields = [self._noted(TupleGetItem(new, n), field) for n, field in enumerate(floats)]
            return self._noted(Tuple(map(self._cast, fields, wanted)), wanted)
        assert isinstance(wanted, str)
        if (new, wanted) not in self._casts:
            cast = self._casts[new, wanted] = self._noted(call_of("cast", new, wanted), wanted)
            self._casts[cast, floats] = new
        return self._casts[new, wanted]

    def _noted(self, new: Expr, floats: _Floats) -> Expr:
        self._floats[new] = floats
        return new

    def _as_before(self, old: Expr) -> Expr:
        return self._cast(self._get(old), _floats(old._checked_type_))

    def _function(self, old: Function, keeps_result: bool) -> Expr:
        body = self._as_before(old.body) if keeps_result else self._get(old.body)
        result_type = old.ret_type if keeps_result else None
        return self._noted(
            Function(old.params, body, result_type, old.type_params, old.attrs, old.span), self._floats[body]
        )

    def _part(self, old: Expr) -> Expr:
        if is_call(old) and not old.op.name.startswith("qnn."):  # whose scales must stay as they are
            return self._call(old)
        children = [self._get(child) for child in old.children]
        floats = [self._floats[child] for child in children]
        match old:
            case Tuple():
                return self._noted(rebuilt(old, children), tuple(floats))
            case TupleGetItem() if isinstance(floats[0], tuple):
                return self._noted(rebuilt(old, children), floats[0][old.index])
            case Let():
                return self._noted(rebuilt(old, children), floats[-1])
            case If() if floats[1] == floats[2]:
                return self._noted(rebuilt(old, children), floats[1])
        is_inline = isinstance(old, Call) and isinstance(old.op, Function) and children[0] is not old.op
        result = floats[0] if is_inline else _floats(old._checked_type_)
        return self._noted(rebuilt(old, [self._as_before(child) for child in old.children]), result)

    def _call(self, old: Call) -> Expr:
        name, args = old.op.name, [self._get(arg) for arg in old.args]
        conversion = old.op.get_attr(_KEY) or _DEFAULTS.get(name)
        if conversion is None:
            self.unlisted.add(name)
        category, accumulator, output = _checked((conversion or generic_follow_op)(old, self._narrow), name)
        if category == MIXED_PRECISION_FOLLOW:
            computed = [self._floats[arg] for arg in args if not isinstance(arg, Var | Constant)]
            is_narrow = all(floats == _all_as(floats, self._narrow) for floats in computed)
        else:
            is_narrow = category == MIXED_PRECISION_ALWAYS
        dtype, before = self._narrow if is_narrow else "float32", _floats(old._checked_type_)
        args = [self._cast(arg, _all_as(self._floats[arg], dtype)) for arg in args]
        key = "out_dtype" if name in _ACCUMULATING else "dtype" if name in _FILLING else None
        if is_narrow and key and before:
            result = self._noted(remade(old, args, **{key: accumulator}), accumulator)
        else:
            declared = old.attrs.get("out_dtype") or old.attrs.get("dtype")
            takes_floats = any(_has_floats(self._floats[arg]) for arg in args)
            is_fixed = not takes_floats or (declared and as_dtype(declared).is_float)
            result = self._noted(remade(old, args), before if is_fixed else _all_as(before, dtype))
        return self._cast(result, _all_as(before, output)) if is_narrow and accumulator != output else result


def _checked(answer: Sequence[Any], name: str) -> tuple[int, str, str]:
    if not isinstance(answer, Sequence) or len(answer) != 3 or int(answer[0]) not in range(3):
        raise TVMError(f"the conversion of {name} must give [category, accumulator's type, result's type]: {answer!r}")
    return int(answer[0]), str(as_dtype(answer[1])), str(as_dtype(answer[2]))


def ToMixedPrecision(mixed_precision_type: str = "float16", missing_op_mode: int = 1) -> Pass:
    """An operator that is in no list follows its operands. That is an error in mode 0, and a warning in mode 1."""
    if missing_op_mode not in (0, 1, 2):
        raise InvalidValue(f"missing_op_mode must be 0, 1 or 2, not {missing_op_mode!r}")
    if not as_dtype(mixed_precision_type).is_float:
        raise InvalidValue(f"mixed_precision_type must be a float type, not {mixed_precision_type!r}")

    def convert(function: Function, mod: IRModule, context: PassContext) -> Function:
        called = {part for each in mod.by_name.values() for part in post_order(each) if isinstance(part, GlobalVar)}
        is_called = any(name in mod and mod[name] is function for name in called)
        keeps_result = is_called or bool(context.config.get("relay.ToMixedPrecision.keep_orig_output_dtype"))
        converter = _Converter(str(as_dtype(mixed_precision_type)))
        result = converter.convert(with_types(function, mod.by_name), keeps_result)
        if (unlisted := sorted(converter.unlisted)) and missing_op_mode < 2:
            message = f"no conversion is registered for {', '.join(unlisted)}; see register_mixed_precision_conversion"
            if missing_op_mode == 0:
                raise TVMError(message)
            warnings.warn(message, stacklevel=2)
        return result

    return FunctionPass(convert, PassInfo(0, "ToMixedPrecision"))
