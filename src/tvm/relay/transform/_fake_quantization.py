"""Rewrites what lies between `qnn.dequantize` and `qnn.quantize` into operators on integers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.graph.constants import constant_array
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.ir.affine_type import TensorAffineType, TupleAffineType
from tvm.relay import op
from tvm.relay._operator import Op, get
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, TupleGetItem, TupleWrapper, const, post_order
from tvm.relay.transform._constants import FoldConstantExpr
from tvm.relay.transform._passes import InferType, function_pass
from tvm.transform import Pass, PassContext, module_pass

_HOOK, _OPTIONAL_HOOK = "FTVMFakeQuantizationToInteger", "FTVMOptionalFakeQuantizationToInteger"


class _NoIntegerForm(TVMError):
    pass


def fold_constant(expr: Expr) -> Expr:
    return FoldConstantExpr(expr, IRModule())


@dataclass(frozen=True, eq=False)
class Steps:
    """real = (integer - zero) * scale, where each is a number or a vector along `axis`."""

    scale: np.ndarray
    zero: np.ndarray
    dtype: str
    axis: int = -1

    def __post_init__(self) -> None:
        if self.is_uniform:  # then any axis will do, and this one outlasts a change of rank
            object.__setattr__(self, "axis", -1)

    @staticmethod
    def of(kind: TensorAffineType | TupleAffineType, typed: Expr) -> Steps:
        """`typed` has the rank of the tensor. The fields of a tuple must have the same steps."""
        if isinstance(kind, TupleAffineType):
            if any(each != kind.types[0] for each in kind.types):
                raise _NoIntegerForm("the results of a call have different scales")
            return Steps.of(kind.types[0], typed)
        tensor = getattr(typed.checked_type, "fields", [typed.checked_type])[0]
        scale, zero = (_number(fold_constant(each)) for each in (kind.scale, kind.zero_point))
        return Steps(scale, zero, kind.dtype, kind.axis % max(len(tensor.shape), 1))

    @property
    def affine_type(self) -> TensorAffineType:
        return TensorAffineType(*self.args, self.dtype, self.axis)

    @property
    def args(self) -> tuple[Expr, Expr]:
        return const(self.scale, "float32"), const(self.zero, "int32")

    @property
    def is_uniform(self) -> bool:
        return self.scale.size == self.zero.size == 1

    def equals(self, other: Steps) -> bool:
        same_numbers = np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)
        return same_numbers and self.dtype == other.dtype and self.axis == other.axis


@dataclass(frozen=True, eq=False)
class Integers:
    expr: Expr
    steps: Steps

    def at(self, steps: Steps) -> Expr:
        if self.steps.equals(steps):
            return self.expr
        if not steps.is_uniform:  # which `qnn.requantize` can't give
            return quantized(self.dequantized(), steps)
        return _qnn("requantize", self.expr, *self.steps.args, *steps.args, axis=self.steps.axis, out_dtype=steps.dtype)

    def dequantized(self) -> Expr:
        return _qnn("dequantize", self.expr, *self.steps.args, axis=self.steps.axis)


Form: TypeAlias = "Integers | Constant | list[Form]"
Rule: TypeAlias = Callable[[Call, Sequence[Form], Steps], Integers]
"""From a typed call, the forms of its arguments and the steps of the region's result."""


def _qnn(name: str, *args: object, **attrs: object) -> Expr:
    return get(f"qnn.{name}").call(*args, **attrs)


def quantized(real: Expr, steps: Steps) -> Expr:
    return _qnn("quantize", real, *steps.args, axis=steps.axis, out_dtype=steps.dtype)


def _number(form: object) -> np.ndarray:
    if not isinstance(form, Constant):
        raise _NoIntegerForm("a scale, a zero point or a fill is not a constant")
    array = constant_array(form.value)
    return array.reshape(()) if array.size == 1 else array


def _steps_of(call: Call, integers: Expr) -> Steps:
    kind = integers.checked_type
    return Steps(_number(call.args[1]), _number(call.args[2]), kind.dtype, call.attrs.axis % max(len(kind.shape), 1))


def _integers(form: Form) -> Integers:
    if not isinstance(form, Integers):
        raise _NoIntegerForm("an operand is not quantized")
    return form


def _uniform(form: Form, out: Steps) -> Integers:
    """With one scale: its own, or else that of the region's result."""
    x = _integers(form)
    return x if x.steps.is_uniform else Integers(x.at(_one_scale(out)), out)


def _one_scale(steps: Steps) -> Steps:
    if not steps.is_uniform:
        raise _NoIntegerForm("it needs one scale for the whole tensor")
    return steps


def _again(call: Call, *args: Expr) -> Expr:
    return call.with_children([call.op, *args])


def _moving(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x = _uniform(forms[0], out)
    return Integers(_again(call, x.expr, *call.args[1:]), x.steps)


def _pad(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x = _uniform(forms[0], out)
    fill = const(_number(call.args[1]) if len(call.args) > 1 else call.attrs.pad_value, "float32")
    return replace(x, expr=op.nn.pad(x.expr, call.attrs.pad_width, quantized(fill, x.steps), call.attrs.pad_mode))


def _code(real: float, steps: Steps) -> int:
    kind = as_dtype(steps.dtype)
    return int(np.clip(np.round(real / float(steps.scale)) + int(steps.zero), kind.lowest, kind.highest))


def _relu(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x = _integers(forms[0])
    zero = x.steps.zero.reshape(-1, *[1] * (len(call.checked_type.shape) - 1 - x.steps.axis))
    return replace(x, expr=op.maximum(x.expr, const(zero if zero.size > 1 else zero.item(), x.steps.dtype)))


def _clip(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x = _uniform(forms[0], out)
    return replace(x, expr=op.clip(x.expr, _code(call.attrs.a_min, x.steps), _code(call.attrs.a_max, x.steps)))


def _product(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    (x, w), name, attrs = map(_integers, forms), call.op.name.removeprefix("nn."), dict(call.attrs)
    last = len(call.checked_type.shape) - 1
    outputs, axis = (None if name == "batch_matmul" else 0), last
    if name.startswith("conv"):
        outputs, axis = attrs["kernel_layout"].find("O"), (attrs["out_layout"] or attrs["data_layout"]).find("C")
    if not w.steps.is_uniform and (w.steps.axis, w.steps.scale.size) != (outputs, call.checked_type.shape[axis]):
        raise _NoIntegerForm("the weights' scales are not along the outputs")
    if (attrs.pop("transpose_a", False), attrs.pop("transpose_b", True)) != (False, True):
        raise _NoIntegerForm("its operands are transposed")
    (x_scale, x_zero), (w_scale, w_zero) = _one_scale(x.steps).args, w.steps.args
    sums = _qnn(name, x.expr, w.expr, x_zero, w_zero, x_scale, w_scale, **attrs | {"out_dtype": "int32"})
    return Integers(sums, Steps(x.steps.scale * w.steps.scale, np.array(0), "int32", axis))


def _bias_add(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x, bias = _integers(forms[0]), forms[1]
    if not (x.steps.is_uniform or x.steps.axis == call.attrs.axis % len(call.checked_type.shape)):
        raise _NoIntegerForm("the scales are not along the bias")
    steps = Steps(x.steps.scale, np.array(0), "int32", 0)
    shift = quantized(bias, steps) if isinstance(bias, Constant) else _integers(bias).at(steps)
    wide = x.expr if x.steps.dtype == "int32" else op.cast(x.expr, "int32")
    return Integers(_again(call, wide, shift), replace(x.steps, dtype="int32"))


def _operands(forms: Sequence[Form], out: Steps) -> list[Integers]:
    """A constant takes the steps of the other operand."""
    known = _uniform(next((form for form in forms if isinstance(form, Integers)), forms[0]), out).steps
    return [Integers(quantized(x, known), known) if isinstance(x, Constant) else _uniform(x, out) for x in forms]


def of_one_type(forms: Sequence[Form], out: Steps) -> list[Integers]:
    """That of the result, and each with one scale."""
    return [x if x.steps.dtype == out.dtype else Integers(x.at(out), out) for x in _operands(forms, _one_scale(out))]


def all_at(forms: Sequence[Form], steps: Steps) -> list[Expr]:
    return [quantized(x, steps) if isinstance(x, Constant) else _integers(x).at(steps) for x in forms]


def _arithmetic(name: str, call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    a, b = of_one_type(forms, out)
    return Integers(_qnn(name, a.expr, b.expr, *a.steps.args, *b.steps.args, *out.args), out)


def _extreme(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    return Integers(_again(call, *all_at(forms, out)), out)


def _topk(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    if call.attrs.ret_type != "values":
        raise _NoIntegerForm("topk gives indices")
    return _moving(call, forms, out)


def _concatenate(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    fields = forms[0] if isinstance(forms[0], list) else forms
    parts = of_one_type(fields, out)
    scales, zeros = (Tuple(each) for each in zip(*(x.steps.args for x in parts), strict=True))
    joined = _qnn(
        "concatenate", Tuple(x.expr for x in parts), scales, zeros, *_one_scale(out).args, axis=call.attrs.axis
    )
    return Integers(joined, out)


def _in_int32(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    """An average, at the steps of the result."""
    wide = replace(_one_scale(out), dtype="int32")
    return Integers(_again(call, _integers(forms[0]).at(wide)), wide)


def _mean(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    x = _uniform(forms[0], out)
    return replace(x, expr=op.cast(_again(call, op.cast(x.expr, "int32")), x.steps.dtype))


def _by_qnn(call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    """By the operator of that name in `qnn`, which gives the type that it takes."""
    x, name = _uniform(forms[0], out), call.op.name.removeprefix("nn.")
    x = x if x.steps.dtype == out.dtype else Integers(x.at(out), out)
    inputs, outputs = x.steps.args, _one_scale(out).args
    if name == "leaky_relu":
        return Integers(_qnn(name, x.expr, call.attrs.alpha, *inputs, *outputs), out)
    return Integers(_qnn(name, x.expr, *inputs, *outputs, **call.attrs), out)


_MOVING = (
    "reshape squeeze transpose expand_dims broadcast_to strided_slice split take max min "
    "nn.batch_flatten nn.depth_to_space nn.max_pool2d image.resize2d"
)
_IN_QNN = "abs erf exp log rsqrt sigmoid sqrt tanh nn.leaky_relu nn.avg_pool2d"
_KEEP_STEPS: dict[str, Rule] = {
    **dict.fromkeys(_MOVING.split(), _moving),
    **dict.fromkeys(("nn.conv2d", "nn.conv2d_transpose", "nn.dense", "nn.batch_matmul"), _product),
    **{"nn.bias_add": _bias_add, "nn.relu": _relu, "clip": _clip, "nn.pad": _pad},
}
"""These need no steps for their result, so `use_qat` can apply them where no `qnn.quantize` follows."""
RULES: dict[str, Rule] = {
    **_KEEP_STEPS,
    **{name: functools.partial(_arithmetic, name) for name in ("add", "subtract")},
    "multiply": functools.partial(_arithmetic, "mul"),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("nn.global_avg_pool2d", "nn.adaptive_avg_pool1d"), _in_int32),
    **dict.fromkeys(_IN_QNN.split(), _by_qnn),
    **{"concatenate": _concatenate, "mean": _mean, "topk": _topk},
}
OPTIONAL: dict[str, Rule] = {"nn.softmax": _by_qnn}


def _by_hook(hook: Callable[..., Sequence[object]], call: Call, forms: Sequence[Form], out: Steps) -> Integers:
    """See `fake_quantization_to_integer` for what a program's own rule takes and gives."""
    kinds: dict[Expr, TensorAffineType] = {}

    def operand(form: Form) -> Expr:
        if isinstance(form, Integers):
            kinds[form.expr] = form.steps.affine_type
            return form.expr
        return Tuple(map(operand, form)) if isinstance(form, list) else form

    new = _again(call, *map(operand, forms))
    kinds[new] = out.affine_type
    match hook(new, kinds):
        case (Expr() | TupleWrapper() as result, TensorAffineType() | TupleAffineType() as kind):
            return Integers(result.astuple() if isinstance(result, TupleWrapper) else result, Steps.of(kind, call))
        case other:
            raise TVMError(f"the integer form of {call.op.name} must be [expression, affine type], not {other!r}")


def _rules_for(function: Function, optional: Collection[str]) -> dict[str, Rule]:
    """A program's own come first."""
    rules = RULES | {name: rule for name, rule in OPTIONAL.items() if name in optional}
    for name in filter(None, set(map(_name, post_order(function)))):
        if hook := get(name).get_attr(_HOOK) or (name in optional and get(name).get_attr(_OPTIONAL_HOOK)):
            rules[name] = functools.partial(_by_hook, hook)
    return rules


def _name(expr: Expr) -> str | None:
    return expr.op.name if isinstance(expr, Call) and isinstance(expr.op, Op) else None


def _region(root: Expr, rules: Collection[str]) -> list[Expr]:
    """What gives `root` from dequantized tensors and constants, in order."""
    order: dict[Expr, None] = {}
    stack = [(root, False)]
    while stack:
        part, is_ready = stack.pop()
        if is_ready or isinstance(part, Constant) or _name(part) == "qnn.dequantize":
            order[part] = None
        elif part not in order:
            if not (_name(part) in rules or isinstance(part, Tuple | TupleGetItem)):
                raise _NoIntegerForm(
                    f"{_name(part)} has no integer form" if _name(part) else "an operand is not quantized"
                )
            stack += [(part, True), *((x, False) for x in (part.args if isinstance(part, Call) else part.children))]
    return list(order)


def _in_integers(root: Expr, out: Steps, rules: dict[str, Rule], new: dict[Expr, Expr]) -> Integers:
    forms: dict[Expr, Form] = {}
    for part in _region(root, rules):
        if isinstance(part, Constant):
            forms[part] = part
        elif isinstance(part, Tuple):
            forms[part] = [forms[field] for field in part.fields]
        elif isinstance(part, TupleGetItem):
            whole = _integers(forms[part.tuple_value])
            forms[part] = replace(whole, expr=TupleGetItem(whole.expr, part.index))
        elif isinstance(part, Call) and part.op.name == "qnn.dequantize":
            forms[part] = Integers(new[part.args[0]], _steps_of(part, part.args[0]))
        elif isinstance(part, Call):
            forms[part] = rules[part.op.name](part, [forms[arg] for arg in part.args], out)
    return _integers(forms[root])


def _convert_regions(function: Function, rules: dict[str, Rule], hard_fail: bool) -> Function:
    new: dict[Expr, Expr] = {}
    dequantized: set[Expr] = set()
    """What follows a `qnn.dequantize`, with no `qnn.quantize` between."""
    for part in post_order(function):
        new[part] = part.with_children([new[child] for child in part.children])
        if not (isinstance(part, Call) and _name(part) == "qnn.quantize"):
            if _name(part) == "qnn.dequantize" or not dequantized.isdisjoint(part.children):
                dequantized.add(part)
        elif part.args[0] in dequantized:
            try:
                out = _steps_of(part, part)
                new[part] = _in_integers(part.args[0], out, rules, new).at(out)
            except _NoIntegerForm as reason:
                if hard_fail:
                    raise TVMError(f"FakeQuantizationToInteger can't convert a region: {reason}") from None
    converted = new[function]
    assert isinstance(converted, Function)
    return converted


def _move_dequantize(function: Function) -> Function:
    """Past each operator that can do without the steps of its result."""
    new: dict[Expr, Expr] = {}
    forms: dict[Expr, Form] = {}
    unknown = Steps(np.ones(2), np.zeros(2), "")  # not uniform, so a rule that needs it gives up
    for part in post_order(function):
        new[part] = part.with_children([new[child] for child in part.children])
        if isinstance(part, Constant):
            forms[part] = part
        if not isinstance(part, Call) or _name(part) == "split":
            continue
        try:
            if _name(part) == "qnn.dequantize":
                forms[part] = Integers(new[part.args[0]], _steps_of(part, part.args[0]))
            elif _name(part) in _KEEP_STEPS and all(arg in forms for arg in part.args):
                forms[part] = result = _KEEP_STEPS[part.op.name](part, [forms[arg] for arg in part.args], unknown)
                new[part] = result.dequantized()
        except _NoIntegerForm:
            continue
    converted = new[function]
    assert isinstance(converted, Function)
    return converted


def FakeQuantizationToInteger(
    hard_fail: bool = False, use_qat: bool = False, optional_qnn_ops: Sequence[str] | None = None
) -> Pass:
    """A region with an operator that has no integer form stays as it is, or with `hard_fail` is an error."""
    optional = list(optional_qnn_ops or ())
    for name in optional:
        if name not in RULES | OPTIONAL and not get(name).has_attr(_OPTIONAL_HOOK):
            raise TVMError(f"optional_qnn_ops names {name}, but may name only {list(OPTIONAL)} and registered ones")

    def convert(function: Function, mod: IRModule, context: PassContext) -> Function:
        return _convert_regions(function, _rules_for(function, optional), hard_fail)

    def run(mod: IRModule, context: PassContext) -> IRModule:
        mod = function_pass(convert)(InferType()(mod))
        return function_pass(lambda function, *_: _move_dequantize(function))(mod) if use_qat else mod

    return module_pass(run, 0, "FakeQuantizationToInteger")
