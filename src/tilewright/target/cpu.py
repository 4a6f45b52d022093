"""The model of a CPU from which tiles are chosen."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from tilewright.dtype import FLOAT32
from tilewright.errors import Error
from tilewright.matrix_instructions import MatrixInstruction, available
from tilewright.runtime.cpu import host

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AMX = ("amx-tile", "amx-bf16", "amx-int8")
_XEONS_WITH_AMX = "sapphirerapids emeraldrapids graniterapids"
NARROW_FEATURES = frozenset({*_AMX, "avx512bf16", "fp16fml", "i8mm", "bf16"})
"""Those that only some kernels of narrow types use."""

# The instructions that we use of each named processor. Code is generated for these alone, so that a saved model asks
# for no more than it needs.
_X86_PROCESSORS = {
    name: features
    for names, features in {
        "generic x86-64 core2 penryn atom k8": (),
        "x86-64-v2 nehalem corei7 westmere silvermont goldmont tremont": _V2,
        "sandybridge corei7-avx btver2": (*_V2, "avx"),
        "ivybridge core-avx-i": (*_V2, "avx", "f16c"),
        "x86-64-v3 haswell core-avx2 broadwell skylake znver1 znver2 znver3": _V3,
        "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest": (*_V3, "avxvnni"),
        "x86-64-v4 skylake-avx512 skx cannonlake": _V4,
        "cascadelake icelake-client icelake-server tigerlake rocketlake": (*_V4, "avx512vnni"),
        "cooperlake znver4 znver5": (*_V4, "avx512vnni", "avx512bf16"),
        _XEONS_WITH_AMX: (*_V4, "avx512vnni", "avx512bf16", *_AMX),
    }.items()
    for name in names.split()
}
# Little-endian CPUs, as weights are packed for those. For many other targets LLVM would end the process.
_ARCHITECTURES = r"x86_64|i[3-6]86|aarch64|(arm|thumb)(v\d\w*)?(?<!eb)|riscv(32|64)|(ppc|powerpc)64le|wasm32|hexagon"
# As it would for a RISC-V processor that it doesn't know to be of that width.
_RISCV_PROCESSORS = {
    "riscv32": {"generic": "", "generic-rv32": ""},
    "riscv64": dict.fromkeys(["generic", "generic-rv64", "rocket-rv64"], "")
    | dict.fromkeys(["sifive-u54", "sifive-u74", "sifive-p550"], "mafdc")
    | {"spacemit-x60": "mafdcv"},
}
# The 64-bit Arm processors that have dotprod and fullfp16. Any other is taken to have only NEON.
_NEWER_ARM = (
    r"cortex-(a55|a7[5-8](ae|c)?|a[57][12]\d(ae)?|x\d+c?)|neoverse-\w+|apple-(m\d|a1[3-9])|ampere1\w?|grace|oryon-1"
)
# Those of them that have fp16fml, i8mm and bf16 too.
_ARM_WITH_MATRICES = (
    r"cortex-(a[57][12]\d(ae)?|x([2-9]|\d{3}))|neoverse-(v\d\w*|n[2-9])|apple-m[2-9]|ampere1\w?|grace|oryon-1"
)
_BASELINES = {"x86_64": "x86-64", "aarch64": "generic", "riscv64": "generic-rv64"}
_X86_FEATURES = (*_V4, "avxvnni", "avx512vnni", "avx512bf16", *_AMX)
_ARM_FEATURES = ("neon", "dotprod", "fullfp16", "fp16fml", "i8mm", "bf16")
_IMPLIED = {
    "avx": _V2,
    "avx2": (*_V2, "avx"),
    "fma": (*_V2, "avx"),
    "f16c": (*_V2, "avx"),
    "avxvnni": (*_V2, "avx", "avx2"),
    **dict.fromkeys((*_V4[len(_V3) :], "avx512vnni"), (*_V2, "avx", "avx2", "f16c", "fma", "avx512f")),
    "avx512bf16": (*_V2, "avx", "avx2", "f16c", "fma", "avx512f", "avx512bw"),
    **dict.fromkeys(_AMX[1:], ("amx-tile",)),
}


@dataclass(frozen=True)
class CpuTarget:
    kind: ClassVar[str] = "cpu"
    index: ClassVar[int] = 0
    triple: str
    name: str
    """The processor that instructions are scheduled for. Which ones may be used, `features` alone says."""
    features: frozenset[str]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    libs: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return host.architecture(self.triple)

    @property
    def baseline(self) -> str:
        """The processor that LLVM is told of, which brings no instructions beyond `features`, as `name` would."""
        return _BASELINES.get(self.architecture, self.name)

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx" in self.features else 128

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def matrix_instructions(self) -> tuple[MatrixInstruction, ...]:
        # There, a dot product of bfloat16 takes longer than its two multiply-adds in float32.
        slow = {"avx512bf16"} if self.name in _XEONS_WITH_AMX.split() else set()
        return _matrix_instructions(self.triple, self.features - slow)

    @property
    def dot_products(self) -> tuple[MatrixInstruction, ...]:
        """Those whose lanes each take a word of both factors."""
        return tuple(each for each in self.matrix_instructions if each.vector_bits)

    @property
    def short_product(self) -> MatrixInstruction | None:
        """The dot product of int16, at the full width."""
        return next((x for x in self.dot_products if x.left == "int16" and self.vector_bits in x.vector_bits), None)

    @property
    def pair_product(self) -> MatrixInstruction | None:
        """If bytes can only be multiplied into pairs that saturate at 16 bits, the instruction that adds those up."""
        has_bytes = any(each.left.bits == 8 for each in self.dot_products)
        return self.short_product if "ssse3" in self.features and not has_bytes else None

    @property
    def block_products(self) -> tuple[MatrixInstruction, ...]:
        """Those whose vector of sums is two rows by two columns."""
        return tuple(each for each in self.matrix_instructions if each.rows == 2)

    @property
    def tile_products(self) -> tuple[MatrixInstruction, ...]:
        return tuple(each for each in self.matrix_instructions if each.has_tile_registers)

    @property
    def multiply_add(self) -> MatrixInstruction:
        """That of float32. It stands for those of the other types that aren't packed into words."""
        return next(each for each in self.matrix_instructions if each.left is FLOAT32)

    @property
    def has_fma(self) -> bool:
        return self.multiply_add.accumulates

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    def __str__(self) -> str:
        attributes = ",".join(f"+{feature}" for feature in sorted(self.features))
        options = {"mtriple": self.triple, "mcpu": self.name, "mattr": attributes, "libs": ",".join(self.libs)}
        return " ".join(["llvm", *(f"-{key}={value}" for key, value in options.items() if value)])


@functools.cache
def _matrix_instructions(triple: str, features: frozenset[str]) -> tuple[MatrixInstruction, ...]:
    return available(features | {"cpu", host.architecture(triple)})


@functools.cache
def host_cpu() -> CpuTarget:
    """This machine."""
    usable = _X86_FEATURES if host.architecture(host.triple()) == "x86_64" else _ARM_FEATURES
    target = CpuTarget(host.triple(), host.cpu_name(), host.features().intersection(usable))
    return replace(target, l1_bytes=_cache_bytes(1) or target.l1_bytes, l2_bytes=_cache_bytes(2) or target.l2_bytes)


def cpu_target(triple: str | None = None, name: str | None = None, attributes: Iterable[str] = ()) -> CpuTarget:
    """The CPU that -mtriple, -mcpu and -mattr describe. With none of them, this machine."""
    native = triple is None or host.architecture(triple) == host_cpu().architecture
    if name == "native" and not native:
        raise Error(f"-mcpu=native can't be used with -mtriple={triple}, which is not this machine's architecture")
    if name == "native" or (name is None and triple is None):
        target = replace(host_cpu(), triple=triple or host.triple())
    else:
        target = _named_cpu(triple or host.triple(), name or "generic")
    features = set(target.features)
    for attribute in attributes:
        feature = attribute.lstrip("+-")
        if attribute.startswith("-"):
            features = {kept for kept in features if kept != feature and feature not in _IMPLIED.get(kept, ())}
        else:
            features.update((feature, *_IMPLIED.get(feature, ())))
    return replace(target, features=frozenset(features))


def reported_cpu(triple: str, name: str, features: Iterable[str]) -> CpuTarget:
    """Another machine, from what LLVM finds there, in a form that a target string can name."""
    is_x86 = host.architecture(triple) == "x86_64"
    usable = frozenset(features).intersection(_X86_FEATURES if is_x86 else _ARM_FEATURES)
    # A virtual machine may lack features that the name implies.
    fits = (not is_x86 or name in _X86_PROCESSORS) and usable >= _named_cpu(triple, name).features
    return CpuTarget(triple, name if fits else "generic", usable)


def _named_cpu(triple: str, name: str) -> CpuTarget:
    architecture = host.architecture(triple)
    if not re.fullmatch(_ARCHITECTURES, architecture):
        raise Error(f"can't generate code for -mtriple={triple}; use a little-endian CPU, such as aarch64-linux-gnu")
    tables: dict[str, Collection[str]] = {"x86_64": _X86_PROCESSORS, **_RISCV_PROCESSORS}
    known = tables.get(architecture, [name])
    if name not in known:
        raise Error(f"unknown processor -mcpu={name}; use native, or one of {', '.join(known)}")
    if architecture == "aarch64":
        if re.fullmatch(_ARM_WITH_MATRICES, name):
            return CpuTarget(triple, name, frozenset(_ARM_FEATURES))
        newer = ["dotprod", "fullfp16"] if re.fullmatch(_NEWER_ARM, name) else []
        return CpuTarget(triple, name, frozenset(["neon", *newer]))
    if architecture in _RISCV_PROCESSORS:
        return CpuTarget(triple, name, frozenset(_RISCV_PROCESSORS[architecture][name]))
    if architecture != "x86_64":
        return CpuTarget(triple, name, frozenset())
    features = frozenset(_X86_PROCESSORS[name])
    return CpuTarget(triple, name, features, l2_bytes=(1024 if "avx512f" in features else 512) << 10)


def _cache_bytes(level: int) -> int | None:
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if found == str(level) and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return None
