"""Native code that asks whether the processor it runs on has some features."""

from __future__ import annotations

from tilewright.deploy.entry import Native
from tilewright.dtype import INT32, INT64, VOID
from tilewright.errors import Error
from tilewright.ir import Expr, all_of, as_index, cast, const
from tilewright.ir.intrinsics import call_extern, call_pointer
from tilewright.runtime.cpu import host
from tilewright.runtime.cpu.features import (
    ARCH_PRCTL,
    CPUID_BITS,
    EAX,
    ECX,
    EXTENDED_LEAVES,
    REQUEST_STATE,
    TILE_DATA,
    hardware_capabilities,
    uses_tiles,
)
from tilewright.runtime.plan import Host

# LLVM has no intrinsic for cpuid, and llvmlite can assemble only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "53 89f8 89f1 4989d0"  # push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx
    "0fa2 418900 41895804 41894808 4189500c"  # cpuid; store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_SYSCALL = bytes.fromhex("89f8 89f7 89d6 0f05 c3")  # mov eax, edi; mov edi, esi; mov esi, edx; syscall; ret
_SYSTEM_SAVES_REGISTERS = 1 << 27
# For the features whose names begin so, the registers that the system must save.
_SAVED_REGISTERS = {("avx", "fma", "f16c", "vaes", "vpclmulqdq", "xop"): 0x06, ("avx512",): 0xE6, ("amx",): 0x60000}


def undetectable_features(needed: Host) -> list[str]:
    """Those that `has_features` can't ask for. Only a user's -mattr names any."""
    architecture = host.architecture(needed.triple)
    tables = CPUID_BITS.values() if architecture == "x86_64" else [hardware_capabilities(architecture)]
    return [name for name in needed.features if not any(name in table for table in tables)]


def has_features(b: Native, needed: Host) -> Expr:
    if unknown := undetectable_features(needed):
        raise Error(f"a library can't find out whether a CPU has {', '.join(unknown)}; leave that out of -mattr")
    architecture, features = host.architecture(needed.triple), needed.features
    if architecture == "x86_64":
        found = _x86_has(b, features)
        return found & _may_use_tiles(b) if uses_tiles(features) and "linux" in needed.triple else found
    # Every 64-bit Arm processor has NEON, and only Linux and Android can be asked for the rest.
    capabilities = hardware_capabilities(architecture)
    asked = [capabilities[name] for name in features if name != "neon" and "linux" in needed.triple]
    return all_of(
        *(
            _has_bits(call_extern("getauxval", INT64, as_index(entry)), mask)
            for masks in asked
            for entry, mask in masks.items()
            if mask
        )
    )


def _may_use_tiles(b: Native) -> Expr:
    """Asks Linux, whose leave holds for all threads of the process."""
    code = b.unit.machine_code("x86.syscall", _SYSCALL)
    return b.let(call_pointer(code, INT32, ARCH_PRCTL, REQUEST_STATE, TILE_DATA)).equal(0)


def _has_bits(word: Expr, mask: int) -> Expr:
    return (as_index(word) & mask).equal(mask)


def _x86_has(b: Native, features: tuple[str, ...]) -> Expr:
    registers, found = b.allocate("registers", INT32, [4]), []

    def cpuid(leaf: int, subleaf: int, register: int) -> Expr:
        code = b.unit.machine_code("x86.cpuid", _CPUID)
        b.evaluate(call_pointer(code, VOID, const(leaf, "uint32"), subleaf, registers.address()))
        return b.let(as_index(cast(registers[register], "uint32")))

    for (leaf, subleaf, register), bits in CPUID_BITS.items():
        if mask := sum({1 << bit for name, bit in bits.items() if name in features}):
            last_leaf = cpuid(leaf & EXTENDED_LEAVES, 0, EAX)
            found += [last_leaf >= leaf, _has_bits(cpuid(leaf, subleaf, register), mask)]
    to_save = 0
    for beginnings, mask in _SAVED_REGISTERS.items():
        if any(name.startswith(beginnings) for name in features):
            to_save |= mask
    if to_save:
        saved = b.variable("saved", const(0))
        with b.if_(_has_bits(cpuid(1, 0, ECX), _SYSTEM_SAVES_REGISTERS)):
            b.store(saved, call_pointer(b.unit.machine_code("x86.xgetbv", _XGETBV), INT32))
        found.append(_has_bits(saved, to_save))
    return all_of(*found)
