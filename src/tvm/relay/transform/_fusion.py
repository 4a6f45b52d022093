"""Shows the groups that Tilewright's fusion forms as primitive functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tilewright import ops
from tilewright.graph import Graph, Value
from tilewright.graph.dependence import is_straight
from tilewright.graph.fusion import fuse
from tvm.error import TVMError
from tvm.relay._lower import Lowering, leaves
from tvm.relay._rewriting import is_call, is_primitive, open_parts, rebuilt, region, substituted, users_of
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, TupleGetItem, Var
from tvm.relay.transform._functions import inline_calls
from tvm.relay.transform._passes import FunctionPass, rewriting
from tvm.relay.ty import is_dynamic
from tvm.transform import Pass, PassContext, PassInfo


def _computes(part: Expr) -> bool:
    return is_call(part) and not part.op.name.startswith(("annotation.", "on_device", "device_copy"))


def _not_stored(parts: Sequence[Expr], users: Mapping[Expr, list[Expr]]) -> set[Expr]:
    """Those of these parts whose results no kernel writes, when they are compiled together."""
    inside = set(parts)
    operands = {x: None for part in parts for x in _operands(part) if x not in inside and not isinstance(x, Constant)}
    params = {operand: Var(f"p{n}", operand.checked_type) for n, operand in enumerate(operands)}
    copies: dict[Expr, Expr] = dict(params)
    for part in parts:
        copies[part] = part.with_children([copies.get(child, child) for child in part.children])
    outputs = Tuple([copies[part] for part in parts if not inside.issuperset(users[part])])
    lowering = Lowering({})
    args = [lowering.parameter(param) for param in params.values()]
    results = leaves(lowering.apply(Function(params.values(), outputs), args))
    graph = Graph(list(leaves(tuple(args))), [(str(n), value) for n, value in enumerate(results)])
    if not is_straight(graph):
        raise TVMError("sizes that come from data part the kernels")
    stored = {value for group in fuse(graph) for value in group.outputs}
    stored.update(node.output for node in graph.nodes if node.op is ops.concatenate)

    def values(part: Expr) -> list[Value]:
        return list(leaves(lowering.results[copies.get(part, part)]))

    def is_stored(part: Expr) -> bool:
        """A call may end in a view of what it stores, as a convolution in another layout does."""
        given = {value for operand in _operands(part) for value in values(operand)}
        for value in values(part):
            while value not in given and value not in stored and _is_view(value):
                value = value.node.operands[0]  # type: ignore[union-attr]
            if value not in given and (value in stored or value.is_constant):
                return True
        return False

    return {part for part in parts if not is_stored(part)}


def _is_view(value: Value) -> bool:
    node = value.node
    return node is not None and node.op.kind is ops.Kind.MOVEMENT and len(node.operands) == 1 and not value.is_constant


def _operands(part: Expr) -> Sequence[Expr]:
    return part.args if isinstance(part, Call) else part.children


def _joinable(parts: Sequence[Expr], users: Mapping[Expr, list[Expr]]) -> Collection[Expr]:
    """Calls with sizes from data are left on their own, and so is everything if even the rest can't be lowered."""
    candidates: dict[Expr, None] = {}
    for part in parts:
        if part._checked_type_ is None:
            continue
        is_operand = isinstance(part, Tuple) and all(map(_computes, users[part]))
        if _computes(part) or is_operand or (isinstance(part, TupleGetItem) and part.tuple_value in candidates):
            candidates[part] = None
    fixed = [part for part in candidates if not any(is_dynamic(x.checked_type) for x in (part, *_operands(part)))]
    for attempt in (list(candidates), fixed):
        try:
            return _not_stored(attempt, users)
        except TVMError:
            continue
    return ()


def _fuse(function: Function, level: int) -> Function:
    if is_primitive(function):
        return function
    context = PassContext.current()
    level = context.opt_level if level < 0 else level
    most, links = context.config.get("relay.FuseOps.max_depth", 256), context.config.get("relay.FuseOps.link_params")
    parts = open_parts(function)
    users = users_of(parts)
    joinable = _joinable(parts, users) if level > 0 else ()
    last: dict[Expr, Expr] = {}  # for each member of a group, the call that gives its result
    sizes: Counter[Expr] = Counter()
    for part in reversed(parts):
        first, *others = {last.get(user) for user in users[part]} or {None}
        if part in joinable and first is not None and not others and sizes[first] < most:
            last[part] = first
        elif _computes(part):
            last[part] = part
        if _computes(part):
            sizes[last[part]] += 1

    def stays_inside(operand: Expr) -> bool:
        return isinstance(operand, Constant) and bool(links or (level > 0 and not operand.value.shape))

    members: dict[Expr, set[Expr]] = {}
    for part, result in last.items():
        members.setdefault(result, set()).add(part)
    new: dict[Expr, Expr] = {}
    for part in parts:
        if part in members:
            outside = {x for member in members[part] for x in _operands(member)} - members[part]
            met = (x for each in region(part, outside) for x in (_operands(each) if each in last else ()))
            inputs = [x for x in dict.fromkeys(met) if x in outside and not stays_inside(x)]
            params = [Var(f"p{n}", x._checked_type_) for n, x in enumerate(inputs)]  # a dead branch has no types
            body = substituted(part, dict(zip(inputs, params, strict=True)))
            new[part] = Call(Function(params, body).with_attr("Primitive", 1), [new.get(x, x) for x in inputs])
        elif part not in last:
            new[part] = rebuilt(part, [new.get(child, child) for child in part.children])
    return new[function]  # type: ignore[return-value]


def FuseOps(fuse_opt_level: int = -1) -> Pass:
    """At level 0 each call is a function of its own. -1 is the context's level."""
    return rewriting("FuseOps", 0, lambda function: _fuse(function, fuse_opt_level))


def DefuseOps() -> Pass:
    """Inlines the functions that are called where they stand."""

    def callee_of(op: Expr) -> Function | None:
        return op if isinstance(op, Function) else None

    return FunctionPass(lambda f, mod, _: inline_calls(f, mod, callee_of), PassInfo(3, "DefuseOps", ["InferType"]))
