"""OpenCL kernels some of whose parameters are RGBA images.

The attribute `image_widths` gives each parameter's width in pixels, or zero for a plain one. An image is indexed like
the buffer that it stands for: its pixels hold four elements each, row by row.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.gpu.dialect import apply
from tilewright.codegen.gpu.lanes import split_lanes
from tilewright.codegen.gpu.opencl import OpenCl
from tilewright.codegen.gpu.source import NAME, PRODUCT, Code
from tilewright.dtype import FLOAT32
from tilewright.ir import Buffer, Function, Load
from tilewright.ir.expr import Address
from tilewright.ir.passes.simplify import simplify_function
from tilewright.ir.passes.vectorize import vectorize_loops
from tilewright.ir.stmt import Store
from tilewright.ir.traverse import block_nodes, statements
from tilewright.runtime.textures import CHANNELS

_HELPERS = """\
__constant sampler_t tw_sampler = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
int2 tw_pixel(uint index, uint width) { return (int2)(index / 4 % width, index / 4 / width); }
float tw_channel(float4 pixel, uint index) {
  return index & 2 ? (index & 1 ? pixel.w : pixel.z) : (index & 1 ? pixel.y : pixel.x);
}"""


def image_parameters(function: Function) -> set[Buffer]:
    """Those that could be images: each is only read, or only written and then in whole pixels."""
    lowered, _ = split_lanes(vectorize_loops(simplify_function(function)), OpenCl.WIDEST_ACCESS)
    found = list(block_nodes(lowered.body))
    read = {node.buffer for node in found if isinstance(node, Load)}
    unfit = {node.buffer for node in found if isinstance(node, Address)}
    for stmt in statements(lowered.body):
        if isinstance(stmt, Store) and (stmt.buffer in read or stmt.value.dtype.lanes % CHANNELS):
            unfit.add(stmt.buffer)
    pairs = zip(function.params, lowered.params, strict=True)
    return {param for param, flat in pairs if isinstance(param, Buffer) and flat not in unfit}


class OpenClWithImages(OpenCl):
    def begin(self, function: Function) -> None:
        widths = zip(function.params, function.attributes.image_widths, strict=False)
        self._widths = {param: width for param, width in widths if width}
        super().begin(function)

    def open_buffer(self, buffer: Buffer) -> None:
        if buffer not in self._widths:
            return super().open_buffer(buffer)
        self.need(_HELPERS)
        self.out.line(f"const uint {self.name(buffer)}start = (uint){self.name(buffer)}offset / {buffer.dtype.bytes};")

    def global_parameter(self, buffer: Buffer) -> str:
        if buffer not in self._widths:
            return super().global_parameter(buffer)
        return f"{'__write_only' if buffer in self.written else '__read_only'} image2d_t {self.name(buffer)}memory"

    def _position(self, buffer: Buffer, index: Code, step: int) -> str:
        return f"{self.name(buffer)}start + {index.within(PRODUCT)}" + f" + {step}" * (step > 0)

    def _pixel(self, buffer: Buffer, index: Code, step: int) -> str:
        return apply("tw_pixel", self._position(buffer, index, step), str(self._widths[buffer]))

    def _read(self, buffer: Buffer, index: Code, step: int) -> Code:
        return apply("read_imagef", f"{self.name(buffer)}memory", "tw_sampler", self._pixel(buffer, index, step))

    def _from_float(self, buffer: Buffer, value: Code) -> Code:
        return value if buffer.dtype is FLOAT32 else self.cast(value, FLOAT32, buffer.dtype)

    def _element(self, buffer: Buffer, index: Code, step: int) -> Code:
        channel = apply("tw_channel", self._read(buffer, index, step), self._position(buffer, index, step))
        return self._from_float(buffer, channel)

    def load(self, buffer: Buffer, index: Code) -> Code:
        return self._element(buffer, index, 0) if buffer in self._widths else super().load(buffer, index)

    def load_wide(self, buffer: Buffer, index: Code, lanes: int) -> list[Code]:
        if buffer not in self._widths:
            return super().load_wide(buffer, index, lanes)
        if lanes < CHANNELS:
            return [self._element(buffer, index, lane) for lane in range(lanes)]
        values = []
        for first in range(0, lanes, CHANNELS):
            name = self.out.fresh("pixel")
            self.out.line(f"const float4 {name} = {self._read(buffer, index, first)};")
            values += [self._from_float(buffer, Code(f"{name}.{channel}", NAME)) for channel in "xyzw"]
        return values

    def store_wide(self, buffer: Buffer, index: Code, values: Sequence[Code]) -> None:
        if buffer not in self._widths:
            return super().store_wide(buffer, index, values)
        floats = [x if buffer.dtype is FLOAT32 else self.cast(x, buffer.dtype, FLOAT32) for x in values]
        for first in range(0, len(values), CHANNELS):
            pixel = apply("(float4)", *floats[first : first + CHANNELS])
            self.out.line(f"write_imagef({self.name(buffer)}memory, {self._pixel(buffer, index, first)}, {pixel});")
