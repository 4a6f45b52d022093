"""PyTorch's tensors on a real NVIDIA GPU. Nothing can stand in for one, so these are skipped even in CI."""

import copy

import pytest
import torch
from torch import nn

import tilewright as tw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


def network():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 7)
    return nn.Sequential(*layers).eval().cuda()


def agree(actual, module, *inputs, tolerance=1e-5):
    """In float64, since cuDNN would take TF32."""
    expected = copy.deepcopy(module).double()(*(x.double() for x in inputs))
    assert actual.device == expected.device
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@torch.no_grad()
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_the_back_end_follows_sizes_and_weights(dtype, tolerance, memory_format):
    module = network().to(dtype, memory_format=memory_format)
    fast = torch.compile(module, backend="tilewright")
    for batch in (2, 3, 5):
        module[-1].bias.add_(0.1)
        for _ in range(3):
            x = torch.randn(batch, 3, 9, 9).to("cuda", dtype, memory_format=memory_format)
            y = fast(x)
            assert y.dtype == dtype
            agree(y, module, x, tolerance=tolerance)


def test_numbers_and_sizes_from_data():
    def function(x, scale, start):
        return x[x > 0].sum() * scale + start, (x * scale).argmax(1), torch.arange(x.shape[0], device=x.device)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = torch.compile(function, backend="tilewright", dynamic=True, fullgraph=True)
        for rows, start in ((3, 7), (5, 2)):
            arguments = torch.randn(rows, 4, device="cuda"), torch.tensor(1.5), start
            torch.testing.assert_close(fast(*arguments), function(*arguments))


@torch.no_grad()
@pytest.mark.parametrize("way", ["tw.compile", "torch.compile"])
def test_work_keeps_its_order_on_another_stream(way):
    module, x = network(), torch.zeros(4, 3, 9, 9, device="cuda")
    if way == "tw.compile":
        fast = tw.compile(module, "cuda", example_inputs=x)
    else:
        fast = torch.compile(module, backend="tilewright")
    fast(x)
    images, results = torch.randn(4, *x.shape, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for image in images:
            torch.cuda._sleep(20_000_000)  # so that a run which doesn't wait reads the last image
            x.copy_(image)
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.cuda._sleep(10_000_000)  # and a reader which doesn't wait gets no result
            results.append(torch.from_dlpack(fast(x)).clone())
            x.zero_()
    torch.cuda.synchronize()
    agree(torch.cat(results), module, images.flatten(0, 1))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2)])
def test_gradients_pass_through_fused_attention_and_pytorchs_own_kernels(dtype, tolerance, left_to_pytorch):
    def function(q, k, v):
        attend = nn.functional.scaled_dot_product_attention
        y = attend(q, k, v) + attend(k, q, v, is_causal=True) + attend(v, k, q, q[..., :16])
        return y + (q * 2).mode(-1, keepdim=True).values.detach()

    def gradients(run, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        return [x.double() for x in torch.autograd.grad(run(*leaves), leaves, cotangent.to(dtype))]

    cotangent, *inputs = torch.randn(4, 2, 2, 16, 32, device="cuda").to(dtype).unbind()
    ours = gradients(torch.compile(function, backend="tilewright", fullgraph=True), dtype)
    torch.testing.assert_close(ours, gradients(function, torch.float64), rtol=tolerance, atol=tolerance)
    left_to_pytorch.remove("aten.mode")
