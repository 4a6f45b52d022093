"""An executable saved in two files, and in one, and loaded again."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import utils
from tvm.runtime import vm

x, scale = relay.var("x", shape=(relay.Any(),)), relay.var("scale", shape=())
places = relay.argwhere(x * scale > relay.const(1.0))
compiler = relay.vm.VMCompiler()
compiler.set_params({"scale": np.array(0.5, "float32")})
compiler.lower(tvm.IRModule.from_expr(relay.Function([x, scale], places)), "llvm")
compiler.codegen()
executable = compiler.get_exec()

folder = utils.tempdir()
code, lib = executable.save()
lib.export_library(folder.relpath("lib.so"))
with open(folder.relpath("code.ro"), "wb") as file:
    file.write(code)
executable.mod.export_library(folder.relpath("whole.so"))

with open(folder.relpath("code.ro"), "rb") as file:
    loaded = vm.Executable.load_exec(bytearray(file.read()), tvm.runtime.load_module(folder.relpath("lib.so")))
print(type(code).__name__, loaded.get_function_params("main"))
for each in (loaded, tvm.runtime.load_module(folder.relpath("whole.so"))):
    machine = vm.VirtualMachine(each, tvm.cpu())
    for values in ([1, 2, 3, 4, 0, 9], [2.5], [0, 1]):
        result = machine.invoke("main", np.float32(values))
        print(result.shape, result.dtype, result.numpy().tolist())
