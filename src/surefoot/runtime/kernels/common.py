"""Helpers for every kernel: ordering between launches, and optional arguments."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def follow_previous_kernel(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start. Until then, any tensor may still change."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def admit_next_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Bring lines into the L2. It cannot fault and changes no value, so it need not wait for any kernel."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """An optional tensor arrives as a null pointer, so that leaving it out creates no kernel variant."""
    return pointer.to(tl.int64) != 0


@triton.jit
def load_or(pointer: tl.tensor, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """``pointer[index]``, or ``default`` where the tensor was left out."""
    return tl.load(pointer + index, mask=is_given(pointer), other=default)
