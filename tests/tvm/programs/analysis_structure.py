"""Questions about a program's functions, variables and form."""

import tvm
from tvm import relay
from tvm.relay import analysis

x, y, z = (relay.var(name, shape=(2,)) for name in "xyz")
leaf, loop, v, flag = relay.GlobalVar("leaf"), relay.GlobalVar("loop"), relay.var("v"), relay.var("flag", "bool")
mod = tvm.IRModule({leaf: relay.Function([x], -x)})
mod[loop] = relay.Function([y], loop(leaf(leaf(y))), y.type_annotation)
mod["main"] = relay.Function([z], loop(z) + leaf(z))
graph = analysis.CallGraph(mod)
for name in ("leaf", "loop", "main"):
    print(name, graph.ref_count(name), graph.global_call_count(name), bool(graph.is_recursive(name)))

shared = -x
for program in (x + x, shared + shared, relay.Let(v, relay.Function([y], v(y)), relay.RefCreate(v)), mod):
    print(sorted(feature.name for feature in analysis.detect_feature(program)))
for expr in (relay.Let(v, shared, v), relay.Let(v, shared, v) + v, relay.Let(v, x, relay.Let(v, y, v))):
    print(bool(analysis.well_formed(expr)))
for expr in (shared + shared, relay.If(flag, shared, shared + x), relay.If(flag, shared, x) + shared):
    try:
        print(bool(analysis.check_basic_block_normal_form(expr)))
    except tvm.TVMError:
        after = relay.transform.ToBasicBlockNormalForm()(tvm.IRModule.from_expr(expr))["main"]
        print("only after the pass:", bool(analysis.check_basic_block_normal_form(after)))

s, t = relay.TypeVar("s"), relay.TypeVar("t")
for thing in (relay.Function([relay.Var("a", t), relay.Var("b", s)], x, None, [s]), relay.FuncType([t], s, [s])):
    finders = analysis.all_type_vars, analysis.free_type_vars, analysis.bound_type_vars
    print([[var.name_hint for var in find(thing)] for find in finders])
print(int(analysis.check_kind(relay.TupleType([s]))), int(analysis.check_kind(relay.TypeVar("n", 1))))
