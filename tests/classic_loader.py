"""A stand-in for a classic runtime. It knows the calling convention and the graph's JSON, and nothing of Tilewright."""

import ctypes
import io
import json
import re
import struct
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p

import numpy as np

CPU, OPENCL, WORKERS = 1, 4, 3
_MODULE = 0x5EED
_TASK = CFUNCTYPE(c_int, c_int, c_void_p, c_void_p)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int * 2),
        ("rank", c_int),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class CallFailed(Exception):
    pass


def read_opencl(blob):
    """For each kernel, its argument types, its launch tags and its own source."""
    return read_blob(blob)["opencl"]


def read_blob(blob):
    """What each item holds, by its type."""
    stream = io.BytesIO(blob)

    def count():
        return struct.unpack("<Q", stream.read(8))[0]

    def string():
        return stream.read(count()).decode()

    def opencl():
        assert string() == "cl"
        table = {}
        for _ in range(count()):
            name = string()
            assert string() == name
            table[name] = (
                [struct.unpack("<BBH", stream.read(4)) for _ in range(count())],
                [string() for _ in range(count())],
            )
        _, *pieces = re.split(r"^// Function: (\S+)\n", string(), flags=re.MULTILINE)
        assert sorted(pieces[::2]) == sorted(table)
        return {name: (*table[name], source) for name, source in zip(pieces[::2], pieces[1::2], strict=True)}

    def tensor():
        *_, rank, code, bits, _ = struct.unpack("<QQiiiBBH", stream.read(32))
        shape = [count() for _ in range(rank)]
        return np.frombuffer(stream.read(count()), f"{'iuf'[code]}{bits // 8}").reshape(shape)

    def factory():
        graph, _, names = string(), count(), [string() for _ in range(count())]
        return graph, {name: tensor() for name in names}, string()

    def tree():
        return [[count() for _ in range(count())] for _ in range(2)]

    readers, items = {"opencl": opencl, "GraphExecutorFactory": factory, "_lib": tuple, "_import_tree": tree}, {}
    for _ in range(count()):
        kind = string()
        items[kind] = readers[kind]()
    assert not stream.read()
    return items


class Loader:
    """`memory` holds, by its address or handle, each NumPy array or OpenCL object that is allocated."""

    def __init__(self, path, device=CPU):
        self.library, self.device = ctypes.CDLL(str(path)), device
        self.memory, self.workspaces, self.kernels = {}, set(), {}
        self._functions, self._error, self._chosen = ["__tvm_set_device"], None, None
        if device == OPENCL:
            self._open_opencl()
        values = (POINTER(c_int64), POINTER(c_int))
        self._services = {
            "TVMAPISetLastError": CFUNCTYPE(None, c_char_p)(self._set_error),
            "TVMBackendGetFuncFromEnv": CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_void_p))(self._find),
            "TVMFuncCall": CFUNCTYPE(c_int, c_void_p, *values, c_int, *values)(self._call),
            "TVMBackendAllocWorkspace": CFUNCTYPE(c_void_p, c_int, c_int, c_uint64, c_int, c_int)(self._workspace),
            "TVMBackendFreeWorkspace": CFUNCTYPE(c_int, c_int, c_int, c_void_p)(self._free),
            "TVMBackendParallelLaunch": CFUNCTYPE(c_int, _TASK, c_void_p, c_int)(self._parallel),
            "tvm_module_ctx": _MODULE,
        }
        for name, value in self._services.items():
            if hasattr(self.library, f"__{name}"):
                c_void_p.in_dll(self.library, f"__{name}").value = ctypes.cast(value, c_void_p).value

    def _open_opencl(self):
        import pyopencl as cl

        self._cl, self._queue = cl, cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
        size = c_uint64.in_dll(self.library, "__tvm_dev_mblob")
        self.kernels = read_opencl(ctypes.string_at(ctypes.addressof(size) + 8, size.value))
        self._functions += self.kernels
        self._built = {
            name: cl.Kernel(cl.Program(self._queue.context, source).build(["-w"], cache_dir=False), name)
            for name, (_, _, source) in self.kernels.items()
        }

    def _set_error(self, message):
        self._error = message.decode()

    def _find(self, module, name, function):
        function[0] = 1 + self._functions.index(name.decode())
        return int(module != _MODULE)

    def _call(self, function, values, codes, count, result, result_code):
        name, values, codes = self._functions[function - 1], values[:count], codes[:count]
        if name == "__tvm_set_device":
            self._chosen = values
            return 0
        types, tags, _ = self.kernels[name]
        assert self._chosen == [OPENCL, 0] and codes == [code for code, _, _ in types] + [0] * len(tags)
        pairs = zip(types, values, strict=False)
        arguments = [self.memory[x] if code == 3 else np.dtype(f"int{bits}").type(x) for (code, bits, _), x in pairs]
        extents = dict(zip(tags, values[len(types) :], strict=True))
        groups, group = (
            np.array([extents.get(f"{kind}Idx.{axis}", 1) for axis in "xyz"]) for kind in ("block", "thread")
        )
        self._built[name].set_args(*arguments)
        self._cl.enqueue_nd_range_kernel(
            self._queue, self._built[name], (groups * group).tolist(), group.tolist()
        ).wait()
        return 0

    def _workspace(self, device_type, device_id, nbytes, code, bits):
        assert (device_type, device_id) == (self.device, 0)
        self.workspaces.add(handle := self.allocate(nbytes))
        return handle

    def _free(self, device_type, device_id, handle):
        self.workspaces.remove(handle)
        del self.memory[handle]
        return 0

    def _parallel(self, task, data, tasks):
        env = (c_int64 * 2)(0, tasks or WORKERS)
        return int(any(task(n, env, data) for n in reversed(range(tasks or WORKERS))))

    def allocate(self, nbytes):
        if self.device == CPU:
            block = np.full(nbytes, 0xFF, np.uint8)
            return self._keep(block, block.ctypes.data)
        buffer = self._cl.Buffer(self._queue.context, self._cl.mem_flags.READ_WRITE, nbytes)
        return self._keep(buffer, buffer.int_ptr)

    def _allocate_image(self, height, width):
        cl = self._cl
        layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
        image = cl.create_image(self._queue.context, cl.mem_flags.READ_WRITE, layout, (width, height))
        return self._keep(image, image.int_ptr)

    def _keep(self, memory, handle):
        self.memory[handle] = memory
        return handle

    def tensor(self, handle, shape, dtype):
        dtype = np.dtype(dtype)
        code = ("iuf".index(dtype.kind), 8 * dtype.itemsize, 1, 0)
        return Tensor(handle, (self.device, 0), len(shape), code, (c_int64 * len(shape))(*shape))

    def array(self, values):
        tensor = self.tensor(self.allocate(max(values.nbytes, 1)), values.shape, values.dtype)
        self.write(tensor, values)
        return tensor

    def write(self, tensor, values, image=None):
        if self.device == CPU:
            ctypes.memmove(tensor.data, values.ctypes.data, values.nbytes)
        elif values.size:
            region = {"origin": (0, 0), "region": image[::-1]} if image else {}
            self._cl.enqueue_copy(self._queue, self.memory[tensor.data], values, **region)

    def read(self, tensor):
        values = np.empty(tensor.shape[: tensor.rank], f"{'iuf'[tensor.dtype[0]]}{tensor.dtype[1] // 8}")
        if self.device == CPU:
            ctypes.memmove(values.ctypes.data, tensor.data, values.nbytes)
        else:
            self._cl.enqueue_copy(self._queue, values, self.memory[tensor.data])
        return values

    def call(self, name, *arguments):
        """Tensors, integers and floats."""
        if name == "__tvm_main__":
            name = ctypes.string_at(ctypes.addressof(c_int.in_dll(self.library, name))).decode()
        codes = [7 if isinstance(x, Tensor) else 2 if isinstance(x, float) else 0 for x in arguments]
        plain = [ctypes.addressof(x) if isinstance(x, Tensor) else x for x in arguments]
        values = struct.pack("".join("d" if code == 2 else "q" for code in codes), *plain)
        result = (ctypes.byref(c_int64()), ctypes.byref(c_int()), None)
        failed = self.library[name](values, (c_int * len(codes))(*codes), len(codes), *result)
        assert not self.workspaces, "a workspace was not freed"
        if failed:
            raise CallFailed(self._error)

    def run_graph(self, text, inputs):
        graph = json.loads(text)
        tables = {key: table[1] for key, table in graph["attrs"].items()}
        entries = list(zip(tables["storage_id"], tables["shape"], tables["dltype"], strict=True))
        images = list(map(_image_of, tables.get("storage_scope", [""] * len(entries)), tables["shape"]))
        demands = {}
        for (storage, shape, dtype), image in zip(entries, images, strict=True):
            demands.setdefault(storage, []).append(image or [np.empty(shape, dtype).nbytes])
        largest = {storage: np.max(each, axis=0).tolist() for storage, each in demands.items()}
        handles = {n: (self._allocate_image if size[1:] else self.allocate)(*size) for n, size in largest.items()}
        tensors = [self.tensor(handles[storage], shape, dtype) for storage, shape, dtype in entries]
        starts = graph["node_row_ptr"]
        for number in graph["arg_nodes"]:
            self.write(tensors[starts[number]], inputs[graph["nodes"][number]["name"]], images[starts[number]])
        for number, node in enumerate(graph["nodes"]):
            if node["op"] != "null":
                read = [tensors[starts[producer] + output] for producer, output, _ in node["inputs"]]
                self.call(node["attrs"]["func_name"], *read, *tensors[starts[number] : starts[number + 1]])
        return [self.read(tensors[starts[producer] + output]) for producer, output, _ in graph["heads"]]


def _image_of(scope, shape):
    """Its height and width."""
    cut = {"global.texture": 3, "global.texture-nhwc": 2, "global.texture-weight": 1}.get(scope)
    return cut and (int(np.prod(shape[:cut])), int(np.prod(shape[cut:-1])))
