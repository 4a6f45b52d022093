"""What all runs of a Plan share: its kernels and its constants, on their devices."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping

from tilewright.errors import Error
from tilewright.runtime.cpu import host
from tilewright.runtime.cpu.pool import pools
from tilewright.runtime.cpu.program import CpuProgram
from tilewright.runtime.device import Device, Limits, Memory, Program, get_device, host_memory, target_device, transfer
from tilewright.runtime.driver import layout
from tilewright.runtime.memory import ALIGNMENT, GPU_ALIGNMENT, align
from tilewright.runtime.plan import Host, Plan
from tilewright.runtime.sizes import evaluate_size
from tilewright.runtime.vendors import LIBRARIES


class LoadedPlan:
    """`devices` says which of a kind to use, if not the first."""

    def __init__(self, plan: Plan, devices: Iterable[Device] = ()) -> None:
        self.plan = plan
        chosen = {device.kind: device for device in devices}
        kinds = dict.fromkeys(
            [kernel.device for kernel in plan.kernels] + [storage.device for storage in plan.storages]
        )
        self.devices = {kind: (chosen.get(kind) or target_device(plan.target, kind)).require() for kind in kinds}
        libraries = [LIBRARIES[name] for name in plan.libraries]
        for library in libraries:
            library.require(self.devices[library.kind])
        self.cpu_program: CpuProgram | None = None
        self.programs: dict[str, Program] = {}
        for kind, device in self.devices.items():
            kernels = [kernel for kernel in plan.kernels if kernel.device == kind]
            if kernels and kind == "cpu":
                self.cpu_program = CpuProgram(plan.host, kernels)
            elif kernels:
                self.programs[kind] = device.load(kernels)
                self.programs[kind].uses_graphs = not libraries  # their calls leave only short runs of launches
        self.pools = pools(_usable(plan.host).pool)
        self.scattered = [kind for kind, x in self.devices.items() if x.limits.max_allocation < Limits.max_allocation]
        """The kinds of device that limit the size of an allocation."""

    def device(self, kind: str) -> Device:
        return self.devices.get(kind) or get_device(kind)

    def allocate_images(self, role: str) -> dict[int, Memory]:
        """The memory of each storage of that kind which is an image. Its size never depends on symbols."""
        return {
            number: self.devices[storage.device].allocate_image(storage.image)
            for number, storage in enumerate(self.plan.storages)
            if storage.image and storage.kind == role
        }

    def place_constants(self) -> dict[int, Memory]:
        """The memory of each constant storage. The CPU reads the Plan's own."""
        everything, placed = host_memory(self.plan.constants), self.allocate_images("constant")
        for kind, device in self.devices.items():
            sources = {
                number: everything.view(storage.offset, evaluate_size(storage.nbytes, {}))
                for number, storage in enumerate(self.plan.storages)
                if storage.kind == "constant" and storage.device == kind
            }
            if kind == "cpu":
                placed |= sources
                continue
            placed |= allocate_together(device, {n: x.nbytes for n, x in sources.items() if n not in placed})
            for number, source in sources.items():
                transfer(placed[number], source)
        return placed


def allocate_together(device: Device, sizes: Mapping[int, int]) -> dict[int, Memory]:
    """Parts of one block, if the device allows one that large."""
    alignment = ALIGNMENT if device.kind == "cpu" else GPU_ALIGNMENT
    total = sum(align(size, alignment) for size in sizes.values())
    if total > device.limits.max_allocation:
        return {number: device.allocate(size) for number, size in sizes.items()}
    block, parts, offset = device.allocate(total), {}, 0
    for number, size in sizes.items():
        parts[number] = block.view(offset, size)
        offset += align(size, alignment)
    return parts


def _usable(saved: Host) -> Host:
    """A Plan brings its driver. One from an earlier release, or for a GPU in another machine, needs a new one.

    Only that takes the compiler, which is why it is loaded by name.
    """
    try:
        host.require(saved.triple, saved.features)
        is_usable = saved.driver == layout.VERSION
    except Error:
        is_usable = False
    return saved if is_usable else importlib.import_module("tilewright.codegen.llvm.pool").compile_own_host()
