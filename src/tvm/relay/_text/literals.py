"""Reads the parts of Relay's text that hold no expressions: numbers, attributes' values and types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.ir import Expr as Size
from tvm._views import plain
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._text.scanner import Scanner
from tvm.runtime.devices import Device

NUMBER = r"(-{0,9})(?:(inf|nan)(?=f)|(\d{1,400}(?:\.\d{0,400})?(?:[eE][+-]?\d{1,9})?))(?:([fiu])(\d{0,2}))?(?!\w)"
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_WORDS = {"True": True, "False": False, "None": None, "nullptr": None}


class Literals(Scanner):
    def __init__(self, text: str, source_name: str, tables: Mapping[str, Sequence[object]]) -> None:
        super().__init__(text, source_name)
        self._tables = tables
        self._type_vars: dict[str, ty.TypeVar] = {}

    def number(self) -> tuple[int | float, str]:
        """Its value and its type."""
        start = self.position
        signs, word, digits, kind, bits = self.require(NUMBER, "a number").groups()
        is_whole = kind != "f" and digits.isdigit()
        if not is_whole and kind in ("i", "u"):
            raise self.error(f"{digits} is not a whole number", start)
        value = int(digits) if is_whole else float(word or digits)
        value = -value if len(signs) % 2 else value
        if kind or not is_whole:
            return value, f"{_KINDS[kind or 'f']}{bits or 32}"
        return value, "int32" if -(2**31) <= value < 2**31 else "int64"

    def meta(self) -> object:
        start = self.position
        key, index = self.require(r"meta\[([\w.]+)\]\[(\d{1,18})\]", "meta[kind][index]").groups()
        if int(index) >= len(self._tables.get(key, ())):
            raise self.error(
                f"the metadata has no {key} number {index}; write the text with show_meta_data=True", start
            )
        return self._tables[key][int(index)]

    def value(self) -> object:
        with self.nested():
            if self.take("["):
                return tuple(self.items(self.value, "]"))
        if self.peek('"'):
            return self.string()
        if self.peek(r"meta\["):
            return plain(self.meta())
        if self.take("VirtualDevice"):
            return self._device()
        if word := self.match(rf"({'|'.join(_WORDS)})\b"):
            return _WORDS[word[1]]
        if not self.peek(NUMBER):
            raise self.unexpected("a number, a string or a list")
        return self.number()[0]

    def _device(self) -> Device:
        found = self.require(r"\(device_type=(\d{1,9})(?:, virtual_device_id=(\d{1,9}))?\)", "a device's type and id")
        return Device(int(found[1]), int(found[2] or 0))

    def type_params(self) -> list[ty.TypeVar]:
        params = self.items(lambda: ty.TypeVar(self.require(r"\w+", "a name")[0]), "]") if self.take("[") else []
        self._type_vars |= {param.name_hint: param for param in params}
        return params

    def type(self) -> ty.Type:
        with self.nested():
            if self.take("("):
                return ty.TupleType(self.items(self.type, ")"))
            if self.take("fn"):
                params = self.type_params()
                self.expect("(")
                args = self.items(self.type, ")")
                self.expect("->")
                return ty.FuncType(args, self.type(), params)
            if opening := self.match(r"ref\(|Ref\["):
                held = self.type()
                self.expect(")" if opening[0] == "ref(" else "]")
                return ty.RefType(held)
        if self.match(r"[_?](?!\w)"):
            return ty.IncompleteType()
        if (word := self.peek(r"\w+")) and word[0] in self._type_vars:
            self.move_to(word.end())
            return self._type_vars[word[0]]
        if not self.take("Tensor"):
            return self._tensor_type([])
        self.expect("[")
        self.expect("(")
        shape = self.items(self._size, ")")
        self.expect(",")
        kind = self._tensor_type(shape)
        self.expect("]")
        return kind

    def _tensor_type(self, shape: Sequence[object]) -> ty.TensorType:
        start, name = self.position, self.require(r"\w+", "a type")[0]
        try:
            return ty.TensorType(shape, name)
        except TVMError:
            raise self.error(f"there is no type {name[:40]!r}", start) from None

    def _size(self) -> object:
        if self.take("?"):
            return ty.Any()
        start, size = self.position, self.value()
        if not (isinstance(size, Size) or (type(size) is int and 0 <= size < 2**63)):
            raise self.error("a size must be a whole number that is not negative, or ?", start)
        return size
