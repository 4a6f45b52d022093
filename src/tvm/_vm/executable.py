"""A compiled function as modules that can be saved: the Plan's machine code in one, and the rest in the other."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime import records
from tilewright.runtime.memory import aligned_copy, allocate
from tilewright.runtime.plan import Host, Kernel, Plan
from tilewright.runtime.validate import validate
from tvm._vm.machine import Machine
from tvm._vm.program import Signature
from tvm.error import InvalidValue, TVMError
from tvm.runtime.module import Module, SourceModule

ENVELOPE = records.Envelope(b"\x89TWV\r\n\x1a\n", 1, "VM executable")


class KernelLibrary(Module):
    type_key = "llvm"

    def __init__(self, host: Host, kernels: tuple[Kernel, ...], source: Callable[[str], str] | None = None) -> None:
        super().__init__()
        self.host, self.kernels, self.triple, self._source = host, kernels, host.triple, source
        for kind in dict.fromkeys(each.device for each in kernels if each.device != "cpu"):
            text = "\n".join(dict.fromkeys(each.source.decode() for each in kernels if each.device == kind))
            self.imported_modules.append(SourceModule("hip" if kind == "rocm" else kind, text))

    def get_source(self, fmt: str = "") -> str:
        if self._source is None:
            raise TVMError("this library was loaded as machine code, and has no source; compile it again")
        return self._source(fmt)

    def digest(self) -> str:
        """Of the code alone, so that it stays the same when a kernel's record gains a field."""
        parts = (part for kernel in self.kernels for part in (kernel.name.encode(), kernel.code, kernel.source))
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

    def state(self) -> object:
        return [self.host, self.kernels]

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        host, kernels = state
        if not isinstance(host, Host) or not all(isinstance(each, Kernel) for each in kernels):
            raise ValueError("malformed record")
        for record in (host, *kernels):
            validate(record)
        return cls(host, kernels)


class _Late(NamedTuple):
    """A constant that is kept elsewhere."""

    name: str
    offset: int
    nbytes: int
    checksum: int


class ExecutableModule(Module):
    """While some constants are late, the Plan's `constants` are only the bytes between those."""

    type_key = "VMExecutable"

    def __init__(self, plan: Plan, signature: Signature, lib: KernelLibrary, late: Iterable[_Late] = ()) -> None:
        super().__init__()
        self.plan, self.signature, self.lib, self._late = plan, signature, lib, tuple(late)
        self.triple, self.imported_modules = lib.triple, [lib]

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        return self._machine if name == "vm_load_executable" else super()._find(name, query_imports)

    def _machine(self) -> Machine:
        if self._late:
            raise TVMError("this executable's late-bound constants were taken out; call load_late_bound_consts first")
        return Machine(self.plan, self.signature)

    def large_constants(self, byte_limit: int) -> dict[str, np.ndarray]:
        """The bytes of each, as the kernels read them."""
        return {x.name: self.plan.constants[x.offset : x.offset + x.nbytes] for x in self._large(byte_limit)}

    def _large(self, byte_limit: int) -> list[_Late]:
        if self._late:
            raise TVMError("this executable's late-bound constants have been taken out already")
        found: list[_Late] = []
        end = 0
        for offset, nbytes in sorted({(x.offset, x.nbytes) for x in self.plan.storages if x.kind == "constant"}):
            if isinstance(nbytes, int) and nbytes >= max(byte_limit, 1) and offset >= end:
                end = offset + nbytes
                found.append(
                    _Late(f"const_{len(found)}", offset, nbytes, zlib.crc32(self.plan.constants[offset:end].data))
                )
        return found

    def drop_constants(self, byte_limit: int) -> None:
        late = self._large(byte_limit)
        between = np.split(self.plan.constants, [at for x in late for at in (x.offset, x.offset + x.nbytes)])[::2]
        self.plan, self._late = replace(self.plan, constants=aligned_copy(np.concatenate(between))), tuple(late)

    def restore_constants(self, arrays: Mapping[str, object]) -> None:
        kept, pieces, end = self.plan.constants, [], 0
        for name, offset, nbytes, checksum in self._late:
            data = np.ascontiguousarray(arrays.get(name))
            if (data.dtype, data.shape) != (np.uint8, (nbytes,)) or zlib.crc32(data.data) != checksum:
                raise InvalidValue(f"these are not this executable's late-bound constants: {name!r} is not among them")
            pieces += [kept[: offset - end], data]
            kept, end = kept[offset - end :], offset + nbytes
        constants = np.concatenate([*pieces, kept], out=allocate(end + len(kept)))
        self.plan, self._late = replace(self.plan, constants=constants), ()

    def bytecode(self) -> bytes:
        fields = records.fields_of(self.plan) | {"constants": self.plan.constants.tobytes()}
        del fields["host"], fields["kernels"]
        signature = self.signature.names, self.signature.params, self.signature.result
        return ENVELOPE.seal({"plan": fields, "signature": signature, "late": self._late, "lib": self.lib.digest()})

    @classmethod
    def from_bytecode(cls, bytecode: bytes | bytearray, lib: Module) -> ExecutableModule:
        def restore(record: Mapping[str, Any]) -> ExecutableModule:
            if not isinstance(lib, KernelLibrary) or lib.digest() != record["lib"]:
                raise TVMError("the library is not the one that was saved with this bytecode")
            fields, signature = dict(record["plan"]), Signature(*record["signature"])
            late, kept = [_Late(*each) for each in record["late"]], fields.pop("constants")
            if not isinstance(kept, bytes) or not all(tuple(map(type, x)) == (str, int, int, int) for x in late):
                raise TypeError("malformed record")
            plan = Plan(**fields, host=lib.host, kernels=lib.kernels, constants=aligned_copy(kept))
            whole = len(kept) + sum(each.nbytes for each in late)
            validate(replace(plan, constants=np.broadcast_to(np.uint8(0), whole)))
            signature.require_fit(plan)
            return cls(plan, signature, lib, late)

        return ENVELOPE.open(bytecode, restore)

    def state(self) -> object:
        return self.bytecode()

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        lib, *_ = imported
        return cls.from_bytecode(state, lib)
