"""Targets, as tvmc takes them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from tvm.driver.tvmc.model import FilePath
from tvm.error import InvalidValue
from tvm.target import Target

TargetOptions: TypeAlias = Mapping[str, Mapping[str, object]]
"""More options for each kind of target, such as {"llvm": {"mcpu": "skylake"}}."""


def target_from_cli(
    target: Target | FilePath, additional_target_options: TargetOptions | None = None
) -> tuple[Target, list[object]]:
    """A target string, JSON, or a file of JSON. In "cuda, llvm" the second is the host. The list is always empty."""
    text = str(target).strip()
    if os.path.isfile(text):
        text = Path(text).read_text(encoding="utf-8-sig", errors="replace").strip()
    parts = [text] if text.startswith("{") else re.split(r",\s*(?=(?:llvm|c)(?:\s|$))", text)
    targets = [target] if isinstance(target, Target) else list(map(Target, parts))
    if len(targets) > 2:
        raise InvalidValue(f"give one target, or a device's and then its host's, not {text!r}")
    for kind, options in (additional_target_options or {}).items():
        own = next((n for n, each in enumerate(targets) if each.kind.name == kind), None)
        if own is None:
            raise InvalidValue(f"there are options for the target {kind}, but the target is '{text}'")
        targets[own] = Target({"kind": kind, **targets[own].spec.options, **options})
    return Target(*targets), []
