"""Launches of OpenCL kernels, whose source lies in the library for the runtime that loads it to compile."""

from __future__ import annotations

import hashlib
import itertools
import re
import struct
from collections.abc import Sequence

import numpy as np

from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64
from tilewright.ir import Buffer, Expr, ExprLike, all_of, as_index, const, gpu
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.bytecode import Exit, Launches
from tilewright.runtime.memory import GPU_ALIGNMENT, align
from tilewright.runtime.plan import Kernel, Plan, Pointer
from tilewright.runtime.sizes import evaluate_size
from tvm._export import blob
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


class Programs:
    """For each kernel, a source that compiles alone, and the type codes of its arguments."""

    def __init__(self) -> None:
        self.pieces: dict[str, tuple[str, Sequence[int]]] = {}

    def item(self) -> bytes:
        table, source = [], []
        for name, (text, codes) in self.pieces.items():
            table += [blob.string(name), blob.string(name), blob.count(len(codes))]
            table += [struct.pack("<BBH", code, 64, 1) for code in codes]
            table += [blob.count(len(_TAGS)), *map(blob.string, _TAGS)]
            source.append(f"// Function: {name}\n{text}\n")
        items = [
            blob.string("opencl"),
            blob.string("cl"),
            blob.count(len(self.pieces)),
            *table,
            blob.string("".join(source)),
        ]
        return b"".join(items)


def _own_source(kernel: Kernel) -> str:
    """Kernels that were compiled together share one text: their helpers, and then each definition."""
    helpers, *definitions = re.split(r"^(?=__kernel )", kernel.source.decode(), flags=re.MULTILINE)
    return helpers + next(text for text in definitions if f" {kernel.name}(" in text)


class OpenClFunction(PackedFunction):
    """A buffer is a handle, so the driver's addresses are offsets in one."""

    DEVICE = "opencl"

    def __init__(self, unit: Unit, name: str, plan: Plan, programs: Programs) -> None:
        super().__init__(unit, name, plan)
        self._programs = programs
        self._fault: list[_Argument] = []

    def run(self, words: Buffer) -> None:
        plan, null = self.plan, const(0, HANDLE)
        self._call("__tvm_set_device", [(INTEGER, self.device_type), (INTEGER, self.device_id)])
        constants = {number: storage for number, storage in enumerate(plan.storages) if storage.kind == "constant"}
        if constants or any(kernel.checks_indices for kernel in plan.kernels):
            sizes = [evaluate_size(storage.nbytes, {}) for storage in constants.values()]
            *offsets, total = itertools.accumulate((align(x, GPU_ALIGNMENT) for x in sizes), initial=GPU_ALIGNMENT)
            block = self.borrow(as_index(total))
            # No service reads a device's memory, so nobody looks at this word.
            self._fault = [(OPAQUE, block), (INTEGER, 0)]
            for (number, storage), offset, nbytes in zip(constants.items(), offsets, sizes, strict=True):
                self.arrays[number] = block, as_index(offset)
                self._upload(number, plan.constants[storage.offset :][:nbytes].tobytes())
        self.fill_words(words, self.bytecode, as_index(1), null)
        self.run_all(words, null)

    def base(self, block: Expr) -> Expr:
        return as_index(0)

    def _upload(self, storage: int, content: bytes) -> None:
        """No service writes a device's memory either, so kernels that hold the bytes do."""
        for start in range(0, len(content), _TABLE_BYTES):
            part = content[start : start + _TABLE_BYTES]
            words = np.frombuffer(part + bytes(-len(part) % 4), "<u4").tolist()
            name = f"tw_table_{hashlib.sha256(part).hexdigest()[:20]}"
            source = _TABLE_KERNEL.format(name=name, words=",".join(map(hex, words)), count=len(words))
            block, offset = self.arrays[storage]
            place = [(OPAQUE, block), (INTEGER, offset + start)]
            self._launch(name, source, place, [as_index(size) for size in (4, 1, 1, 32, 1, 1)])

    def serve(self, words: Buffer, exit: Exit) -> None:
        if not isinstance(exit, Launches):
            super().serve(words, exit)
            return
        values, arrays = (words[word] for word in exit.words), dict(self.arrays)
        for storage in exit.temporaries:
            arena = words[self.bytecode.tensors[storage] + layout.BLOCK]
            offset, _ = itertools.islice(values, 2)
            arrays[storage] = words[arena + layout.HANDLE], offset
        for _, launch in exit.launches:
            kernel, arguments = self.plan.kernels[launch.kernel], list[_Argument]()
            *extents, _ = itertools.islice(values, len(kernel.grid) + len(kernel.block) + 1)
            for argument, value in zip(launch.arguments, values, strict=False):
                if isinstance(argument, Pointer):
                    block, offset = arrays[argument.storage]
                    arguments += [(OPAQUE, block), (INTEGER, offset + value)]
                else:
                    arguments.append((INTEGER, value))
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
