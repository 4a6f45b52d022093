"""One piece of a graph of torch.compile, as a function of PyTorch's tensors.

PyTorch passes the weights at every call, and uses one graph for all modules of the same form. They are live: inputs
like any other, so that no change to them is missed. With freezing they are constants, in a model for each set of them.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor import config as inductor_config

from tilewright import ops
from tilewright.compiler.flow import compile_model
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import element_type, tensor_constant
from tilewright.frontends.pytorch.complex_pairs import from_pairs, part_type
from tilewright.frontends.pytorch.importer import Importer, needed
from tilewright.frontends.pytorch.sizes import Sizes, hint_of, text_of
from tilewright.graph import Graph, Symbol, Value, graph_input
from tilewright.graph.passes.precision import factors_fit
from tilewright.options import Options, parse_precision
from tilewright.runtime.array import Array
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.device import Memory, get_device
from tilewright.runtime.executor import Executor
from tilewright.target import parse_target
from tilewright.target.placement import Placement

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default


@dataclass(frozen=True)
class BackendOptions:
    target: str | None = None
    threads: int | None = None
    precision: str = "float32"
    freezing: bool = False
    fallback: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> BackendOptions:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known:
            raise Error(f"unknown option {name!r}; the options are {', '.join(known)}")
        for name in ("freezing", "fallback"):
            if not isinstance(given.get(name, False), bool):
                raise Error(f"the option {name!r} must be True or False, not {given[name]!r}")
        # As in Inductor, its setting counts only while gradients are off.
        inductor_freezes = bool(inductor_config.freezing) and not torch.is_grad_enabled()
        return cls(**{"freezing": inductor_freezes, **given})


class Uncompilable(Error):
    """Compiling a piece has failed, although its options are valid."""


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


def _permuted(x: Value, order: Sequence[int]) -> Value:
    """The two parts of a complex number stay innermost."""
    return ops.transpose(x, axes=(*order, *range(len(order), x.ndim)))


@dataclass
class _Input:
    """The argument at `position`, with its axes in this `order`, as the model's input of that name."""

    name: str
    position: int
    order: tuple[int, ...] | None = None

    def read(self, argument: torch.Tensor | int) -> torch.Tensor | Array:
        if isinstance(argument, int):
            return torch.empty(argument, 0)  # a number travels as the length of an empty tensor
        tensor = argument.resolve_neg()  # DLPack knows nothing of a sign that PyTorch has only noted
        tensor = (tensor.permute(self.order) if self.order else tensor).contiguous()
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@dataclass
class _Weight(_Input):
    """Is read by its address, since DLPack is slow for hundreds of tensors. Dynamo's guards fix all else about it."""

    latest: Array = dataclasses.field(kw_only=True)

    @staticmethod
    def of(plain: _Input, tensor: torch.Tensor) -> _Input:
        """`plain` itself if the tensor can't be read where it is."""
        ordered = tensor.permute(plain.order) if plain.order else tensor
        if not ordered.is_contiguous() or tensor.is_neg():
            return plain
        memory = Memory(get_device(_target_for([tensor.device])), None, tensor.data_ptr(), tensor.nbytes)
        array = Array(memory, tuple(ordered.shape), element_type(tensor.dtype))
        return _Weight(plain.name, plain.position, plain.order, latest=array)

    def read(self, argument: Any) -> Array:
        array, address = self.latest, argument.data_ptr()
        if address != array.memory.address:
            memory = Memory(array.device, None, address, array.memory.nbytes)
            array = self.latest = Array(memory, array.shape, array.dtype)
        return array


@dataclass(frozen=True)
class _Compiled:
    executor: Executor
    inputs: Sequence[_Input]
    owners: Sequence[weakref.ref[torch.Tensor]]
    """The frozen weights."""
    checks_range: bool
    """Whether a last output tells if the live weights fit the narrow type that was asked for."""


class Piece:
    """`weights` are the positions of the parameters and buffers that the graph doesn't change."""

    def __init__(
        self,
        placeholders: Sequence[fx.Node],
        results: Sequence[fx.Node],
        weights: Collection[int],
        options: BackendOptions,
    ) -> None:
        self._placeholders, self._results, self._options = placeholders, results, options
        used, examples = set(needed(results)), [node.meta["val"] for node in placeholders]
        self._tensors = [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and placeholders[n] in used]
        self._numbers = [n for n, x in enumerate(examples) if isinstance(x, torch.SymInt)]
        self._weights = [
            n
            for n in self._tensors
            if n in weights
            and not examples[n].is_complex()
            and all(isinstance(size, int) for size in examples[n].shape)
        ]
        self._examples = [y.meta.get("val") for y in results]
        self._orders = list(map(_memory_order, self._examples))
        devices = {x.device for node in used if isinstance(x := node.meta.get("val"), torch.Tensor)}
        self._target = options.target or _target_for(devices)
        self._on_device = self._target == "cpu" or any(device.type != "cpu" for device in devices)
        self._frozen: list[int] | None = None
        self._may_narrow = True
        self._models: dict[Hashable, _Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        model = self._model_for(arguments)
        inputs = {each.name: each.read(arguments[each.position]) for each in model.inputs}
        # From PyTorch's generator, so that torch.manual_seed repeats the model's random numbers.
        entropy = int(torch.randint(2**63 - 1, (), device="cpu")) if model.executor.draws else None
        outputs = model.executor.run(inputs, on_device=self._on_device, entropy=entropy)
        if model.checks_range and not torch.from_dlpack(outputs.pop()).item():
            with self._lock:
                self._may_narrow = False
                self._models.clear()
            return self(arguments)
        return list(map(_delivered, outputs, self._examples, self._orders))

    def _model_for(self, arguments: Sequence[Any]) -> _Compiled:
        with self._lock:
            if self._frozen is None:
                self._frozen = [n for n in self._weights if self._freezes(self._placeholders[n], arguments[n])]
            key = (*(id(arguments[n]) for n in self._frozen), *(min(arguments[n], 0) for n in self._numbers))
            if key not in self._models:
                self._models[key] = self._compile(arguments, self._frozen, key)
            return self._models[key]

    def _freezes(self, node: fx.Node, weight: torch.Tensor) -> bool:
        """Any other buffer may be the model's state, which it changes between graphs or assigns anew."""
        is_statistic = all(user.target is _BATCH_NORM and user.args[0] is not node for user in node.users)
        return self._options.freezing and (isinstance(weight, torch.nn.Parameter) or is_statistic)

    def _compile(self, arguments: Sequence[Any], frozen: Collection[int], key: Hashable) -> _Compiled:
        target, narrow = parse_precision(self._options.precision, parse_target(self._target))
        threads = (
            thread_count(self._options.threads)
            if self._options.threads
            else min(torch.get_num_threads(), thread_count(None))
        )
        options = Options(Placement.on(target), threads, narrow=narrow if self._may_narrow else None)
        try:
            graph, inputs = self._import(arguments, frozen)
            live = [x for x, given in zip(graph.inputs, inputs, strict=True) if given.position in self._weights]
            fit = factors_fit(graph, live, options.narrow) if options.narrow else None
            if fit is not None:
                outputs = [*zip(graph.output_names, graph.outputs, strict=True), ("weights fit", fit)]
                graph = Graph(graph.inputs, outputs, graph.requires)
            plan = compile_model(graph, options)
        except Exception as error:
            raise Uncompilable(str(error) if isinstance(error, Error) else repr(error)) from error
        executor = Executor(plan, threads)
        # The model goes with its weights, before another tensor can take the identity of one.
        forget = functools.partial(self._models.pop, key)
        owners = [weakref.ref(arguments[n], forget) for n in frozen]
        return _Compiled(executor, self._with_dense_weights(inputs, arguments), owners, checks_range=fit is not None)

    def _with_dense_weights(self, inputs: Sequence[_Input], arguments: Sequence[Any]) -> list[_Input]:
        """One tensor on a GPU must still come through DLPack, which puts our work in order with its stream's."""
        dense = set(self._weights)
        on_gpu = [n for n in self._tensors if not arguments[n].is_cpu and n not in (self._frozen or ())]
        if dense.issuperset(on_gpu):
            dense.difference_update(on_gpu[:1])
        return [_Weight.of(x, arguments[x.position]) if x.position in dense else x for x in inputs]

    def _import(self, arguments: Sequence[Any], frozen: Collection[int]) -> tuple[Graph, list[_Input]]:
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
            if n in frozen:
                # A view with no history, so that the graph doesn't keep the parameter itself alive.
                values[node] = tensor_constant(tensor.detach().resolve_neg(), node.name)
                continue
            shape, order = list(map(size_of, node.meta["val"].shape, tensor.shape)), _memory_order(node.meta["val"])
            shape = [shape[axis] for axis in order] if order else shape
            inputs.append(
                graph_input(node.name, part_type(tensor.dtype), [*shape, 2] if tensor.is_complex() else shape)
            )
            values[node] = _permuted(inputs[-1], _inverse(order)) if order else inputs[-1]
            given.append(_Input(node.name, n, order))
        for n in self._numbers:
            node = self._placeholders[n]
            if arguments[n] < 0:
                sizes.bind(text_of(node.meta["val"]), arguments[n])
            elif sizes.unbound(text_of(node.meta["val"])):
                inputs.append(graph_input(node.name, "float32", (size_of(node.meta["val"], arguments[n]), 0)))
                given.append(_Input(node.name, n))
        values = {node: _with_formulas(x, node.meta["val"], sizes) for node, x in values.items()}
        values |= {node: from_pairs(x) for node, x in values.items() if node.meta["val"].is_complex()}
        results = Importer(sizes).convert(self._results, values)
        outputs: list[Value] = [
            _permuted(y, order) if order else y for y, order in zip(results, self._orders, strict=True)
        ]
        return Graph(
            inputs, [(y.name, value) for y, value in zip(self._results, outputs, strict=True)], sizes.requires
        ), given


def _with_formulas(x: Value, example: torch.Tensor, sizes: Sizes) -> Value:
    """An input's size is one symbol. Where PyTorch knows it as a formula of others, so must the converters."""
    for axis, text in enumerate(map(text_of, example.shape)):
        if isinstance(text, str) and not text.isidentifier():
            sizes.bind(text, x.shape[axis])
            if not sizes.unbound(text):
                x = ops.strided_view(x, axis=axis, start=0, size=sizes(text))
    return x


def _target_for(devices: Collection[torch.device]) -> str:
    """A graph for a GPU may have some scalars on the CPU."""
    return "cpu" if all(device.type == "cpu" for device in devices) else "rocm" if torch.version.hip else "cuda"


def _delivered(output: Any, example: Any, order: Sequence[int] | None) -> Any:
    """What PyTorch expects, in the same memory."""
    if not isinstance(example, torch.Tensor):
        number = torch.from_dlpack(output).item()
        return bool(number) if isinstance(example, torch.SymBool) else number
    tensor = torch.from_dlpack(output).to(example.device)
    tensor = torch.view_as_complex(tensor).detach() if example.is_complex() else tensor
    return tensor.permute(_inverse(order)).detach() if order else tensor
