"""Compiles a graph to a Plan. This file reads as the order in which that happens."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tilewright import kernels
from tilewright.codegen import compile_kernels
from tilewright.compiler.assemble import assemble
from tilewright.graph import Graph
from tilewright.graph.fusion import Group, fuse, separate_storage
from tilewright.graph.layout import Layout
from tilewright.graph.passes import optimise
from tilewright.ir import Function
from tilewright.ir.shapes import size_vars
from tilewright.kernels.fused import Fused, Recipe, group_key
from tilewright.runtime.plan import Kernel, Plan
from tilewright.target import CpuTarget, Target

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told the name of a stage, how much of it is done, and how much there is."""


def compile_graph(graph: Graph, target: Target, threads: int, progress: Progress | None = None) -> Plan:
    report = progress or (lambda stage, done, total: None)
    graph = separate_storage(optimise(graph))
    groups, layout = fuse(graph, _most_values(graph, target)), Layout(graph)
    recipes = _write_kernels(groups, layout, target, threads, report)
    functions = list(dict.fromkeys(function for recipe in recipes for function in recipe.functions))
    compiled = _compile_kernels(functions, target, report)
    return assemble(graph, layout, list(zip(groups, recipes, strict=True)), compiled, target, report)


def _most_values(graph: Graph, target: Target) -> float:
    """How many tensors a kernel may take, beside the symbols, a temporary, and the word that reports a bad index."""
    if isinstance(target, CpuTarget):
        return math.inf
    return target.max_arguments - len(size_vars(size for x in graph.inputs for size in x.shape)) - 2


def _compile_kernels(functions: Sequence[Function], target: Target, report: Progress) -> dict[Function, Kernel]:
    """A GPU's compiler is slow to start, so it gets all at once."""
    batches = [[function] for function in functions] if isinstance(target, CpuTarget) else [list(functions)]
    compiled: dict[Function, Kernel] = {}
    for batch in batches:
        report("compiling kernels", len(compiled), len(functions))
        compiled.update(zip(batch, compile_kernels(batch, target), strict=True))
    return compiled


def _write_kernels(
    groups: Sequence[Group], layout: Layout, target: Target, threads: int, report: Progress
) -> list[Recipe]:
    known: dict[Hashable, Recipe] = {}
    recipes = []
    for number, group in enumerate(groups):
        report("choosing kernels", number, len(groups))
        key = group_key(group, layout)
        if key not in known:
            fused = Fused(group, layout)
            kernels.build(fused, target, threads)
            known[key] = fused.recipe()
        recipes.append(known[key])
    return recipes
