"""Measures this machine's float32 FMA peak with a loop that does nothing else."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

STEPS = 10_000_000
TRIALS = 8


def loop_source(lanes: int, chains: int) -> str:
    vector = f"<{lanes} x float>"
    fma = f"@llvm.fmuladd.v{lanes}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    # Volatile loads and stores keep LLVM from merging the chains or dropping them.
    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        define void @spin(ptr %memory) "min-legal-vector-width"="{32 * lanes}" {{
        entry:
          %factor = load volatile {vector}, ptr %memory, align 4
          {each(f"%start# = load volatile {vector}, ptr %memory, align 4")}
          br label %loop
        loop:
          %step = phi i64 [0, %entry], [%next, %loop]
          {each(f"%sum# = phi {vector} [%start#, %entry], [%new#, %loop]")}
          {each(f"%new# = call {vector} {fma}({vector} %factor, {vector} %sum#, {vector} %sum#)")}
          %next = add i64 %step, 1
          %more = icmp ult i64 %next, {STEPS}
          br i1 %more, label %loop, label %exit
        exit:
          {each(f"store volatile {vector} %new#, ptr %memory, align 4")}
          ret void
        }}"""


def fma_peak(threads: int) -> float:
    """In FLOP/s: the best of a few trials."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    # Enough independent chains to hide the latency, and few enough to stay in registers.
    chains = 24 if features.get("avx512f") or features.get("neon") else 12
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features.flatten())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(loop_source(lanes, chains)), machine)
    engine.finalize_object()
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))

    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIALS):
            start = time.perf_counter()
            list(pool.map(spin, [(ctypes.c_float * lanes)() for _ in range(threads)]))
            seconds.append(time.perf_counter() - start)
    return 2 * lanes * chains * STEPS * threads / min(seconds)
