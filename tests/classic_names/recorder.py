"""Prints the public names of the TVM that this Python has. It only looks from outside, as `help()` does.

A name is public if it has no leading underscore and is not merely imported:

- a function or class counts in the module that defines it, and in the packages above that module;
- one from elsewhere in TVM counts only in `GATHERING`, whose purpose is to gather names;
- a module counts in the packages above it, and a constant wherever it is seen;
- nothing counts that is defined outside TVM, nor does a logger, nor what a class inherits from Python's own, nor
  `string_types` and its kin, which only `tvm._ffi.base` defines.

A constructor's parameters don't count if it takes only a handle of C++, or nothing: a program can't call it.

Each line is a name and what it is: `module`, `value`, `class(parameters)`, `(parameters)`, or `=` and its first name.
An optional parameter ends in `?`. Members follow their module or class, indented.
"""

import enum
import importlib
import inspect
import pkgutil
import sys
import warnings

PACKAGES = "te topi relay runtime ir target autotvm testing contrib driver rpc error".split()  # noqa: SIM905
GATHERING = {"tvm", "tvm.relay.ty", *(f"tvm.{package}" for package in PACKAGES)} - {"tvm.topi", "tvm.testing"}

# Objects have fields that their classes don't show. These are made in the scope of SAMPLE_SCOPE.
SAMPLE_SCOPE = """
import tvm
from tvm import relay, te
A = te.placeholder((4, 4), name="A")
k = te.reduce_axis((0, 4), "k")
B = te.compute((4,), lambda i: te.sum(A[i, k], k), name="B")
state = te.placeholder((4, 4))
scan = te.scan(te.compute((1, 4), lambda _, i: A[0, i]), te.compute((4, 4), lambda t, i: state[t - 1, i]), state)
s = te.create_schedule(B.op)
x = relay.var("x", shape=(2,))
f = relay.Function([x], x + x)
"""
SAMPLES = {
    "tvm.te.tensor.Tensor": "A",
    "tvm.te.tensor.PlaceholderOp": "A.op",
    "tvm.te.tensor.ComputeOp": "B.op",
    "tvm.te.tensor.ScanOp": "scan.op",
    "tvm.te.tensor.ExternOp": "te.extern((4,), [A], lambda ins, outs: tvm.tir.call_packed('f', ins[0], outs[0])).op",
    "tvm.te.schedule.Schedule": "s",
    "tvm.te.schedule.Stage": "s[B]",
    "tvm.target.target.Target": "tvm.target.Target('llvm')",
    "tvm.target.target.TargetKind": "tvm.target.Target('llvm').kind",
    "tvm.runtime.ndarray.NDArray": "tvm.nd.empty((1,))",
    "tvm._ffi.runtime_ctypes.Device": "tvm.cpu()",
    "tvm._ffi.runtime_ctypes.DataType": "tvm.DataType('int8')",
    "tvm.ir.module.IRModule": "tvm.IRModule.from_expr(f)",
    "tvm.ir.expr.GlobalVar": "relay.GlobalVar('g')",
    "tvm.ir.expr.Range": "k.dom",
    "tvm.ir.op.Op": "f.body.op",
    "tvm.ir.tensor_type.TensorType": "x.type_annotation",
    "tvm.ir.type.TupleType": "relay.TupleType([])",
    "tvm.ir.type.FuncType": "relay.FuncType([], x.type_annotation)",
    "tvm.ir.transform.PassContext": "tvm.transform.PassContext()",
    "tvm.relay.expr.Var": "x",
    "tvm.relay.expr.Call": "f.body",
    "tvm.relay.expr.Constant": "relay.const(1)",
    "tvm.relay.expr.Tuple": "relay.Tuple([x])",
    "tvm.relay.expr.TupleGetItem": "relay.TupleGetItem(relay.Tuple([x]), 0)",
    "tvm.relay.expr.Let": "relay.Let(x, relay.const(1.0), x)",
    "tvm.relay.expr.If": "relay.If(relay.const(True), x, x)",
    "tvm.relay.function.Function": "f",
}


def parameters(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ["*", "**"]
    words = []
    for each in signature.parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*" if each.kind == each.VAR_POSITIONAL else "**")
        else:
            keyword = "=" if each.kind == each.KEYWORD_ONLY else ""
            words.append(keyword + each.name + ("" if each.default is each.empty else "?"))
    return words


def constructor_parameters(cls):
    words = parameters(cls)
    return ["*", "**"] if words[:1] in ([], ["handle"], ["sess"]) or issubclass(cls, enum.Enum) else words


def member_parameters(cls, name):
    """As an instance's caller sees them. None for what is no method."""
    member = getattr(cls, name, None)
    if not inspect.isroutine(member) or not callable(member):
        return None
    is_bound = isinstance(inspect.getattr_static(cls, name, None), staticmethod) or inspect.ismethod(member)
    words = parameters(member)
    return words if is_bound or words[:1] == ["*"] else words[1:]


def is_under(name, package):
    return f"{name}.".startswith(f"{package}.")


def modules(name):
    try:
        module = importlib.import_module(name)
    except BaseException:  # It needs a package that is absent. Only its name is known.
        yield name, None
        return
    yield name, module
    for child in sorted(each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))):
        if not child.startswith("_") and (name != "tvm" or child in PACKAGES):
            yield from modules(f"{name}.{child}")


def is_definition(value):
    return inspect.isclass(value) or inspect.isroutine(value)


def counts(module, name, value):
    if name.startswith("_") or name in ("TYPE_CHECKING", "string_types", "integer_types", "numeric_types"):
        return False
    if inspect.ismodule(value):
        return value.__name__ != module and is_under(value.__name__, module)
    if not is_definition(value):
        return value is not None and type(value).__module__.partition(".")[0] in ("tvm", "builtins")
    home = getattr(value, "__module__", None) or ""
    return is_under(home, "tvm" if module in GATHERING else module)


def class_lines(cls, sample):
    foreign = {name for base in cls.__mro__ if not is_under(base.__module__, "tvm") for name in vars(base)}
    for name in sorted({*dir(cls), *(dir(sample) if sample is not None else ())} - foreign):
        if not name.startswith("_"):
            words = member_parameters(cls, name)
            yield f"  {name} value" if words is None else f"  {name} ({' '.join(words)})"


def main():
    warnings.simplefilter("ignore")
    out, sys.stdout = sys.stdout, sys.stderr
    found, scope = dict(modules("tvm")), {}
    exec(SAMPLE_SCOPE, scope)
    entries = [
        (module, name, getattr(value, name))
        for module, value in found.items()
        for name in (dir(value) if value else ())
        if counts(module, name, getattr(value, name, None))
    ]
    first_names = {}
    for module, name, value in sorted(entries, key=lambda e: (getattr(e[2], "__module__", "") != e[0], -len(e[0]))):
        if is_definition(value):
            first_names.setdefault(id(value), f"{module}.{name}")
    lines = {module: [] for module in found}
    for module, name, value in entries:
        if f"{module}.{name}" in found and inspect.ismodule(value):
            continue
        if not is_definition(value):
            lines[module].append(f" {name} value")
        elif first_names[id(value)] != f"{module}.{name}":
            lines[module].append(f" {name} ={first_names[id(value)]}")
        elif inspect.isclass(value):
            sample = SAMPLES.get(f"{value.__module__}.{value.__name__}")
            lines[module].append(f" {name} class({' '.join(constructor_parameters(value))})")
            lines[module] += class_lines(value, sample and eval(sample, scope))
        else:
            lines[module].append(f" {name} ({' '.join(parameters(value))})")
    for module, members in lines.items():
        print(f"{module} module", *members, sep="\n", file=out)


if __name__ == "__main__":
    main()
