"""The pytest plugin. Turn it on with `pytest_plugins = ["tvm.testing.plugin"]` in conftest.py, or with `-p`."""

from __future__ import annotations

import inspect
from typing import Any

import pytest

from tvm.runtime.devices import Device, device
from tvm.target import Target
from tvm.testing import utils

MARKERS = {
    **{name: f"needs {name}" for name in utils.Feature._all_features},
    "exclude_targets(*kinds)": "is not run on these targets",
    "known_failing_targets(*kinds)": "is expected to fail on these targets",
}


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: the test {meaning}")


@pytest.fixture
def dev(target: Any) -> Device:
    return device(target)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given: set[str] = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        given.update(map(str.strip, names.split(",") if isinstance(names, str) else names))
    wanted = [name for name in metafunc.fixturenames if name not in given]
    defined = {
        name: inspect.getattr_static(metafunc.cls, name, getattr(metafunc.module, name, None)) for name in wanted
    }
    for table in utils.TABLES:
        columns = {name: n for name in wanted for n, fixture in enumerate(table.fixtures) if defined[name] is fixture}
        if columns:
            rows = [row if hasattr(row, "marks") else pytest.param(*row) for row in table.rows]
            rows = [
                pytest.param(*(row.values[n] for n in columns.values()), marks=row.marks, id=row.id) for row in rows
            ]
            metafunc.parametrize(list(columns), rows, ids=table.ids, indirect=True)
    if "target" in wanted and not callable(defined["target"]):  # unless it is the test's own fixture
        excluded = _kinds(metafunc.definition, "exclude_targets")
        metafunc.parametrize("target", [t for t in utils.listed_targets() if utils.target_kind(t) not in excluded])


def _kinds(node: Any, mark: str) -> set[str]:
    return {utils.target_kind(target) for each in node.iter_markers(mark) for target in each.args}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        kind = utils.target_kind(target)
        if not (isinstance(target, str | Target) and kind in Device.STR2MASK):
            continue
        if device(kind).kind != "cpu":
            item.add_marker("gpu")
        if kind in _kinds(item, "exclude_targets") or not utils.device_enabled(target):
            item.add_marker(pytest.mark.skip(reason=f"{kind} is not enabled"))
        if kind in _kinds(item, "known_failing_targets"):
            item.add_marker(pytest.mark.xfail(reason=f"known to fail on {kind}"))
