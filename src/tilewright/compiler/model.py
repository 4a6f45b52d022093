"""Compiles a graph to a Plan. This file reads as the order in which that happens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tilewright import kernels
from tilewright.codegen.llvm import compile_kernel
from tilewright.compiler.assemble import assemble
from tilewright.graph import Graph
from tilewright.graph.fusion import Group, fuse, separate_storage
from tilewright.graph.layout import Layout
from tilewright.graph.passes import optimise
from tilewright.kernels.fused import Fused, Recipe, group_key
from tilewright.runtime.plan import Plan
from tilewright.target import Target

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told the name of a stage, how much of it is done, and how much there is."""


def compile_graph(graph: Graph, target: Target, threads: int, progress: Progress | None = None) -> Plan:
    report = progress or (lambda stage, done, total: None)
    graph = separate_storage(optimise(graph))
    groups, layout = fuse(graph), Layout(graph)
    recipes = _write_kernels(groups, layout, target, threads, report)
    functions = list(dict.fromkeys(function for recipe in recipes for function in recipe.functions))
    compiled = {}
    for number, function in enumerate(functions):
        report("compiling kernels", number, len(functions))
        compiled[function] = compile_kernel(function, target)
    return assemble(graph, layout, list(zip(groups, recipes, strict=True)), compiled, target, report)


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
