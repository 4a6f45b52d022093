"""What `compile` does when the cache lacks the result, or part of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.flow import compile_model
from tilewright.compiler.packing import describe_packing, restore_packing
from tilewright.compiler.placement import check_rules
from tilewright.compiler.stages import Progress
from tilewright.errors import Error
from tilewright.frontends import tflite
from tilewright.frontends.arrays import WeightsFile
from tilewright.frontends.formats import is_tflite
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
        report = None
        if options.quantise:
            graph, report, narrow = quantise(graph, options, self.progress)
            options = replace(options, narrow=narrow)
        plan = compile_model(graph, options, self.progress, choices=choices, pool=pool)
        return Compiled(plan, choices.complaint() if choices else None, quantisation=report)

    def of_source(self, model: str | os.PathLike[str] | bytes | onnx.ModelProto, entry: Entry | None) -> Compiled:
        if isinstance(model, onnx.ModelProto) or not (isinstance(model, bytes) or is_tflite(model)):
            return self._of_onnx(model, entry)
        file, pool = tflite.read_model(model), ConstantPool()
        compiled = self.of_graph(tflite.import_file(file, dict(self.options.shapes)), pool)
        if entry is not None:
            files = [file.holder] if isinstance(file.holder, WeightsFile) else []
            entry.store(
                compiled, files, functools.partial(_describe, pool, _References([as_source(model)], entry.snapshot))
            )
        return compiled

    def _of_onnx(self, model: str | os.PathLike[str] | onnx.ModelProto, entry: Entry | None) -> Compiled:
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
            describe = functools.partial(_describe, pool, _References(all_tensors(file.model), entry.snapshot))
            entry.store(compiled, file.files.values(), describe)
        return compiled

    def pack_again(self, entry: Entry, description: bytes) -> np.ndarray:
        source = entry.source
        if isinstance(source, bytes) or is_tflite(source):
            parts: Sequence[object] = [source]
        else:
            parts = all_tensors(source if isinstance(source, onnx.ModelProto) else read_model(source).model)
        return restore_packing(description, _References(parts, entry.snapshot)).pack(self.progress)


def _describe(pool: ConstantPool, references: _References) -> bytes | None:
    try:
        return describe_packing(pool, references)
    except Exception:  # pickle has no one error for what it can't write, and the cache must never fail a compilation
        return None


class _References:
    """A part in memory goes by its number, and a file by its location, so they hold for any copy of the model."""

    def __init__(self, parts: Sequence[object], snapshot: Snapshot) -> None:
        self._parts, self._files = parts, snapshot.files
        self._numbers = {id(part): number for number, part in enumerate(parts)}
        self._locations = {file: location for location, file in snapshot.files.items()}

    def name(self, part: object) -> Hashable | None:
        return self._locations[part] if isinstance(part, WeightsFile) else self._numbers.get(id(part))

    def find(self, name: Hashable) -> object:
        return self._parts[name] if isinstance(name, int) else self._files[str(name)]
