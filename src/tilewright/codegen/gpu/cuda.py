"""CUDA C++, with no headers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilewright.codegen.gpu import amd, ptx
from tilewright.codegen.gpu.dialect import Dialect, apply, block_size
from tilewright.codegen.gpu.shared import shared_alignment
from tilewright.codegen.gpu.source import NAME, Code
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.ir import Buffer, Function, Scope, gpu, intrinsics
from tilewright.ir.expr import Call

_MOST_THREADS = 1024


def on_hardware(definitions: str) -> str:
    """Definitions that the emulator's header replaces with its own."""
    return f"#ifndef TW_EMULATED\n{definitions}\n#endif"


_MEMORY = on_hardware("template <class T> using Pointer = T*;\ntemplate <class T, int N> using Array = T[N];")
_ALIAS = on_hardware("template <class T, class U> __device__ inline T* tw_alias(U* p) { return (T*)p; }")
_VECTOR = on_hardware("""\
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T lane[N]; };
template <int N, class T> __device__ inline Vector<T, N> tw_load(const T* p) { return *(const Vector<T, N>*)p; }
template <int N, class T> __device__ inline void tw_store(T* p, Vector<T, N> v) { *(Vector<T, N>*)p = v; }""")
_BITS = "template <class T, class U> __device__ inline T tw_bits(U x) { union { U u; T t; } b; b.u = x; return b.t; }"
_EXTREME = "template <class T> __device__ inline T tw_{op}(T a, T b) {{ return a {symbol} b || a != a ? a : b; }}"
_CHECKED = """\
__device__ inline long long tw_checked(long long index, long long size, Pointer<int> fault) {
  if (0 <= index && index < size) return index;
  fault[0] = 1;
  return 0;
}"""


def _ptx_function(result: str, name: str, params: str, template: str, operands: str) -> str:
    return on_hardware(
        f'__device__ inline {result} {name}({params}) {{ {result} y; asm("{template}" : {operands}); return y; }}'
    )


class Cuda(Dialect):
    TYPES: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "long long",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned",
        "uint64": "unsigned long long",
        "float16": "unsigned short",
        "bfloat16": "unsigned short",
        "float32": "float",
        "float64": "double",
    }
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        "int32": "",
        "int64": "ll",
        "uint32": "u",
        "uint64": "ull",
        "float32": "f",
        "float64": "",
    }

    @property
    def unconvertible(self) -> Sequence[DType]:
        return () if self.target.capability >= 80 else (BFLOAT16,)

    def cast(self, value: Code, source: DType, dtype: DType) -> Code:
        if source in (FLOAT16, BFLOAT16) or dtype in (FLOAT16, BFLOAT16):
            name = f"tw_{source}_to_{dtype}"
            self.need(self.conversion(name, source, dtype))
            return apply(name, value)
        return super().cast(value, source, dtype)

    def conversion(self, name: str, source: DType, dtype: DType) -> str:
        if source is FLOAT32:
            template = f"cvt.rn.{'f16' if dtype is FLOAT16 else 'bf16'}.f32 %0, %1;"
            return _ptx_function("unsigned short", name, "float x", template, '"=h"(y) : "f"(x)')
        template = "cvt.f32.f16 %0, %1;" if source is FLOAT16 else "mov.b32 %0, {0, %1};"
        return _ptx_function("float", name, "unsigned short x", template, '"=f"(y) : "h"(x)')

    def extreme(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        if not dtype.is_float:
            return apply(op, a, b)
        self.need(_EXTREME.format(op=op, symbol="<" if op == "min" else ">"))
        if dtype is FLOAT32 and self.target.capability >= 80:
            template, operands = f"{op}.NaN.f32 %0, %1, %2;", '"=f"(y) : "f"(a), "f"(b)'
            self.need(_ptx_function("float", f"tw_{op}", "float a, float b", template, operands))
        return apply(f"tw_{op}", a, b)

    def reinterpret(self, value: Code, source: DType, dtype: DType) -> Code:
        if self.type(source) == self.type(dtype):
            return value
        self.need(_BITS)
        return apply(f"tw_bits<{self.type(dtype)}>", value)

    def maths(self, name: str, arguments: Sequence[Code], dtype: DType) -> Code:
        if name == "popcount":
            return self.cast(apply("__popc" if dtype.bits == 32 else "__popcll", *arguments), dtype, dtype)
        return apply(name + "f" * (dtype is FLOAT32), *arguments)

    def checked_index(self, index: Code, size: Code) -> Code:
        self.need(_CHECKED)
        return apply("tw_checked", index, size, "fault")

    def report_fault(self, word: int) -> str:
        return f"fault[0] = {word};"

    def thread_index(self, axis: str) -> Code:
        return Code(axis)

    def instruction(self, node: Call, operands: Sequence[Sequence[Code]]) -> Sequence[Code]:
        intrinsic, values = node.intrinsic, [lanes[0] for lanes in operands]
        if intrinsic is intrinsics.BARRIER:
            self.out.line("__syncthreads();")
            return []
        if intrinsic in gpu.SHUFFLES:
            return [self.shuffle(intrinsic.name.replace("shuffle", "__shfl"), *values)]
        if intrinsic is intrinsics.ATOMIC_ADD and node.dtype == "int64":
            self.need(_ALIAS)
            unsigned = "unsigned long long"
            return [Code(f"(long long)atomicAdd(tw_alias<{unsigned}>({values[0]}), ({unsigned})({values[1]}))")]
        if intrinsic is intrinsics.ATOMIC_ADD and node.dtype.bits >= 32:
            return [apply("atomicAdd", *values)]
        if isinstance(intrinsic, gpu.Instruction) and intrinsic.builtin and self.target.kind == "rocm":
            return amd.write_multiply(self, node, operands)
        if isinstance(intrinsic, gpu.Instruction) and intrinsic.ptx and self.target.kind == "cuda":
            return ptx.write_instruction(self, node, operands)
        raise self.refuse(f"'{intrinsic.name}' of {node.dtype}")

    def shuffle(self, function: str, value: Code, lane: Code) -> Code:
        return apply(f"{function}_sync", "0xffffffffu", value, lane)

    def load_wide(self, buffer: Buffer, index: Code, lanes: int) -> list[Code]:
        self.need(_VECTOR)
        name = self.out.fresh("wide")
        self.out.line(f"const auto {name} = tw_load<{lanes}>({self.address(buffer, index)});")
        return [Code(f"{name}.lane[{lane}]", NAME) for lane in range(lanes)]

    def store_wide(self, buffer: Buffer, index: Code, values: Sequence[Code]) -> None:
        self.need(_VECTOR)
        vector = f"Vector<{self.element(buffer)}, {len(values)}>{{{{{', '.join(values)}}}}}"
        self.out.line(f"tw_store({self.address(buffer, index)}, {vector});")

    def allocate(self, buffer: Buffer, size: int, alignment: int) -> None:
        qualifiers = "__shared__ " * (buffer.scope is Scope.SHARED) + f"__align__({alignment}) " * (alignment > 0)
        self.out.line(f"{qualifiers}Array<{self.element(buffer)}, {size}> {self.name(buffer)};")

    def alias(self, buffer: Buffer, parent: Buffer, index: Code) -> None:
        self.need(_ALIAS)
        element = self.element(buffer)
        self.out.line(
            f"const Pointer<{element}> {self.name(buffer)} = tw_alias<{element}>({self.address(parent, index)});"
        )

    def begin(self, function: Function) -> None:
        super().begin(function)
        self.need(_MEMORY)
        for param in function.params:
            if isinstance(param, Buffer) and param.scope is Scope.SHARED:
                name = self.names[param] = Code(f"tw_shared{shared_alignment(function)}", NAME)
                self.need(
                    f"#ifdef TW_EMULATED\n#define {name} tw_dynamic_shared()\n#else\n"
                    f"extern __shared__ __align__({shared_alignment(function)}) unsigned char {name}[];\n#endif"
                )

    def signature(self, function: Function, name: str) -> str:
        params = []
        # The compiler takes restricted memory never to change, and would read it before the wait for its writer.
        early, fixed = function.attributes.starts_early, function.attributes.fixed or ()
        for position, param in enumerate(function.params):
            restrict = "" if early and position not in fixed else "__restrict__ "
            if not isinstance(param, Buffer):
                params.append(f"{self.type(param.dtype)} {self.name(param)}")
            elif param.scope is not Scope.SHARED:
                element = "const " * (param not in self.written) + self.element(param)
                params.append(f"Pointer<{element}> {restrict}{self.name(param)}")
        params += ["Pointer<int> fault"] * self.checks_indices
        bounds = [min(math.prod(block_size(function) or [_MOST_THREADS]), _MOST_THREADS)]
        if function.attributes.min_blocks is not None and self.target.kind == "cuda":
            bounds.append(function.attributes.min_blocks)
        shape = f"__launch_bounds__({', '.join(map(str, bounds))})"
        if function.attributes.cluster > 1:
            shape += f" __cluster_dims__({function.attributes.cluster}, 1, 1)"
        maps = "".join(f", const __grid_constant__ TensorMap tw_map{number}" for number in self.tensor_maps.values())
        if maps:
            self.need(on_hardware("struct alignas(64) TensorMap { unsigned char opaque[128]; };"))
            maps = f"\n{on_hardware(', unsigned long long tw_origin' + maps)}\n"
        return f'extern "C" __global__ void {shape} {name}({", ".join(params)}{maps})'


class Hip(Cuda):
    """AMD's spelling of the same language."""

    @property
    def unconvertible(self) -> Sequence[DType]:
        return (BFLOAT16,)

    def conversion(self, name: str, source: DType, dtype: DType) -> str:
        self.need(_BITS)
        if source is FLOAT32:
            return on_hardware(
                f"__device__ inline unsigned short {name}(float x) {{ return tw_bits<unsigned short>((_Float16)x); }}"
            )
        return on_hardware(f"__device__ inline float {name}(unsigned short x) {{ return tw_bits<_Float16>(x); }}")

    def shuffle(self, function: str, value: Code, lane: Code) -> Code:
        return apply(function, value, lane)
