"""What `compile` does when the cache lacks the result, or part of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.flow import compile_model
from tilewright.compiler.packing import describe_packing, restore_packing
from tilewright.compiler.placement import check_rules
from tilewright.compiler.stages import Progress
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.frontends.onnx.importer import import_file
from tilewright.frontends.onnx.reader import ModelFile, read_model
from tilewright.frontends.onnx.signature import defaults
from tilewright.frontends.onnx.tensors import all_tensors, data_locations
from tilewright.frontends.snapshot import Snapshot, as_source
from tilewright.graph import Graph
from tilewright.model_cache import Compiled, Entry
from tilewright.options import Options
from tilewright.quantising.pipeline import quantise
from tilewright.tuning import log
from tilewright.tuning.ledger import LoggedChoices


@dataclass(frozen=True)
class Compilation:
    options: Options
    log_name: str
    progress: Progress | None

    def of_graph(self, graph: Graph, pool: ConstantPool | None = None) -> Compiled:
        options, choices = self.options, None
        if options.log is not None:
            choices = LoggedChoices(log.parse(options.log.splitlines(keepends=True), self.log_name))
        check_rules(options.placement, graph)
        graph, report = quantise(graph, options, self.progress) if options.quantise else (graph, None)
        plan = compile_model(graph, options, self.progress, choices=choices, pool=pool)
        return Compiled(plan, choices.complaint() if choices else None, quantisation=report)

    def of_onnx(self, model: str | os.PathLike[str] | onnx.ModelProto, entry: Entry | None) -> Compiled:
        file = ModelFile(model) if isinstance(model, onnx.ModelProto) else read_model(model)
        shapes, pool = dict(self.options.shapes), ConstantPool()
        ranks = {name: rank for name, rank in defaults(file.model).items() if name not in shapes}
        if folded := [name for name, _ in self.options.state if name in ranks]:
            raise Error(
                f"the input {folded[0]!r} has a default, which is compiled as a constant; to make it state, "
                "name it in `shapes` too, and give its first value in session(initial=...)"
            )
        snapshot = None
        if entry is not None:
            entry.depends_on(data_locations(file.model))
            snapshot = entry.snapshot
        elif ranks:
            snapshot = Snapshot.of(as_source(model), data_locations(file.model))
        compiled = replace(self.of_graph(import_file(file, shapes), pool), defaults=ranks, snapshot=snapshot)
        if entry is not None:
            describe = functools.partial(_describe, pool, file.model, entry.snapshot)
            entry.store(compiled, file.files.values(), describe)
        return compiled

    def pack_again(self, entry: Entry, description: bytes) -> np.ndarray:
        model = entry.source if isinstance(entry.source, onnx.ModelProto) else read_model(entry.source).model
        return restore_packing(description, _References(model, entry.snapshot)).pack(self.progress)


def _describe(pool: ConstantPool, model: onnx.ModelProto, snapshot: Snapshot) -> bytes | None:
    try:
        return describe_packing(pool, _References(model, snapshot))
    except Exception:  # pickle has no one error for what it can't write, and the cache must never fail a compilation
        return None


class _References:
    """A tensor goes by its number, and a file by its location, so they hold for any copy of the model."""

    def __init__(self, model: onnx.ModelProto, snapshot: Snapshot) -> None:
        self._tensors, self._files = all_tensors(model), snapshot.files
        self._numbers = {id(tensor): number for number, tensor in enumerate(self._tensors)}
        self._locations = {file: location for location, file in snapshot.files.items()}

    def name(self, part: object) -> Hashable | None:
        return self._locations[part] if isinstance(part, WeightsFile) else self._numbers.get(id(part))

    def find(self, name: Hashable) -> object:
        return self._tensors[name] if isinstance(name, int) else self._files[str(name)]
