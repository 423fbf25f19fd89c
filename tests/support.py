"""What tests of every area share."""

import os
from contextlib import contextmanager

import pytest
import torch
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip
DEVICE = "cuda" if HAS_GPU else "cpu"
#: The interpreter computes bfloat16 wrongly, so it gets float16.
HALF = torch.bfloat16 if HAS_GPU else torch.float16
NEEDS_AN_IDLE_GPU = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs an idle GPU")
#: Any JSON value.
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["..", "/", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def sparse_storage(elements, dtype):
    """A tensor of billions of elements. The CPU backs only the pages that are touched."""
    try:
        return torch.empty(elements, dtype=dtype, device=DEVICE)
    except RuntimeError:
        pytest.skip("not enough memory")


class Guarded:
    """A tensor full of 0xFF bytes, between two runs of guard bytes."""

    MARGIN = 4096

    def __init__(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        self._bytes = torch.full((size + 2 * self.MARGIN,), 0xA5, dtype=torch.uint8, device=DEVICE)
        self.tensor = self._bytes[self.MARGIN : -self.MARGIN].fill_(0xFF).view(dtype).view(shape)

    def intact(self):
        return bool((self._bytes[: self.MARGIN] == 0xA5).all() and (self._bytes[-self.MARGIN :] == 0xA5).all())


class GuardedAllocations(TorchFunctionMode):
    """Inside it, each tensor that is allocated empty is `Guarded`: so is every output and workspace of a call."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function not in (torch.empty, torch.Tensor.new_empty) or result.device.type != DEVICE or not result.numel():
            return result
        self.buffers.append(Guarded(result.shape, result.dtype))
        return self.buffers[-1].tensor

    def __exit__(self, *details):
        super().__exit__(*details)
        if details[0] is None:
            assert self.buffers
            assert all(buffer.intact() for buffer in self.buffers)


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@contextmanager
def no_waiting_or_allocating():
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
