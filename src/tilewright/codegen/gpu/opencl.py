"""OpenCL C 1.2.

A pointer arrives as a buffer and an offset in bytes, and a scalar as a 64-bit word. Shared memory that the launch
gives comes last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilewright.codegen.gpu.dialect import Dialect, apply, block_size
from tilewright.codegen.gpu.source import NAME, Code
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, DType, as_dtype
from tilewright.ir import Buffer, Function, Scope, Var, gpu, intrinsics
from tilewright.ir.expr import Address, Call

_SPACES = {Scope.GLOBAL: "__global", Scope.SHARED: "__local", Scope.LOCAL: "__private"}
_FROM_HALF = "float tw_float16_to_float32(ushort x) { return vload_half(0, (const __private half*)&x); }"
_TO_HALF = "ushort tw_float32_to_float16(float x) { ushort y; vstore_half_rte(x, 0, (__private half*)&y); return y; }"
_EXTREME = "{kind} tw_{op}_{kind}({kind} a, {kind} b) {{ return a {symbol} b || a != a ? a : b; }}"
_CHECKED = """\
long tw_checked(long index, long size, __global int* fault) {
  if (0 <= index && index < size) return index;
  atomic_xchg(fault, 1);
  return 0;
}"""
_ATOMIC_FLOAT = """\
float tw_atomic_add{space}(volatile {space} float* p, float x) {{
  volatile {space} uint* word = (volatile {space} uint*)p;
  uint seen = atomic_or(word, 0u), old;
  do {{
    old = seen;
    seen = atomic_cmpxchg(word, old, as_uint(as_float(old) + x));
  }} while (seen != old);
  return as_float(old);
}}"""

# PoCL rounds through an integer, which is undefined if its compiler can see that the value is NaN.
_NAN = "{kind} tw_nan_{kind}() {{ volatile {kind} unknown = NAN; return unknown; }}"


class OpenCl(Dialect):
    TYPES: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int8": "char",
        "int16": "short",
        "int32": "int",
        "int64": "long",
        "uint8": "uchar",
        "uint16": "ushort",
        "uint32": "uint",
        "uint64": "ulong",
        "float16": "ushort",
        "bfloat16": "ushort",
        "float32": "float",
        "float64": "double",
    }
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        "int32": "",
        "int64": "L",
        "uint32": "u",
        "uint64": "UL",
        "float32": "f",
        "float64": "",
    }
    ENDS_BRANCHES_TOGETHER = True  # or after the last barrier, PoCL 3.1 has all threads branch as the first one does

    @property
    def unconvertible(self) -> Sequence[DType]:
        return (BFLOAT16,)

    def type(self, dtype: DType) -> str:
        if dtype is FLOAT64:
            self.need("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        return super().type(dtype)

    def literal(self, value: float, dtype: DType) -> Code:
        if dtype in (FLOAT32, FLOAT64) and math.isnan(value):
            self.need(_NAN.format(kind=self.type(dtype)))
            return apply(f"tw_nan_{self.type(dtype)}")
        return super().literal(value, dtype)

    def cast(self, value: Code, source: DType, dtype: DType) -> Code:
        if FLOAT16 in (source, dtype):
            self.need(_FROM_HALF if source is FLOAT16 else _TO_HALF)
            return apply(f"tw_{source}_to_{dtype}", value)
        return super().cast(value, source, dtype)

    def extreme(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        if not dtype.is_float:
            return apply(op, a, b)
        self.need(_EXTREME.format(op=op, kind=self.type(dtype), symbol="<" if op == "min" else ">"))
        return apply(f"tw_{op}_{self.type(dtype)}", a, b)

    def reinterpret(self, value: Code, source: DType, dtype: DType) -> Code:
        if self.type(source) == self.type(dtype):
            return value
        # A choice between narrow values has been promoted to int.
        return apply(f"as_{self.type(dtype)}", f"({self.type(source)})({value})" if source.bits < 32 else value)

    def maths(self, name: str, arguments: Sequence[Code], dtype: DType) -> Code:
        # Adreno has no fused instruction, and `fma` would be emulated.
        return apply("mad" if name == "fma" and self.target.family == "adreno" else name, *arguments)

    def checked_index(self, index: Code, size: Code) -> Code:
        self.need(_CHECKED)
        return apply("tw_checked", index, size, "(__global int*)(fault + fault_offset)")

    def report_fault(self, word: int) -> str:
        return f"atomic_xchg((__global int*)(fault + fault_offset), {word});"

    def thread_index(self, axis: str) -> Code:
        return apply("get_local_id" if axis in gpu.THREAD_AXES else "get_group_id", str("xyz".index(axis[-1])))

    def instruction(self, node: Call, operands: Sequence[Sequence[Code]]) -> Sequence[Code]:
        if node.intrinsic is intrinsics.BARRIER:
            self.out.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            return []
        if node.intrinsic is intrinsics.ATOMIC_ADD and node.dtype.bits == 32:
            place, arguments = node.operands[0], [lanes[0] for lanes in operands]
            if not node.dtype.is_float:
                return [apply("atomic_add", *arguments)]
            assert isinstance(place, Address)
            space = _SPACES[place.buffer.scope]
            self.need(_ATOMIC_FLOAT.format(space=space))
            return [apply(f"tw_atomic_add{space}", *arguments)]
        raise self.refuse(f"'{node.intrinsic.name}' of {node.dtype}")

    def _pointer(self, buffer: Buffer, lanes: int = 1, const: bool = False) -> str:
        return f"{_SPACES[buffer.scope]} {'const ' * const}{self.element(buffer)}{lanes if lanes > 1 else ''}*"

    def load_wide(self, buffer: Buffer, index: Code, lanes: int) -> list[Code]:
        name, pointer = self.out.fresh("wide"), self._pointer(buffer, lanes, const=True)
        self.out.line(f"const {self.element(buffer)}{lanes} {name} = *({pointer})({self.address(buffer, index)});")
        return [Code(f"{name}.s{lane:x}", NAME) for lane in range(lanes)]

    def store_wide(self, buffer: Buffer, index: Code, values: Sequence[Code]) -> None:
        vector = f"({self.element(buffer)}{len(values)})({', '.join(values)})"
        self.out.line(f"*({self._pointer(buffer, len(values))})({self.address(buffer, index)}) = {vector};")

    def allocate(self, buffer: Buffer, size: int, alignment: int) -> None:
        space, aligned = "__local " * (buffer.scope is Scope.SHARED), f" __attribute__((aligned({alignment})))"
        self.out.line(f"{space}{self.element(buffer)} {self.name(buffer)}[{size}]{aligned * (alignment > 0)};")

    def alias(self, buffer: Buffer, parent: Buffer, index: Code) -> None:
        pointer = self._pointer(buffer)
        self.out.line(f"{pointer} {self.name(buffer)} = ({pointer})({self.address(parent, index)});")

    def begin(self, function: Function) -> None:
        super().begin(function)
        self.need("#pragma OPENCL FP_CONTRACT OFF")
        for param in function.params:
            name = self.name(param)
            if isinstance(param, Var):
                self.constant(name, param.dtype, self._from_word(Code(f"{name}word"), param.dtype))
            else:
                self.open_buffer(param)

    def open_buffer(self, buffer: Buffer) -> None:
        name, pointer = self.name(buffer), self._pointer(buffer, const=buffer not in self.written)
        start = f"{name}memory" if buffer.scope is Scope.SHARED else f"{name}memory + {name}offset"
        self.out.line(f"{pointer} {name} = ({pointer})({start});")

    def global_parameter(self, buffer: Buffer) -> str:
        return f"__global {'const ' * (buffer not in self.written)}uchar* restrict {self.name(buffer)}memory"

    def _from_word(self, word: Code, dtype: DType) -> Code:
        if not dtype.is_float:
            return self.cast(word, INT64, dtype)
        unsigned = as_dtype(f"uint{dtype.bits}")
        return self.reinterpret(self.cast(word, INT64, unsigned), unsigned, dtype)

    def signature(self, function: Function, name: str) -> str:
        params, last = [], []
        for param in function.params:
            stem = self.name(param)
            if isinstance(param, Var):
                params.append(f"long {stem}word")
            elif param.scope is Scope.SHARED:
                last.append(f"__local uint4* {stem}memory")
            else:
                params.append(f"{self.global_parameter(param)}, long {stem}offset")
        params += ["__global uchar* fault, long fault_offset"] * self.checks_indices
        block = block_size(function)
        bounds = f"__attribute__((reqd_work_group_size{block})) " if block else ""
        return f"__kernel {bounds}void {name}(\n    " + ",\n    ".join(params + last) + ")"
