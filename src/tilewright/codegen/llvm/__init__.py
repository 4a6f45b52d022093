"""Native code for CPUs, through LLVM."""

from tilewright.codegen.llvm.kernel import compile_kernel
from tilewright.codegen.llvm.needs import host_for
from tilewright.codegen.llvm.pool import compile_host

__all__ = ["compile_host", "compile_kernel", "host_for"]
