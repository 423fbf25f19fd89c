"""The widener's warpgroup: it turns blocks of an fp8 cache into the query's type, which holds them exactly."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.hopper.kernels.compat import barrier
from surefoot.attention.hopper.kernels.items import span_of, take_item
from surefoot.attention.hopper.kernels.pipes import Pipe, acquire, matrix, receive, release

_AT_ONCE = gl.constexpr(8192)  # elements: 64 for each thread

# An fp8 value has so few bits that the top half of its float32 is its bfloat16, with no rounding to pay for.
_HALVES_TO_BFLOAT16 = gl.constexpr("""{
    .reg .b16 a, b;
    .reg .b32 x, y;
    mov.b32 {a, b}, $1;
    cvt.f32.f16 x, a;
    cvt.f32.f16 y, b;
    prmt.b32 $0, x, y, 0x7632;
}""")


@gluon.jit
def widen(items: Pipe, stored_k: Pipe, stored_v: Pipe, keys: Pipe, values: Pipe, C: HopperConstants) -> None:
    taken, n = gl.to_tensor(0), gl.to_tensor(0)
    item = take_item(items, taken)
    while item.partials > 0:
        for _ in range(span_of(item.tile, C).blocks):
            _widen_block(stored_k, keys, n, C)
            _widen_block(stored_v, values, n, C)
            n += 1
        taken += 1
        item = take_item(items, taken)


@gluon.jit
def _widen_block(stored: Pipe, widened: Pipe, n: gl.tensor, C: HopperConstants) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // C.DIMS, C.DIMS // 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = _AT_ONCE // C.DIMS
    receive(stored, n)
    full = acquire(widened, n)
    for first in gl.static_range(0, C.KEYS, ROWS):
        elements = matrix(stored, n).slice(first, ROWS).load(LAYOUT).to(gl.float16)
        if widened.data.dtype == gl.bfloat16:
            elements = gl.inline_asm_elementwise(_HALVES_TO_BFLOAT16, "=r,r", [elements], gl.bfloat16, True, 2)
        matrix(widened, n).slice(first, ROWS).store(elements)
    fence_async_shared()
    barrier()
    mbarrier.arrive(full)
    release(stored, n)
