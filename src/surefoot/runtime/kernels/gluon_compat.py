"""The Gluon functions that were renamed between Triton 3.6 and 3.9."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first_of(owner: object, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


tma_load = _first_of(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first_of(tma, "async_store", "async_copy_shared_to_global")
async_load = _first_of(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _first_of(gl, "barrier", "thread_barrier")
reinterpret = _first_of(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
