"""The table that a profiling executor gives."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilewright.parsing import parse_json
from tvm._views import Object
from tvm.error import InvalidValue


class _Metric(float, Object):
    """A number that knows its unit, `field`, under which name it can also be read."""

    field: str
    decimals = 2

    def __getattr__(self, name: str) -> float:
        if name not in (self.field, "value"):
            raise AttributeError(name)
        return float(self)


class Count(_Metric):
    field, decimals = "count", 0

    def __new__(cls, count: float) -> Count:
        return super().__new__(cls, count)


class Duration(_Metric):
    field = "microseconds"

    def __new__(cls, duration: float) -> Duration:
        return super().__new__(cls, duration)


class Percent(_Metric):
    field, decimals = "percent", 1

    def __new__(cls, percent: float) -> Percent:
        return super().__new__(cls, percent)


class Ratio(_Metric):
    field, decimals = "ratio", 1

    def __new__(cls, ratio: float) -> Ratio:
        return super().__new__(cls, ratio)


Cell: TypeAlias = float | str | None
Row: TypeAlias = Mapping[str, Cell]
_KINDS: dict[str, type] = {"string": str, **{kind.field: kind for kind in (Count, Duration, Percent, Ratio)}}


def _total(cells: Sequence[Cell]) -> Cell:
    """Amounts add up, and ratios are averaged. Anything else stays only if it is the same throughout."""
    numbers = [cell for cell in cells if isinstance(cell, _Metric)]
    if not numbers:
        return cells[0] if len(set(cells)) == 1 else None
    kind = type(numbers[0])
    return kind(sum(numbers) / (len(numbers) if kind is Ratio else 1))


def _shown(cell: Cell) -> str:
    return f"{cell:.{cell.decimals}f}" if isinstance(cell, _Metric) else "" if cell is None else str(cell)


def _tagged(row: Row) -> dict[str, object]:
    return {key: {getattr(cell, "field", "string"): cell} for key, cell in row.items() if cell is not None}


def _untagged(row: Mapping[str, Mapping[str, str]]) -> dict[str, Cell]:
    return {key: _KINDS[tag](value) for key, cell in row.items() for tag, value in cell.items()}


class Report(Object):
    def __init__(self, calls: Sequence[Row], device_metrics: Mapping[str, Row], configuration: Row) -> None:
        self.calls, self.device_metrics, self.configuration = list(calls), dict(device_metrics), dict(configuration)

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(key for call in self.calls for key in call))

    def table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> str:
        """`aggregate` joins the calls of one name, and `sort` puts the slowest first."""
        columns, groups = self._columns(), dict[object, list[Row]]()
        for number, call in enumerate(self.calls):
            groups.setdefault(call.get("Name") if aggregate else number, []).append(call)
        rows = [[_total([call.get(key) for call in group]) for key in columns] for group in groups.values()]
        if sort:
            rows.sort(key=lambda row: -next((cell for cell in row if isinstance(cell, Duration)), 0))
        is_number = [any(isinstance(cell, _Metric) for cell in column) for column in zip(*rows, strict=True)]
        if col_sums and rows:
            amounts = [
                [x for x in column if isinstance(x, Count | Duration | Percent)] for column in zip(*rows, strict=True)
            ]
            rows.append(["Total", *(_total(column) for column in amounts[1:])])
        texts = [columns, *(list(map(_shown, row)) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        formats = [f"{'>' if number else '<'}{width}" for number, width in zip(is_number, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in texts]
        for device, metrics in self.device_metrics.items():
            lines.append(f"{device}: " + ", ".join(f"{key} {_shown(cell)}" for key, cell in metrics.items()))
        return "\n".join([*lines, *(f"{key}: {_shown(cell)}" for key, cell in self.configuration.items())])

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns())
        writer.writeheader()
        writer.writerows(self.calls)
        return text.getvalue()

    def json(self) -> str:
        devices = {device: _tagged(metrics) for device, metrics in self.device_metrics.items()}
        calls = list(map(_tagged, self.calls))
        return json.dumps({"calls": calls, "device_metrics": devices, "configuration": _tagged(self.configuration)})

    @classmethod
    def from_json(cls, s: str) -> Report:
        try:
            parts = parse_json(s)
            devices = {device: _untagged(metrics) for device, metrics in parts["device_metrics"].items()}
            return cls(list(map(_untagged, parts["calls"])), devices, _untagged(parts["configuration"]))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InvalidValue("this text is not what Report.json gives") from None

    def __str__(self) -> str:
        return self.table()
