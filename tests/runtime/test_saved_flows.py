"""A saved model whose control flow is damaged, though its checksum is right."""

from dataclasses import replace

import pytest

import tilewright as tw
from flow_cases import EVERY_INSTRUCTION, FEEDS, RESULTS
from tilewright.runtime import saved
from tilewright.runtime.validate import validate

STORAGE_FIELDS = ("destinations", "sources", "inputs", "output", "variable", "storage")


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("flow") / "flow.tw"
    tw.compile(EVERY_INSTRUCTION, threads=1).save(path)
    return saved.load_plan(path)


def damaged(record, number):
    """Each copy of a record in which one storage, in it or in those within it, has become that number."""
    for name, value in vars(record).items() if hasattr(record, "__dataclass_fields__") else ():
        parts = value if isinstance(value, tuple) else (value,)
        for n, part in enumerate(parts if name in record.__dataclass_fields__ else ()):
            is_storage = name in STORAGE_FIELDS and isinstance(part, int)
            for changed in [number] if is_storage else damaged(part, number):
                whole = (*parts[:n], changed, *parts[n + 1 :])
                yield replace(record, **{name: whole if isinstance(value, tuple) else changed})


def test_a_sound_one_runs(plan):
    assert [y.tolist() for y in tw.Model(plan, 1).run(FEEDS)] == RESULTS


@pytest.mark.parametrize("number", [-1, 1000])
def test_a_storage_that_does_not_exist_is_refused(plan, number):
    plans = list(damaged(plan, number))
    assert len(plans) > 50
    for each in plans:
        with pytest.raises(ValueError, match="malformed"):
            validate(each)


def test_a_size_that_nothing_defines_is_refused(plan, tmp_path):
    body = tuple(item for item in plan.body if not hasattr(item, "symbols"))
    saved.save_plan(replace(plan, body=body), tmp_path / "damaged.tw")
    with pytest.raises(tw.Error, match="damaged"):
        tw.load(tmp_path / "damaged.tw")
