"""A job's launches as one CUDA graph, which the driver starts with one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.runtime.device import Argument, Memory
from tilewright.runtime.gpu.launches import Geometry, GpuJob, Launcher, Parameters
from tilewright.runtime.plan import Kernel

if TYPE_CHECKING:
    from tilewright.runtime.gpu.cuda import CudaDevice

_PROGRAMMATIC = 1
"""The type of an edge, and the port, by which a kernel lets the next one start early."""


class CudaLauncher(Parameters, Launcher):
    def __init__(
        self, device: CudaDevice, kernel: Kernel, function: Any, geometry: Geometry, arguments: Sequence[Argument]
    ) -> None:
        super().__init__(arguments, device.tensor_maps.parameters(kernel.tensor_maps))
        self._device, self.starts_early = device, kernel.starts_early
        self._setting = (function, *geometry.grid, *geometry.block, geometry.shared_bytes)

    def launch(self) -> None:
        self._device.call("cuLaunchKernel", *self._setting, self._device.stream, self.address, 0)

    def launch_again(self) -> None:
        """With a setting that is dear to make. It lets the kernel start early, as it would in a graph."""
        self._device.call("cuLaunchKernelEx", self._configuration, self._setting[0], self.address, 0)

    @functools.cached_property
    def _configuration(self) -> Any:
        driver = self._device.driver
        early, made = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        made.gridDimX, made.gridDimY, made.gridDimZ = self._setting[1:4]
        made.blockDimX, made.blockDimY, made.blockDimZ, made.sharedMemBytes = self._setting[4:]
        made.hStream, made.attrs, made.numAttrs = self._device.stream, [early], int(self.starts_early)
        return made

    def describe(self) -> Any:
        """As a node of a graph. The driver reads the arguments when it is given this."""
        node = self._device.driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.gridDimX, node.gridDimY, node.gridDimZ = self._setting[:4]
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = self._setting[4:]
        node.kernelParams = self.address
        return node


class GraphJob(GpuJob):
    """The graph is made at the second run, since making one takes longer than launching its kernels once."""

    _device: CudaDevice
    _launchers: dict[int, CudaLauncher]  # type: ignore[assignment]

    def _prepare(self, launches: Iterable[tuple[Geometry, Sequence[Argument]]]) -> None:
        super()._prepare(launches)
        self._has_run = False
        self._executable: Any = None
        self._nodes: dict[int, tuple[Any, Any]] = {}
        self._pointed: dict[tuple[int, int], int] = {}
        self._changed: set[int] = set()

    def point(self, launch: int, position: int, memory: Memory) -> None:
        if self._pointed.get((launch, position)) != memory.address or memory.device is not self._device:
            super().point(launch, position, memory)
            self._pointed[launch, position] = memory.address
            self._changed.add(launch)

    def _start(self) -> None:
        if not self._has_run:
            self._has_run = True
            super()._start()
            return
        if len(self._launchers) < 2:
            for launcher in self._launchers.values():
                launcher.launch_again()
            return
        if self._executable is None:
            self._instantiate()
        while self._changed:
            if node := self._nodes.get(self._changed.pop()):
                self._device.call("cuGraphExecKernelNodeSetParams", self._executable, *node)
        self._device.call("cuGraphLaunch", self._executable, self._device.stream)

    def _instantiate(self) -> None:
        device, driver = self._device, self._device.driver
        graph = device.call("cuGraphCreate", 0)
        device.release_with(self, "cuGraphDestroy", graph)
        connect = "cuGraphAddDependencies" + "_v2" * hasattr(driver, "cuGraphAddDependencies_v2")
        previous = None
        for number, launcher in self._launchers.items():
            description = launcher.describe()
            node = device.call("cuGraphAddKernelNode", graph, None, 0, description)
            if previous is not None:
                edge = driver.CUgraphEdgeData()
                edge.type = edge.from_port = _PROGRAMMATIC * launcher.starts_early
                device.call(connect, graph, [previous], [node], [edge], 1)
            self._nodes[number], previous = (node, description), node
        self._executable = device.call("cuGraphInstantiate", graph, 0)
        device.release_with(self, "cuGraphExecDestroy", self._executable)
        self._changed.clear()
