"""Reads the .pt2 files of torch.export.save.

PyTorch's own loader unpickles parts of the file, and evaluates its sizes as Python. So this one takes only the graph's
JSON and the weights' bytes, and replays the graph, of which only tensor operators and arithmetic are called.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.inputs import Declared
from tilewright.frontends.pytorch.buffers import Traceable, with_buffers_as_state
from tilewright.frontends.pytorch.exported import (
    Promise,
    build_graph,
    input_names,
    output_names,
    trace_module,
    tracer_of,
)
from tilewright.frontends.pytorch.sizes import from_sympy_source
from tilewright.frontends.pytorch.small_sizes import Trace, for_all_sizes
from tilewright.graph import Graph, Value
from tilewright.parsing import parse_json

_SCHEMA = 8
_TYPE_NAMES = """- uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"""
_LATER_TYPE_NAMES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
_TYPES = dict(enumerate(_TYPE_NAMES.split())) | dict(enumerate(_LATER_TYPE_NAMES.split(), start=28))
_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d, 4: torch.preserve_format}
_STRIDED = 7
_REACH_OUTSIDE = ("from_file", "_print")
_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_ rshift getitem"


def _bounded_power(base: Any, exponent: Any) -> Any:
    if (isinstance(base, int) and abs(base) > 2**64) or abs(exponent) > 64:
        raise Error(f"the power {base} ** {exponent} is too large")
    return base**exponent


def _with_autocast(device: str, dtype: Any, enabled: bool, _cached: Any, body: Any, *operands: Any) -> Any:
    with torch.autocast("cpu", dtype if enabled else None, enabled):
        return body(*operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("not", "int", "float", "ite", "max", "min", "sqrt")
    },
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "_operator.pow": _bounded_power,
    "torch._sym_sqrt": torch.sym_sqrt,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda _, body, *operands: body(*operands),
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
}


def import_archive(path: str | os.PathLike[str], shapes: Mapping[str, Declared] | None) -> Graph:
    try:
        with zipfile.ZipFile(as_path(path)) as file:
            archive = _Archive(file)
            promise, replay = archive.promise(), _Replay(archive)
            outputs = output_names(_structure(archive.signature["out_spec"], archive.named_tuples))
        inputs = promise.inputs(shapes)
        requires = promise.requirements(inputs)
        like = [torch.empty(0, dtype=dtype) for dtype, _, _ in promise.tensors.values()]
        source = Traceable(replay, inputs, like, replay.users_name)
        _ = source.examples  # a damaged file may ask for any size
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Error(f"'{path}' is not an archive from torch.export.save, or is damaged ({error})") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        raise Error(f"'{path}' is damaged ({type(error).__name__}: {error})") from error

    def convert(source: Traceable) -> Graph:
        names, examples = [*outputs, *(x.output_name for x in source.state.values())], source.examples

        def build(trace: Trace, given: Sequence[Value]) -> Graph:
            return build_graph(trace.program, given, names, requires, source.rename, source.state)

        trace = trace_module(source.module, source.inputs, examples)
        return for_all_sizes(build(trace, source.inputs), trace, tracer_of(lambda: source.module, examples, build))

    return with_buffers_as_state(source, convert)


def _only(union: Mapping[str, Any]) -> tuple[str, Any]:
    ((kind, content),) = union.items()
    return kind, content


def _dtype(number: int) -> torch.dtype:
    return getattr(torch, _TYPES[number])


class _Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._names = file, {name.partition("/")[2]: name for name in file.namelist()}
        models = [match[1] for name in self._names if (match := re.fullmatch(r"models/([^/]+)\.json", name))]
        if len(models) != 1:
            raise Error(f"'{file.filename}' holds {len(models)} exported programs; write one with torch.export.save")
        (self._model,) = models
        self._program = parse_json(self._read(f"models/{self._model}.json"))
        if (version := self._program["schema_version"]["major"]) != _SCHEMA:
            raise Error(
                f"'{file.filename}' is in version {version} of PyTorch's format, but only {_SCHEMA} can be read"
            )
        module = self._program["graph_module"]
        self.graph, self.specs = module["graph"], module["signature"]
        self.signature = module["module_call_graph"][0]["signature"]
        self.named_tuples = module.get("treespec_namedtuple_fields", {})
        self.input_specs = [_only(spec) for spec in self.specs["input_specs"]]

    def _read(self, name: str) -> bytes:
        return self._file.read(self._names[name])

    def promise(self) -> Promise:
        names = input_names(
            self.signature.get("forward_arg_names"), *_structure(self.signature["in_spec"], self.named_tuples)
        )
        given = [(kind, spec) for kind, spec in self.input_specs if kind in ("user_input", "constant_input")]
        tensors = {}
        for name, (kind, spec) in zip(names, given, strict=True):
            form, content = _only(spec["arg"]) if kind == "user_input" else (kind, spec)
            if form.startswith("as_sym"):
                raise Error(
                    f"input {name!r} is a number that may vary; export the program with it fixed, or in a tensor"
                )
            if form == "as_tensor":
                facts = self.graph["tensor_values"][content["name"]]
                sizes = [size.get("as_expr") or int(size["as_int"]) for size in facts["sizes"]]
                shape = [size if isinstance(size, int) else from_sympy_source(size["expr_str"]) for size in sizes]
                example = [
                    size if isinstance(size, int) else int((size["hint"] or {}).get("as_int", 2)) for size in sizes
                ]
                tensors[name] = (_dtype(facts["dtype"]), shape, example)
        ranges = {
            text: (int(limits["min_val"] or 0), math.inf if limits["max_val"] is None else int(limits["max_val"]))
            for text, limits in self._program["range_constraints"].items()
        }
        return Promise(names, tensors, ranges, self._program.get("guards_code", []))

    def weights(self) -> dict[str, torch.Tensor]:
        weights, storages = {}, functools.cache(lambda name: bytearray(self._read(name)))
        if self._names.get("byteorder") and self._read("byteorder") != b"little":
            raise Error(f"'{self._file.filename}' was written on a big-endian machine")
        for folder in ("weights", "constants"):
            listing = f"data/{folder}/{self._model}_{folder}_config.json"
            if listing not in self._names:
                raise Error(
                    f"'{self._file.filename}' has its weights in a pickle; save it again with PyTorch 2.9 or later"
                )
            for name, entry in parse_json(self._read(listing))["config"].items():
                facts = entry["tensor_meta"]
                if entry["use_pickle"] or facts["layout"] != _STRIDED:
                    raise Error(f"{name!r} is not a plain tensor but a pickle, which could run code, and is not read")
                dtype, data = _dtype(facts["dtype"]), storages(f"data/{folder}/{entry['path_name']}")
                shape, strides = ([size["as_int"] for size in facts[key]] for key in ("sizes", "strides"))
                flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
                weights[name] = flat.as_strided(shape, strides, facts["storage_offset"]["as_int"])
        return weights


def _structure(text: str, named_tuples: Mapping[str, Any]) -> Any:
    """A tree of lists and dictionaries with the keys of a saved one."""

    def build(spec: Mapping[str, Any]) -> Any:
        if spec["type"] is None:
            return None
        children, context = list(map(build, spec["children_spec"])), spec["context"]
        if spec["type"] == "collections.namedtuple":
            keys = named_tuples[context]["field_names"]
        else:
            keys = parse_json(context) if isinstance(context, str) and context.startswith("[") else None
        # A dataclass lists the fields that it has, and then those that are None.
        keys = keys[0] if keys and isinstance(keys[0], list) else keys
        return dict(zip(keys, children, strict=True)) if keys is not None else children

    return build(parse_json(text)[1])


def _function(target: str) -> Callable[..., Any] | None:
    """An operator of ATen must be one of the dispatcher's: TorchScript's own include some that write files."""
    match = re.fullmatch(r"torch\.ops\.aten\.(\w+)\.(\w+)", target)
    if match is None or match[1] in _REACH_OUTSIDE:
        return _FUNCTIONS.get(target)
    name = f"aten::{match[1]}" + f".{match[2]}" * (match[2] != "default")
    return getattr(getattr(torch.ops.aten, match[1]), match[2]) if torch._C._dispatch_has_kernel(name) else None


class _Scope(torch.nn.Module):
    """Stands for one of the user's modules, so that nodes keep their places."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


def _path_of(node: Mapping[str, Any]) -> str:
    """The stack of modules is saved as key,path,type;key,path,type."""
    return [*node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(","), ""][1]


class _Replay(torch.nn.Module):
    """No name from the file becomes one of PyTorch's, since those end up in generated Python."""

    def __init__(self, archive: _Archive) -> None:
        super().__init__()
        self._graph, self._input_specs, weights = archive.graph, archive.input_specs, archive.weights()
        changed = [_only(spec) for spec in archive.specs["output_specs"] if "user_output" not in spec]
        for kind, spec in changed:
            if kind != "buffer_mutation":
                name = next((name for key, name in spec.items() if key.endswith("_name")), kind)
                raise Error(f"the model changes its {name!r} as it runs; to make that state, register it as a buffer")
        self._parts: dict[tuple[str, str], str] = {}
        self._weights: dict[str, str] = {}
        for kind, spec in self._input_specs:
            if kind in ("parameter", "buffer", "tensor_constant"):
                self._weights[spec["arg"]["name"]] = own = self._part("weight", spec[f"{kind}_name"])
                self.register_buffer(own, weights[spec[f"{kind}_name"]])
        self._changed = [self._parts["weight", spec["buffer_name"]] for _, spec in changed]
        """A decomposed program returns these buffers' next values before its outputs."""
        nodes = list(self._graph["nodes"])
        for node in nodes:
            nodes += [
                x
                for given in node["inputs"]
                if "as_graph" in given["arg"]
                for x in given["arg"]["as_graph"]["graph"]["nodes"]
            ]
            self.add_module(self._part("scope", _path_of(node)), _Scope())
        refuse_unsupported(
            (
                node["target"].removeprefix("torch.ops.").removesuffix(".default"),
                _path_of(node) or node.get("name") or "",
            )
            for node in nodes
            if _function(node["target"]) is None
        )

    def _part(self, kind: str, name: str) -> str:
        return self._parts.setdefault((kind, name), f"{kind}{len(self._parts)}")

    @functools.cached_property
    def users_name(self) -> Callable[[str], str]:
        names = {own: name for (_, name), own in self._parts.items()}
        return lambda path: names.get(path.rpartition(".")[2], path)

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        values = {name: getattr(self, own) for name, own in self._weights.items()}
        given = [spec["arg"] for kind, spec in self._input_specs if kind == "user_input" and "as_tensor" in spec["arg"]]
        values.update((x["as_tensor"]["name"], tensor) for x, tensor in zip(given, tensors, strict=True))
        results, count = self._run(self._graph, values), len(self._changed)
        results = [y.clone() if count and isinstance(y, torch.Tensor) else y for y in results]  # some may be buffers
        for own, following in zip(self._changed, results, strict=False):
            getattr(self, own).copy_(following)
        return results[count:]

    def _run(self, graph: Mapping[str, Any], values: dict[str, Any]) -> list[Any]:
        for node in graph["nodes"]:
            function: Any = _function(node["target"])
            given = [(x["name"], x["kind"] == 2, self._argument(x["arg"], values)) for x in node["inputs"]]
            arguments = [value for _, by_keyword, value in given if not by_keyword]
            keywords = {name: value for name, by_keyword, value in given if by_keyword}
            scope = getattr(self, self._part("scope", _path_of(node)))
            result = scope(functools.partial(function, *arguments, **keywords))
            several = isinstance(result, tuple | list) and "as_tensors" not in (node["outputs"] or [{}])[0]
            _assign(node["outputs"], result if several else [result], values)
        return [self._argument(y, values) for y in graph["outputs"]]

    def _argument(self, argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
        kind, content = _only(argument)
        match kind.removeprefix("as_"):
            case "none":
                return None
            case "int" | "ints" | "bool" | "bools" | "string" | "strings" | "int_lists":
                return content
            case "float":
                return float(content)
            case "floats":
                return list(map(float, content))
            case "tensor" | "name":
                return values[content if kind == "as_name" else content["name"]]
            case "tensors":
                return [values[x["name"]] for x in content]
            case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
                return self._argument(content, values)
            case "sym_ints" | "sym_floats" | "sym_bools" | "optional_tensors":
                return [self._argument(x, values) for x in content]
            case "scalar_type":
                return _dtype(content)
            case "memory_format":
                return _FORMATS[content]
            case "layout" if content == _STRIDED:
                return torch.strided
            case "device":
                return torch.device("cpu")
            case "graph":
                return lambda *operands: self._run(content["graph"], _assign(content["graph"]["inputs"], operands, {}))
        raise Error(f"an argument of the kind {kind!r} is not supported")


def _assign(places: Sequence[Mapping[str, Any]], results: Sequence[Any], values: dict[str, Any]) -> dict[str, Any]:
    for (kind, content), result in zip(map(_only, places), results, strict=False):
        if kind == "as_tensors":
            values.update((x["name"], each) for x, each in zip(content, result, strict=True))
        elif isinstance(content, Mapping) and (name := content.get("name") or content.get("as_name")):
            values[name] = result
    return values
