"""A saved Flow whose instructions are damaged, though its checksum is right."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from flow_cases import EVERY_INSTRUCTION
from tilewright.runtime import saved
from tilewright.runtime.flow_executor import FlowExecutor
from tilewright.runtime.validate import validate
from tilewright.runtime.validate_flow import validate_flow

FEEDS = {"x": np.float32([1, 2, 3]), "turns": np.array(2), "given": [np.float32([4, 5]), np.float32([6, 7])]}


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    path = tmp_path_factory.mktemp("flow") / "flow.tw"
    tw.compile(EVERY_INSTRUCTION, threads=1).save(path)
    return saved.load_plan(path)


def kinds(part):
    inner = (kinds(block) for each in part.instructions for block in each.blocks)
    return {each.kind for each in part.instructions}.union(*inner)


def damaged(part, change):
    """Each copy of a record in which `change` has replaced one tuple of registers, symbols, sizes or blocks."""
    for name in ("parameters", "results", "inputs", "outputs", "symbols", "sizes", "blocks", "instructions"):
        items = getattr(part, name, ())
        for changed in change(name, items):
            yield replace(part, **{name: changed})
        for n, item in enumerate(items if name in ("blocks", "instructions") else ()):
            for each in damaged(item, change):
                yield replace(part, **{name: (*items[:n], each, *items[n + 1 :])})


def with_each(items, numbers):
    places = [n for n, item in enumerate(items) if isinstance(item, int)]
    return [(*items[:n], number, *items[n + 1 :]) for n in places for number in numbers]


def test_a_sound_one_runs(flow):
    assert len(kinds(flow)) == 16
    joined, stacked, cut, count, wrapped = FlowExecutor(flow, 1).run(FEEDS)
    assert (joined.tolist(), stacked.tolist(), count) == ([1, 2, 3, 4, 5], [[4, 5], [6, 7]], 2)
    assert cut.tolist() == wrapped.tolist() == [1, 2]


def test_a_register_that_is_out_of_range_is_refused(flow):
    def change(name, items):
        return [] if name == "sizes" else with_each(items, [-1, 1000] if name in ("inputs", "results") else [-1])

    for each in damaged(flow, change):
        with pytest.raises((ValueError, LookupError)):
            validate_flow(each)


@pytest.mark.parametrize("number", [-1, 1000, "n"])
def test_a_plan_that_does_not_exist_is_refused_at_load(flow, number, tmp_path):
    instructions = [replace(x, sizes=(number,)) if x.kind == "run" else x for x in flow.instructions]
    saved.save_plan(replace(flow, instructions=tuple(instructions)), tmp_path / "damaged.tw")
    with pytest.raises(tw.Error, match="the file is damaged"):
        tw.load(tmp_path / "damaged.tw")


def test_an_output_that_nothing_writes_is_refused(flow):
    with pytest.raises(ValueError, match="malformed"):
        validate(replace(flow, outputs=(replace(flow.outputs[0], storage=1000),)))


def test_what_passes_runs_or_raises_our_error(flow):
    def change(name, items):
        shorter = [(*items[:n], *items[n + 1 :]) for n in range(len(items))]
        return [*shorter, *([items + items[-1:]] if items else []), *with_each(items, range(24))]

    executor, refused = FlowExecutor(flow, 1), 0
    for executor._flow in damaged(flow, change):
        try:
            validate_flow(executor._flow)
        except (ValueError, LookupError):
            refused += 1
            continue
        with contextlib.suppress(tw.Error):
            executor.run(FEEDS)
    assert refused > 500
