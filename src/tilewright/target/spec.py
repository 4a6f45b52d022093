"""Target strings and JSON objects, read into a kind and its checked options."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Error
from tilewright.parsing import parse_json

_MOST_CHARACTERS = 16384


@dataclass(frozen=True)
class Kind:
    device: str
    keys: tuple[str, ...]
    options: Mapping[str, type]
    defaults: Mapping[str, int] = field(default_factory=dict)


def _typed(kind: type, names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), kind)


def _gpu(device: str, options: Mapping[str, type], threads: int, warp: int, **defaults: int) -> Kind:
    limits = _typed(int, "max_threads_per_block max_shared_memory_per_block max_function_args")
    defaults = {"max_num_threads": threads, "thread_warp_size": warp, **defaults}
    if threads < 1024:
        defaults["max_threads_per_block"] = threads
    return Kind(device, (device, "gpu"), {**options, **limits, **dict.fromkeys(defaults, int)}, defaults)


_COMMON = {**_typed(list, "keys libs"), **_typed(str, "device model tag"), "host": object, "from_device": int}
_MACHINE = {**_typed(str, "mtriple mcpu"), "mattr": list}
_RUNTIME = {**_typed(bool, "system-lib link-params unpacked-api"), **_typed(str, "runtime interface-api")}
_LLVM = {
    **_typed(str, "mfloat-abi mabi jit"),
    **_typed(int, "num-cores opt-level"),
    **{f"fast-math{flag}": bool for flag in ("", "-nnan", "-ninf", "-nsz", "-arcp", "-contract", "-reassoc")},
    "cl-opt": list,
}
_CUDA = {**_MACHINE, "arch": str, **_typed(int, "registers_per_block l2_cache_size_bytes")}
_HEXAGON = {**_MACHINE, **_RUNTIME, **_typed(int, "num-cores vtcm-capacity"), "llvm-options": list}
_VULKAN = {**_typed(str, "device_type device_name driver_name"), "mattr": list}

KINDS = {
    "llvm": Kind("cpu", ("cpu",), {**_MACHINE, **_RUNTIME, **_LLVM}),
    "c": Kind("cpu", ("cpu",), {**_RUNTIME, **_typed(str, "mcpu march")}),
    "stackvm": Kind("cpu", ("cpu",), {}),
    "cuda": _gpu("cuda", _CUDA, 1024, 32),
    "nvptx": _gpu("cuda", _CUDA, 1024, 32),
    "rocm": _gpu("rocm", {**_MACHINE, "arch": str}, 256, 64, max_shared_memory_per_block=65536),
    "opencl": _gpu(
        "opencl", {}, 256, 1, max_shared_memory_per_block=16384, texture_spatial_limit=16384, max_function_args=128
    ),
    "metal": _gpu("metal", {}, 256, 16, max_shared_memory_per_block=32768, max_function_args=31),
    "vulkan": _gpu("vulkan", _VULKAN, 256, 1),
}
# Classic programs may name these, but nothing can be built for them.
FOREIGN_KINDS = {
    "aocl": Kind("aocl", ("aocl", "hls"), {}),
    "aocl_sw_emu": Kind("aocl", ("aocl", "hls"), {}),
    "ext_dev": Kind("ext_dev", (), {}),
    "hexagon": Kind("hexagon", ("hexagon", "cpu"), _HEXAGON),
    "micro_dev": Kind("microdev", ("micro_dev",), {}),
    "opengl": Kind("opengl", ("opengl",), {}),
    "sdaccel": Kind("sdaccel", ("sdaccel", "hls"), {}),
    "vpi": Kind("vpi", (), {}),
    "webgpu": Kind("webgpu", ("webgpu", "gpu"), {"max_num_threads": int}, {"max_num_threads": 256}),
}
KINDS |= FOREIGN_KINDS
TAGS = {
    "nvidia/nvidia-t4": "cuda -arch=sm_75",
    "nvidia/nvidia-a100": "cuda -arch=sm_80",
    "nvidia/nvidia-a10": "cuda -arch=sm_86",
    "nvidia/geforce-rtx-3070": "cuda -arch=sm_86",
    "nvidia/geforce-rtx-3080": "cuda -arch=sm_86",
    "nvidia/geforce-rtx-3090": "cuda -arch=sm_86",
    "nvidia/geforce-rtx-4090": "cuda -arch=sm_89",
    "nvidia/nvidia-h100": "cuda -arch=sm_90a",
    "raspberry-pi/4b-aarch64": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon -num-cores=4",
}


@dataclass(frozen=True)
class TargetSpec:
    """A target as it was written. Lists are tuples, and the option "host" is another `TargetSpec`."""

    kind: str
    options: Mapping[str, Any]

    @property
    def device(self) -> str:
        """The kind of device that runs its code."""
        return KINDS[self.kind].device

    @property
    def keys(self) -> tuple[str, ...]:
        family = [self.options["device"]] if "device" in self.options else []
        given = self.options.get("keys")
        return tuple(dict.fromkeys([*family, *KINDS[self.kind].keys] if given is None else [*given, *family]))

    @property
    def attributes(self) -> dict[str, Any]:
        """The options and the kind's defaults, without the keys and the host."""
        merged = {**KINDS[self.kind].defaults, **self.options}
        return {key: merged[key] for key in sorted(merged) if key not in ("keys", "host")}

    def __str__(self) -> str:
        options = {"keys": self.keys, **self.attributes}
        return " ".join([self.kind, *(f"-{key}={_format(value)}" for key, value in options.items() if value != ())])

    def __hash__(self) -> int:
        return hash(str(self))


def parse_spec(spec: Any) -> TargetSpec:
    """Reads a tag, a string such as "cuda -arch=sm_80", a JSON object or a dictionary."""
    if isinstance(spec, TargetSpec):
        return spec
    if not isinstance(spec, str | Mapping):
        raise Error(f"a target is a string such as 'cpu' or 'cuda', or a dictionary, not {spec!r}")
    if len(spec) > _MOST_CHARACTERS:
        raise Error(f"a target has at most {_MOST_CHARACTERS:,} characters, not {len(spec):,}")
    try:
        if isinstance(spec, Mapping):
            return _from_mapping(spec)
        if spec in TAGS:
            return parse_spec(f"{TAGS[spec]} -tag={spec}")
        if spec.lstrip().startswith("{"):
            return _from_mapping(parse_json(spec))
        kind, *words = shlex.split(spec) or [""]
        return _checked(kind, _pairs(words))
    except RecursionError:
        raise Error("can't read the target: a host can't have a host of its own") from None
    except ValueError as error:
        raise Error(f"can't read the target {spec!r}: {error}") from None


def _from_mapping(members: Mapping[str, Any]) -> TargetSpec:
    options = {key: value for key, value in members.items() if key not in ("kind", "features") and value is not None}
    if "kind" not in members and str(members.get("tag")) in TAGS:
        tagged = parse_spec(members["tag"])
        return _checked(tagged.kind, {**tagged.options, **options}.items())
    return _checked(str(members.get("kind", "")), options.items())


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    while words:
        word = words.pop(0)
        key, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not key or (equals and not value):
            raise ValueError(f"{word!r} is not an option such as -key=value")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        yield key, value


def _checked(kind: str, pairs: Iterable[tuple[str, Any]]) -> TargetSpec:
    kind = "llvm" if kind == "cpu" else kind
    if kind not in KINDS:
        usable = ", ".join(each for each in KINDS if each not in FOREIGN_KINDS)
        raise ValueError(f"{kind!r} is no kind of target; use cpu, {usable}")
    known, options = {**KINDS[kind].options, **_COMMON}, {}
    for key, value in pairs:
        key = "mtriple" if key == "target" else key
        if key in options:
            raise ValueError(f"the option -{key} is given twice")
        expected = known.get(key) or (_vulkan_option(key) if kind == "vulkan" else None)
        if expected is None:
            raise ValueError(f"{kind} has no option -{key}; its options are {', '.join(sorted(known))}")
        options[key] = _convert(key, value, expected)
    return TargetSpec(kind, options)


def _vulkan_option(key: str) -> type | None:
    if re.fullmatch(r"supports_\w+", key):
        return bool
    return int if re.fullmatch(r"max_\w+|supported_\w+|\w+_version", key) else None


def _convert(key: str, value: Any, expected: type) -> Any:
    if key == "host":
        if "host" in (host := parse_spec(value)).options:
            raise ValueError("a host can't have a host of its own")
        return host
    if expected is list and isinstance(value, str | list | tuple):
        return tuple(filter(None, value.split(",") if isinstance(value, str) else map(str, value)))
    if expected is str and isinstance(value, str):
        return value
    text = {"true": "1", "false": "0"}.get(str(value).lower(), str(value))
    if expected in (int, bool) and re.fullmatch(r"-?[0-9]+", text):
        return expected(int(text))
    wanted = {list: "a list", str: "a string", int: "a whole number", bool: "true or false"}[expected]
    raise ValueError(f"the option -{key} takes {wanted}, not {value!r}")


def _format(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format, value))
    return str(int(value)) if isinstance(value, int) else shlex.quote(value)
