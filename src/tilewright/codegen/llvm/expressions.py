"""Expressions as LLVM instructions."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.llvm.dot_products import emit_add_pairs, emit_block_product, emit_dot_product, emit_look_up
from tilewright.codegen.llvm.memory import Memory
from tilewright.codegen.llvm.writer import Value, Writer, literal, overload, register_type
from tilewright.dtype import BFLOAT16, BOOL, INT64, DType
from tilewright.errors import Error
from tilewright.ir import intrinsics, semantics
from tilewright.ir.dot_products import ADD_PAIRS, AS_WORD, BlockProduct, ByteTable, DotProduct
from tilewright.ir.expr import (
    Address,
    Binary,
    Broadcast,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Pack,
    Ramp,
    Select,
    Var,
    call,
    const,
    constant_value,
    logical_not,
    not_equal,
    pack,
    select,
)
from tilewright.ir.passes.narrow_floats import from_bfloat16, to_bfloat16
from tilewright.ir.tile_registers import TileInstruction, register_number
from tilewright.target import CpuTarget

# Each operator's instruction for floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "mod": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_VECTOR_MATHS = frozenset({"sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint", "fma"})
_NAN_OR_SUBNORMAL = 0b1010_0001
_ACROSS_LANES = {intrinsic: op for op, intrinsic in intrinsics.ACROSS_LANES.items()}


class Expressions:
    """`fault` points to the word that a checked index sets."""

    def __init__(self, out: Writer, target: CpuTarget, fault: Value | None) -> None:
        self.out, self.target, self.fault = out, target, fault
        self.memory = Memory(out, self.value)
        self.variables: dict[Expr, Value] = {}
        self._known: dict[Expr, Value] = {}
        self._mask: Value | None = None  # the lanes that count, inside a lazy select

    def begin_statement(self) -> None:
        self._known = {}

    def value(self, node: Expr) -> Value:
        result = self._known.get(node)
        if result is None:
            result = self._known[node] = self._emit(node)
        return result

    def typed(self, node: Expr) -> tuple[str, Value]:
        return register_type(node.dtype), self.value(node)

    def _operand(self, node: Expr) -> str:
        return f"{register_type(node.dtype)} {self.value(node)}"

    def _emit(self, node: Expr) -> Value:
        if isinstance(node, Binary):
            return self._binary(node)
        if isinstance(node, Const):
            return literal(node.value, node.dtype)
        if isinstance(node, Var):
            return self.variables[node]
        if isinstance(node, Load):
            return self.memory.load(node.buffer, node.index, self._mask)
        if isinstance(node, Address):
            return self.memory.address(node.buffer, node.index)
        if isinstance(node, Broadcast):
            return self.out.splat(self.value(node.value), node.dtype)
        if isinstance(node, Ramp):
            lanes = pack([const(lane, node.dtype.scalar) for lane in range(node.dtype.lanes)])
            return self.value(node.base + lanes * node.stride)
        if isinstance(node, Pack):
            vector: Value = "poison"
            for lane, element in enumerate(node.operands):
                vector = self.out.pure(
                    f"insertelement {register_type(node.dtype)} {vector}, {self._operand(element)}, i32 {lane}"
                )
            return vector
        if isinstance(node, Cast):
            return self._cast(node.value, node.dtype)
        if isinstance(node, Select):
            return self._select(node)
        assert isinstance(node, Call)
        return self._call(node)

    def _binary(self, node: Binary) -> Value:
        op, dtype = node.op, node.a.dtype
        if op in ("min", "max") and dtype.is_float:
            return self._float_extreme(op, node.a, node.b)
        a, b = self.value(node.a), self.value(node.b)
        if isinstance(a, int) and isinstance(b, int):
            return int(semantics.fold(op, a, b, dtype))
        kind = register_type(dtype)
        if op in ("min", "max"):
            name = f"llvm.{'s' if dtype.kind == 'int' else 'u'}{op}.{overload(dtype)}"
            return self.out.call(name, kind, [(kind, a), (kind, b)], pure=True)
        if op == "add" and 0 in (a, b):
            return a or b
        instruction = _INSTRUCTIONS[op][0 if dtype.is_float else 1 if dtype.kind == "int" else 2]
        return self.out.pure(f"{instruction} {kind} {a}, {b}")

    def _float_extreme(self, op: str, a: Expr, b: Expr) -> Value:
        """The minimum or maximum, or NaN if either is. x86 has one instruction for it only if one side is a number."""
        if self.target.architecture == "aarch64":
            name = f"llvm.{op}imum.{overload(a.dtype)}"
            return self.out.call(name, register_type(a.dtype), [self.typed(a), self.typed(b)], pure=True)
        if constant_value(b) is not None:
            a, b = b, a
        chosen = select(b < a if op == "max" else a < b, a, b)
        return self.value(select(not_equal(a, a), a, chosen))

    def _cast(self, source: Expr, dtype: DType) -> Value:
        if dtype.is_bool:
            return self.value(not_equal(source, 0))
        if source.dtype.scalar is BFLOAT16:
            return self.value(from_bfloat16(source))
        if dtype.scalar is BFLOAT16:
            return self._to_bfloat16(source)
        value, old, new = self.value(source), source.dtype, register_type(dtype)
        if isinstance(value, int) and dtype.is_integer:
            return semantics.represent(value, dtype)
        signed = old.kind == "int"
        if "handle" in (old.kind, dtype.kind):
            instruction = "ptrtoint" if old.kind == "handle" else "inttoptr"
        elif old.is_float and dtype.is_float:
            instruction = "fpext" if dtype.bits > old.bits else "fptrunc"
        elif dtype.is_float:
            instruction = "sitofp" if signed else "uitofp"
        elif old.is_float:
            # Through a wide integer, so that values out of range wrap, as NumPy's do.
            wide = "int32" if dtype.bits < 32 else "int64" if dtype.scalar == "uint32" else dtype.scalar
            if wide != dtype.scalar:
                return self.value(source.astype(wide).astype(dtype))
            converted = self.out.pure(f"fpto{'si' if dtype.kind == 'int' else 'ui'} {self._operand(source)} to {new}")
            return self.out.pure(f"freeze {new} {converted}")
        elif old.is_bool or dtype.bits > old.bits:
            instruction = "sext" if signed else "zext"
        else:
            instruction = "trunc" if dtype.bits < old.bits else "bitcast"
        return self.out.pure(f"{instruction} {self._operand(source)} to {new}")

    def _to_bfloat16(self, source: Expr) -> Value:
        """The instruction flushes subnormals and keeps a NaN's bits, so a vector with either takes the plain way."""
        if "avx512bf16" not in self.target.features or source.dtype.lanes != 16:
            return self.value(to_bfloat16(source))
        out, given = self.out, self.typed(source)
        native = out.call("llvm.x86.avx512bf16.cvtneps2bf16.512", "<16 x bfloat>", [given], pure=True)
        native = out.pure(f"bitcast <16 x bfloat> {native} to <16 x i16>")
        special = out.call(
            "llvm.x86.avx512.fpclass.ps.512", "<16 x i1>", [given, ("i32", _NAN_OR_SUBNORMAL)], pure=True
        )
        rarely = out.call("llvm.expect.i1", "i1", [("i1", self._any(special, BOOL.with_lanes(16))), ("i1", 0)])
        before, taken, after, known = out.label, out.fresh("special"), out.fresh("rounded"), self._known
        out.branch(rarely, taken, after)
        self._known = dict(known)
        with out.region(taken):
            plain, last = self.value(to_bfloat16(source)), out.label
            out.jump(after)
        self._known = known
        out.start(after)
        return out.effect(f"phi <16 x i16> [{plain}, %{last}], [{native}, %{before}]")

    def _select(self, node: Select) -> Value:
        condition, if_true, if_false = node.operands
        known = self.value(condition)
        if isinstance(known, int):
            return self.value(if_true if known else if_false)
        if node.lazy:
            a, b = self._only_if(condition, if_true), self._only_if(logical_not(condition), if_false)
        else:
            a, b = self.value(if_true), self.value(if_false)
        kind = register_type(node.dtype)
        return self.out.pure(f"select {self._operand(condition)}, {kind} {a}, {kind} {b}")

    def _only_if(self, condition: Expr, node: Expr) -> Value:
        """The value of `node` in the lanes where `condition` holds. The other lanes touch no memory."""
        if not node.is_data or node in self._known:
            return self.value(node)
        out, saved = self.out, (self._known, self._mask)
        anywhere = mask = self.value(condition)
        if condition.dtype.lanes > 1:
            mask = self._masked(mask, condition.dtype)
            anywhere = self._any(mask, condition.dtype)
            self._mask = mask
        before, taken, after = out.label, out.fresh("chosen"), out.fresh("joined")
        out.branch(anywhere, taken, after)
        self._known = dict(self._known)
        with out.region(taken):
            value, last = self.value(node), out.label
            out.jump(after)
        self._known, self._mask = saved
        out.start(after)
        return out.effect(f"phi {register_type(node.dtype)} [{value}, %{last}], [poison, %{before}]")

    def _masked(self, flags: Value, dtype: DType) -> Value:
        return flags if self._mask is None else self.out.pure(f"and {register_type(dtype)} {self._mask}, {flags}")

    def _any(self, flags: Value, dtype: DType) -> Value:
        return self.out.call(
            f"llvm.vector.reduce.or.{overload(dtype)}", "i1", [(register_type(dtype), flags)], pure=True
        )

    def _call(self, node: Call) -> Value:
        out, intrinsic, operands, result = self.out, node.intrinsic, node.operands, register_type(node.dtype)
        if isinstance(intrinsic, intrinsics.Extern):
            return out.call(intrinsic.name, result, list(map(self.typed, operands)), pure=not intrinsic.has_effects)
        if isinstance(intrinsic, intrinsics.Symbol):
            return f"@{intrinsic.name}"
        if intrinsic.has_effects:
            return self._effect(node)
        if isinstance(intrinsic, DotProduct):
            native = emit_dot_product(out, self.target, intrinsic, node.dtype.lanes, list(map(self.value, operands)))
            return native or self.value(intrinsic.expand(*operands))
        if isinstance(intrinsic, BlockProduct):
            return emit_block_product(out, intrinsic, result, list(map(self.value, operands)))
        if intrinsic is ADD_PAIRS:
            return emit_add_pairs(out, self.target, node.dtype.lanes, list(map(self.value, operands)))
        if isinstance(intrinsic, ByteTable):
            return emit_look_up(out, self.target, intrinsic, node.dtype.lanes, self.value(operands[0]))
        if intrinsic is intrinsics.REINTERPRET or intrinsic is AS_WORD:
            return out.pure(f"bitcast {self._operand(operands[0])} to {result}")
        if intrinsic is intrinsics.EXTRACT:
            return out.pure(f"extractelement {self._operand(operands[0])}, {self._operand(operands[1])}")
        if intrinsic is intrinsics.CHECKED_INDEX:
            outside = operands[0].astype("uint64") >= operands[1].astype("uint64")
            self._report(outside, 1)
            return self.value(select(outside, const(0, INT64), operands[0]))
        if intrinsic is intrinsics.GUARD:
            self._report(logical_not(operands[0]), constant_value(operands[1]))
            return self.value(operands[0])
        if intrinsic in _ACROSS_LANES:
            return self._across_lanes(_ACROSS_LANES[intrinsic], operands[0])
        if intrinsic.name == "fma" and not self.target.has_fma:
            return self.value(operands[0] * operands[1] + operands[2])
        if intrinsic is intrinsics.POPCOUNT or intrinsic.name in _VECTOR_MATHS:
            name = "ctpop" if intrinsic is intrinsics.POPCOUNT else intrinsic.name
            return out.call(f"llvm.{name}.{overload(node.dtype)}", result, list(map(self.typed, operands)), pure=True)
        if not (intrinsic.lanewise and node.dtype.is_float):
            raise Error(f"a CPU can't run '{intrinsic.name}'")
        if node.dtype.lanes > 1:
            lanes = [[intrinsics.extract(x, lane) for x in operands] for lane in range(node.dtype.lanes)]
            return self.value(pack([call(intrinsic, node.dtype.scalar, *lane) for lane in lanes]))
        libm_name = intrinsic.name + ("f" if node.dtype.bits == 32 else "")
        return out.call_maths(libm_name, result, list(map(self.typed, operands)))

    def _report(self, wrong: Expr, word: int) -> None:
        """Sets the fault word if `wrong` holds in a lane that counts."""
        out, flags = self.out, self.value(wrong)
        if self.fault is None or flags == 0:
            return
        faulty = flags if wrong.dtype.lanes == 1 else self._any(self._masked(flags, wrong.dtype), wrong.dtype)
        report, after = out.fresh("fault"), out.fresh("checked")
        out.branch(faulty, report, after)
        with out.region(report):
            out.line(f"store atomic i64 {word}, ptr {self.fault} unordered, align 8")
            out.jump(after)
        out.start(after)

    def _across_lanes(self, op: str, vector: Expr) -> Value:
        dtype, scalar = vector.dtype, register_type(vector.dtype.scalar)
        arguments = [self.typed(vector)]
        if dtype.is_float and op in ("add", "mul"):
            start = (scalar, literal(-0.0 if op == "add" else 1.0, dtype.scalar))
            name = f"llvm.vector.reduce.f{op}.{overload(dtype)}"
            return self.out.call(name, scalar, [start, *arguments], pure=True, flags="reassoc ")
        if dtype.scalar is BOOL:
            op = {"add": "or", "mul": "and"}.get(op, op)
        if op in ("min", "max"):
            op = f"f{op}imum" if dtype.is_float else f"{'s' if dtype.kind == 'int' else 'u'}{op}"
        return self.out.call(f"llvm.vector.reduce.{op}.{overload(dtype)}", scalar, arguments, pure=True)

    def _tile_instruction(self, instruction: TileInstruction, operands: Sequence[Expr]) -> Value:
        if "amx-tile" not in self.target.features:
            raise Error(f"{self.target} has no tile registers")
        numbers = [self.value(register_number(x)) for x in operands[: instruction.registers]]
        rest = map(self.typed, operands[instruction.registers :])
        return self.out.call(instruction.name, "void", [*(("i8", number) for number in numbers), *rest])

    def _effect(self, node: Call) -> Value:
        out, intrinsic, operands = self.out, node.intrinsic, node.operands
        if intrinsic is intrinsics.PREFETCH:
            locality = 4 - constant_value(operands[1])
            return out.call(
                "llvm.prefetch.p0", "void", [self.typed(operands[0]), ("i32", 0), ("i32", locality), ("i32", 1)]
            )
        if isinstance(intrinsic, TileInstruction):
            return self._tile_instruction(intrinsic, operands)
        if intrinsic is intrinsics.CALL_POINTER:
            return out.call(self.value(operands[0]), register_type(node.dtype), list(map(self.typed, operands[1:])))
        if intrinsic is intrinsics.RETURN:
            out.line(f"ret {self._operand(operands[0])}")
            out.start(out.fresh("returned"))
            return ""
        if intrinsic is intrinsics.SPIN_HINT:
            if self.target.architecture == "x86_64":
                return out.call("llvm.x86.sse2.pause", "void", [])
            return out.call("llvm.aarch64.hint", "void", [("i32", 1)]) if self.target.architecture == "aarch64" else ""
        texts = list(map(self._operand, operands))
        ordering = f"seq_cst, align {(operands[1] if len(operands) > 1 else node).dtype.bytes}"
        if intrinsic is intrinsics.ATOMIC_LOAD:
            return out.effect(f"load atomic {register_type(node.dtype)}, {texts[0]} {ordering}")
        if intrinsic is intrinsics.ATOMIC_STORE:
            out.line(f"store atomic {texts[1]}, {texts[0]} {ordering}")
            return ""
        if intrinsic is intrinsics.ATOMIC_ADD:
            return out.effect(f"atomicrmw {'fadd' if node.dtype.is_float else 'add'} {', '.join(texts)} {ordering}")
        if intrinsic is intrinsics.ATOMIC_SWAP_IF:
            pair = out.effect(f"cmpxchg {', '.join(texts)} seq_cst {ordering}")
            return out.pure(f"extractvalue {{{register_type(operands[1].dtype)}, i1}} {pair}, 1")
        raise Error(f"a CPU can't run '{intrinsic.name}'")
