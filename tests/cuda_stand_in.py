"""A stand-in for `cuda.bindings.driver`, on which the real CUDA runtime runs without a GPU.

It has the bindings' own types, and follows NVIDIA's reference for the driver's API. Work in a stream is done as late as
that allows, so a missing wait gives a wrong result. Kernels run on the emulator. Use the fixture `cuda_driver`.
"""

import bisect
import ctypes
import functools
import itertools
import math
import threading
from collections import Counter, deque
from dataclasses import astuple, dataclass, field

from cuda.bindings import driver as bindings

from tilewright.runtime import memory
from tilewright.runtime.device import Memory
from tilewright.runtime.gpu.emulator import EmulatedDevice
from tilewright.runtime.gpu.launches import Geometry
from tilewright.runtime.plan import Kernel

_FIRST_ADDRESS = 1 << 60
"""No process has such addresses, so the host can't touch the device's memory by mistake."""
_MEMORY_BYTES = 4 << 30
_DEFAULT_SHARED_BYTES = 48 << 10
_SHARED_KIBIBYTES = {75: 64, 80: 163, 90: 227}


class Refusal(Exception):
    """Becomes the status of a call, such as CUDA_ERROR_INVALID_VALUE."""


def _require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refusal(status)


def _api(results=0, context=True):
    """A function of the bindings, which gives a status and then its results."""

    def decorate(method):
        assert hasattr(bindings, method.__name__)

        @functools.wraps(method)
        def call(self, *arguments):
            with self._lock:
                self.calls[method.__name__] += 1
                try:
                    _require(not context or self._contexts.get(threading.get_ident()), "INVALID_CONTEXT")
                    return (bindings.CUresult.CUDA_SUCCESS, *[method(self, *arguments)][:results])
                except Refusal as refusal:
                    return (bindings.CUresult[f"CUDA_ERROR_{refusal}"], *[None] * results)

        return call

    return decorate


@dataclass
class _Function:
    kernel: Kernel
    program: object
    most_dynamic_bytes: int


@dataclass(frozen=True)
class _Launch:
    function: _Function
    geometry: Geometry
    words: tuple[int, ...]


@dataclass
class _Graph:
    nodes: dict[int, _Launch] = field(default_factory=dict)
    edges: set[tuple[int, int]] = field(default_factory=set)

    def in_order(self):
        """The last node that may run goes first, so that a missing edge shows."""
        waits = Counter(after for _, after in self.edges)
        followers = {node: [] for node in self.nodes}
        for before, after in self.edges:
            followers[before].append(after)
        ready, order = [node for node in self.nodes if not waits[node]], []
        while ready:
            order.append(ready.pop())
            waits.subtract(followers[order[-1]])
            ready += [node for node in followers[order[-1]] if not waits[node]]
        _require(len(order) == len(self.nodes))
        return {node: self.nodes[node] for node in order}


@dataclass
class _Stream:
    work: deque = field(default_factory=deque)
    done: int = 0

    @property
    def end(self):
        return self.done + len(self.work)

    def finish(self, end):
        while self.done < end:
            self.done += 1
            self.work.popleft()()


class Driver:
    """One GPU. Set `capability` and `multiprocessors` before its first use."""

    def __init__(self):
        self.capability, self.multiprocessors = 75, 4
        self.runs_kernels = True
        self.calls = Counter()
        """By the name of the function."""
        self.waits = 0
        """How often the host has waited for unfinished work."""
        self.launched = []
        """The kernel and the geometry of each launch that has run, alone or in a graph."""
        self._lock, self._contexts = threading.RLock(), {}
        self._numbers, self._objects = itertools.count(16), {}
        self._streams = {bindings.CU_STREAM_LEGACY: _Stream()}
        self._blocks, self._starts, self._next_address = {}, [], _FIRST_ADDRESS
        self._pinned, self._tensor_maps = {}, {}
        self._emulator, self._kernels = EmulatedDevice("cuda"), {}

    def __getattr__(self, name):
        if not name.startswith(("CU", "cuuint")):
            raise AttributeError(f"the stand-in for NVIDIA's driver has no {name}")
        return getattr(bindings, name)

    def introduce(self, kernels):
        """The emulator runs source, so it must be told what each cubin was compiled from."""
        for kernel in kernels:
            self._kernels.setdefault(kernel.code, {})[kernel.name] = kernel

    def _new(self, kind, content):
        number = next(self._numbers)
        self._objects[kind, number] = content
        return kind(number)

    def _find(self, kind, handle):
        _require((kind, int(handle)) in self._objects, "INVALID_HANDLE")
        return self._objects[kind, int(handle)]

    def _destroy(self, kind, handle):
        self._find(kind, handle)
        del self._objects[kind, int(handle)]

    # The device and its context

    @_api(context=False)
    def cuInit(self, flags):
        _require(flags == 0)

    @_api(1, context=False)
    def cuDeviceGetCount(self):
        return 1

    @_api(1, context=False)
    def cuDeviceGet(self, index):
        _require(index == 0, "INVALID_DEVICE")
        return bindings.CUdevice(index)

    @_api(1, context=False)
    def cuDeviceGetName(self, length, device):
        return b"Stand-in".ljust(length, b"\0")

    @_api(1, context=False)
    def cuDeviceTotalMem(self, device):
        return _MEMORY_BYTES

    @_api(1, context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "WARP_SIZE": 32,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": _SHARED_KIBIBYTES[self.capability] << 10,
            "MULTIPROCESSOR_COUNT": self.multiprocessors,
            **dict(zip((f"MAX_BLOCK_DIM_{axis}" for axis in "XYZ"), (1024, 1024, 64), strict=True)),
            **dict(zip((f"MAX_GRID_DIM_{axis}" for axis in "XYZ"), (2**31 - 1, 65535, 65535), strict=True)),
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_api(1, context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(1)

    @_api(context=False)
    def cuCtxPushCurrent(self, context):
        self._contexts.setdefault(threading.get_ident(), []).append(context)

    @_api(1)
    def cuCtxPopCurrent(self):
        return self._contexts[threading.get_ident()].pop()

    # Streams and events. Other streams are non-blocking, as PyTorch's are.

    def _stream(self, handle):
        _require(int(handle) in self._streams, "INVALID_HANDLE")
        return self._streams[int(handle)]

    def _ends(self, streams):
        return [(stream, stream.end) for stream in streams]

    def _wait(self, ends):
        self.waits += any(stream.done < end for stream, end in ends)
        for stream, end in ends:
            stream.finish(end)

    @_api(1)
    def cuStreamCreate(self, flags):
        _require(flags == bindings.CUstream_flags.CU_STREAM_NON_BLOCKING)
        number = next(self._numbers)
        self._streams[number] = _Stream()
        return bindings.CUstream(number)

    @_api()
    def cuStreamSynchronize(self, stream):
        self._wait(self._ends([self._stream(stream)]))

    @_api()
    def cuCtxSynchronize(self):
        self._wait(self._ends(self._streams.values()))

    @_api(1)
    def cuEventCreate(self, flags):
        return self._new(bindings.CUevent, [])

    @_api()
    def cuEventDestroy(self, event):
        self._destroy(bindings.CUevent, event)

    @_api()
    def cuEventRecord(self, event, stream):
        self._find(bindings.CUevent, event)[:] = self._ends([self._stream(stream)])

    @_api()
    def cuCtxRecordEvent(self, context, event):
        self._find(bindings.CUevent, event)[:] = self._ends(self._streams.values())

    @_api()
    def cuStreamWaitEvent(self, stream, event, flags):
        for other, end in self._find(bindings.CUevent, event):
            if other is not self._stream(stream):
                self._stream(stream).work.append(functools.partial(other.finish, end))

    @_api()
    def cuEventSynchronize(self, event):
        self._wait(self._find(bindings.CUevent, event))

    @_api(1)
    def cuEventElapsedTime(self, start, end):
        """A microsecond for each piece of work."""
        [(_, first)], [(stream, last)] = self._find(bindings.CUevent, start), self._find(bindings.CUevent, end)
        _require(stream.done >= last, "NOT_READY")
        return (last - first) * 1e-3

    # Memory

    @_api(1)
    def cuMemAlloc(self, nbytes):
        _require(nbytes > 0)
        _require(nbytes + sum(block.nbytes for block in self._blocks.values()) <= _MEMORY_BYTES, "OUT_OF_MEMORY")
        address = self._next_address
        self._next_address += memory.align(nbytes, 256) + 256
        self._blocks[address] = self._emulator.allocate(nbytes)
        self._starts.append(address)
        return bindings.CUdeviceptr(address)

    @_api()
    def cuMemFree(self, address):
        _require(self._blocks.pop(int(address), None))
        self._starts.remove(int(address))

    @_api(1)
    def cuMemHostAlloc(self, nbytes, flags):
        block = self._emulator.allocate(nbytes)
        self._pinned[block.address] = block
        return block.address

    @_api()
    def cuMemFreeHost(self, address):
        _require(self._pinned.pop(address, None))

    def _is_pinned(self, address):
        return any(0 <= address - first < block.nbytes for first, block in self._pinned.items())

    def _memory(self, address, nbytes=0):
        """From an address on the device to the end of its allocation."""
        place = bisect.bisect_right(self._starts, int(address)) - 1
        _require(place >= 0)
        block, offset = self._blocks[self._starts[place]], int(address) - self._starts[place]
        _require(offset + nbytes <= block.nbytes)
        return block.view(offset)

    def _upload(self, destination, source, nbytes, stream):
        """Pageable memory is staged before the call returns. Page-locked memory is read when its turn comes."""
        place = self._memory(destination, nbytes)
        content = source if self._is_pinned(source) else ctypes.string_at(source, nbytes)
        stream.work.append(lambda: ctypes.memmove(place.address, content, nbytes))

    def _download(self, destination, source, nbytes, stream):
        place = self._memory(source, nbytes)
        stream.work.append(lambda: ctypes.memmove(destination, place.address, nbytes))

    @_api()
    def cuMemcpyHtoD(self, destination, source, nbytes):
        stream = self._streams[bindings.CU_STREAM_LEGACY]
        self._upload(destination, source, nbytes, stream)
        self._wait(self._ends([stream]))

    @_api()
    def cuMemcpyHtoDAsync(self, destination, source, nbytes, stream):
        self._upload(destination, source, nbytes, self._stream(stream))
        if not self._is_pinned(source):  # then the driver may wait
            self._wait(self._ends([self._stream(stream)]))

    @_api()
    def cuMemcpyDtoH(self, destination, source, nbytes):
        stream = self._streams[bindings.CU_STREAM_LEGACY]
        self._download(destination, source, nbytes, stream)
        self._wait(self._ends([stream]))

    @_api()
    def cuMemcpyDtoHAsync(self, destination, source, nbytes, stream):
        self._download(destination, source, nbytes, self._stream(stream))
        if not self._is_pinned(destination):
            self._wait(self._ends([self._stream(stream)]))

    @_api()
    def cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        to, origin = self._memory(destination, nbytes), self._memory(source, nbytes)
        self._stream(stream).work.append(lambda: ctypes.memmove(to.address, origin.address, nbytes))

    @_api()
    def cuMemsetD8Async(self, destination, value, count, stream):
        place = self._memory(destination, count)
        self._stream(stream).work.append(lambda: ctypes.memset(place.address, value, count))

    # Kernels

    @_api(1)
    def cuModuleLoadData(self, image):
        _require(image in self._kernels, "INVALID_IMAGE")
        kernels = list(self._kernels[image].values())
        _require(kernels[0].arch.rstrip("a") == f"sm_{self.capability}", "NO_BINARY_FOR_GPU")
        program = self._emulator.load(kernels)
        functions = {k.name: _Function(k, program, _DEFAULT_SHARED_BYTES - k.shared_bytes) for k in kernels}
        return self._new(bindings.CUmodule, functions)

    @_api()
    def cuModuleUnload(self, module):
        self._destroy(bindings.CUmodule, module)

    @_api(1)
    def cuModuleGetFunction(self, module, name):
        functions = self._find(bindings.CUmodule, module)
        _require(name.decode() in functions, "NOT_FOUND")
        return self._new(bindings.CUfunction, functions[name.decode()])

    @_api(1)
    def cuTensorMapEncodeTiled(self, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, *hints):
        shape, strides, box, steps = ([int(each) for each in numbers] for numbers in (shape, strides, box, steps))
        span = box[0] * int(dtype.name.rpartition("UINT")[2]) // 8
        _require(len(shape) == len(strides) + 1 == len(box) == len(steps) == rank <= 5 and address % 16 == 0)
        _require(all(0 < size <= 2**32 for size in shape) and all(0 < size <= 256 for size in box))
        _require(all(stride % 16 == 0 and stride < 2**40 for stride in strides))
        _require(span % 16 == 0 and span <= int(swizzle.name.rpartition("_")[2][:-1]))
        made = bindings.CUtensorMap()
        layout = (span // box[0], shape[0], strides[0] * box[0] // span, box[1], box[0])
        self._tensor_maps[made.getPtr()] = (address, layout)
        return made

    @_api()
    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self._find(bindings.CUfunction, handle)
        if attribute == bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            _require(value + function.kernel.shared_bytes <= _SHARED_KIBIBYTES[self.capability] << 10)
            function.most_dynamic_bytes = value

    def _launch(self, handle, grid, block, shared_bytes, parameters):
        """The parameters are copied now."""
        function = self._find(bindings.CUfunction, handle)
        kernel = function.kernel
        _require(min(*grid, *block) > 0 and math.prod(block) <= 1024 and max(grid[1:]) <= 65535)
        _require(shared_bytes <= function.most_dynamic_bytes)
        _require(grid[0] % kernel.cluster == 0, "INVALID_CLUSTER_SIZE")
        count = len(kernel.alignments) + kernel.checks_indices
        pointers = (ctypes.c_void_p * (count + 1 + len(kernel.tensor_maps))).from_address(parameters)
        for number, layout in enumerate(kernel.tensor_maps, count + 1):
            origin = ctypes.c_uint64.from_address(pointers[count]).value
            _require(self._tensor_maps.get(pointers[number]) == (origin, astuple(layout)) and self._memory(origin))
        words = tuple(ctypes.c_int64.from_address(pointer).value for pointer in pointers[:count])
        return _Launch(function, Geometry(grid, block, shared_bytes), words)

    def _run(self, launch):
        kernel = launch.function.kernel
        self.launched.append((kernel, launch.geometry))
        if self.runs_kernels:
            are_pointers = [*kernel.alignments, *[True] * kernel.checks_indices]
            arguments = list(map(self._argument, launch.words, are_pointers))
            launch.function.program.launcher(kernel, launch.geometry, arguments).launch()

    def _argument(self, word, is_pointer):
        """Only a kernel that follows a bad pointer fails."""
        try:
            return self._memory(word) if is_pointer else word
        except Refusal:
            return Memory(self._emulator, None, 0, 0)

    @_api()
    def cuLaunchKernel(self, function, *arguments):
        *sizes, shared_bytes, stream, parameters, extra = arguments
        _require(not extra)
        launch = self._launch(function, tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes, parameters)
        self._stream(stream).work.append(functools.partial(self._run, launch))

    @_api()
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        grid, block = ([getattr(config, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
        launch = self._launch(function, tuple(grid), tuple(block), config.sharedMemBytes, parameters)
        _require(not extra and config.numAttrs == launch.function.kernel.starts_early)
        self._stream(config.hStream).work.append(functools.partial(self._run, launch))

    # Graphs

    def _node(self, description):
        grid, block = ([getattr(description, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
        shared_bytes, parameters = description.sharedMemBytes, int(description.kernelParams)
        return self._launch(description.func, tuple(grid), tuple(block), shared_bytes, parameters)

    @_api(1)
    def cuGraphCreate(self, flags):
        _require(flags == 0)
        return self._new(bindings.CUgraph, _Graph())

    @_api()
    def cuGraphDestroy(self, graph):
        self._destroy(bindings.CUgraph, graph)

    @_api(1)
    def cuGraphAddKernelNode(self, handle, dependencies, count, description):
        graph, node = self._find(bindings.CUgraph, handle), next(self._numbers)
        graph.nodes[node] = self._node(description)
        graph.edges.update((int(before), node) for before in (dependencies or [])[:count])
        return bindings.CUgraphNode(node)

    @_api()
    def cuGraphAddDependencies(self, handle, sources, destinations, edges, count):
        graph = self._find(bindings.CUgraph, handle)
        for n in range(count):
            before, after = int(sources[n]), int(destinations[n])
            _require(before in graph.nodes and after in graph.nodes and (before, after) not in graph.edges)
            if edges and edges[n].type:
                assert graph.nodes[after].function.kernel.starts_early, "it would not wait for the kernel before it"
            graph.edges.add((before, after))

    @_api(1)
    def cuGraphInstantiate(self, handle, flags):
        graph = self._find(bindings.CUgraph, handle)
        return self._new(bindings.CUgraphExec, (handle, graph.in_order()))

    @_api()
    def cuGraphExecDestroy(self, executable):
        self._destroy(bindings.CUgraphExec, executable)

    @_api()
    def cuGraphExecKernelNodeSetParams(self, executable, node, description):
        graph, launches = self._find(bindings.CUgraphExec, executable)
        _require(int(node) in self._find(bindings.CUgraph, graph).nodes)
        launches[int(node)] = self._node(description)

    @_api()
    def cuGraphLaunch(self, executable, stream):
        """Later changes to the nodes don't reach this launch."""
        launches = list(self._find(bindings.CUgraphExec, executable)[1].values())
        self._stream(stream).work.append(lambda: [self._run(launch) for launch in launches])
