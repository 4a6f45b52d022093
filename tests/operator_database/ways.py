"""The ways in which a case reaches Tilewright. Each is called with the cases of one operator, and gives the results."""

import functools
from types import MappingProxyType

import torch
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

import tilewright as tw
from operator_database.cases import real_tensors
from tilewright.compiler.flow import compile_model
from tilewright.frontends.pytorch.backend import compile_fx
from tilewright.frontends.pytorch.call import element_type
from tilewright.frontends.pytorch.decomposing import refuse_mistaken
from tilewright.frontends.pytorch.importer import Importer, decompositions, results_of
from tilewright.frontends.pytorch.sizes import Sizes, text_of
from tilewright.frontends.pytorch.whole import STAND_INS
from tilewright.graph import Graph, Symbol, graph_input
from tilewright.model import Model
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement


class Untraceable(Exception):
    """PyTorch refuses before Tilewright is asked."""


def _outputs(model, tensors):
    inputs = {spec.name: x.contiguous() for spec, x in zip(model.inputs, tensors, strict=True)}
    return [torch.from_dlpack(y) for y in model._executor.run(inputs, on_device=True)]


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        refuse_mistaken([function])
        return STAND_INS.get(function, function)(*arguments, **keywords or {})


class Traced:
    """The decompositions and converters of torch.compile, at a third of the cost: one trace, and no Dynamo.

    A model serves every later case that it is valid for, which with dynamic sizes also runs it at other sizes.
    """

    def __init__(self, dynamic):
        self._dynamic, self._models = dynamic, {}

    def __call__(self, case):
        if any(x.layout != torch.strided for x in case.tensors):
            raise Untraceable("it has a sparse tensor")
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in case.tensors]
        key = case.signature(lambda size: min(size, 2)) if self._dynamic else case.signature()
        known = self._models.setdefault(key, [])
        model = next((model for fits, model in known if fits(tensors)), None)
        if model is None:
            module, fits = self._trace(case, tensors)
            model = _compile(module)
            known.append((fits, model))
        return _outputs(model, tensors)

    def _trace(self, case, tensors):
        def call(*tensors):
            with _StandIns():
                return case(*tensors)

        shapes = ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        try:
            fakes = [
                mode.from_tensor(x, source=ConstantSource(f"x{n}"), static_shapes=not self._varies(case, n))
                for n, x in enumerate(tensors)
            ]
            with mode, enable_python_dispatcher():
                functional = dispatch_functionalize(call, FunctionalTensorMode())
                module = make_fx(functional, _decompositions())(*fakes)
        except tw.Error:
            raise
        except Exception as error:
            raise Untraceable(f"PyTorch can't trace it: {type(error).__name__}: {error}") from error
        if not self._dynamic:
            return module, lambda tensors: True
        if any(x.ndim == 0 and x.dtype == torch.int64 for x in tensors):  # the guards may speak of its value
            return module, lambda tensors: False
        guards = shapes.produce_guards_expression(fakes, ignore_static=False)
        return module, lambda tensors: not guards or shapes.evaluate_guards_expression(guards, tensors)

    def _varies(self, case, n):
        """A convolution's window is refused if it may vary, so its weights are fixed, as a module's are."""
        return self._dynamic and (n == 0 or "conv" not in case.op.name)


@functools.cache
def _decompositions():
    return decompositions(core_aten_decompositions().items())


def _compile(module):
    sizes, given, results = Sizes(), {}, results_of(module)
    if not results:
        raise Untraceable("it gives no tensor")
    for node in module.graph.find_nodes(op="placeholder"):
        shape = []
        for size in node.meta["val"].shape:
            for name in sizes.unbound(text_of(size)):
                sizes.bind(name, Symbol(name, size.node.hint))
            shape.append(sizes(text_of(size)))
        given[node] = graph_input(node.name, element_type(node.meta["val"].dtype), shape)
    importer = Importer(sizes)
    importer.check(results)
    outputs = [(f"y{n}", y) for n, y in enumerate(importer.convert(results, given))]
    graph = Graph(list(given.values()), outputs, sizes.requires)
    return Model(compile_model(graph, Options(Placement.on(parse_target("cpu")), 1)), 1)


class _Module(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self._call = case.__call__

    def forward(self, *tensors):
        return self._call(*tensors)


class Exported:
    """tw.compile, of a module or, for dynamic sizes, of a program with every size left open that may be."""

    def __init__(self, dynamic):
        self._dynamic = dynamic

    def __call__(self, case):
        if any(x.layout != torch.strided for x in case.tensors):
            raise Untraceable("it has a sparse tensor")
        module = _Module(case).eval()
        tensors = tuple(x.clone(memory_format=torch.contiguous_format) for x in case.tensors)
        if not self._dynamic:
            return _outputs(tw.compile(module, example_inputs=tensors, threads=1), tensors)
        open_axes = tuple({n: torch.export.Dim.AUTO for n, size in enumerate(x.shape) if size > 1} for x in tensors)
        try:
            program = torch.export.export(module, tensors, dynamic_shapes=(open_axes,) if tensors else None)
        except Exception as error:
            raise Untraceable(f"PyTorch can't export it: {type(error).__name__}: {error}") from error
        return _outputs(tw.compile(program, threads=1), tensors)


class Compiled:
    """torch.compile, on tensors whose axes lie in memory as the samples' do."""

    SETTINGS = MappingProxyType({"fullgraph": True, "options": {"fallback": False}})

    def __init__(self, dynamic):
        self._dynamic = dynamic

    def __call__(self, case):
        arguments, keywords = case.arguments(map(torch.clone, case.tensors))
        operator = case.op.op

        def call(*arguments, **keywords):
            return operator(*arguments, **keywords)

        torch.compiler.reset()
        try:
            results = torch.compile(call, backend=compile_fx, dynamic=self._dynamic, **self.SETTINGS)(
                *arguments, **keywords
            )
        except torch._dynamo.exc.TorchDynamoException as error:
            inner = getattr(error, "inner_exception", error)
            raise inner if isinstance(inner, tw.Error) else Untraceable(f"PyTorch can't trace it: {inner}") from None
        return real_tensors(results)


class WithFallback(Compiled):
    """torch.compile as it is by default, where a refusal is a fault too."""

    SETTINGS = MappingProxyType({})

    def __call__(self, case):
        try:
            return super().__call__(case)
        except tw.Error as error:
            raise AssertionError(f"refused: {error}") from error


WAYS = {"traced": Traced, "exported": Exported, "compiled": Compiled, "fallback": WithFallback}
