"""The JSON after `#[metadata]`: ours, or TVM's as far as it holds constants, numbers and sizes."""

from __future__ import annotations

import base64
import functools
from collections.abc import Sequence
from typing import Any

from tilewright import ir
from tvm.error import InvalidValue
from tvm.relay import _json
from tvm.relay.expr import Constant
from tvm.runtime.params import _Reader


def read_tables(text: str) -> dict[str, Sequence[object]]:
    document = _json.parse(text)
    with _json.refusing_damage():
        tables = _classic_tables(document) if "b64ndarrays" in document else _json.restore(document)
        if not isinstance(tables, dict) or not all(isinstance(table, list | tuple) for table in tables.values()):
            raise InvalidValue("it must hold a list for each kind of entry")
    return tables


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
        raise InvalidValue(f"it holds a {str(kind)[:80]}, and only constants, numbers and sizes can be read")

    root = nodes[document["root"]]
    return {key: list(map(entry, nodes[at]["data"])) for key, at in zip(root["keys"], root["data"], strict=True)}
