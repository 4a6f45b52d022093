"""The GPU's part of `benchmarks.llm`: the shapes of Llama 3.2 1B and Llama 3.1 8B, seeded, so it needs no network."""

from __future__ import annotations

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks import console, llm_files

_NEW_TOKENS, _SHORT, _LONG = 128, 256, 4096


@dataclass(frozen=True)
class Case:
    shape: llm_files.Shape
    weights: str | None
    runs: tuple[tuple[int, int], ...]
    """The batch, and the context that each sequence ends with. The first is what the others are compared to."""


CASES = {
    "1b": Case(llm_files.LLAMA_1B, None, ((1, _SHORT), (1, 1024), (1, _LONG))),
    "8b": Case(llm_files.LLAMA_8B, None, ((1, _SHORT), (16, _SHORT))),
    "8b-int4": Case(llm_files.LLAMA_8B, "int4", ((1, _SHORT), (16, _SHORT))),
}


def run(target: str, names: Sequence[str], rounds: int, is_tiny: bool) -> dict[str, object]:
    import tilewright as tw
    from tilewright.cli.language import Workload, time_generation

    results, rows, rates, shrink = {}, [], {}, 64 if is_tiny else 1
    for name in names:
        case = CASES[name]
        shape = _tiny(case.shape) if is_tiny else case.shape
        folder = llm_files.seeded_folder(f"seeded-llama-{shape.layers}x{shape.width}", shape)
        console.progress(f"running {name}")
        start = time.perf_counter()
        model = tw.compile_llm(folder, target, weights=case.weights, context=max(n for _, n in case.runs))
        model.generate([0], 1)
        ready = time.perf_counter() - start
        for batch, context in case.runs:
            work = Workload((context - _NEW_TOKENS) // shrink, _NEW_TOKENS // shrink, batch)
            _, facts = time_generation(model, work, rounds)
            results[f"{name}, {batch} x {context // shrink}"] = facts | {"ready_seconds": ready}
            decode, prefill = facts["decode_tokens_per_second"], facts["prefill_tokens_per_second"]
            figures = f"{prefill:,.0f}", f"{decode:,.1f}", f"{decode / rates.setdefault(name, decode):.2f}"
            rows.append(
                [name, str(batch), str(context // shrink), *figures, f"{facts['bandwidth_share']:.0%}", f"{ready:.1f}"]
            )
            console.progress(" ".join(rows[-1]))
        title = f"{model.target}, bfloat16 unless int4{', SHRUNK' if is_tiny else ''}"
        del model
        gc.collect()
    header = ["Case", "Batch", "Context", "Prefill/s", "Decode/s", "÷ its first", "Of bandwidth", "Ready, s"]
    console.print_table(title, header, rows)
    if {"8b", "8b-int4"} <= rates.keys():
        print(f"\nint4 decodes at {rates['8b-int4'] / rates['8b']:.2f} times the speed of bfloat16.")
    return results


def _tiny(shape: llm_files.Shape) -> llm_files.Shape:
    widths = {"width": shape.width // 32, "mlp_width": shape.mlp_width // 64}
    return replace(shape, layers=1, heads=4, key_heads=1, vocabulary=256, **widths)
