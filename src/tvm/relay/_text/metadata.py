"""The JSON after `#[metadata]`: ours, or TVM's as far as it holds constants, numbers and sizes."""

from __future__ import annotations

import base64
import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir
from tvm.error import InvalidValue
from tvm.relay import _json
from tvm.relay.expr import Attrs, Constant
from tvm.runtime.params import _Reader

_HELD_AS_NODES = {
    "Dilate": "strides",
    "GetValidCounts": "score_threshold",
    "InitOp": "shape",
    "Proposal": "scales ratios",
    "ROIAlign": "pooled_size",
    "ROIPool": "pooled_size",
    "Scanop": "axis exclusive",
    "ScatterElements": "axis reduction",
    "ScatterND": "mode",
    "SparseToDense": "output_shape",
}
"""TVM writes a few operators' attributes as a last argument, from the metadata. These fields are numbers of nodes."""


@dataclass(frozen=True)
class Unread:
    """An entry of another kind. TVM writes many that the text has no use for."""

    kind: str

    def __str__(self) -> str:
        return f"a {self.kind} in TVM's metadata can't be read; only constants, numbers and sizes can"


def read_tables(text: str) -> dict[str, Sequence[object]]:
    document = _json.parse(text)
    with _json.refusing_damage():
        tables = _classic_tables(document) if "b64ndarrays" in document else _json.restore(document)
        if not isinstance(tables, dict) or not all(isinstance(table, list | tuple) for table in tables.values()):
            raise InvalidValue("it must hold a list for each kind of entry")
    return tables


def _literal(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _classic_tables(document: dict[str, Any]) -> dict[str, Sequence[object]]:
    nodes = document["nodes"]

    @functools.cache
    def entry(index: int | str) -> object:
        node = nodes[int(index)]
        kind, fields = node["type_key"], node.get("attrs", {})
        match kind:
            case "relay.Constant":
                return Constant(_Reader(base64.b64decode(document["b64ndarrays"][int(fields["data"])])).tensor(kind))
            case "tir.Var" | "tir.SizeVar":
                return ir.Var(str(nodes[int(fields["name"])]["repr_str"]), fields["dtype"], is_size=kind != "tir.Var")
            case "runtime.BoxInt" | "IntImm":
                return int(fields.get("value", node.get("repr_str")))
            case "runtime.BoxFloat" | "FloatImm":
                return float(fields.get("value", node.get("repr_str")))
            case "runtime.BoxBool":
                return node["repr_str"] in ("true", "True", "1")
            case "runtime.String":
                return str(node.get("repr_str", ""))
            case "Array" if all(nodes[at]["type_key"] != "Array" for at in node.get("data", ())):
                return tuple(map(entry, node.get("data", ())))
            case "":
                return None
        if kind.endswith("Attrs"):
            held = _HELD_AS_NODES.get(kind.removeprefix("relay.attrs.").removesuffix("Attrs"), "").split()
            return Attrs({name: entry(text) if name in held else _literal(text) for name, text in fields.items()})
        return Unread(str(kind)[:80])

    root = nodes[document["root"]]
    return {key: list(map(entry, nodes[at]["data"])) for key, at in zip(root["keys"], root["data"], strict=True)}
