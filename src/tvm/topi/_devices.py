"""The modules for devices, such as `topi.cuda`. Each has every operator, and one schedule under every name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tvm._modules import alias, complete, left_out, missing_attribute
from tvm.target.codegen import get_simd_32bit_lanes
from tvm.topi import _intrinsics, schedules
from tvm.topi._adapt import with_synonyms
from tvm.topi._variants import OF_CUDA, VARIANTS, Compute

_DEVICES = {
    schedules.generic: "generic hexagon hls",
    schedules.for_cpu: "arm_cpu x86",
    schedules.for_gpu: "adreno bifrost cuda gpu intel_graphics mali rocm",
}
_INTRINSICS = {
    "arm_cpu": "dot_int8_int8_int32_neon dot_int8_int8_int32_neon_82",
    "cuda": "dp4a intrin_wmma_gemm intrin_wmma_load_matrix_A intrin_wmma_load_matrix_W intrin_wmma_store_matrix",
    "x86": "dot_16x1x16_uint8_int8_int32",
}


def _untuned(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without the configuration that a template is given first. These have no knobs to set."""
    return args[1:] if args and hasattr(args[0], "define_knob") else args


def _operator(compute: Compute) -> Compute:
    lenient = with_synonyms(compute)
    return lambda *args, **named: lenient(*_untuned(args), **named)


def _schedule(kind: Callable[..., Any]) -> Callable[..., Any]:
    """What follows the outputs, such as a layout, is plain from their stages."""
    return lambda *args, **named: kind(named["outs"] if "outs" in named else _untuned(args)[0])


def add_module(name: str, members: Mapping[str, Any], schedule: Callable[..., Any] | None = None) -> None:
    module, missing = ModuleType(name), missing_attribute(name)

    def find(attribute: str) -> Any:
        is_whole = attribute.startswith("schedule_") and not left_out(f"tvm.topi.{attribute}")
        return schedule if schedule and is_whole else missing(attribute)

    vars(module).update(members, __getattr__=find)
    alias(module, name)
    complete(module)


def add_modules(package: str) -> None:
    topi = sys.modules[package]
    homes = topi.vision, topi, topi.nn
    public = {name: value for home in homes for name, value in vars(home).items() if _is_operator(name, value)}
    operators = {name: _operator(compute) for name, compute in (public | VARIANTS).items()}
    for kind, devices in _DEVICES.items():
        schedule = _schedule(kind)
        common = {
            "pi": topi.pi,
            "default_schedule": schedule,
            "schedule_injective_from_existing": schedules.from_existing(kind),
        }
        for device in devices.split():
            own = {name: _operator(compute) for name, compute in OF_CUDA.items()} if device == "cuda" else {}
            own |= {"get_simd_32bit_lanes": get_simd_32bit_lanes} if device == "x86" else {}
            intrinsics = {name: getattr(_intrinsics, name) for name in _INTRINSICS.get(device, "").split()}
            add_module(f"{package}.{device}", operators | common | own | intrinsics, schedule)

    # TVM's operators in C++ take what those in Python do, but for these.
    others = {"einsum", "matrix_set_diag", "take"}
    layers = {
        name: public[name] for name in ("dense", "flatten", "leaky_relu", "log_softmax", "prelu", "relu", "softmax")
    }
    top = {name: value for name, value in vars(topi).items() if _is_operator(name, value) and name not in others}
    add_module(
        f"{package}.cpp",
        top | layers | {"default_schedule": _schedule(schedules.generic)},
        _schedule(schedules.generic),
    )


def _is_operator(name: str, value: object) -> bool:
    return name[0] != "_" and callable(value) and getattr(value, "__module__", "").startswith("tvm.topi")
