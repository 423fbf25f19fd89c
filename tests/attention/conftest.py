import pytest

from tests.support import HAS_HOPPER

HOPPER = pytest.param("hopper", marks=pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU"))


@pytest.fixture(params=[HOPPER, "triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=[HOPPER, pytest.param("triton", marks=pytest.mark.gpu)])
def gpu_backend(request):
    return request.param


@pytest.fixture(params=[HOPPER, "triton"])
def kernel_backend(request):
    return request.param
