"""The packets of a session, and the values in them."""

from __future__ import annotations

import enum
import math
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.rpc.channel import Broken, Channel
from tilewright.runtime.device import DEVICE_CODES

SERVER_MAGIC, KEY_IN_USE, KEY_MISMATCH = 0xFF271, 0xFF272, 0xFF273
VERSION = "0.8.0"
TIMEOUT_PREFIX = "RPCSessionTimeoutError:"
MAX_PACKET_BYTES = 1 << 31
"""An array's bytes don't count: they go straight to the array, and must fit that."""
MAX_VALUES, MAX_RANK = 4096, 64
_SMALL_BYTES = 1 << 16
_MOST_ELEMENTS = 1 << 46

_DEVICE_KINDS = {code: kind for kind, code in DEVICE_CODES.items()}
# Each type's code and bits.
TYPE_CODES = {f"{kind}{bits}": (code, bits) for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)}
TYPE_CODES |= {"float16": (2, 16), "float32": (2, 32), "float64": (2, 64), "bfloat16": (4, 16), "bool": (1, 1)}
TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}
# The numbers by which a client asks for fields of `Limits`. Number 0 asks whether the device exists.
LIMITS = {1: "max_threads", 2: "warp_size", 3: "max_shared_bytes", 4: "arch", 5: "name", 7: "multiprocessors"}
LIMITS |= {8: "max_block", 14: "memory_bytes"}

HEADER = struct.Struct("<Qi")
COUNT = struct.Struct("<Q")
TENSOR_HEAD = struct.Struct("<QiiiBBH")


class Code(enum.IntEnum):
    SHUTDOWN = 1
    INITIALISE = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    READ = 6
    WRITE = 7
    READ_REPLY = 8
    GET_FUNCTION = 9
    FREE_HANDLE = 10
    SET_DEVICE = 11
    GET_ATTRIBUTE = 12
    ALLOCATE = 13
    FREE_DATA = 14
    SYNCHRONIZE = 15
    COPY = 16
    ALLOCATE_TENSOR = 17
    CREATE_STREAM = 18
    FREE_STREAM = 19
    SET_STREAM = 20
    GET_STREAM = 21


class Tag(enum.IntEnum):
    INTEGER = 0
    UNSIGNED = 1
    FLOAT = 2
    OPAQUE = 3
    NULL = 4
    DTYPE = 5
    DEVICE = 6
    TENSOR = 7
    OBJECT = 8
    MODULE = 9
    FUNCTION = 10
    TEXT = 11
    BYTES = 12
    ARRAY = 13
    BOOLEAN = 15


class Handle(NamedTuple):
    """Something that the server holds."""

    number: int
    tag: int = Tag.OPAQUE


class Place(NamedTuple):
    """A device."""

    code: int
    number: int

    @property
    def kind(self) -> str:
        return _DEVICE_KINDS.get(self.code, f"device_type_{self.code}")


class Tensor(NamedTuple):
    data: int
    place: Place
    dtype: DType
    shape: tuple[int, ...]
    offset: int = 0


def _type_fields(dtype: DType) -> tuple[int, int, int]:
    if dtype.scalar not in TYPE_CODES:
        raise Error(f"the type {dtype} can't be sent over RPC")
    return (*TYPE_CODES[dtype.scalar], dtype.lanes)


def _dtype(code: int, bits: int, lanes: int) -> DType:
    if (code, bits) not in TYPE_NAMES:
        raise Error(f"the element type with code {code} and {bits} bits is not supported")
    return as_dtype(TYPE_NAMES[code, bits]).with_lanes(lanes)


def pack_tensor(tensor: Tensor) -> bytes:
    head = TENSOR_HEAD.pack(tensor.data, *tensor.place, len(tensor.shape), *_type_fields(tensor.dtype))
    return head + struct.pack(f"<{len(tensor.shape)}qQ", *tensor.shape, tensor.offset)


def pack_string(content: bytes | bytearray | memoryview) -> bytes:
    return COUNT.pack(memoryview(content).nbytes) + content


def pack_value(value: Any) -> tuple[int, bytes]:
    """Its tag and its bytes. A boolean goes as an integer, which peers of every release take."""
    match value:
        case None:
            return Tag.NULL, b""
        case Tensor():
            return Tag.TENSOR, pack_tensor(value)
        case Handle(number, tag):
            return tag, (struct.pack("<I", Tag.MODULE) if tag == Tag.OBJECT else b"") + COUNT.pack(number)
        case Place():
            return Tag.DEVICE, struct.pack("<ii", *value)
        case str():
            return Tag.TEXT, pack_string(value.encode(errors="backslashreplace"))
        case bytes() | bytearray() | memoryview():
            return Tag.BYTES, pack_string(value)
        case numbers.Integral() | np.bool_():
            if not -(2**63) <= int(value) < 2**63:
                raise Error(f"{value} doesn't fit the 64 bits of an integer in RPC")
            return Tag.INTEGER, struct.pack("<q", int(value))
        case numbers.Real():
            return Tag.FLOAT, struct.pack("<d", float(value))
        case TypeValue(dtype):
            return Tag.DTYPE, struct.pack("<BBH4x", *_type_fields(dtype))
    raise Error(f"a {type(value).__name__} can't be sent over RPC")


class TypeValue(NamedTuple):
    """An element type that must not go as its name."""

    dtype: DType


def packet(code: Code, values: Sequence[Any], prefix: bytes = b"") -> bytes:
    packed = list(map(pack_value, values))
    tags = struct.pack(f"<{len(packed) + 1}i", len(packed), *[tag for tag, _ in packed])
    pieces = [prefix, tags, *[content for _, content in packed]]
    if (nbytes := sum(map(len, pieces))) > MAX_PACKET_BYTES or len(packed) > MAX_VALUES:
        raise Error(
            f"a message of {nbytes:,} bytes and {len(packed)} values is too large: "
            f"the limits are {MAX_PACKET_BYTES:,} and {MAX_VALUES}"
        )
    return b"".join([HEADER.pack(nbytes + 4, code), *pieces])


def send_with_data(channel: Channel, code: Code, head: bytes, data: np.ndarray) -> None:
    """A packet that ends in a flat array of bytes, which is not copied unless it is small."""
    start = HEADER.pack(4 + len(head) + data.nbytes, code) + head
    for piece in (start + data.tobytes(),) if data.nbytes <= _SMALL_BYTES else (start, data):
        channel.send(piece)


def read_header(channel: Channel) -> tuple[int, int]:
    """Waits for the next packet, and gives its code and the size of its body."""
    nbytes, code = HEADER.unpack(channel.read(HEADER.size, patient=True))
    if nbytes < 4:
        raise Broken("a packet is malformed: it has no room for its code")
    return code, nbytes - 4


def read_body(channel: Channel, nbytes: int) -> Reader:
    if nbytes > MAX_PACKET_BYTES:
        raise Broken(f"a packet of {nbytes:,} bytes was refused: the limit is {MAX_PACKET_BYTES:,}")
    try:
        # NumPy's memory is not touched until the bytes really come.
        body = bytearray(nbytes) if nbytes <= _SMALL_BYTES else np.empty(nbytes, np.uint8).data
    except MemoryError:
        raise Broken(f"a packet of {nbytes:,} bytes was refused: it doesn't fit in memory") from None
    channel.read_into(body)
    return Reader(body)


class Reader:
    def __init__(self, body: bytes | bytearray | memoryview) -> None:
        self._rest = memoryview(body)

    def _take(self, nbytes: int) -> memoryview:
        if nbytes > len(self._rest):
            raise Broken("a packet is malformed: it ends too soon (peers from TVM 0.21 on use another encoding)")
        taken, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        return taken

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def count(self) -> int:
        return self.numbers("<Q")[0]

    def text(self) -> str:
        return str(self._take(self.count()), "utf-8", "replace")

    def tensor(self) -> Tensor:
        data, code, number, rank, *dtype = self.numbers(TENSOR_HEAD.format)
        if not 0 <= rank <= MAX_RANK:
            raise Broken(f"a packet is malformed: it has a tensor of rank {rank}")
        *shape, offset = self.numbers(f"<{rank}qQ")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            raise Error(f"no tensor can have the shape {tuple(shape)}")
        return Tensor(data, Place(code, number), _dtype(*dtype), tuple(shape), offset)

    def values(self) -> list[Any]:
        (count,) = self.numbers("<i")
        if not 0 <= count <= MAX_VALUES:
            raise Broken(f"a packet of {count:,} values was refused: the limit is {MAX_VALUES}")
        return list(map(self._value, self.numbers(f"<{count}i")))

    def _value(self, tag: int) -> Any:
        match tag:
            case Tag.TENSOR:
                return self.tensor()
            case Tag.INTEGER | Tag.UNSIGNED | Tag.FLOAT:
                return self.numbers(("<q", "<Q", "<d")[tag])[0]
            case Tag.NULL:
                return None
            case Tag.BOOLEAN:
                return bool(self.count())
            case Tag.OPAQUE | Tag.MODULE | Tag.FUNCTION:
                return Handle(self.count(), tag)
            case Tag.OBJECT:
                return Handle(self.numbers("<IQ")[1], tag)
            case Tag.DTYPE:
                return _dtype(*self.numbers("<BBH4x"))
            case Tag.DEVICE:
                return Place(*self.numbers("<ii"))
            case Tag.TEXT:
                return self.text()
            case Tag.BYTES:
                return bytearray(self._take(self.count()))
        raise Broken(f"a packet is malformed: it has a value of the unknown type {tag}")
