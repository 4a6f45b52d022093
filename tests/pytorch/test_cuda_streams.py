"""Memory that we share with PyTorch's other streams, on a real NVIDIA GPU. Without one, these are skipped even in CI.

Each test holds one stream back, so that whatever doesn't wait for it reads or overwrites the wrong values.
"""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import tilewright as tw
from tilewright import te

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
SIZE = 4096
ROUNDS = range(1, 40)  # the first ones load code and allocate, which may wait by itself; later ones reuse memory


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


class Plain:
    """A tensor of a library that offers only `__dlpack__`, and so doesn't tell its stream."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def filled(value):
    return torch.full([SIZE], float(value), device="cuda")


def hold_back(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)


def assert_doubled(results):
    torch.cuda.synchronize()
    assert [y.unique().tolist() for y in results] == [[2 * n] for n in ROUNDS]


@pytest.mark.parametrize("fate", ["freed", "overwritten"])
def test_an_input_lasts_until_it_has_been_read(fate):
    model, results = tw.compile(Double().eval(), "cuda", example_inputs=filled(0)), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for n in ROUNDS:
            x = filled(n)
            hold_back(torch.cuda.default_stream())
            results.append(model(Plain(x)))
            if fate == "freed":
                del x
                filled(-1)
            else:
                x.fill_(-1)
    assert_doubled(map(torch.from_dlpack, results))


def test_a_kernel_has_written_the_tensors_of_another_stream():
    x = te.placeholder((SIZE,))
    y = te.compute((SIZE,), lambda i: x[i] * 2)
    schedule = te.create_schedule(y.op)
    schedule[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
    kernel, results = tw.build(schedule, [x, y], "cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for n in ROUNDS:
            written = filled(-1)
            hold_back(torch.cuda.default_stream())
            kernel(filled(n), written)
            results.append(written.clone())
    assert_doubled(results)


@torch.no_grad()
@pytest.mark.parametrize("way", ["tw.compile", "torch.compile"])
def test_a_result_lasts_while_another_stream_reads_it(way):
    if way == "tw.compile":
        model = tw.compile(Double().eval(), "cuda", example_inputs=filled(0))
    else:
        model = torch.compile(Double(), backend="tilewright")
    side, results = torch.cuda.Stream(), []
    for n in ROUNDS:
        y = torch.from_dlpack(model(filled(n)))
        side.wait_stream(torch.cuda.current_stream())
        hold_back(side)
        with torch.cuda.stream(side):
            results.append(y.clone())
        y.record_stream(side)
        del y
    assert_doubled(results)


def test_threads_share_one_stream_whatever_the_bindings_default_to():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import tilewright as tw

        def run(n):
            with torch.cuda.stream(side):
                torch.cuda._sleep(50_000_000)
                return model(x.fill_(n))

        x, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
        model = tw.compile(torch.nn.ReLU().eval(), "cuda", example_inputs=x)
        with ThreadPoolExecutor(1) as other:
            print([int(other.submit(run, n).result().numpy()[0]) for n in range(1, 6)])
    """
    environment = os.environ | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], env=environment, text=True)
    assert printed.strip() == "[1, 2, 3, 4, 5]"
