"""A model whose course depends on its data, as plain data: Plans, and the instructions between them.

Instructions work on numbered registers and on named symbols. A register holds a tensor, a sequence of them, or nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.runtime.plan import Check, Plan, Port
from tilewright.runtime.sizes import Size

ANY_SIZE, ANY_SIZES = "?", "..."


@dataclass(frozen=True)
class Slot(Port):
    """An input or an output, whose `storage` is a register. The shape is that of each tensor of a sequence.

    A size may be `ANY_SIZE`, and the whole shape `(ANY_SIZES,)`.
    """

    sequence: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Instruction:
    """Reads the registers `inputs`, and writes `outputs` and `symbols`. These are the kinds:

    run         the Plan `sizes[0]`. Its inputs that are numbers come from the symbols of their names.
    read        the integers of a tensor.
    define      a symbol as `sizes[0]`, which must not be negative.
    extent      a symbol as the size of a tensor's axis `sizes[0]`.
    branch      to the first of two blocks if the input is true, and else to the second.
    loop        a block, from the most turns, whether to start, and a state. The block takes the turn's number and the
                state. It gives whether to go on, the next state, and further tensors, which become sequences.
    sequence    of the inputs. On one: length, element, insert and erase, with any position last; and stack and
                concatenate, along the first axis, which make an empty one a tensor of the shape `sizes`.
    optional    of the input, if there is one. On one: is_present and unwrap.
    """

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    symbols: tuple[str, ...] = ()
    sizes: tuple[Size, ...] = ()
    blocks: tuple[Block, ...] = ()
    dtype: str = ""
    node: str = ""
    """The user's name for it."""


@dataclass(frozen=True)
class Block:
    parameters: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Flow:
    """`device` is the kind on which tensors stay between Plans."""

    target: str
    device: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    checks: tuple[Check, ...]
    instructions: tuple[Instruction, ...]
    plans: tuple[Plan, ...]
