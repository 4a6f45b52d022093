"""Execution providers, which choose the target."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.onnxruntime.errors import EPFail
from tilewright.runtime import device

Settings: TypeAlias = Mapping[str, object]
Providers: TypeAlias = Sequence[str | tuple[str, Settings]]

CPU = "CPUExecutionProvider"
_KINDS = {"CUDAExecutionProvider": "cuda", "ROCMExecutionProvider": "rocm", CPU: "cpu"}


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """Those that have a device here."""
    return [name for name, kind in _KINDS.items() if device.get_device(kind).exists]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


@dataclass(frozen=True)
class Provider:
    name: str
    settings: dict[str, str]

    @property
    def target(self) -> str:
        index = int(self.settings.get("device_id", 0)) if self.name != CPU else 0
        return f"{_KINDS[self.name]} -from_device={index}" if index else _KINDS[self.name]


def choose_provider(providers: Providers | None, options: Sequence[Settings] | None) -> Provider:
    """The first that has a device here, with a warning for each before it."""
    asked = list(providers or [CPU])
    if isinstance(providers, str) or (options and len(options) != len(asked)):
        raise ValueError("providers must be a list, and provider_options must have an entry for each")
    skipped: list[str] = []
    for entry, extra in zip(asked, options or [{}] * len(asked), strict=True):
        name, settings = (entry, extra) if isinstance(entry, str) else entry
        if name in _KINDS and device.get_device(_KINDS[name]).exists:
            if skipped:
                warnings.warn(f"{', '.join(skipped)} can't run here, so the model runs on {name}", stacklevel=4)
            return Provider(name, {str(key): str(value) for key, value in settings.items()})
        skipped.append(name)
    raise EPFail(f"{', '.join(skipped)} can't run here; add one of {get_available_providers()} to the providers")
