"""Launches of OpenCL kernels, whose source lies in the library for the runtime that loads it to compile."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Sequence

import numpy as np

from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64
from tilewright.ir import Expr, ExprLike, all_of, as_index, gpu
from tilewright.runtime.plan import Kernel, Launch, Plan, Pointer
from tilewright.runtime.sizes import evaluate_size
from tvm._export.packed import INTEGER, OPAQUE, PackedFunction, service

_Argument = tuple[int, ExprLike]
"""A type code and a value."""
_TAGS = (*gpu.BLOCK_AXES, *gpu.THREAD_AXES)
_TABLE_BYTES = 32 << 10
"""Every device has room for twice as many constant bytes."""
_TABLE_KERNEL = """\
__constant uint table[] = {{{words}}};
__kernel void {name}(__global uchar* memory, long offset) {{
  for (uint i = get_global_id(0); i < {count}; i += get_global_size(0))
    ((__global uint*)(memory + offset))[i] = table[i];
}}
"""


def _count(number: int) -> bytes:
    return struct.pack("<Q", number)


def _string(text: str) -> bytes:
    return _count(len(text.encode())) + text.encode()


class Programs:
    """For each kernel, a source that compiles alone, and the type codes of its arguments."""

    def __init__(self) -> None:
        self.pieces: dict[str, tuple[str, Sequence[int]]] = {}

    def blob(self) -> bytes:
        table, source = [], []
        for name, (text, codes) in self.pieces.items():
            table += [_string(name), _string(name), _count(len(codes))]
            table += [struct.pack("<BBH", code, 64, 1) for code in codes]
            table += [_count(len(_TAGS)), *map(_string, _TAGS)]
            source.append(f"// Function: {name}\n{text}\n")
        items = [
            _count(1),
            _string("opencl"),
            _string("cl"),
            _count(len(self.pieces)),
            *table,
            _string("".join(source)),
        ]
        return _count(sum(map(len, items))) + b"".join(items)


def _own_source(kernel: Kernel) -> str:
    """Kernels that were compiled together share one text: their helpers, and then each definition."""
    helpers, *definitions = re.split(r"^(?=__kernel )", kernel.source.decode(), flags=re.MULTILINE)
    return helpers + next(text for text in definitions if f" {kernel.name}(" in text)


class OpenClFunction(PackedFunction):
    """A buffer is a handle, so `bases` holds each storage's offset in its buffer."""

    DEVICE = "opencl"

    def __init__(self, unit: Unit, name: str, plan: Plan, programs: Programs) -> None:
        super().__init__(unit, name, plan)
        self._programs = programs
        self._buffers: dict[int, Expr] = {}
        self._fault: list[_Argument] = []

    def place(self, storage: int, block: Expr, offset: Expr) -> None:
        self._buffers[storage], self.bases[storage] = block, offset

    def prepare(self) -> None:
        self._call("__tvm_set_device", [(INTEGER, self.device_type), (INTEGER, self.device_id)])
        checks_indices = any(kernel.checks_indices for kernel in self.plan.kernels)
        block = self.borrow(["temporary", "constant"], has_spare=checks_indices)
        # No service reads a device's memory, so nobody looks at this word.
        self._fault = [] if block is None else [(OPAQUE, block), (INTEGER, 0)]
        for number, storage in enumerate(self.plan.storages):
            if storage.kind == "constant":
                self._upload(
                    number, self.plan.constants[storage.offset :][: evaluate_size(storage.nbytes, {})].tobytes()
                )

    def _upload(self, storage: int, content: bytes) -> None:
        """No service writes a device's memory either, so kernels that hold the bytes do."""
        for start in range(0, len(content), _TABLE_BYTES):
            part = content[start : start + _TABLE_BYTES]
            words = np.frombuffer(part + bytes(-len(part) % 4), "<u4").tolist()
            name = f"tw_table_{hashlib.sha256(part).hexdigest()[:20]}"
            source = _TABLE_KERNEL.format(name=name, words=",".join(map(hex, words)), count=len(words))
            place = [(OPAQUE, self._buffers[storage]), (INTEGER, self.bases[storage] + start)]
            self._launch(name, source, place, [as_index(size) for size in (4, 1, 1, 32, 1, 1)])

    def launch(self, launch: Launch, step: str) -> None:
        kernel, arguments = self.plan.kernels[launch.kernel], list[_Argument]()
        for argument, word in zip(launch.arguments, self.arguments(launch), strict=True):
            arguments += [(OPAQUE, self._buffers[argument.storage])] if isinstance(argument, Pointer) else []
            arguments.append((INTEGER, word))
        extents = [self.kernel_extent(size, launch) for size in (*kernel.grid, *kernel.block)]
        self._launch(kernel.name, _own_source(kernel), arguments + self._fault * kernel.checks_indices, extents)

    def _launch(self, name: str, source: str, arguments: Sequence[_Argument], extents: Sequence[Expr]) -> None:
        self._programs.pieces[name] = source, [code for code, _ in arguments]
        with self.if_(all_of(*(extent > 0 for extent in extents))):
            self._call(name, [*arguments, *((INTEGER, extent) for extent in extents)])

    def _call(self, name: str, arguments: Sequence[_Argument]) -> None:
        count, function = len(arguments), self.allocate("function", HANDLE)
        module = self.unit.variable(self, "__tvm_module_ctx")[()]
        self.succeed(service(self, "BackendGetFuncFromEnv", INT32, module, self.unit.text(name), function.address()))
        codes, values = self.allocate("codes", INT32, [count + 1]), self.allocate("values", INT64, [count + 1])
        self.store_all(codes, 0, [code for code, _ in arguments])
        self.store_all(values, 0, [value for _, value in arguments])
        given, result = (values.address(), codes.address(), count), (values.address(count), codes.address(count))
        self.succeed(service(self, "FuncCall", INT32, function[()], *given, *result))
