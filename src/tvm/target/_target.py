"""A target, its kind and its tags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.target import CpuTarget, TargetSpec, parse_spec, parse_target
from tilewright.target.spec import KINDS, TAGS
from tvm._scopes import Scope, innermost
from tvm._views import Object
from tvm.error import InvalidValue
from tvm.runtime.devices import Device
from tvm.runtime.devices import device as find_device

_registered_tags: dict[str, TargetSpec] = {}


def _spec(target: Any) -> TargetSpec:
    if isinstance(target, str) and target in _registered_tags:
        return _registered_tags[target]
    if isinstance(target, dict) and isinstance(target.get("host"), Target):
        target = {**target, "host": target["host"].spec}
    try:
        return target.spec if isinstance(target, Target) else parse_spec(target)
    except Error as error:
        raise InvalidValue(str(error)) from None


def _option(key: str, default: Any) -> Any:
    return property(lambda self: self.attrs.get(key, default))


@dataclass(frozen=True)
class TargetKind(Object):
    name: str

    @property
    def default_keys(self) -> list[str]:
        return list(KINDS[self.name].keys)

    @property
    def default_device_type(self) -> int:
        return Device.STR2MASK[KINDS[self.name].device]

    device_type = default_device_type

    @property
    def options(self) -> dict[str, str]:
        return {name: kind.__name__ for name, kind in KINDS[self.name].options.items()}

    @staticmethod
    def options_from_name(kind_name: str) -> dict[str, str]:
        return Target(kind_name).kind.options

    def __str__(self) -> str:
        return self.name


_ARM_FEATURES = {"has_asimd": "neon", "has_dotprod": "dotprod", "has_fp16_simd": "fullfp16", "has_matmul_i8": "i8mm"}
_ARM_FEATURES |= {"has_sve": "sve", "has_sme": "sme"}


class TargetFeatures:
    """What an Arm processor has. Any other name, or any name on other hardware, is None."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def __getattr__(self, name: str) -> bool | None:
        if name.startswith("_"):
            raise AttributeError(name)
        cpu = parse_target(self.target.spec) if self.target.spec.device == "cpu" else None
        if not (isinstance(cpu, CpuTarget) and cpu.architecture.startswith(("aarch64", "arm"))):
            return None
        known = {key: feature in cpu.features for key, feature in _ARM_FEATURES.items()}
        return {"is_aarch64": cpu.architecture == "aarch64", **known}.get(name)


class Target(Scope, Object):
    """`spec` is what Tilewright's own functions take."""

    def __init__(self, target: Any, host: Any = None) -> None:
        spec = _spec(target)
        self.spec = spec if host is None else TargetSpec(spec.kind, {**spec.options, "host": _spec(host)})

    @property
    def kind(self) -> TargetKind:
        return TargetKind(self.spec.kind)

    id = kind

    @property
    def target_name(self) -> str:
        return self.spec.kind

    @property
    def keys(self) -> list[str]:
        return list(self.spec.keys)

    @property
    def attrs(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in self.spec.attributes.items()}

    @property
    def options(self) -> list[str]:
        return str(self).split()[2:]

    @property
    def host(self) -> Target | None:
        return Target(self.spec.options["host"]) if "host" in self.spec.options else None

    @property
    def device_type(self) -> int:
        return Device.STR2MASK[self.spec.device]

    arch = _option("arch", "")
    device_name = _option("device", "")
    libs = _option("libs", [])
    mattr = _option("mattr", [])
    mcpu = _option("mcpu", "")
    model = _option("model", "unknown")
    tag = _option("tag", "")
    max_num_threads = _option("max_num_threads", 1)
    max_shared_memory_per_block = _option("max_shared_memory_per_block", 48 << 10)
    max_function_args = _option("max_function_args", 0)
    thread_warp_size = _option("thread_warp_size", 1)
    max_block_size_x = _option("max_block_size_x", 1024)
    max_block_size_y = _option("max_block_size_y", 1024)
    l2_cache_size_bytes = _option("l2_cache_size_bytes", 0)
    vtcm_capacity = _option("vtcm-capacity", 0)
    supports_cooperative_matrix = _option("supports_cooperative_matrix", False)

    @property
    def supports_integer_dot_product(self) -> bool:
        return self.attrs.get("supports_integer_dot_product", self.spec.device == "cuda" or "+dotprod" in self.mattr)

    @property
    def features(self) -> TargetFeatures:
        return TargetFeatures(self)

    def get_kind_attr(self, attr_name: str) -> object:
        return getattr(self.kind, attr_name, None)

    def get_target_device_type(self) -> int:
        return self.device_type

    def with_host(self, host: Any = None) -> Target:
        return Target(self, host)

    def export(self) -> dict[str, Any]:
        host = {"host": self.host.export()} if self.host else {}
        return {"kind": self.spec.kind, "keys": self.keys, **self.attrs, **host}

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not ((target := innermost(Target)) or allow_none):
            raise InvalidValue("there is no current target; put this under `with tvm.target.Target(...)`")
        return target

    @staticmethod
    def list_kinds() -> list[str]:
        return list(KINDS)

    @staticmethod
    def from_device(device: Device | str) -> Target:
        found = find_device(device)
        found.native.require()
        return Target(str(parse_target(f"{found.kind} -from_device={found.device_id}")))

    @staticmethod
    def target_or_current(target: Any) -> Any:
        return Target.current(allow_none=False) if target is None else target

    @staticmethod
    def canon_target(target: Any) -> Target | None:
        return None if target is None else Target(target)

    @staticmethod
    def canon_target_and_host(target: Any, target_host: Any = None) -> tuple[Target | None, Target | None]:
        if target is None:
            return None, Target.canon_target(target_host)
        whole = Target(target, target_host)
        return whole, whole.host

    @staticmethod
    def canon_multi_target(multi_targets: Any) -> list[Target] | None:
        """Of one target, a list, or a dictionary whose values are targets."""
        if isinstance(multi_targets, Mapping) and not {"kind", "tag"} & multi_targets.keys():
            return list(map(Target, multi_targets.values()))
        if isinstance(multi_targets, list | tuple):
            return list(map(Target, multi_targets))
        return None if multi_targets is None else [Target(multi_targets)]

    @staticmethod
    def canon_multi_target_and_host(target: Any, target_host: Any = None) -> list[Target]:
        return [Target(each, target_host) for each in Target.canon_multi_target(target) or ()]

    @staticmethod
    def canon_target_map_and_host(target_map: Mapping[Any, Any], target_host: Any = None) -> tuple[Any, Target | None]:
        by_target = {Target(target, target_host): module for target, module in target_map.items()}
        return by_target, next((target.host for target in by_target if target.host), None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and (str(self), self.host) == (str(other), other.host)

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return str(self.spec)


create = Target
current_target = Target.current


def list_tags() -> dict[str, Target]:
    return {name: Target(name) for name in (*TAGS, *_registered_tags)}


def register_tag(name: str, config: Mapping[str, object], override: bool = False) -> Target:
    if (name in TAGS or name in _registered_tags) and not override:
        raise InvalidValue(f"there is a tag {name!r} already; pass override=True to replace it")
    _registered_tags[name] = _spec({**config, "tag": name})
    return Target(name)


def detect_target_from_device(dev: Device | str) -> Target:
    return Target.from_device(dev)


class VirtualDevice(Object):
    """Where a value lies, as far as that is settled: -1, None and "" leave a part open."""

    def __init__(self, device: Device | None = None, target: Any = None, memory_scope: str = "") -> None:
        self.target, self.memory_scope = Target.canon_target(target), memory_scope
        self.device_type = self.device_type_int = device.device_type if device else -1
        self.virtual_device_id = device.device_id if device else -1
        if device and self.target and self.target.device_type != device.device_type:
            raise InvalidValue(f"the target '{self.target}' is not for the device {device}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VirtualDevice) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        settled = {key: value for key, value in vars(self).items() if value not in (-1, None, "")}
        order = ("device_type", "virtual_device_id", "target", "memory_scope")
        return f"VirtualDevice({', '.join(f'{key}={settled[key]!r}' for key in order if key in settled) or '?'})"
