"""WGSL, for Vulkan and Metal. Each kernel is a module of its own, with the entry point `main`.

Binding 0 is a uniform array: the grid, then a slot for each argument, with a scalar's word or a pointer's offset in
bytes. There is at least one such slot, and its last two words are zero. Binding n + 1 is the buffer of argument n.
The launch defines `tw_block` and `tw_shared_bytes` as constants.

WGSL has no pointers and no narrow types. An alias is an offset into its parent, a narrow value lies in a 32-bit
register, and memory that holds narrow or mixed types is an array of words. Only an array of vectors moves four
elements at once.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilewright.codegen.gpu.dialect import Dialect, apply, block_size
from tilewright.codegen.gpu.source import LOOSE, NAME, PREFIX, PRODUCT, SUM, TERM, Code
from tilewright.codegen.gpu.wgsl_library import LIBRARY
from tilewright.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT64, UINT8, DType, as_dtype
from tilewright.ir import Buffer, Function, Scope, Var, gpu, intrinsics
from tilewright.ir.expr import Address, Call, Load
from tilewright.ir.stmt import Alias, Store
from tilewright.ir.traverse import block_nodes, statements

_UINT32, _UINT64 = as_dtype("uint32"), as_dtype("uint64")
_LANES = 4
# lavapipe 22 compares a widened int32 with a constant wrongly. NVIDIA's release 580 can take the last bit of a 64-bit
# value for 1, once it knows that only that bit is wanted: so it must learn nothing from a mask, a shift or a cast.
_MISCOMPILED_WHEN_WIDE = ("lt", "le", "and", "or", "shl", "shr")
_NUMBER = re.compile(r"-?\d[\d.e+-]*l?f")
_RENAMED = {"fabs": "abs", "rint": "round", "popcount": "countOneBits"}
_IN_FLOAT64 = ("sqrt", "fabs", "floor", "ceil", "fma")


class Wgsl(Dialect):
    TYPES: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["int8", "int16", "int32"], "i32"),
        **dict.fromkeys(["uint8", "uint16", "uint32", "float16", "bfloat16"], "u32"),
        **{"bool": "bool", "int64": "i64", "uint64": "u64", "float32": "f32", "float64": "f64"},
    }
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["int8", "int16", "int32"], "i"),
        **dict.fromkeys(["uint8", "uint16", "uint32"], "u"),
        **{"int64": "li", "uint64": "lu", "float32": "f", "float64": "lf"},
    }
    UNROLL = ""
    LAZY_SELECT = False
    KERNELS_IN_A_UNIT = 1
    APPROXIMATED = ("erf", "tanh")

    @property
    def unconvertible(self) -> Sequence[DType]:
        return (BFLOAT16,)

    def _library(self, name: str, *arguments: str) -> Code:
        if LIBRARY[name] not in self.helpers:
            for used in re.findall(r"tw_\w+", LIBRARY[name])[1:]:
                self._library(used)
            self.need(LIBRARY[name])
        return apply(name, *arguments)

    # Values

    def literal(self, value: float, dtype: DType) -> Code:
        if dtype.is_float and dtype.bits > 16 and not math.isfinite(value):
            # A constant expression may not be infinite, so the bits pass through a function.
            return self._library(f"tw_{self.type(dtype)}", self.bits(value, dtype))
        return super().literal(value, dtype)

    def binary(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        kind = self.type(dtype)
        if dtype.is_float and op == "ne":
            equal = self.binary("eq", a, b, dtype)
            return self._library(f"tw_isnan_{kind}", a) if a == b else Code(f"!{equal}", PREFIX)
        if op == "mod":
            return self._library(f"tw_{'fmod' if dtype.is_float else 'remainder'}_{kind}", a, b)
        if op == "div" and f"tw_divide_{kind}" in LIBRARY:
            return self._library(f"tw_divide_{kind}", a, b)
        if dtype.is_float and op not in ("min", "max"):
            a, b = self._hidden(a, dtype), self._library(f"tw_right_{kind}", b)
        elif dtype.bits == 64 and op in _MISCOMPILED_WHEN_WIDE:
            a, b = self._hidden(a, dtype), self._hidden(b, dtype)
        if dtype.is_bool and op in ("lt", "le"):
            a, b = apply("u32", a), apply("u32", b)
        if op in ("shl", "shr"):
            amount = re.fullmatch(r"(\d+)l?[iu]", b)
            b = Code(f"{amount[1]}u") if amount else apply("u32", b)
        code = super().binary(op, a, b, dtype)
        # Without parentheses, `a < b, c >> d` would be read as a template.
        return Code(code.within(SUM)) if code.strength == LOOSE else code

    def _hidden(self, value: Code, dtype: DType) -> Code:
        """The same value, but the driver can't rewrite it together with its use."""
        if dtype.is_float:
            return self._library(f"tw_left_{self.type(dtype)}", value)
        return Code(f"({value.within(PREFIX)} ^ {self.type(dtype)}({self._library('tw_zero')}))")

    def select(self, condition: Code, a: Code, b: Code) -> Code:
        return apply("select", b, a, condition)

    def cast(self, value: Code, source: DType, dtype: DType) -> Code:
        if source is FLOAT16:
            return Code(f"unpack2x16float({value}).x")
        if dtype is FLOAT16:
            return self._library("tw_to_float16", value)
        if dtype.is_bool:
            return self.binary("ne", value, self.literal(0, source), source)
        if not source.is_bool and (source.is_float or dtype.is_float):
            value = self._hidden(value, source)  # or a driver may drop a conversion there and back
        # The width changes first, by the source's sign.
        steps = [self.type(dtype)]
        if source.is_integer and dtype.is_integer:
            steps.insert(0, self.type(source)[0] + self.type(dtype)[1:])
        for step in dict.fromkeys(steps):
            value = value if step == self.type(source) else apply(step, value)
        if source.is_integer and dtype.is_integer and source.bits == 64 > dtype.bits:
            value = self._hidden(value, dtype)  # see _MISCOMPILED_WHEN_WIDE
        keeps = source.lowest >= dtype.lowest and source.highest <= dtype.highest
        return value if dtype.bits >= 32 or keeps else apply("extractBits", value, "0u", f"{dtype.bits}u")

    def extreme(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        return self._library(f"tw_{op}_{self.type(dtype)}", a, b) if dtype.is_float else apply(op, a, b)

    def reinterpret(self, value: Code, source: DType, dtype: DType) -> Code:
        if dtype.bits >= 32:
            return value if source is dtype else apply(f"bitcast<{self.type(dtype)}>", value)
        source, dtype = (as_dtype(f"uint{x.bits}") if x.is_float or x.coding else x for x in (source, dtype))
        return self.cast(value, source, dtype)

    def maths(self, name: str, arguments: Sequence[Code], dtype: DType) -> Code:
        if name == "fma":  # the inner loops, which can afford to hide only their constants
            arguments = [self._hidden(x, dtype) if _NUMBER.fullmatch(x) else x for x in arguments]
        if f"tw_{name}_{self.type(dtype)}" in LIBRARY:
            return self._library(f"tw_{name}_{self.type(dtype)}", *arguments)
        if dtype == "float64" and name not in _IN_FLOAT64:
            raise self.refuse(f"'{name}' of float64")
        return apply(_RENAMED.get(name, name), *arguments)

    def checked_index(self, index: Code, size: Code) -> Code:
        inside = self.out.fresh("inside")
        index = self._held(index, INT64)
        self.constant(inside, BOOL, self.binary("lt", apply("u64", index), apply("u64", size), _UINT64))
        self.out.nest(f"if (!{inside})", [self.report_fault(1)])
        return self.select(inside, index, Code("0li"))

    def report_fault(self, word: int) -> str:
        return f"atomicStore(&fault[arguments[{self._fault_slot}].x / 4u], {word}u);"

    def thread_index(self, axis: str) -> Code:
        if axis in gpu.THREAD_AXES:
            return Code(f"thread.{axis[-1]}")
        along = {"x": "block % grid.x", "y": "block / grid.x % grid.y", "z": "block / (grid.x * grid.y)"}
        return Code("block" if self._block_axes == [axis] else along[axis[-1]], PRODUCT)

    def instruction(self, node: Call, operands: Sequence[Sequence[Code]]) -> Sequence[Code]:
        if node.intrinsic is intrinsics.BARRIER:
            self.out.line("storageBarrier();")
            self.out.line("workgroupBarrier();")
            return []
        if node.intrinsic is not intrinsics.ATOMIC_ADD or node.dtype.bits != 32:
            raise self.refuse(f"'{node.intrinsic.name}' of {node.dtype}")
        word, amount = (lanes[0] for lanes in operands)
        if not node.dtype.is_float:
            return [self.cast(apply("atomicAdd", word, apply("u32", amount)), _UINT32, node.dtype)]
        old, amount = self.out.fresh("old"), self._held(amount, FLOAT32)
        self.variable(old, _UINT32)
        swap = f"atomicCompareExchangeWeak({word}, {old}, bitcast<u32>(bitcast<f32>({old}) + {amount}))"
        self.out.nest("loop", [f"{old} = atomicLoad({word});", f"if ({swap}.exchanged) {{ break; }}"])
        return [self.reinterpret(old, _UINT32, FLOAT32)]

    def _held(self, value: Code, dtype: DType) -> Code:
        if value.strength == NAME:
            return value
        name = self.out.fresh("t")
        self.constant(name, dtype, value)
        return name

    # Memory

    def _position(self, buffer: Buffer, index: Code) -> Code:
        """In the buffer's own elements, from the start of the array that holds it."""
        shifted = buffer.scope is Scope.GLOBAL or buffer in self._roots
        return Code(f"{self.name(buffer)}start + u32({index})", SUM) if shifted else apply("u32", index)

    def _root(self, buffer: Buffer) -> Buffer:
        return self._roots.get(buffer, buffer)

    def _slot(self, buffer: Buffer, position: str) -> Code:
        return Code(f"{self.name(self._root(buffer))}[{position}]")

    def _word(self, buffer: Buffer, position: str) -> Code:
        slot = self._slot(buffer, position)
        return apply("atomicLoad", f"&{slot}") if self._root(buffer) in self._atomic else slot

    def load(self, buffer: Buffer, index: Code) -> Code:
        position, dtype = self._position(buffer, index), buffer.dtype
        if self._root(buffer) in self._vectors:
            position = self._held(position, _UINT32)
            return Code(f"{self._vector(buffer, position)}[{position} & 3u]")
        if self._root(buffer) not in self._words:
            return self._slot(buffer, position)
        if dtype.bits == 32:
            return self.reinterpret(self._word(buffer, position), _UINT32, dtype)
        position, share = self._held(position, _UINT32), 32 // dtype.bits
        if dtype.bits == 64:
            low, high = (self._word(buffer, f"{position} * 2u + {half}u") for half in (0, 1))
            return self._from_words(low, high, dtype)
        word = self._word(buffer, f"{position} / {share}u")
        return self._from_words(Code(f"({word} >> ({position} % {share}u * {dtype.bits}u))"), Code(""), dtype)

    def from_memory(self, element: Code, dtype: DType) -> Code:
        return element

    def _from_words(self, low: Code, high: Code, dtype: DType) -> Code:
        unsigned = as_dtype(f"uint{dtype.bits}")
        bits = Code(f"(u64({low}) | (u64({high}) << 32u))") if dtype.bits == 64 else self.cast(low, _UINT32, unsigned)
        return self.cast(bits, UINT8, dtype) if dtype.is_bool else self.reinterpret(bits, unsigned, dtype)

    def store(self, buffer: Buffer, index: Code, value: Code) -> None:
        position, dtype, out = self._position(buffer, index), buffer.dtype, self.out
        if self._root(buffer) not in self._words:
            out.line(f"{self._slot(buffer, position)} = {value};")
            return
        unsigned, atomic = as_dtype(f"uint{dtype.bits}"), self._root(buffer) in self._atomic
        bits = self._held(apply("u32", value) if dtype.is_bool else self.reinterpret(value, dtype, unsigned), unsigned)
        position = self._held(position, _UINT32)
        if dtype.bits >= 32:
            for part in range(dtype.bits // 32):
                slot = self._slot(buffer, f"{position} * {dtype.bits // 32}u + {part}u")
                word = f"u32({bits} >> {32 * part}u)"
                out.line(f"atomicStore(&{slot}, {word});" if atomic else f"{slot} = {word};")
            return
        share = 32 // dtype.bits
        slot, shift = self._slot(buffer, f"{position} / {share}u"), f"({position} % {share}u * {dtype.bits}u)"
        if atomic:  # other threads write the rest of the word
            out.line(f"atomicAnd(&{slot}, ~({unsigned.highest}u << {shift}));")
            out.line(f"atomicOr(&{slot}, {bits} << {shift});")
        else:
            out.line(f"{slot} = insertBits({slot}, {bits}, {shift}, {dtype.bits}u);")

    def _vector(self, buffer: Buffer, position: Code) -> Code:
        return self._slot(buffer, f"{position.within(TERM)} >> 2u")

    def _lane_indices(self, index: Code, lanes: int) -> list[Code]:
        first = self._held(apply("u32", index), _UINT32)
        return [Code(f"{first} + {lane}u", SUM) for lane in range(lanes)]

    def load_wide(self, buffer: Buffer, index: Code, lanes: int) -> list[Code]:
        if self._root(buffer) not in self._vectors or lanes != _LANES:
            return [self.load(buffer, each) for each in self._lane_indices(index, lanes)]
        name = self.out.fresh("wide")
        self.out.line(f"let {name} = {self._vector(buffer, self._position(buffer, index))};")
        return [Code(f"{name}.{lane}", NAME) for lane in "xyzw"]

    def store_wide(self, buffer: Buffer, index: Code, values: Sequence[Code]) -> None:
        if self._root(buffer) in self._vectors:
            self.out.line(f"{self._vector(buffer, self._position(buffer, index))} = {apply('vec4', *values)};")
            return
        for each, value in zip(self._lane_indices(index, len(values)), values, strict=True):
            self.store(buffer, each, value)

    def address(self, buffer: Buffer, index: Code) -> Code:
        return Code(f"&{self._slot(buffer, self._position(buffer, index))}", PREFIX)

    def _array(self, root: Buffer, size: int | str | None) -> str:
        element = "atomic<u32>" if root in self._atomic else "u32" if root in self._words else self.type(root.dtype)
        if root in self._vectors:
            element, size = f"vec4<{element}>", -(-size // _LANES) if isinstance(size, int) else size
        elif root in self._words and isinstance(size, int):
            size = -(-size * root.dtype.bytes // 4)
        return f"array<{element}>" if size is None else f"array<{element}, {size}>"

    def allocate(self, buffer: Buffer, size: int, alignment: int) -> None:
        declaration = f"{self.name(buffer)}: {self._array(buffer, size)};"
        if buffer.scope is Scope.SHARED:
            self.need(f"var<workgroup> {declaration}")
        else:
            self.out.line(f"var {declaration}")

    def alias(self, buffer: Buffer, parent: Buffer, index: Code) -> None:
        position = self._position(parent, index).within(TERM)
        self.out.line(f"let {self.name(buffer)}start = {position} * {parent.dtype.bytes}u / {buffer.dtype.bytes}u;")

    def _choose_layouts(self, function: Function) -> None:
        """Finds the arrays that must be made of words, those whose words must be atomic, and those of vectors."""
        self._roots: dict[Buffer, Buffer] = {}
        self._words = {param for param in function.params if isinstance(param, Buffer) and param.dtype.bits < 32}
        self._atomic: set[Buffer] = set()
        for stmt in statements(function.body):
            if isinstance(stmt, Alias) and isinstance(stmt.address, Address):
                root = self._roots[stmt.buffer] = self._root(stmt.address.buffer)
                if stmt.buffer.dtype is not root.dtype:
                    self._words.add(root)
            elif isinstance(stmt, Store) and stmt.buffer.dtype.bits < 32 and stmt.buffer.scope is not Scope.LOCAL:
                self._atomic.add(self._root(stmt.buffer))
        for node in block_nodes(function.body):
            if isinstance(node, Call) and node.intrinsic is intrinsics.ATOMIC_ADD:
                self._atomic |= {self._root(place.buffer) for place in node.operands if isinstance(place, Address)}
        self._words |= self._atomic
        # Writing one lane may write back the whole vector, over another thread's work.
        stores = [(x.buffer, x.value.dtype.lanes) for x in statements(function.body) if isinstance(x, Store)]
        loads = [(x.buffer, x.dtype.lanes) for x in block_nodes(function.body) if isinstance(x, Load)]
        self._vectors = {self._root(buffer) for buffer, lanes in stores + loads if lanes == _LANES}
        self._vectors -= self._words | {self._root(buffer) for buffer, lanes in stores if lanes != _LANES}

    # Statements

    def constant(self, name: str, dtype: DType, value: str) -> None:
        self.out.line(f"let {name}: {self.type(dtype)} = {value};")

    def variable(self, name: str, dtype: DType) -> None:
        self.out.line(f"var {name}: {self.type(dtype)};")

    def loop_header(self, name: str, dtype: DType, extent: Code) -> str:
        return f"for (var {name} = {self.literal(0, dtype)}; {name} < {extent}; {name} += {self.literal(1, dtype)})"

    def begin(self, function: Function) -> None:
        self._choose_layouts(function)
        self._block_axes = [axis for axis in gpu.split_launch(function)[0] if axis in gpu.BLOCK_AXES]
        self._fault_slot = 1
        # Devices allow few blocks along an axis, so the launch lays the whole grid out in rows.
        self.out.line("let grid = arguments[0];")
        self.out.line("let block = group.y * groups.x + group.x;")
        self.out.line("if (block >= grid.w) { return; }")
        for slot, param in enumerate(function.params, start=1):
            name, low, high = self.name(param), Code(f"arguments[{slot}].x"), Code(f"arguments[{slot}].y")
            if isinstance(param, Buffer) and param.scope is Scope.SHARED:
                self.need(f"var<workgroup> {name}: {self._array(param, 'tw_shared_bytes / 4')};")
                continue
            self._fault_slot = slot + 1
            if isinstance(param, Var):
                self.constant(name, param.dtype, self._from_words(low, high, param.dtype))
            else:
                self.need(f"@group(0) @binding({slot}) var<storage, read_write> {name}: {self._array(param, None)};")
                self.out.line(f"let {name}start = {low} / {param.dtype.bytes}u;")

    def signature(self, function: Function, name: str) -> str:
        slots = max(2, self._fault_slot + self.checks_indices)
        self.need(f"@group(0) @binding(0) var<uniform> arguments: array<vec4<u32>, {slots}>;")
        if self.checks_indices:
            self.need(f"@group(0) @binding({self._fault_slot}) var<storage, read_write> fault: array<atomic<u32>>;")
        return (
            f"// {name}\n@compute @workgroup_size{block_size(function) or '(tw_block.x, tw_block.y, tw_block.z)'}\n"
            "fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>,\n"
            "        @builtin(local_invocation_id) thread: vec3<u32>)"
        )
