"""Modules and exported programs. A module is exported, and a program is decomposed into what has converters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared, make_inputs
from tilewright.frontends.pytorch.aliases import idle_dropouts_as_views, refuse_changed_einsums
from tilewright.frontends.pytorch.assertions import keeping_flow
from tilewright.frontends.pytorch.buffers import (
    Change,
    ChangesBuffers,
    Traceable,
    noting_assignments,
    refuse_assignments,
    with_buffers_as_state,
)
from tilewright.frontends.pytorch.call import TRAINING, element_type
from tilewright.frontends.pytorch.complex_pairs import any_constant
from tilewright.frontends.pytorch.decomposing import refuse_mistaken
from tilewright.frontends.pytorch.distinct import Decomposed, decompose
from tilewright.frontends.pytorch.importer import Importer
from tilewright.frontends.pytorch.memory import noting_attributes, refuse_memory
from tilewright.frontends.pytorch.questions import any_question, noting_questions
from tilewright.frontends.pytorch.sizes import SYMBOLIC, bound_to, hint_of, sizes_of, text_of
from tilewright.frontends.pytorch.small_sizes import Trace, Tracer, for_all_sizes
from tilewright.frontends.pytorch.vision import allowing_few_boxes
from tilewright.graph import Graph, Symbol, Value
from tilewright.graph.effects import draws
from tilewright.ops.rules import Requirements

_UNLIKELY_SEED = 0x7A3C_91E5_04DB_62F7


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """All that is not a container, each named by the keys that lead to it."""
    if isinstance(tree, Mapping):
        items: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, tuple | list):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    else:
        yield name, tree
        return
    for key, child in items:
        yield from leaves(child, f"{name}_{key}" if name else str(key))


def output_names(tree: Any) -> list[str]:
    has_keys = isinstance(tree, Mapping) or hasattr(tree, "_fields") or dataclasses.is_dataclass(tree)
    return [name for name, _ in leaves(tree, "" if has_keys else "output")]


@dataclass(frozen=True)
class Promise:
    """The inputs for which a program was exported. A size is a number, or a formula of its symbols."""

    names: Sequence[str]
    """Of all its inputs, also those that are not tensors."""
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int | str], Sequence[int]]]
    """The type, the shape, and the example's shape."""
    ranges: Mapping[str, tuple[float, float]]
    guards: Sequence[str]

    def inputs(self, shapes: Mapping[str, Declared] | None) -> list[Value]:
        labels: dict[str, str] = {}
        declared = {
            name: (
                element_type(dtype),
                [
                    size if isinstance(size, int) else labels.setdefault(size, f"{name}[{n}]")
                    for n, size in enumerate(shape)
                ],
            )
            for name, (dtype, shape, _) in self.tensors.items()
        }
        inputs = make_inputs(declared, shapes)
        _expect(inputs, [example for _, _, example in self.tensors.values()])
        return inputs

    def requirements(self, inputs: Sequence[Value]) -> Requirements:
        sizes = bound_to([shape for _, shape, _ in self.tensors.values()], inputs)
        for text, (least, most) in self.ranges.items():
            # PyTorch traces with sizes from 2 on, and takes the result to hold for 0 and 1 too.
            for condition in [f"{text} >= {least}"] * (least > 2) + [f"{text} <= {most}"] * (most < math.inf):
                sizes.require(condition)
        for guard in self.guards:
            sizes.require(re.sub(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]", self._size_in_guard, guard))
        return sizes.requires

    def _size_in_guard(self, match: re.Match[str]) -> str:
        """A guard spells a size as in L['batch']['image'].size()[0]."""
        keys = [(key or field).strip("'\"") for key, field in re.findall(r"\[([^\]]+)\]|\.(\w+)", match[1])]
        flat = [self.names[int(keys[1])]] if keys[0] == "flat_args" else []
        for name in (*flat, "_".join(keys), "_".join(keys[1:])):
            if name in self.tensors:
                return f"({self.tensors[name][1][int(match[2])]})"
        raise Error(f"the program has a condition on {match[0]}, which is not the size of any of its inputs")


def _expect(inputs: Sequence[Value], examples: Sequence[Sequence[int]]) -> None:
    """Tiles are chosen for the examples' sizes."""
    for x, example in zip(inputs, examples, strict=True):
        for size, typical in zip(x.shape, example, strict=True):
            if isinstance(size, Symbol):
                size.typical = max(typical, 1)


@contextlib.contextmanager
def _tracing(what: str) -> Iterator[None]:
    """Tracing runs the user's code, which may raise anything."""
    try:
        with (
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.no_grad(),
            keeping_flow(),
            allowing_few_boxes(),
        ):
            warnings.filterwarnings("ignore", category=FutureWarning, message=".*LeafSpec")  # PyTorch's, of itself
            yield
    except Error:
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise Error(f"PyTorch can't {what}: {type(error).__name__}: {reason}") from error


def _user_inputs(program: ExportedProgram | Decomposed) -> list[Any]:
    """PyTorch's stand-in for each."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _tensor_inputs(program: ExportedProgram | Decomposed) -> list[torch.Tensor]:
    return [x for x in _user_inputs(program) if isinstance(x, torch.Tensor)]


def import_program(program: ExportedProgram, shapes: Mapping[str, Declared] | None) -> Graph:
    signature: Any = program.module_call_graph[0].signature
    arguments, keywords = pytree.tree_unflatten(range(signature.in_spec.num_leaves), signature.in_spec)
    names = input_names(signature.forward_arg_names, arguments, keywords)
    tensors = {}
    for name, x in zip(names, _user_inputs(program), strict=True):
        if isinstance(x, SYMBOLIC):
            raise Error(f"input {name!r} is a number that may vary; export the program with it fixed, or in a tensor")
        if isinstance(x, torch.Tensor):
            example = [hint_of(size) or 1 for size in x.shape]
            tensors[name] = (x.dtype, list(map(text_of, x.shape)), example)
    ranges = {
        str(text_of(size)): (int(max(limits.lower, 0)), int(limits.upper) if limits.upper.is_Integer else math.inf)
        for size, limits in program.range_constraints.items()
        if limits.is_int
    }
    promise = Promise(names, tensors, ranges, getattr(program, "_guards_code", []))
    inputs = promise.inputs(shapes)
    requires = promise.requirements(inputs)

    def flattened() -> torch.nn.Module:
        return _Flattened(program.module(), *pytree.tree_unflatten(_user_inputs(program), signature.in_spec))

    trace = Trace(program, _tensor_inputs(program))
    try:
        graph = build_graph(program, inputs, _outputs_of(program), requires)
    except ChangesBuffers:
        with _tracing("make a module of the program"):
            source = Traceable(flattened(), inputs, trace.examples, _users_name)
        graph = with_buffers_as_state(source, _convert_flattened)
        return Graph(
            graph.inputs, list(zip(graph.output_names, graph.outputs, strict=True)), [*requires, *graph.requires]
        )
    return for_all_sizes(graph, trace, tracer_of(flattened, trace.examples, _build_flattened))


def _outputs_of(program: ExportedProgram) -> list[str]:
    structure: Any = program.call_spec.out_spec
    return output_names(pytree.tree_unflatten(range(structure.num_leaves), structure))


def input_names(parameters: Sequence[str] | None, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
    named = [
        *zip(parameters or [f"input_{n}" for n in range(len(arguments))], arguments, strict=False),
        *keywords.items(),
    ]
    names = [name for parameter, argument in named for name, _ in leaves(argument, parameter)]
    return _distinct(names, "inputs")


def _distinct(names: list[str], what: str) -> list[str]:
    if len(set(names)) < len(names):
        raise Error(f"two of the model's {what} would both be called {max(names, key=names.count)!r}; rename one")
    return names


def build_graph(
    exported: ExportedProgram,
    inputs: Sequence[Value],
    outputs: Sequence[str],
    requires: Iterable[Any] = (),
    rename: Callable[[str], str] = str,
    state: Container[str] = (),
) -> Graph:
    """`inputs` stand for those of the program's that are tensors. `rename` gives the user's names for its parts.

    `state` are the paths of the buffers that it may change, since it also takes and returns them.
    """
    refuse_mistaken(node.target for node in exported.graph.nodes)
    refuse_changed_einsums(exported.graph_module)
    with _tracing("decompose the program"), idle_dropouts_as_views(exported.graph_module):
        program = decompose(exported)
    sizes = sizes_of(_tensor_inputs(program), inputs)

    values: dict[torch.fx.Node, Any] = {}
    remaining, weights = iter(inputs), program.weights
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            values[node] = next(remaining) if isinstance(node.meta.get("val"), torch.Tensor) else None
        elif node.users and isinstance(weight := weights.get(str(spec.target)), torch.Tensor):
            values[node] = any_constant(weight, rename(str(spec.target)))
        elif node.users:
            raise Error(f"the program uses {rename(spec.target or node.name)!r}, which is not a tensor")

    changed = [path for path in program.graph_signature.buffers_to_mutate.values() if path not in state]
    if changed:
        raise ChangesBuffers(dict.fromkeys(changed, Change()))
    for output in program.graph_signature.output_specs:
        if output.kind is OutputKind.USER_INPUT_MUTATION:
            name = next(x.name for node, x in values.items() if node.name == output.target)
            raise Error(f"the model changes its input {name!r} in place; let it work on a clone, and return that")
        if output.kind not in (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION):
            name = rename(output.target or output.arg.name)
            raise Error(f"the model changes its {name!r} as it runs; to make that state, register it as a buffer")
    returned = program.results[len(program.graph_signature.buffers_to_mutate) :]
    named = dict(zip(_distinct(list(outputs), "outputs"), returned, strict=True))
    named = {name: y for name, y in named.items() if isinstance(y, torch.fx.Node | int | float)}
    if not named:
        raise Error("the model returns no tensor")
    for name, y in named.items():
        if isinstance(y, torch.fx.Node) and isinstance(like := y.meta.get("val"), torch.Tensor) and like.is_complex():
            raise Error(f"the model's output {name!r} is complex; return torch.view_as_real of it")
    importer = Importer(sizes, rename)
    importer.check(named.values())
    results = importer.convert(list(named.values()), values)
    return Graph(inputs, list(zip(named, results, strict=True)), [*requires, *sizes.requires])


def trace_module(module: torch.nn.Module, inputs: Sequence[Value], examples: Sequence[torch.Tensor]) -> Trace:
    """Of a module that takes one list of tensors, with the axes open that are so in `inputs`."""
    open_axes = [
        {n: torch.export.Dim.AUTO for n, size in enumerate(x.shape) if isinstance(size, Symbol)} for x in inputs
    ]
    export = functools.partial(torch.export.export, module, (list(examples),), dynamic_shapes=(open_axes,))
    with _tracing("export the model"):
        try:
            with noting_questions() as questions, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(_UNLIKELY_SEED)
                with noting_assignments(module) as assigned, noting_attributes(module) as changed:
                    program = export(strict=False)
                refuse_assignments(program, assigned)
                trace = Trace(program, _tensor_inputs(program), questions, torch.initial_seed() != _UNLIKELY_SEED)
            with torch.random.fork_rng(devices=[]):
                refuse_memory(module, examples, changed)
            return trace
        except GuardOnDataDependentSymNode:
            # If it was an `assert` that asked for a tensor's truth, Dynamo can make that a node.
            with contextlib.suppress(torch._dynamo.exc.TorchDynamoException):
                program = export(strict=True)
                return Trace(program, _tensor_inputs(program), any_question(_tensor_inputs(program)))
            raise


def tracer_of(
    module: Callable[[], torch.nn.Module],
    examples: Sequence[torch.Tensor],
    build: Callable[[Trace, Sequence[Value]], Graph],
) -> Tracer:
    """For tracing a module that takes one list of tensors again, with other shapes than those of `examples`."""

    def trace(inputs: Sequence[Value], shapes: Sequence[Sequence[int]]) -> Trace:
        resized = [
            torch.empty(shape, dtype=x.dtype, device=x.device) for x, shape in zip(examples, shapes, strict=True)
        ]
        return trace_module(module(), inputs, resized)

    return Tracer(trace, build)


def _users_name(path: str) -> str:
    """Of a part of a `_Flattened`."""
    return path.partition(".")[2]


def _build_flattened(
    trace: Trace, inputs: Sequence[Value], rename: Callable[[str], str] = _users_name, state: Container[str] = ()
) -> Graph:
    graph = build_graph(trace.program, inputs, _outputs_of(trace.program), rename=rename, state=state)
    if trace.sets_seed and draws(graph):
        raise Error("the model seeds PyTorch's generator, which a compiled model doesn't use; make its noise an input")
    return graph


def _convert_flattened(source: Traceable) -> Graph:
    examples = source.examples
    trace = trace_module(source.module, source.inputs, examples)
    for x, traced in zip(source.inputs, trace.examples, strict=True):
        for size, found in zip(x.shape, map(text_of, traced.shape), strict=True):
            if isinstance(size, Symbol) and isinstance(found, int):
                raise Error(f"the size {size.name!r} of {x.name!r} can't vary: the model's code fixes it at {found}")
    build = functools.partial(_build_flattened, rename=source.rename, state=source.state)
    return for_all_sizes(build(trace, source.inputs), trace, tracer_of(lambda: source.module, examples, build))


class _Flattened(torch.nn.Module):
    """A module from a list of tensors to a dictionary of them, by the names of the outputs."""

    def __init__(self, inner: torch.nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        super().__init__()
        self.inner = inner
        given, structure = pytree.tree_flatten((tuple(arguments), dict(keywords)))

        def call(tensors: Iterator[torch.Tensor]) -> dict[str, Any]:
            filled = [next(tensors) if isinstance(x, torch.Tensor) else x for x in given]
            arguments, keywords = pytree.tree_unflatten(filled, structure)
            result = inner(*arguments, **keywords)
            names = _distinct(output_names(result), "outputs")
            named = {name: y for name, (_, y) in zip(names, leaves(result), strict=True)}
            for name, y in named.items():
                if not isinstance(y, (torch.Tensor, *SYMBOLIC, int, float, str, type(None))):
                    hint = " (for a model of transformers, pass use_cache=False)" * ("Cache" in type(y).__name__)
                    raise Error(f"the model's output {name!r} is a {type(y).__name__}, not a tensor{hint}")
            return named

        # In a closure, since exporting resets a module's attributes and takes its tensors for weights.
        self._call = call

    def forward(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        return self._call(iter(tensors))


def _parameter_names(
    module: torch.nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[str] | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise Error(
            f"example_inputs don't fit the model's forward({', '.join(signature.parameters)}): {error}"
        ) from None
    names = []
    for name, value in bound.items():
        spread = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{n}" for n in range(len(value))] if spread else [name]
    return names


def import_module(
    module: torch.nn.Module,
    example_inputs: Any,
    shapes: Mapping[str, Declared] | None,
    parameters: Sequence[str] | None = None,
) -> Graph:
    """`parameters` name the positional arguments, if not as `forward` does."""
    module = getattr(module, "_orig_mod", module)  # that of torch.compile
    if example_inputs is None:
        raise Error("a PyTorch module needs example_inputs: a tensor, a tuple of arguments, or a dictionary of them")
    # A graph has its mode traced into it, whatever its flag says. Dropout and batch norms are then refused as nodes.
    if getattr(module, "training", False) and not isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
        raise Error(TRAINING)
    if isinstance(example_inputs, Mapping):
        given = (), dict(example_inputs)
    else:
        given = tuple(example_inputs) if type(example_inputs) in (tuple, list) else (example_inputs,), {}  # type: ignore[assignment]
    arguments, keywords = pytree.tree_map_only(np.ndarray, torch.tensor, given)
    names = input_names(parameters or _parameter_names(module, arguments, keywords), arguments, keywords)
    flat = pytree.tree_leaves((arguments, keywords))
    if len(flat) != len(names):
        raise Error("example_inputs hold a dataclass that PyTorch doesn't know; see torch.export.register_dataclass")
    for name, x in zip(names, flat, strict=True):
        if "Cache" in type(x).__name__:
            raise Error(f"input {name!r} is a {type(x).__name__}; wrap the model in one that takes its tensors")
    tensors = {name: x for name, x in zip(names, flat, strict=True) if isinstance(x, torch.Tensor)}
    inputs = make_inputs(
        {name: (element_type(x.dtype), _declared(x, name, shapes)) for name, x in tensors.items()}, shapes
    )
    _expect(inputs, [x.shape for x in tensors.values()])
    source = Traceable(_Flattened(module, arguments, keywords), inputs, list(tensors.values()), _users_name)
    return with_buffers_as_state(source, _convert_flattened)


def _declared(example: torch.Tensor, name: str, shapes: Mapping[str, Declared] | None) -> Declared:
    """The example's shape, but open wherever `shapes` says something."""
    wanted: Any = shapes.get(name) if isinstance(shapes, Mapping) else None
    if not hasattr(wanted, "__len__") or len(wanted) != example.ndim:
        return example.shape
    return [size if choice is None else None for size, choice in zip(example.shape, wanted, strict=True)]
