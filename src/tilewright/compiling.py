"""What `compile` does when the cache lacks the result, or part of it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

import onnx

from tilewright.compiler.flow import compile_model
from tilewright.compiler.placement import check_rules
from tilewright.compiler.stages import Progress
from tilewright.frontends.onnx.importer import import_file
from tilewright.frontends.onnx.reader import ModelFile, read_model
from tilewright.frontends.onnx.signature import defaults
from tilewright.frontends.onnx.tensors import data_locations
from tilewright.frontends.snapshot import Snapshot, as_source
from tilewright.graph import Graph
from tilewright.model_cache import Compiled, Entry
from tilewright.options import Options
from tilewright.tuning import log
from tilewright.tuning.ledger import LoggedChoices


@dataclass(frozen=True)
class Compilation:
    options: Options
    log_name: str
    progress: Progress | None

    def of_graph(self, graph: Graph) -> Compiled:
        options, choices = self.options, None
        if options.log is not None:
            choices = LoggedChoices(log.parse(options.log.splitlines(keepends=True), self.log_name))
        check_rules(options.placement, graph)
        plan = compile_model(graph, options, self.progress, choices=choices)
        return Compiled(plan, choices.complaint() if choices else None)

    def of_onnx(self, model: str | os.PathLike[str] | onnx.ModelProto, entry: Entry | None) -> Compiled:
        file = ModelFile(model) if isinstance(model, onnx.ModelProto) else read_model(model)
        shapes = dict(self.options.shapes)
        ranks = {name: rank for name, rank in defaults(file.model).items() if name not in shapes}
        snapshot = None
        if entry is not None:
            entry.depends_on(data_locations(file.model))
            snapshot = entry.snapshot
        elif ranks:
            snapshot = Snapshot.of(as_source(model), data_locations(file.model))
        compiled = replace(self.of_graph(import_file(file, shapes)), defaults=ranks, snapshot=snapshot)
        if entry is not None:
            entry.store(compiled, file.files.values())
        return compiled
