"""Compiles a module once, for all the shapes that its types allow. `tvm.runtime.vm` runs the result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm._vm.executable import ExecutableModule, KernelLibrary
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay import build_module, transform
from tvm.relay.backend._compile import compile_function
from tvm.relay.backend.interpreter import Executor
from tvm.runtime.ndarray import NDArray, array
from tvm.runtime.vm import Executable
from tvm.runtime.vm import VirtualMachine as VirtualMachine
from tvm.transform import PassContext

VMExecutor = Executor


def compile(
    mod: IRModule, target: Any = None, target_host: Any = None, params: Mapping[str, object] | None = None
) -> Executable:
    """The parameters of "main" that `params` names become constants."""
    module = transform.before_build(build_module.with_params(mod, params), target)
    main = module["main"]
    types = [param.type_annotation for param in main.params]
    compiled = compile_function(module, main, types, PassContext.current(), target, target_host)
    library = KernelLibrary(compiled.plan.host, compiled.plan.kernels, compiled.source)
    return Executable(ExecutableModule(compiled.plan, compiled.signature, library))


class VMCompiler:
    """`compile` in steps. All the work is done by `lower`."""

    def __init__(self) -> None:
        self._params: dict[str, NDArray] = {}
        self._executable: Executable | None = None

    def set_params(self, params: Mapping[str, object]) -> None:
        self._params |= {name: x if isinstance(x, NDArray) else array(x) for name, x in params.items()}

    def get_params(self) -> dict[str, NDArray]:
        return dict(self._params)

    def lower(self, mod: IRModule, target: Any = None, target_host: Any = None) -> None:
        self._executable = compile(mod, target, target_host, self._params)

    def codegen(self) -> None:
        self.get_exec()

    def get_exec(self) -> Executable:
        if self._executable is None:
            raise TVMError("nothing has been compiled yet; call lower first")
        return self._executable

    def optimize(
        self, mod: IRModule, target: Any = None, target_host: Any = None, params: Mapping[str, object] | None = None
    ) -> tuple[IRModule, dict[str, NDArray]]:
        self.set_params(params or {})
        return build_module.BuildModule().optimize(mod, target, target_host, self._params)[0], self.get_params()
