"""Runs a model's kernels on the IR interpreter, which refuses any access outside a buffer."""

from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.codegen import compile_kernels
from tilewright.compiler import model as pipeline
from tilewright.ir import Buffer, as_index
from tilewright.ir.evaluate import evaluate
from tilewright.ir.interpreter import interpret
from tilewright.ir.passes.simplify import simplify_function
from tilewright.ir.passes.vectorize import vectorize_loops
from tilewright.runtime.inputs import bind_symbols
from tilewright.runtime.plan import Pointer
from tilewright.runtime.sizes import evaluate_size

POISON = 0xFF  # NaN in every type of float


class Interpreted:
    """Like a compiled model. Each buffer ends where its tensor does, and starts out poisoned."""

    def __init__(self, model, target="cpu", threads=2):
        self.functions = {}

        def compile_and_keep(functions, *arguments):
            kernels = compile_kernels(functions, *arguments)
            self.functions |= {kernel.name: function for kernel, function in zip(kernels, functions, strict=True)}
            return kernels

        with mock.patch.object(pipeline, "compile_kernels", compile_and_keep):
            self.compiled = tw.compile(model, target, threads=threads)

    def run(self, feeds):
        plan = self.compiled._plan
        symbols = bind_symbols(plan.inputs, plan.checks, [feeds[port.name].shape for port in plan.inputs])

        def size(of):
            return evaluate_size(of, symbols)

        memory = [
            plan.constants[storage.offset :][: size(storage.nbytes)]
            if storage.kind == "constant"
            else np.full(size(storage.nbytes), POISON, np.uint8)
            for storage in plan.storages
        ]
        for port in plan.inputs:
            memory[port.storage] = np.frombuffer(feeds[port.name].tobytes(), np.uint8)
        for launch in (launch for step in plan.steps for launch in step.launches):
            function = vectorize_loops(simplify_function(self.functions[plan.kernels[launch.kernel].name]))
            given = dict(zip(function.params, launch.arguments, strict=True))
            values = {param: size(argument) for param, argument in given.items() if not isinstance(argument, Pointer)}
            for param, pointer in given.items():
                if isinstance(param, Buffer):
                    octets = memory[pointer.storage][size(pointer.offset) :][: span_bytes(param, symbols)]
                    values[param] = octets.view(param.dtype.numpy)
            interpret(function, [values[param] for param in function.params])
        return [memory[port.storage].view(str(port.dtype)).reshape([*map(size, port.shape)]) for port in plan.outputs]


def span_bytes(buffer, symbols):
    span = as_index(buffer.span)
    return max(int(evaluate(span, {var: symbols[var.name] for var in span.free_vars})), 0) * buffer.dtype.bytes
