"""Modules, expressions and types as JSON, in a format of our own.

`nodes` is a table in which each entry is `[kind, *fields]`, and refers only to earlier ones, as `{"node": index}`.
Reading makes only the classes that are listed here, and runs nothing.
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright import ir as loops
from tilewright.dtype import DType, as_dtype
from tilewright.graph import Symbol, Value
from tilewright.graph.constants import constant_array
from tilewright.ir import expr as sizes
from tilewright.parsing import MOST_NESTING, parse_json
from tvm import ir
from tvm.error import InvalidValue, TVMError
from tvm.relay import _native, _operator, expr, ty
from tvm.relay._autodiff.backward_op import BackwardOp, backward_op
from tvm.relay._kinds import ATTRS_CLASSES, boxed, unboxed
from tvm.runtime.devices import Device
from tvm.runtime.ndarray import NDArray, array

FORMAT, VERSION = "tilewright-relay", 1
MOST_BYTES = 2 << 30
_MOST_PARTS = 100_000
"""Of a type, a size or an attribute, counting each use of a part."""

_Expr, _Type, _Optional = expr.Expr, ty.Type, ty.Type | None
_CLASSES: dict[type, tuple[Any, ...]] = {
    expr.Var: (str, _Optional),
    expr.Constant: (np.ndarray,),
    expr.Tuple: ([_Expr],),
    expr.TupleGetItem: (_Expr, int),
    expr.Call: (_Expr, [_Expr], ir.Attrs, [_Type]),
    expr.Let: (expr.Var, _Expr, _Expr),
    expr.If: (_Expr, _Expr, _Expr),
    expr.RefCreate: (_Expr,),
    expr.RefRead: (_Expr,),
    expr.RefWrite: (_Expr, _Expr),
    expr.Function: ([expr.Var], _Expr, _Optional, [ty.TypeVar], ir.DictAttrs),
    expr.GlobalVar: (str,),
    ty.Any: (),
    ty.TensorType: ([int | ty.Any | loops.Expr], str),
    ty.TupleType: ([_Type],),
    ty.FuncType: ([_Type], _Type, [ty.TypeVar], [ty.TypeConstraint]),
    ty.RefType: (_Type,),
    ty.TypeVar: (str, int),
    ty.IncompleteType: (int,),
    ir.PrimType: (str,),
    ir.PointerType: (_Type, str),
    ir.SourceName: (str,),
    ir.Span: (ir.SourceName | None, int, int, int, int),
    ir.SequentialSpan: ([ir.Span],),
    ir.IRModule: ({str: expr.Function}, dict, ir.DictAttrs),
}
"""What each field must be. A list or a dictionary stands for any number of such."""
_BY_NAME = {kind.__name__: kind for kind in _CLASSES}


def _array(dtype: str, shape: Sequence[int], content: bytes) -> np.ndarray:
    return np.frombuffer(content, as_dtype(dtype).numpy).reshape(shape)


def _attrs(name: str, given: Mapping[str, object], whole: Mapping[str, object]) -> ir.Attrs:
    given, whole = ({key: boxed(unboxed(value)) for key, value in each.items()} for each in (given, whole))
    return ATTRS_CLASSES.get(name, ir.Attrs)(given, whole)


def _size_var(name: str, dtype: str, is_size: bool, typical: int | None) -> loops.Var:
    return loops.Var(str(name), dtype, is_size=bool(is_size)) if typical is None else Symbol(str(name), int(typical))


_MAKERS: dict[str, Callable[..., object]] = {
    "map": lambda keys, values: dict(zip(keys, values, strict=True)),
    "float": float,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "dtype": as_dtype,
    "array": _array,
    "NDArray": lambda values: array(values),
    "Device": lambda kind, number: Device(int(kind), int(number)),
    "Attrs": _attrs,
    "DictAttrs": ir.DictAttrs,
    "Argument": lambda position: _operator.Argument(int(position)),
    "Op": _operator.get,
    "NativeOp": _native.restore_native,
    "OnnxOp": _native.restore_onnx,
    "BackwardOp": backward_op,
    "record": lambda name, fields: _native.attribute_classes()[name](**fields),
    "size variable": _size_var,
    "size constant": loops.const,
    "size cast": loops.cast,
    "size binary": loops.binary,
    "size select": loops.select,
    "PrimExpr": lambda size: ir.PrimExpr(loops.as_expr(size)),
}


def _entry(thing: Any) -> list[object]:
    """The kind, and the fields."""
    match thing:
        case _native.NativeOp() if _native.is_known(thing):
            return ["NativeOp", *thing.__reduce__()[1]]
        case _native.OnnxOp():
            return ["OnnxOp", *thing.__reduce__()[1]]
        case BackwardOp():
            return ["BackwardOp", thing.forward]
        case ir.Op() if not isinstance(thing, _native.NativeOp):
            return ["Op", thing.name]
        case ir.DictAttrs():
            return ["DictAttrs", dict(thing)]
        case ir.Attrs():
            return ["Attrs", type(thing).__name__, thing.given, dict(thing)]
        case Mapping():
            return ["map", list(thing), list(thing.values())]
        case float():
            return ["float", repr(float(thing))]
        case bytes():
            return ["bytes", base64.b64encode(thing).decode()]
        case DType():
            return ["dtype", str.__str__(thing)]
        case Value() | np.ndarray() | np.generic():
            values = constant_array(thing) if isinstance(thing, Value) else np.asarray(thing)
            return ["array", values.dtype.name, values.shape, values.tobytes()]
        case NDArray():
            return ["NDArray", np.asarray(thing)]
        case Device():
            return ["Device", thing.device_type, thing.device_id]
        case _operator.Argument():
            return ["Argument", thing.position]
        case ir.PrimExpr():
            return ["PrimExpr", thing.native]
        case sizes.Var():
            return ["size variable", thing.name, thing.dtype, thing.is_size, getattr(thing, "typical", None)]
        case sizes.Const():
            return ["size constant", thing.value, thing.dtype]
        case sizes.Cast():
            return ["size cast", *thing.operands, thing.dtype]
        case sizes.Binary():
            return ["size binary", thing.op, *thing.operands]
        case sizes.Select():
            return ["size select", *thing.operands]
    if type(thing) in _CLASSES:
        notes = [thing.span, thing._checked_type_] if isinstance(thing, _Expr) else []
        return [type(thing).__name__, *(getattr(thing, name) for name in thing._fields), *notes]
    if type(thing) in _native.attribute_classes().values():
        return ["record", type(thing).__name__, dict(vars(thing))]
    raise InvalidValue(f"can't save a {type(thing).__name__} ({thing!r:.80}); only Relay can be saved as JSON")


def _is_literal(thing: object) -> bool:
    if isinstance(thing, float):
        return math.isfinite(thing)
    return isinstance(thing, str | int | None) and not isinstance(thing, DType)


def _parts(thing: object) -> Iterator[object]:
    if isinstance(thing, list | tuple):
        for item in thing:
            yield from _parts(item)
    elif not _is_literal(thing):
        yield thing


def save(root: object) -> str:
    nodes: list[object] = []
    indices: dict[int, int] = {}
    entries: dict[int, list[object]] = {}  # which also keeps each part alive, and so its id

    def encoded(thing: object) -> object:
        if isinstance(thing, list | tuple):
            return list(map(encoded, thing))
        return thing if _is_literal(thing) else {"node": indices[id(thing)]}

    stack = list(_parts(root))
    while stack:
        key = id(stack[-1])
        if key not in entries:
            entries[key] = _entry(stack[-1])
            stack += reversed([part for part in _parts(entries[key]) if id(part) not in indices])
            continue
        stack.pop()
        if key not in indices:
            indices[key] = len(nodes)
            nodes.append(encoded(entries[key]))
    text = json.dumps({"format": FORMAT, "version": VERSION, "root": encoded(root), "nodes": nodes})
    if len(text) > MOST_BYTES:
        raise InvalidValue(
            f"its JSON would be longer than the limit of {MOST_BYTES >> 30} GiB; make the weights params"
        )
    return text


def parse(text: str | bytes) -> dict[str, Any]:
    if not isinstance(text, str | bytes | bytearray):
        raise InvalidValue(f"expected JSON as a string, not a {type(text).__name__}")
    try:
        document = parse_json(text, most_bytes=MOST_BYTES)
    except ValueError as error:
        raise InvalidValue(f"this is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidValue("this JSON is not what save_json wrote")
    return document


@contextlib.contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except TVMError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidValue(f"the JSON is damaged ({type(error).__name__}: {error!s:.200})") from None


def _fits(thing: object, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return isinstance(thing, tuple) and all(isinstance(item, wanted[0]) for item in thing)
    if isinstance(wanted, dict):
        return isinstance(thing, dict) and _fits(tuple(thing), [str]) and _fits(tuple(thing.values()), [wanted[str]])
    return isinstance(thing, wanted)


def _made(name: str, fields: Sequence[Any]) -> object:
    if name not in _BY_NAME:
        return _MAKERS[name](*fields)
    kind = _BY_NAME[name]
    notes = (ir.Span | None, _Optional) if issubclass(kind, _Expr) else ()
    if not all(_fits(*pair) for pair in zip(fields, (*_CLASSES[kind], *notes), strict=True)):
        raise InvalidValue(f"the JSON is damaged: a {name} has a field of the wrong kind")
    node = kind(*fields[: len(_CLASSES[kind])])
    if notes:
        node.span, node._checked_type_ = fields[-2:]
    if isinstance(node, expr.Call) and not all(
        0 <= at.position < len(node.args) for at in node.attrs.values() if isinstance(at, _operator.Argument)
    ):
        raise InvalidValue("the JSON is damaged: a call lacks an argument")
    return node


def restore(document: Mapping[str, Any]) -> object:
    if document.get("format") != FORMAT:
        advice = "; for a module from TVM, write astext() there and use relay.parse" if "nodes" in document else ""
        raise InvalidValue(f"this JSON is not what Tilewright's save_json wrote{advice}")
    if document["version"] != VERSION:
        raise InvalidValue(f"the JSON has version {document['version']!r:.20}, and this release reads {VERSION}")
    nodes: list[tuple[object, int, int]] = []

    def decoded(field: object) -> tuple[Any, int, int]:
        """The value, its depth, and its number of parts. Expressions may nest and share without limit."""
        if isinstance(field, dict):
            if not 0 <= field["node"] < len(nodes):
                raise InvalidValue("the JSON is damaged: a node refers to one that doesn't come before it")
            return nodes[field["node"]]
        if not isinstance(field, list):
            return field, 0, 0
        values, depths, counts = zip(*map(decoded, field), strict=True) if field else ((), (0,), ())
        return values, max(depths), sum(counts)

    for entry in document["nodes"]:
        (name, *fields), depth, count = decoded(entry)
        node = _made(name, fields)
        if depth >= MOST_NESTING or (count >= _MOST_PARTS and not isinstance(node, _Expr)):
            raise InvalidValue(f"a type or an attribute is over {MOST_NESTING} deep, or has over {_MOST_PARTS:,} parts")
        nodes.append((node, 0, 0) if isinstance(node, _Expr) else (node, depth + 1, count + 1))
    root = decoded(document["root"])[0]
    return list(root) if isinstance(root, tuple) else root


def load(text: str | bytes) -> object:
    document = parse(text)
    with refusing_damage():
        return restore(document)
