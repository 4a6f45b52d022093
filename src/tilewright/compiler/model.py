"""Compiles a graph to a Plan. This file reads as the order in which that happens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen import compile_kernels
from tilewright.compiler.assemble import assemble
from tilewright.compiler.bounds import apply_bounds, expect_decoding
from tilewright.compiler.choices import Choices
from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.placement import device_of_node
from tilewright.compiler.stages import Progress, Stage, Stager
from tilewright.compiler.state import with_state, without_appends
from tilewright.compiler.textures import use_textures
from tilewright.dtype import FLOAT32
from tilewright.graph import Graph, Value
from tilewright.graph.caches import append_in_place
from tilewright.graph.devices import find_devices, insert_copies
from tilewright.graph.effects import expose_effects
from tilewright.graph.fusion import separate_storage
from tilewright.graph.passes import optimise
from tilewright.graph.passes.compact import narrow_weights, read_tables_in_place, share_tables, unfold_expansions
from tilewright.graph.passes.decoding import prepare_decoding
from tilewright.graph.passes.integers import IntegerUnits, quantise_without_dividing
from tilewright.graph.passes.precision import lower_precision
from tilewright.graph.passes.quantise_weights import quantise_weights
from tilewright.graph.passes.siblings import merge_siblings
from tilewright.graph.state import Tie
from tilewright.graph.weights import defer_weights
from tilewright.ir import Function
from tilewright.kernels import nvidia
from tilewright.kernels.cpu import Machine
from tilewright.matrix_instructions import byte_products
from tilewright.options import WEIGHT_BITS, Options
from tilewright.runtime.plan import Kernel, Plan
from tilewright.target import CpuTarget, GpuTarget
from tilewright.target.placement import Placement


def compile_graph(
    graph: Graph,
    options: Options,
    progress: Progress | None = None,
    *,
    functions: dict[str, Function] | None = None,
    choices: Choices | None = None,
) -> Plan:
    """`functions` is filled with what each kernel was compiled from, by the kernel's name.

    `choices` holds what tuning found, and notes what could be tuned.
    """
    pool = ConstantPool()
    plan = compile_subgraph(graph, options, pool, progress, functions=functions, choices=choices)
    return replace(plan, constants=pool.pack(progress))


def compile_subgraph(
    graph: Graph,
    options: Options,
    pool: ConstantPool,
    progress: Progress | None = None,
    *,
    functions: dict[str, Function] | None = None,
    choices: Choices | None = None,
    ties: Sequence[Tie] = (),
) -> Plan:
    """Like `compile_graph`, but the constants are only placed in `pool`, for the caller to pack."""
    report = progress or (lambda stage, done, total: None)
    placement, level, narrow = options.placement, options.level, options.narrow
    if placement.fallback != "cpu":
        expect_decoding(graph, ties, dict(options.max_sizes))
    graph, effects = expose_effects(graph)
    graph, homes = insert_copies(graph, functools.partial(device_of_node, placement), shared=placement.shares_copies)
    if options.late_weights:
        given, graph = graph.inputs, defer_weights(graph)
        homes = {new: homes[old] for old, new in zip(given, graph.inputs, strict=True) if old in homes}
    target = placement.targets[placement.fallback]
    graph = optimise(graph, _integer_units(target)) if level > 0 else graph
    graph = quantise_weights(graph, WEIGHT_BITS[options.weights]) if options.weights else graph
    if level > 0 and placement.fallback != "cpu" and not placement.rules:
        graph = merge_siblings(graph)
    graph = lower_precision(graph, narrow, keeps_residuals=isinstance(target, CpuTarget)) if narrow else graph
    if level > 0 and isinstance(target, CpuTarget) and target.has_fma and not placement.rules:
        graph = quantise_without_dividing(graph)
    graph = _keep_compact(graph, placement) if level > 0 else graph
    if level > 0 and not placement.rules and isinstance(target, GpuTarget) and nvidia.serves(target):
        graph = prepare_decoding(graph, functools.partial(nvidia.streamed.serves, target=target))
    graph, caches = append_in_place(graph, ties, [bound for _, bound in options.max_sizes], narrow)
    graph = separate_storage(graph)
    devices = find_devices(graph, homes) if placement.rules else {}

    def device_of(value: Value) -> str:
        return devices.get(value, placement.fallback)

    stages = Stager(placement, options.threads, choices).stages(graph, device_of, apart=level <= 0, report=report)
    sizes = apply_bounds(graph, stages, ties, dict(options.max_sizes))
    for each in placement.targets.values():
        if isinstance(each, GpuTarget) and each.texture_limit:
            use_textures(graph, stages, each)
    compiled = _compile_kernels(stages, placement, report)
    if functions is not None:
        functions.update((kernel.name, function) for (_, function), kernel in compiled.items())
    plan = assemble(without_appends(graph, caches), effects, stages, compiled, placement, device_of, pool, sizes)
    return with_state(plan, ties, caches, pool)


def _integer_units(target: CpuTarget | GpuTarget) -> IntegerUnits:
    kinds = byte_products(target.matrix_instructions)
    if kinds or isinstance(target, GpuTarget) or target.short_product is None:
        return IntegerUnits(kinds)
    return IntegerUnits(sums_pairs=target.pair_product is not None, winograd_side=4)


def _keep_compact(graph: Graph, placement: Placement) -> Graph:
    targets = list(placement.targets.values())
    # Libraries and tensor cores take two factors of one type.
    mixes_types = not any(each.libs or (isinstance(each, GpuTarget) and each.tf32) for each in targets)
    if mixes_types and len(targets) == 1 and isinstance(targets[0], CpuTarget):
        graph = share_tables(graph, Machine(targets[0], 1).lanes(FLOAT32))
    graph = narrow_weights(graph) if mixes_types else graph
    if mixes_types and len(targets) == 1 and isinstance(targets[0], GpuTarget):
        graph = read_tables_in_place(graph, functools.partial(nvidia.packs_weights, target=targets[0]))
    return graph if placement.rules else unfold_expansions(graph)


def _compile_kernels(
    stages: Sequence[Stage], placement: Placement, report: Progress
) -> dict[tuple[str, Function], Kernel]:
    """By device and function."""
    every = [part for stage in stages for part in (*stage.preparation, stage)]
    wanted = dict.fromkeys((stage.device, f) for stage in every if stage.recipe for f in stage.recipe.functions)
    compiled: dict[tuple[str, Function], Kernel] = {}

    def tell(done: int) -> None:
        report("compiling kernels", len(compiled) + done, len(wanted))

    for device, target in placement.targets.items():
        functions = [function for place, function in wanted if place == device]
        tell(0)
        kernels = compile_kernels(functions, target, tell) if functions else []
        compiled.update(zip([(device, function) for function in functions], kernels, strict=True))
    return compiled
