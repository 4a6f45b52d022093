"""One graph of torch.compile, as a function of PyTorch's tensors.

PyTorch passes the weights at every call, and uses one graph for all modules of the same form. So there is a compiled
model for each set of weights, which holds them packed, and is replaced once they have changed.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tilewright import ops
from tilewright.compiler.flow import compile_model
from tilewright.compiler.placement import parse_placement
from tilewright.compiler.precision import parse_precision
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import element_type, tensor_constant
from tilewright.frontends.pytorch.importer import Importer, needed
from tilewright.frontends.pytorch.sizes import Sizes, hint_of, text_of
from tilewright.graph import Graph, Symbol, Value, graph_input
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.flow_executor import make_executor
from tilewright.target import parse_target

_SAMPLE_BYTES = 64
_PATIENCE = 3
"""A weight that changes at this many calls in a row is no longer packed."""


@dataclass(frozen=True)
class Options:
    target: str | None = None
    threads: int | None = None
    precision: str = "float32"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known:
            raise Error(f"unknown option {name!r}; the options are {', '.join(known)}")
        return cls(**given)


def _memory_order(example: Any) -> tuple[int, ...] | None:
    """The axes from the outermost in, if that isn't their own order."""
    if not isinstance(example, torch.Tensor):
        return None
    strides, sizes = list(map(hint_of, example.stride())), list(map(hint_of, example.shape))
    if None in strides or None in sizes or 0 in strides:
        return None
    order = sorted(range(example.ndim), key=lambda axis: -strides[axis])
    long = [axis for axis in order if sizes[axis] != 1]
    return None if long == sorted(long) else tuple(order)


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _stamper(weight: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    """Gives a function whose result changes with the weight's values.

    PyTorch counts changes, but not those through `.data`, to running statistics, or to tensors from inference mode.
    On the CPU, a sample from the middle shows nearly all of those.
    """
    counted, width = not weight.is_inference(), weight.element_size()
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    length = min((last + 1) * width, _SAMPLE_BYTES) if weight.is_cpu and weight.numel() else 0
    offset, read = ((last + 1) * width - length) // 2, ctypes.string_at

    def stamp(tensor: torch.Tensor) -> Any:
        address = tensor.data_ptr()
        return address, counted and tensor._version, address and length and read(address + offset, length)

    return stamp


@dataclass
class _Packed:
    """A model for one set of weights."""

    executor: Any
    given: Sequence[tuple[str, int, tuple[int, ...] | None]]
    """For each of its inputs: the name, the argument's position, and its order in memory."""
    stampers: Mapping[int, Callable[[torch.Tensor], Any]]
    stamps: Sequence[Any]
    owners: Sequence[Any]
    calls: int = 0
    wasted: int = 0
    """How many models before it served a single call each."""


class Piece:
    """`weights` are the positions of the arguments that are expected to stay the same."""

    def __init__(
        self, placeholders: Sequence[fx.Node], results: Sequence[fx.Node], weights: Collection[int], options: Options
    ) -> None:
        self._placeholders, self._results, self._options = placeholders, results, options
        used, examples = set(needed(results)), [node.meta["val"] for node in placeholders]
        self._tensors = [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and placeholders[n] in used]
        self._numbers = [n for n, x in enumerate(examples) if isinstance(x, torch.SymInt)]
        self._weights = [
            n for n in self._tensors if n in weights and all(isinstance(size, int) for size in examples[n].shape)
        ]
        self._examples = [y.meta["val"] for y in results]
        self._orders = list(map(_memory_order, self._examples))
        devices = {x.device for node in used if isinstance(x := node.meta.get("val"), torch.Tensor)}
        self._target = options.target or _target_for(devices)
        self._on_device = self._target == "cpu" or any(device.type != "cpu" for device in devices)
        self._packed: dict[Any, _Packed] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        packed = self._packed_for(arguments)
        inputs = {}
        for name, position, order in packed.given:
            x = arguments[position]
            # A number travels as the length of an empty tensor.
            inputs[name] = torch.empty(x, 0) if isinstance(x, int) else (x.permute(order) if order else x).contiguous()
        outputs = packed.executor.run(inputs, on_device=self._on_device)
        return list(map(_delivered, outputs, self._examples, self._orders))

    def _packed_for(self, arguments: Sequence[Any]) -> _Packed:
        with self._lock:
            key = (*(id(arguments[n]) for n in self._weights), *(min(arguments[n], 0) for n in self._numbers))
            packed = self._packed.get(key)
            stamps = packed and [stamp(arguments[n]) for n, stamp in packed.stampers.items()]
            if packed is None or stamps != packed.stamps:
                packed = self._packed[key] = self._pack(arguments, key, packed, stamps or ())
            packed.calls += 1
            return packed

    def _pack(self, arguments: Sequence[Any], key: Any, old: _Packed | None, stamps: Sequence[Any]) -> _Packed:
        weights = list(old.stampers) if old else self._weights
        wasted = old.wasted + 1 if old and old.calls == 1 else 0
        if old and wasted >= _PATIENCE:
            weights, wasted = [n for n, a, b in zip(weights, old.stamps, stamps, strict=True) if a == b], 0
        stampers = {n: _stamper(arguments[n]) for n in weights}
        stamps = [stamp(arguments[n]) for n, stamp in stampers.items()]
        graph, given = self._import(arguments, weights)
        target, narrow = parse_precision(self._options.precision, parse_target(self._target))
        threads = (
            thread_count(self._options.threads)
            if self._options.threads
            else min(torch.get_num_threads(), thread_count(None))
        )
        executor = make_executor(
            compile_model(graph, parse_placement(graph, target, {}), threads, narrow=narrow), threads
        )
        # The model goes with its weights, before another tensor can take the identity of one.
        forget = functools.partial(self._packed.pop, key)
        owners = [weakref.ref(arguments[n], forget) for n in self._weights]
        return _Packed(executor, given, stampers, stamps, owners, wasted=wasted)

    def _import(self, arguments: Sequence[Any], weights: Collection[int]) -> tuple[Graph, list[Any]]:
        sizes, inputs, given = Sizes(), [], []
        symbols: dict[str, Symbol] = {}
        values: dict[fx.Node, Any] = {}

        def size_of(number: Any, actual: int) -> Any:
            text = text_of(number)
            if isinstance(text, str) and text not in symbols:
                symbols[text] = Symbol(text, max(actual, 1))
                if text.isidentifier():
                    sizes.bind(text, symbols[text])
            return text if isinstance(text, int) else symbols[text]

        for n in self._tensors:
            node, tensor = self._placeholders[n], arguments[n]
            if n in weights:
                # A view with no history, so that the graph doesn't keep the parameter itself alive.
                values[node] = tensor_constant(tensor.detach(), node.name)
                continue
            shape, order = list(map(size_of, node.meta["val"].shape, tensor.shape)), _memory_order(node.meta["val"])
            inputs.append(
                graph_input(node.name, element_type(tensor.dtype), [shape[a] for a in order] if order else shape)
            )
            values[node] = ops.transpose(inputs[-1], axes=_inverse(order)) if order else inputs[-1]
            given.append((node.name, n, order))
        for n in self._numbers:
            node = self._placeholders[n]
            if arguments[n] < 0:
                sizes.bind(text_of(node.meta["val"]), arguments[n])
            elif sizes.unbound(text_of(node.meta["val"])):
                inputs.append(graph_input(node.name, "float32", (size_of(node.meta["val"], arguments[n]), 0)))
                given.append((node.name, n, None))
        results = Importer(sizes).convert(self._results, values)
        outputs: list[Value] = [
            ops.transpose(y, axes=order) if order else y for y, order in zip(results, self._orders, strict=True)
        ]
        return Graph(
            inputs, [(y.name, value) for y, value in zip(self._results, outputs, strict=True)], sizes.requires
        ), given


def _target_for(devices: Collection[torch.device]) -> str:
    """A graph for a GPU may have some scalars on the CPU."""
    others = sorted(str(device) for device in devices if device.type != "cpu")
    if others not in ([], ["cuda:0"]):
        raise Error(
            f"the model has tensors on {' and '.join(others)}, but only the CPU and the first GPU are supported"
        )
    return "cpu" if not others else "rocm" if torch.version.hip else "cuda"


def _delivered(output: Any, example: Any, order: Sequence[int] | None) -> Any:
    """What PyTorch expects, in the same memory."""
    if not isinstance(example, torch.Tensor):
        number = torch.from_dlpack(output).item()
        return bool(number) if isinstance(example, torch.SymBool) else number
    tensor = torch.from_dlpack(output).to(example.device)
    return tensor.permute(_inverse(order)).detach() if order else tensor
