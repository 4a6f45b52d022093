"""Makes a Plan's tied inputs and outputs into its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.codegen.sizes import to_size
from tilewright.compiler.constants import ConstantPool
from tilewright.graph import Graph, Value
from tilewright.graph.constants import constant_array
from tilewright.graph.layout import Cache
from tilewright.graph.nodes import typical
from tilewright.graph.state import OwnState, Tie
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import product, size_vars
from tilewright.runtime.plan import Allocate, Assign, Declaration, Item, Plan, State, Storage
from tilewright.runtime.sizes import Size


def without_appends(graph: Graph, appended: Mapping[Tie, Cache]) -> Graph:
    """For assembling. What is appended to a cache has no storage of its own."""
    names = {tie.output_name for tie in appended}
    outputs = [(name, y) for name, y in zip(graph.output_names, graph.outputs, strict=True) if name not in names]
    return Graph(graph.inputs, outputs, graph.requires) if names else graph


def with_state(plan: Plan, ties: Sequence[Tie], appended: Mapping[Tie, Cache], pool: ConstantPool) -> Plan:
    """`plan` has an input for each tie, and an output for each that is not appended to."""
    storages, states = list(plan.storages), []
    before: list[Item] = []
    after: list[Item] = []
    inputs, outputs = ({port.name: port for port in ports} for ports in (plan.inputs, plan.outputs))

    def add(storage: Storage) -> int:
        storages.append(storage)
        return len(storages) - 1

    for tie in ties:
        current = inputs[tie.input.name]
        variable = storages[current.storage] = Storage("variable", 0, storages[current.storage].device)
        cache = appended.get(tie)
        order = cache.order if cache else tuple(range(tie.input.ndim))
        current = replace(current, shape=_sizes(tie.input.shape, order))
        following = replace(current, name=tie.output_name, shape=_sizes(tie.next_shape, order))
        if cache is None:
            following, result = replace(following, storage=add(variable)), outputs[tie.output_name]
            if storages[result.storage].kind == "output":
                storages[result.storage] = variable
                before.append(Allocate(result))
            after.append(Assign((following.storage,), (result.storage,)))
        initial = None
        if value := _initial(tie.input, cache):
            nbytes = typical(product(value.shape)) * value.dtype.bytes
            initial = add(Storage("constant", nbytes, variable.device, pool.place(value, nbytes)))
        states.append(
            State(
                current,
                following,
                capacity=_sizes(cache.capacity, order) if cache else (),
                initial=initial,
                start=None if tie.start is None else _sizes(tie.start, order),
                declaration=Declaration(tie.input.dtype, order, *tie.positions),
            )
        )
    held, replacing = {tie.input.name for tie in ties}, {tie.output_name for tie in ties}
    results = [port for port in plan.outputs if port.name not in replacing]
    for position, port in enumerate(results):
        # The state as it was is gone once the run is committed, so such a result needs a variable of its own.
        if any(port.storage == state.current.storage for state in states):
            results[position] = replace(port, storage=add(storages[port.storage]))
            after.append(Assign((results[position].storage,), (port.storage,)))
    return replace(
        plan,
        inputs=tuple(port for port in plan.inputs if port.name not in held),
        outputs=tuple(results),
        storages=tuple(storages),
        body=(*before, *plan.body, *after),
        states=tuple(states),
    )


def _sizes(shape: Sequence[Dim], order: Sequence[int]) -> tuple[Size, ...]:
    return tuple(to_size(shape[axis], {var: var.name for var in size_vars(shape)}) for axis in order)


def _initial(x: Value, cache: Cache | None) -> Value | None:
    """What a state starts as, in the form in which it is held. None for zeros."""
    if not isinstance(x, OwnState) or not np.ascontiguousarray(constant_array(x.initial)).reshape(-1).view("u1").any():
        return None
    if cache is None:
        return x.initial
    widths = tuple((0, as_dim(most - size)) for most, size in zip(cache.capacity, x.initial.shape, strict=True))
    return ops.cast(ops.transpose(ops.pad(x.initial, widths=widths), axes=cache.order), dtype=cache.dtype)
