import pytest


@pytest.fixture(params=["cpu", "opencl", "cuda", "vulkan"])
def target(request, require_gpu):
    return "cpu" if request.param == "cpu" else require_gpu(request.param)
