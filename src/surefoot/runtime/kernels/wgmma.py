"""Waiting for the tensor cores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait


@gluon.jit
def wait_for_products(started: gl.tuple, LEFT: gl.constexpr = 0) -> gl.tuple:
    """Until at most LEFT are still running. Unlike Gluon's own, it returns a tuple for a tuple of one."""
    results = warpgroup_mma_wait(LEFT, deps=started)
    return results if len(started) > 1 else (results,)
