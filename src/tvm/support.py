"""What this installation has, under the names of TVM's build options."""

from __future__ import annotations

from tvm.runtime.devices import enabled
from tvm.target import llvm_version_major

_ALWAYS = ("RPC", "GRAPH_EXECUTOR", "PROFILER", "RANDOM", "SORT", "THREADS", "CUBLAS", "CUDNN", "MIOPEN", "ROCBLAS")
_BY_TARGET = ("LLVM", "CUDA", "ROCM", "OPENCL", "VULKAN", "METAL", "HEXAGON")
_NEVER = ("MICRO", "CUTLASS", "THRUST", "TENSORRT_CODEGEN", "TENSORRT_RUNTIME", "ARM_COMPUTE_LIB", "CLML", "LIBTORCH")


def libinfo() -> dict[str, str]:
    options = dict.fromkeys(_ALWAYS, "ON") | dict.fromkeys(_NEVER, "OFF")
    options |= {name: "ON" if enabled(name.lower()) else "OFF" for name in _BY_TARGET}
    return {"LLVM_VERSION": f"{llvm_version_major()}.0.0", **{f"USE_{name}": on for name, on in options.items()}}


def describe() -> None:
    for name, value in libinfo().items():
        print(f"{name}: {value}")
