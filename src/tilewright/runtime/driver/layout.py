"""What the native driver shares with its callers: `int64 tw_drive(int64 *words, void *pool, int64 start)`.

It runs instructions from the position `start` until one makes it return the number of an exit. The caller does what
that exit asks, and goes on from the position in the word RESUME. An instruction is four 32-bit integers: an operation,
and three operands. Unless it says otherwise, an operand is the number of a word.
"""

from __future__ import annotations

import enum

VERSION = 1
"""Raise it with any change here or in the driver. A Plan that was saved with another gets a new driver."""

# The first words. The caller sets CODE, RUN_JOB (a `void (*)(void *pool, int64 *job)`) and THREADS once, and KEYS for
# each run. If TIMES is not null, each job writes its times there, and the exits that trace a run are taken.
RESUME, CODE, SELF, RUN_JOB, THREADS, TIMES, WANTED_BLOCK, WANTED_BYTES, KEPT_BYTES, KEYS = range(10)
HEADER_WORDS = KEYS + 2

# A block of memory, which the caller owns. USERS counts the variables that are bound to it, and HANDLE is the caller's.
BASE, CAPACITY, USERS, HANDLE, BLOCK_WORDS = range(5)
NO_MEMORY = -1
"""The capacity of a block that must be replaced before anything is written to it."""

# A tensor, as which each storage is described. Only those that a variable may be bound to have a rank and a shape.
BLOCK, ADDRESS, NBYTES, RANK, SHAPE = range(5)

# The exits that every program has. At MEMORY the caller gives WANTED_BLOCK at least WANTED_BYTES, of which the first
# KEPT_BYTES stay as they are. A long loop takes a PAUSE now and then, so that Python can be interrupted.
DONE, MEMORY, PAUSE, FIRST_EXIT = range(4)

INSTRUCTION_WORDS = 4


class Op(enum.IntEnum):
    """With the operands a, b and c. Those up to XOR set a from b and c, as `sizes.OPERATORS` does."""

    ADD = enum.auto()
    """Like SUB and MUL it saturates, so that a size which overflows can't be allocated."""
    SUB = enum.auto()
    MUL = enum.auto()
    FLOORDIV = enum.auto()
    FLOORMOD = enum.auto()
    DIV = enum.auto()
    MOD = enum.auto()
    SHR = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    OFFSET = enum.auto()
    """a = b + c, which wraps."""
    MOVE_IF = enum.auto()
    """a = b, if c is not zero."""
    JUMP_UNLESS = enum.auto()
    """To the position b itself, if a is zero."""
    EXIT_IF = enum.auto()
    """Returns b itself, if a is not zero."""
    COPY = enum.auto()
    """c bytes to the address a from the address b."""
    CLEAR = enum.auto()
    """b bytes at the address a."""
    RUN = enum.auto()
    """The job of the thread pool that begins at the word a."""
    ASSIGN = enum.auto()
    """Binds the tensor at a as the one at b is. Each has c itself words."""
    CLAIM = enum.auto()
    """Gives the tensor at a a block with no other user: the one at b, or else the first from the one at c onwards."""
    RESIZE = enum.auto()
    """Has the tensor at a begin its block and be b bytes long. Its bytes so far are kept."""
