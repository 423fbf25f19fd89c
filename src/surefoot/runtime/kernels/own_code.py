"""A kernel's prefetch of its own instructions, on sm90.

Code passes through the L2 like data, so a layer's weights push it out. A kernel then fetches it from memory one miss
after another, which for attention at one request takes as long as all its work.
"""

import triton
import triton.language as tl

# PTX cannot name a kernel's address. So this reads the timer, and `amending` turns that into the instruction LEPC.
# Each of the first 1,024 threads asks for one line, which covers the largest kernel.
_PREFETCH = tl.constexpr("""{
    .reg .b64 code;
    .reg .b32 program, line;
    .reg .pred asks;
    mov.u64 code, %globaltimer; // the kernel's address
    mov.u32 program, %ctaid.x;
    mov.u32 line, %tid.x;
    mad.lo.u32 line, program, 128, line;
    setp.lt.u32 asks, line, 1024;
    mad.wide.u32 code, line, 128, code;
    @asks prefetch.global.L2 [code];
    mov.u32 $0, 0;
}""")


@triton.jit
def prefetch_own_code() -> None:
    """For the first line of a kernel with at least four warps. A prefetch past the code's end cannot fault."""
    tl.inline_asm_elementwise(_PREFETCH, "=r", [], tl.int32, False, 1)
