"""A part of a random graph as an ONNX model: running it, judging it, and making a failure small."""

import functools
import os
from dataclasses import dataclass, replace
from unittest import mock

from onnx import helper, numpy_helper

import tilewright as tw
from random_graphs.bounded import disagreement
from random_graphs.graph import OPSET, TRIALS, element_type, is_static
from tilewright.compiler.flow import compile_model
from tilewright.frontends.onnx import import_onnx
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement

MODES = {"full": {"level": 2}, "checked": {"level": 2, "checked": True}, "plain": {"level": 0, "checked": True}}
"""Every level above 0 is the same."""
# These operands say what shape the result has.
_SIZES_FROM = {"Reshape": 1, "Resize": 1, "Range": 0}


@dataclass(frozen=True)
class Case:
    """All that `outputs` depend on. The tensors in `fed` are inputs, however the graph made them."""

    outputs: list
    fed: frozenset = frozenset()

    @functools.cached_property
    def tensors(self):
        """Operands come first."""
        found = {}

        def visit(x):
            if x is not None and x not in found:
                for operand in x.node.operands + x.node.captured if x.node and x not in self.fed else ():
                    visit(operand)
                found[x] = None

        for y in self.outputs:
            visit(y)
        return list(found)

    @property
    def nodes(self):
        return list(dict.fromkeys(x.node for x in self.tensors if x.node and x not in self.fed))

    @property
    def inputs(self):
        return [x for x in self.tensors if x in self.fed or not (x.node or x.is_weight)]

    def model(self):
        def declared(x, named=True):
            shape = [n if is_static(n) else "n" + "_".join(map(str, n)) for n in x.shape]
            return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape if named else [None] * x.rank)

        def written(node):
            operands = [x.name if x else "" for x in node.operands]
            results = [y.name + "_unused" * (y in self.fed) for y in node.results]
            return helper.make_node(node.operator, operands, results, node.results[0].name, **node.attributes)

        weights = [
            numpy_helper.from_array(_array(x, 0), x.name) for x in self.tensors if x.is_weight and x not in self.fed
        ]
        inputs, outputs = map(declared, self.inputs), [declared(y, named=False) for y in self.outputs]
        graph = helper.make_graph(list(map(written, self.nodes)), "random", list(inputs), outputs, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)

    def feeds(self, trial):
        return {x.name: _array(x, trial) for x in self.inputs}

    def check(self, run, trials=TRIALS):
        """`run` takes the inputs by name, and gives a list of the outputs."""
        for trial in range(trials):
            for y, actual in zip(self.outputs, run(self.feeds(trial)), strict=True):
                problem = disagreement(actual, y.trials[trial], y.has_signed_zeros)
                assert problem is None, f"in run {trial}, {y.name} {problem}"

    def compiled(self, target="cpu", level=2, threads=2, checked=False):
        """The kernels are made for so many `threads`, though two at most run them."""
        with mock.patch.dict(os.environ, TILEWRIGHT_CHECKED=str(int(checked))):
            plan = compile_model(import_onnx(self.model()), Options(Placement.on(parse_target(target)), threads, level))
        return tw.Model(plan, min(threads, 2))

    def failure(self, **settings):
        try:
            self.check(self.compiled(**settings).run)
        except Exception as error:
            return error
        return None

    def shrunk(self, **settings):
        """A case that fails in the same way, from which no output and no node's history can be dropped."""
        kind, case = type(self.failure(**settings)), self
        while smaller := next((each for each in case._smaller() if type(each.failure(**settings)) is kind), None):
            case = smaller
        return case

    def _smaller(self):
        sizes = [x for node in self.nodes for x in node.operands[_SIZES_FROM.get(node.operator, 99) :] if x]
        sizes = Case(sizes, frozenset(x for node in self.nodes if node.operator == "Shape" for x in node.operands))
        computed = [x for x in self.tensors if x.node and x not in self.fed]
        alone = [replace(self, outputs=[y]) for y in computed if [y] != self.outputs]
        yield from sorted(alone, key=lambda case: len(case.nodes))
        for y in self.outputs if len(self.outputs) > 2 else ():
            yield replace(self, outputs=[other for other in self.outputs if other is not y])
        for x in reversed(computed):
            if x not in self.outputs and x.node not in sizes.nodes:
                yield replace(self, fed=self.fed | {x})

    def __str__(self):
        def typed(x):
            return f"{x.name}: {x.dtype}{list(x.shape)}"

        def described(x):
            values = x.trials[0].value
            role = "input" if x in self.inputs else values.tolist() if values.size < 9 else "weight"
            return f"  {typed(x)} {role}"

        def computed(node):
            results = ", ".join(typed(y) + " output" * (y in self.outputs) for y in node.results)
            operands = ", ".join(x.name if x else "" for x in node.operands)
            return f"  {results} = {node.operator}({operands}) {node.attributes or ''}"

        return "\n".join(
            [*(described(x) for x in self.tensors if x in self.fed or not x.node), *map(computed, self.nodes)]
        )


def _array(x, trial):
    """Rounding a computed tensor keeps it within its bounds, and so all that follows from it."""
    return x.trials[trial].value.astype(x.dtype)


def joined(cases):
    """One model costs less than many."""
    return Case([y for case in cases for y in case.outputs])


def faults(cases, **settings):
    """A report on each that fails, once it is small."""
    if joined(cases).failure(**settings) is None:
        return []
    failing = [case for case in cases if case.failure(**settings)] if len(cases) > 1 else []
    small = [case.shrunk(**settings) for case in failing or [joined(cases)]]
    return [f"{settings}: {case.failure(**settings)!r}\n{case}" for case in small]
