"""From a model's files to its Plan, when the cache lacks that. `decoder.py` says what the Plan takes and gives."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.flow import compile_model
from tilewright.compiler.packing import describe_packing, restore_packing
from tilewright.compiler.stages import Progress
from tilewright.dtype import FLOAT16, FLOAT32, INT32, DType
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.graph import Graph, Symbol, Value, apply, graph_input
from tilewright.graph.nodes import name_nodes
from tilewright.llm import require_packages
from tilewright.llm.architectures import ARCHITECTURES, logits
from tilewright.llm.attention import Attention
from tilewright.llm.checkpoint import Checkpoint, Config
from tilewright.llm.decoder import PAST
from tilewright.llm.description import Description
from tilewright.llm.sampling import sample
from tilewright.llm.sources import Files
from tilewright.llm.weights import Weights
from tilewright.model_cache import Compiled, Entry
from tilewright.options import Options
from tilewright.runtime.plan import Plan
from tilewright.target import GpuTarget

_DEFAULT_CONTEXT = 8192
_TYPICAL_LENGTH, _TYPICAL_PAST = 128, 256


def compile_files(
    files: Files, options: Options, context: int | None, entry: Entry | None, progress: Progress | None
) -> Plan:
    try:
        checkpoint = _read(files)
        config, context = checkpoint.config, _context(checkpoint.config, context)
        graph, state = _graph(checkpoint, options, context)
    except (Error, OSError) as error:
        raise Error(f"can't compile '{files.main if files.is_gguf else files.main.parent}': {error}") from None
    pool = ConstantPool()
    plan = compile_model(graph, replace(options, state=state, max_sizes=((PAST, context),)), progress, pool=pool)
    description = Description(config.architecture, config.vocabulary_size, context, checkpoint.vocabulary)
    plan = replace(plan, metadata=description.encode())
    if entry is not None:
        describe = functools.partial(describe_packing, pool, _References(entry.snapshot.files))
        entry.store(Compiled(plan, None), checkpoint.files, describe)
    return plan


def pack_again(entry: Entry, description: bytes, progress: Progress | None) -> np.ndarray:
    return restore_packing(description, _References(entry.snapshot.files)).pack(progress)


class _References:
    """A file goes by its location, which holds for any copy of the model."""

    def __init__(self, files: Mapping[str, WeightsFile]) -> None:
        self._files, self._locations = files, {file: location for location, file in files.items()}

    def name(self, part: object) -> Hashable | None:
        return self._locations[part] if isinstance(part, WeightsFile) else None

    def find(self, name: Hashable) -> object:
        return self._files[str(name)]


def _read(files: Files) -> Checkpoint:
    require_packages("gguf" if files.is_gguf else "safetensors")
    if files.is_gguf:
        from tilewright.llm.gguf_file import read_gguf

        return read_gguf(files.main)
    from tilewright.llm.hf_folder import read_folder

    return read_folder(files)


def _context(config: Config, wanted: int | None) -> int:
    if wanted is not None and wanted > config.context:
        raise Error(f"context is {wanted}, but the model's is at most {config.context} ({config.context_setting})")
    return wanted or min(config.context, _DEFAULT_CONTEXT)


def _main_kind(checkpoint: Checkpoint) -> DType | str:
    """How most of the weights are stored."""
    elements: Counter[DType | str] = Counter({FLOAT32: 0})
    for stored in checkpoint.tensors.values():
        elements[stored.kind] += math.prod(stored.shape)
    return elements.most_common(1)[0][0]


def _graph(checkpoint: Checkpoint, options: Options, context: int) -> tuple[Graph, tuple[tuple[str, str], ...]]:
    """With the ties of its state."""
    config, kind = checkpoint.config, _main_kind(checkpoint)
    target = options.placement.targets[options.placement.fallback]
    uses_tensor_cores = isinstance(target, GpuTarget) and target.capability >= 80 and options.weights is None
    if not isinstance(kind, DType) or options.weights is not None:
        cache_type = FLOAT16
    else:
        cache_type = kind if uses_tensor_cores else FLOAT32

    batch, length = Symbol("batch", 1), Symbol("length", min(_TYPICAL_LENGTH, context))
    ids, padding = graph_input("ids", INT32, (batch, length)), graph_input("padding", INT32, (batch,))
    scored = graph_input("scored", INT32, (Symbol("scored", 1),))
    draws = graph_input("draws", FLOAT32, (Symbol("drawn", 1), 4))
    shown = graph_input("shown", INT32, (Symbol("shown", 1),))

    weights = Weights(checkpoint, narrow_products=uses_tensor_cores)
    attention = Attention(config, context, cache_type, ids, padding, Symbol(PAST, min(_TYPICAL_PAST, context)))
    hidden = ARCHITECTURES[config.architecture](ids, config, weights, attention)
    scores = logits(ops.take(ops.reshape(hidden, shape=(batch * length, config.width)), scored), config, weights)
    weights.require_all_used()

    settings = [ops.squeeze(column, [1]) for column in ops.split(draws, 1, [1] * 4)]
    sampled = sample(ops.strided_view(scores, axis=0, start=0, size=draws.shape[0]), *settings)
    outputs = [
        ("likeliest", _likeliest(scores, config.vocabulary_size)),
        ("sampled", ops.cast(sampled, dtype=INT32)),
        ("logits", ops.take(scores, shown)),
        *((f"next {cache.name}", extended) for cache, extended in attention.caches.items()),
    ]
    for name, value in outputs:
        name_nodes([value], [name])
    state = tuple((cache.name, f"next {cache.name}") for cache in attention.caches)
    return Graph([ids, padding, scored, draws, shown, *attention.caches], outputs), state


def _likeliest(scores: Value, size: int) -> Value:
    """The first of each row's best tokens, or -1 unless its score is finite. Unlike argmax, this fills vectors."""
    best = ops.reduce_max(scores, axes=1, keepdims=True)
    tokens = ops.where(ops.equal(scores, best), ops.cast(apply(ops.arange, size=size), dtype=INT32), size)
    return ops.where(ops.isfinite(ops.squeeze(best, [1])), ops.reduce_min(tokens, axes=1), -1)
