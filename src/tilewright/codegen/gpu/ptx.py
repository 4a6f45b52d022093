"""An `Instruction` with a PTX template, as inline assembly."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from tilewright.codegen.gpu.dialect import Dialect
from tilewright.codegen.gpu.source import NAME, PREFIX, Code
from tilewright.dtype import DType, as_dtype
from tilewright.ir import Scope, gpu
from tilewright.ir.expr import Address, Call, Const, Expr

_WORD = as_dtype("uint32")


def write_instruction(dialect: Dialect, node: Call, operands: Sequence[Sequence[Code]]) -> list[Code]:
    """Writes the statement, and gives the lanes of its result."""
    instruction, out = node.intrinsic, dialect.out
    assert isinstance(instruction, gpu.Instruction)
    register, count = _registers(node.dtype)
    results = [out.fresh("r") for _ in range(count)]
    for name in results:
        dialect.variable(name, register)
    if instruction.updates is not None:
        for name, value in zip(results, packed(dialect, node.dtype, operands[instruction.updates]), strict=True):
            out.line(f"{name} = {value};")
    mode = "=" if instruction.updates is None else "+"
    outputs = [f'"{mode}{_constraint(register)}"({name})' for name in results]
    inputs: list[str] = []
    spelled = {"r": ", ".join(f"%{number}" for number in range(count))}
    for position, (operand, lanes) in enumerate(zip(node.operands, operands, strict=True)):
        if position == instruction.updates:
            spelled[str(position)] = spelled["r"]
        elif isinstance(operand, Const) and not operand.dtype.is_float:
            spelled[str(position)] = str(int(operand.value))
        else:
            first = count + len(inputs)
            inputs += _inputs(dialect, operand, lanes)
            spelled[str(position)] = ", ".join(f"%{number}" for number in range(first, count + len(inputs)))
    if (tensor_map := instruction.tensor_map) is not None:
        spelled |= {"m": f"%{count + len(inputs)}", "o": f"%{count + len(inputs) + 1}"}
        number = dialect.tensor_maps.setdefault(tensor_map, len(dialect.tensor_maps))
        inputs += [f'"l"(&tw_map{number})', '"l"(tw_origin)']
    text = re.sub(r"\$([rmo]|\d+)", lambda match: spelled[match[1]], instruction.ptx.replace("%", "%%"))
    # What has effects, but computes no value from registers alone, is taken to touch memory.
    touches_memory = not results or any(isinstance(operand, Address) for operand in node.operands)
    sections = [json.dumps(text), ", ".join(outputs), ", ".join(inputs)]
    sections += ['"memory"'] * (instruction.has_effects and touches_memory)
    out.line("#ifdef TW_EMULATED")
    out.line(f"tw_ptx::{instruction.name}({', '.join(_emulated_arguments(dialect, node, results, operands))});")
    out.line("#else")
    out.line(f"asm{' volatile' * instruction.has_effects}({' : '.join(sections)});")
    out.line("#endif")
    return _unpacked(dialect, node.dtype, results)


def _emulated_arguments(
    dialect: Dialect, node: Call, results: Sequence[Code], operands: Sequence[Sequence[Code]]
) -> Iterator[str]:
    """For the function of `emulator_ptx.h` that has the instruction's name."""
    assert isinstance(node.intrinsic, gpu.Instruction)
    if node.intrinsic.tensor_map is not None:
        yield f"{{{', '.join(map(str, astuple(node.intrinsic.tensor_map)))}}}"
    if results:
        yield f"{{{', '.join(f'&{name}' for name in results)}}}"
    for position, (operand, lanes) in enumerate(zip(node.operands, operands, strict=True)):
        if position != node.intrinsic.updates:
            yield lanes[0] if len(lanes) == 1 else f"{{{', '.join(packed(dialect, operand.dtype, lanes))}}}"


def _registers(dtype: DType) -> tuple[DType, int]:
    """The type and number of the registers that hold a value."""
    if dtype.bits >= 32 or (dtype.bits == 16 and dtype.lanes == 1):
        return dtype.scalar, dtype.lanes
    return _WORD, -(-dtype.bytes // 4)


def _constraint(register: DType) -> str:
    return {"float32": "f", "float64": "d"}.get(register) or {16: "h", 32: "r", 64: "l"}[register.bits]


def _inputs(dialect: Dialect, operand: Expr, lanes: Sequence[Code]) -> list[str]:
    if isinstance(operand, Address) and operand.buffer.scope is Scope.SHARED:
        return [f'"r"((unsigned)__cvta_generic_to_shared({lanes[0]}))']
    constraint = _constraint(_registers(operand.dtype)[0])
    return [f'"{constraint}"({value})' for value in packed(dialect, operand.dtype, lanes)]


def packed(dialect: Dialect, dtype: DType, lanes: Sequence[Code]) -> Sequence[str]:
    """The registers that hold a value's lanes."""
    if _registers(dtype)[0] is dtype.scalar:
        return lanes
    unsigned, share = dialect.type(as_dtype(f"uint{dtype.bits}")), 32 // dtype.bits
    parts = [f"(unsigned)({unsigned}){lane.within(PREFIX)} << {n % share * dtype.bits}" for n, lane in enumerate(lanes)]
    return [" | ".join(parts[first : first + share]) for first in range(0, len(parts), share)]


def _unpacked(dialect: Dialect, dtype: DType, registers: list[Code]) -> list[Code]:
    if not registers or _registers(dtype)[0] is dtype.scalar:
        return registers
    share, kind = 32 // dtype.bits, dialect.type(dtype.scalar)
    return [Code(f"(({kind})({registers[n // share]} >> {n % share * dtype.bits}))", NAME) for n in range(dtype.lanes)]
