"""Native code that asks whether the processor it runs on has some features."""

from __future__ import annotations

from tilewright.deploy.entry import Native
from tilewright.dtype import INT32, INT64, VOID
from tilewright.ir import Expr, all_of, as_index, const
from tilewright.ir.intrinsics import call_extern, call_pointer
from tilewright.runtime.cpu import host
from tilewright.runtime.plan import Host

# LLVM has no intrinsic for cpuid, and llvmlite can assemble only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "53 89f8 89f1 4989d0"  # push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx
    "0fa2 418900 41895804 41894808"  # cpuid; store eax, ebx and ecx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_EAX, _EBX, _ECX = range(3)
# By leaf, subleaf and register, the bit of each feature.
_X86_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4},
}
_SYSTEM_SAVES_REGISTERS = 1 << 27
_AVX_REGISTERS, _AVX512_REGISTERS = 0x06, 0xE6
_AT_HWCAP = 16
_ARM_BITS = {"fullfp16": 10, "dotprod": 20}


def has_features(b: Native, needed: Host) -> Expr:
    """Features that only a user's -mattr can name are taken on trust."""
    architecture, features = host.architecture(needed.triple), needed.features
    if architecture == "x86_64":
        return _x86_has(b, features)
    mask = _mask(_ARM_BITS, features) if architecture == "aarch64" else 0
    return _has_bits(call_extern("getauxval", INT64, as_index(_AT_HWCAP)), mask) if mask else const(True)


def _mask(bits: dict[str, int], features: tuple[str, ...]) -> int:
    return sum(1 << bit for feature, bit in bits.items() if feature in features)


def _has_bits(word: Expr, mask: int) -> Expr:
    return (as_index(word) & mask).equal(mask)


def _x86_has(b: Native, features: tuple[str, ...]) -> Expr:
    registers = b.allocate("registers", INT32, [3])

    def cpuid(leaf: int, subleaf: int, register: int) -> Expr:
        b.evaluate(call_pointer(b.unit.machine_code("x86.cpuid", _CPUID), VOID, leaf, subleaf, registers.address()))
        return b.let(registers[register])

    last_leaf = cpuid(0, 0, _EAX)
    masks = {place: mask for place, bits in _X86_BITS.items() if (mask := _mask(bits, features))}
    found = all_of(*((last_leaf >= place[0]) & _has_bits(cpuid(*place), mask) for place, mask in masks.items()))
    if "avx" not in features:
        return found
    saved = b.variable("saved", const(0))
    with b.if_(_has_bits(cpuid(1, 0, _ECX), _SYSTEM_SAVES_REGISTERS)):
        b.store(saved, call_pointer(b.unit.machine_code("x86.xgetbv", _XGETBV), INT32))
    return found & _has_bits(saved, _AVX512_REGISTERS if "avx512f" in features else _AVX_REGISTERS)
