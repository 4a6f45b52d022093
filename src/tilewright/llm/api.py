"""From a name or a path to a `LanguageModel`. The compiler is imported only if the cache lacks the result."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tilewright.collector import seldom_collecting
from tilewright.errors import Error
from tilewright.llm import require_packages
from tilewright.llm.decoder import PAST
from tilewright.llm.sources import Files, find_files
from tilewright.model import Model
from tilewright.model_cache import Entry, find_entry
from tilewright.options import Options, parse_weights
from tilewright.runtime import memory
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.plan import Plan
from tilewright.target import parse_target
from tilewright.target.placement import parse_placement

if TYPE_CHECKING:
    from tilewright.llm.model import LanguageModel


def compile_llm(
    source: str | os.PathLike[str],
    target: str = "cpu",
    *,
    weights: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> LanguageModel:
    """Compiles a language model: a name on the Hugging Face Hub, a folder of safetensors, or a GGUF file.

    `weights` is "int8" or "int4" to pack weights that are stored as floats. By default all keep their stored values.
    `context` is the most tokens of a prompt and its continuation. It defaults to the model's own, up to 8,192.
    `target`, `threads` and `progress` are as for `compile`.
    """
    require_packages("huggingface_hub", "jinja2", "tokenizers")
    from tilewright.llm.model import LanguageModel

    if context is not None and (isinstance(context, bool) or not isinstance(context, int | np.integer) or context < 1):
        raise Error(f"context must be a positive whole number of tokens, not {context!r}")
    options = Options(parse_placement(parse_target(target), {}), thread_count(threads), weights=parse_weights(weights))
    files = find_files(source)
    with seldom_collecting():
        plan = _plan(files, options, None if context is None else int(context), progress)
    return LanguageModel(Model(plan if threads is None else replace(plan, threads=options.threads), options.threads))


def _plan(
    files: Files, options: Options, context: int | None, progress: Callable[[str, int, int], None] | None
) -> Plan:
    entry = _entry(files, replace(options, max_sizes=((PAST, context or 0),)))

    def pack_again(description: bytes) -> np.ndarray:
        from tilewright.llm import compiling

        assert entry is not None
        return compiling.pack_again(entry, description, progress)

    if entry is not None and (found := entry.load(pack_again)) is not None:
        return found.plan
    from tilewright.llm.compiling import compile_files

    plan = compile_files(files, options, context, entry, progress)
    gc.collect()  # the graph, before the tokenizer and the cache add to the peak
    memory.return_freed(plan.constants.nbytes)
    return plan


def _entry(files: Files, options: Options) -> Entry | None:
    """None unless the key covers every file that is read."""
    entry, names = find_entry(files.main, options), [*files.shards, *files.others]
    if entry is None:
        return None
    entry.depends_on(names)
    return entry if all(entry.snapshot.data[name] for name in names) else None
