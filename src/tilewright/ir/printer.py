"""The IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Address, Binary, Call, Cast, Const, Expr, Load, Select, Var
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Function, If, Let, Loop, Store, While

# Each operator's symbol, and how tightly it binds.
_INFIX = {
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shl": ("<<", 5),
    "shr": (">>", 5),
    "add": ("+", 6),
    "sub": ("-", 6),
    "mul": ("*", 7),
    "floordiv": ("//", 7),
    "floormod": ("%", 7),
    "eq": ("==", 1),
    "ne": ("!=", 1),
    "lt": ("<", 1),
    "le": ("<=", 1),
}
_LONG_TEXT = 1000


class Printer:
    """Gives things that share a name a number each. A node of another layer prints by its `format` method."""

    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._uses: Counter[str] = Counter()
        self._long: dict[Expr, str] = {}

    def name(self, named: Var | Buffer) -> str:
        if named not in self._names:
            count = self._uses[named.name]
            self._uses[named.name] += 1
            self._names[named] = f"{named.name}_{count}" if count else named.name
        return self._names[named]

    def expr(self, node: Expr | int, context: int = 0) -> str:
        """A very long text is named where it first stands: shared operands could make the whole exponential."""
        if isinstance(node, int):
            return str(node)
        if node in self._long:
            return self._long[node]
        text = self._spelled(node, context)
        if len(text) < _LONG_TEXT:
            return text
        self._long[node] = self.name(Var("t"))
        return f"({self._long[node]} := {text})"

    def _spelled(self, node: Expr, context: int) -> str:
        if isinstance(node, Var):
            return self.name(node)
        if (
            isinstance(node, Cast)
            and isinstance(node.value, Var)
            and {node.dtype, node.value.dtype} == {"int32", "int64"}
        ):
            return self.name(node.value)  # sizes and indices change their width all the time
        if isinstance(node, Const):
            return str(node.dtype.numpy.type(node.value) if node.dtype.is_float else node.value)
        if isinstance(node, Load | Address):
            return f"{'&' * isinstance(node, Address)}{self.name(node.buffer)}[{self.expr(node.index)}]"
        if isinstance(node, Binary):
            symbol, strength = ("/", 7) if node.op == "div" and node.dtype.is_float else _INFIX.get(node.op, ("", 0))
            if symbol:
                text = f"{self.expr(node.a, max(strength, 2))} {symbol} {self.expr(node.b, strength + 1)}"
                return f"({text})" if strength < context else text
        if hasattr(node, "format"):
            return node.format(self)
        return f"{self._function_name(node)}({', '.join(map(self.expr, node.operands))})"

    @staticmethod
    def _function_name(node: Expr) -> str:
        if isinstance(node, Binary):
            return f"trunc{node.op}" if node.op in ("div", "mod") else node.op
        if isinstance(node, Call):
            return node.intrinsic.name
        if isinstance(node, Select):
            return "if_then_else" if node.lazy else "select"
        return node.dtype if isinstance(node, Cast) else f"{type(node).__name__.lower()}{node.dtype.lanes}"

    def declaration(self, named: Var | Buffer) -> str:
        shape = f"[{', '.join(map(self.expr, named.shape))}]" if isinstance(named, Buffer) else ""
        return f"{self.name(named)}: {named.dtype}{shape}"

    def block(self, block: Block) -> Iterator[str]:
        for stmt in block:
            match stmt:
                case Store(buffer, index, value):
                    yield f"{self.name(buffer)}[{self.expr(index)}] = {self.expr(value)}"
                case Let(var, value):
                    yield f"{self.name(var)} = {self.expr(value)}"
                case Allocate(buffer):
                    yield f"{self.declaration(buffer)} = allocate({buffer.scope.value})"
                case Alias(buffer, address):
                    yield f"{self.declaration(buffer)} = alias({self.expr(address)})"
                case Evaluate(value):
                    yield self.expr(value)
                case For(var, extent, body, kind, thread):
                    over = "range" if kind is Loop.SERIAL else thread or kind.value
                    yield from self.suite(f"for {self.name(var)} in {over}({self.expr(extent)})", body)
                case While(condition, body):
                    yield from self.suite(f"while {self.expr(condition)}", body)
                case If(condition, body, otherwise):
                    yield from self.suite(f"if {self.expr(condition)}", body)
                    if otherwise:
                        yield from self.suite("else", otherwise)

    def suite(self, header: str, body: Block) -> Iterator[str]:
        yield f"{header}:"
        for line in list(self.block(body)) or ["pass"]:
            yield f"    {line}"


def format_expr(expr: Expr) -> str:
    return Printer().expr(expr)


def format_function(function: Function) -> str:
    printer = Printer()
    params = ", ".join(map(printer.declaration, function.params))
    return "\n".join(printer.suite(f"def {function.name}({params})", function.body))
