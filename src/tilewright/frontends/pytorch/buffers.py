"""Buffers that a module changes. Tracing finds them, and is then done again with them as inputs and outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram

from tilewright.errors import Error
from tilewright.frontends.pytorch.call import tensor_constant
from tilewright.frontends.pytorch.sizes import text_of
from tilewright.graph import Graph, Symbol, Value
from tilewright.graph.nodes import typical
from tilewright.graph.state import OwnState

_TYPICAL_LENGTH = 128


@dataclass(frozen=True)
class Change:
    is_assigned: bool = False
    """Whether the module puts another tensor in the buffer's place, rather than changing it in place."""
    resized_axes: frozenset[int] = frozenset()
    follows: str = ""
    """Another buffer whose memory it then shares, if a later call may change that in place."""


class ChangesBuffers(Error):
    def __init__(self, changes: Mapping[str, Change]) -> None:
        super().__init__(f"the model changes its {min(changes).rpartition('.')[2]!r} as it runs")
        self.changes = changes
        """By each buffer's path in the module that was traced."""


@dataclass(frozen=True)
class Traceable:
    """A module that takes one list of tensors, and gives a dictionary or a list."""

    module: torch.nn.Module
    inputs: Sequence[Value]
    like: Sequence[torch.Tensor]
    """For each input, a tensor of its type on its device."""
    rename: Callable[[str], str]
    """From a path in the module to the user's name."""
    state: Mapping[str, OwnState] = field(default_factory=dict)
    """By the buffers' paths. They are the last of the inputs, and of the outputs."""

    @property
    def examples(self) -> list[torch.Tensor]:
        """Only shapes are traced. PyTorch would take a size of 1 to be fixed."""
        shapes = [[size if isinstance(size, int) else max(typical(size), 2) for size in x.shape] for x in self.inputs]
        return [torch.empty(shape, dtype=x.dtype, device=x.device) for shape, x in zip(shapes, self.like, strict=True)]


def with_buffers_as_state(source: Traceable, convert: Callable[[Traceable], Graph]) -> Graph:
    changes: dict[str, Change] = {}
    while True:
        try:
            return convert(_with_state(source, changes) if changes else source)
        except ChangesBuffers as error:
            found = {path.removeprefix("stateless."): change for path, change in error.changes.items()}
            if changes.keys() >= found.keys():
                raise
            changes = found | changes


def _with_state(source: Traceable, changes: Mapping[str, Change]) -> Traceable:
    state, buffers = {}, {path: source.module.get_buffer(path) for path in sorted(changes)}
    for path, buffer in buffers.items():
        name = source.rename(path)
        if any(x.name == name for x in source.inputs):
            raise Error(f"the model changes its buffer {name!r}, and has an input of the same name; rename one")
        shape = [
            Symbol(f"{name}[{axis}]", _TYPICAL_LENGTH) if axis in changes[path].resized_axes else size
            for axis, size in enumerate(buffer.shape)
        ]
        state[f"stateless.{path}"] = OwnState(name, tuple(shape), tensor_constant(buffer, name))
    return Traceable(
        _WithState(source.module, {path: changes[path] for path in buffers}, [x.output_name for x in state.values()]),
        [*source.inputs, *state.values()],
        [*source.like, *buffers.values()],
        lambda path: source.rename(path.partition(".")[2]),
        state,
    )


class _WithState(torch.nn.Module):
    def __init__(self, stateless: torch.nn.Module, changes: Mapping[str, Change], names: Sequence[str]) -> None:
        super().__init__()
        self.stateless, self._changes, self._names = stateless, changes, names

    def forward(self, tensors: list[torch.Tensor]) -> dict[str, object] | list[object]:
        count, replaced = len(tensors) - len(self._changes), {}
        for (path, change), x in zip(self._changes.items(), tensors[count:], strict=True):
            if change.is_assigned:
                replaced[path] = self._exchange(path, x.clone())
            else:
                self.stateless.get_buffer(path).copy_(x)
        result = self.stateless(tensors[:count])
        following = [self.stateless.get_buffer(path).clone() for path in self._changes]
        for path, buffer in replaced.items():
            self._exchange(path, buffer)
        if isinstance(result, dict):
            return result | dict(zip(self._names, following, strict=True))
        return [*result, *following]

    def _exchange(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        owner, _, name = path.rpartition(".")
        old = self.stateless.get_buffer(path)
        self.stateless.get_submodule(owner)._buffers[name] = tensor
        return old


def _buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A tensor that is registered twice counts twice, unless it is its module that is."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, owner in module.named_modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None
    }


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


@contextlib.contextmanager
def noting_assignments(module: torch.nn.Module) -> Iterator[dict[str, Change]]:
    """Gives the buffers that get another tensor while the module is exported, which leaves nothing in the program."""
    before: dict[str, tuple[torch.Tensor, torch.UntypedStorage]] = {}
    versions: dict[str, int] = {}
    changes: dict[str, Change] = {}

    def enter(*_: object) -> None:
        dense = {path: x for path, x in _buffers(module).items() if x.layout == torch.strided}
        before.update((path, (x, x.untyped_storage())) for path, x in dense.items())
        versions.update((path, x._version) for path, x in dense.items() if not x.is_inference())

    def leave(*_: object) -> None:
        after = _buffers(module)
        written = {path for path, version in versions.items() if before[path][0]._version != version}
        passes_on_written = any(after.get(path) is not before[path][0] for path in written)
        for path, (old, storage) in before.items():
            name, new = path.rpartition(".")[2], after.get(path)
            if old.untyped_storage() is not storage:
                raise Error(f"the model assigns to `{name}.data`, which can't be traced; use `{name}.copy_(...)`")
            if new is not None and new is not old:
                sizes = zip(old.shape, map(text_of, new.shape), strict=False)
                resized = frozenset(axis for axis, (a, b) in enumerate(sizes) if a != b)
                sharing = [other for other, x in after.items() if other != path and _share_memory(x, new)]
                follows = next((other for other in sharing if other in written or passes_on_written), "")
                changes[path] = Change(True, resized, follows)

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave):
        yield changes


def refuse_assignments(program: ExportedProgram, changes: Mapping[str, Change]) -> None:
    """A buffer that is never read only keeps a result for the caller to look at, and is no state."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    stored = {**program.constants, **program.state_dict}
    read = {id(stored[spec.target]) for node, spec in pairs if node.users and spec.target in stored}
    found = {path: change for path, change in changes.items() if id(stored.get(path)) in read}
    for path, change in found.items():
        if change.follows:
            name, other = (each.rpartition(".")[2] for each in (path, change.follows))
            raise Error(
                f"the model makes its buffers {name!r} and {other!r} share memory, and changes buffers in place; "
                f"each state has its own memory, so assign a clone to {name!r}"
            )
    if found:
        raise ChangesBuffers(found)
