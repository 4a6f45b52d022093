"""Where a processor or its system says that it has each feature, by LLVM's names."""

from __future__ import annotations

from collections.abc import Iterable

EAX, EBX, ECX, EDX = range(4)
EXTENDED_LEAVES = 0x8000_0000
CPUID_BITS = {
    (1, 0, ECX): {"sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20}
    | {"movbe": 22, "popcnt": 23, "aes": 25, "xsave": 26, "avx": 28, "f16c": 29, "rdrnd": 30},
    (1, 0, EDX): {"cx8": 8, "cmov": 15, "mmx": 23, "fxsr": 24, "sse": 25, "sse2": 26},
    (7, 0, EBX): {"fsgsbase": 0, "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "rdseed": 18, "adx": 19}
    | {"avx512ifma": 21, "clflushopt": 23, "clwb": 24, "avx512cd": 28, "sha": 29, "avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vaes": 9, "vpclmulqdq": 10, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, EDX): {"avx512vp2intersect": 8, "amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, EAX): {"avxvnni": 4, "avx512bf16": 5, "amx-fp16": 21, "avxifma": 23},
    (7, 1, EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
    (EXTENDED_LEAVES + 1, 0, ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "prfchw": 8, "xop": 11, "fma4": 16, "tbm": 21},
    (EXTENDED_LEAVES + 1, 0, EDX): {"64bit": 29},
}
"""On x86: by the leaf, subleaf and register of `cpuid`, the bit of each feature."""

# Linux lets a process use AMX's registers only once it has asked, by a call of `arch_prctl`.
ARCH_PRCTL, GET_SUPPORTED_STATE, REQUEST_STATE, TILE_DATA = 158, 0x1021, 0x1023, 18

AT_HWCAP, AT_HWCAP2 = 16, 26
_HWCAP_BITS = {
    "aarch64": {
        AT_HWCAP: {"fp-armv8": 0, "neon": 1, "aes": 4, "sha2": 6, "crc": 7, "lse": 8, "fullfp16": 10, "rdm": 12}
        | {"jsconv": 13, "complxnum": 14, "rcpc": 15, "sha3": 17, "sm4": 19, "dotprod": 20, "sve": 22, "fp16fml": 23}
        | {"lse2": 25, "rcpc-immo": 26, "flagm": 27},
        AT_HWCAP2: {"sve2": 1, "fptoint": 8, "i8mm": 13, "bf16": 14, "sme": 23, "sme2": 37},
    },
    "riscv64": {AT_HWCAP: {letter: ord(letter) - ord("a") for letter in "acdfmv"}},
}
# Names that stand for several features: those of them that LLVM may use in a user's program.
_ARM_GROUPS = {"crypto": ("aes", "sha2"), "v8a": ("neon",), "v8.1a": ("neon", "crc", "lse", "rdm")}
_ARM_GROUPS["v8.2a"] = _ARM_GROUPS["v8.1a"]
_ARM_GROUPS["v8.3a"] = (*_ARM_GROUPS["v8.2a"], "rcpc", "jsconv", "complxnum")
_ARM_GROUPS["v8.4a"] = (*_ARM_GROUPS["v8.3a"], "dotprod", "flagm", "lse2", "rcpc-immo")
_ARM_GROUPS["v8.5a"] = (*_ARM_GROUPS["v8.4a"], "fptoint")
_ARM_GROUPS["v8.6a"] = _ARM_GROUPS["v8.7a"] = (*_ARM_GROUPS["v8.5a"], "bf16", "i8mm")
_ARM_GROUPS["v9a"] = (*_ARM_GROUPS["v8.5a"], "sve2")
_ARM_GROUPS["v9.1a"] = _ARM_GROUPS["v9.2a"] = (*_ARM_GROUPS["v8.6a"], "sve2")


def uses_tiles(features: Iterable[str]) -> bool:
    return any(name.startswith("amx") for name in features)


def hardware_capabilities(architecture: str) -> dict[str, dict[int, int]]:
    """On Linux for Arm and RISC-V: for each feature, the bits that it takes in entries of `getauxval`."""
    entries = _HWCAP_BITS.get(architecture, {})
    groups: dict[str, tuple[str, ...]] = {name: (name,) for bits in entries.values() for name in bits}
    groups |= _ARM_GROUPS if architecture == "aarch64" else {}
    return {
        name: {entry: sum(1 << bits[part] for part in parts if part in bits) for entry, bits in entries.items()}
        for name, parts in groups.items()
    }
