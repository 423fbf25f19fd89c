"""Logits and biases come in any float type."""

import triton
import triton.language as tl

from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import Floats
from surefoot.runtime.kernels.common import is_given

_BFLOAT16, _FLOAT32 = tl.constexpr(arguments.BFLOAT16), tl.constexpr(arguments.FLOAT32)


@triton.jit
def load_floats(floats: Floats, row: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """As float32. What lies past the width, or was not given, is 0."""
    first, is_wide, width = row * floats.stride, floats.kind == _FLOAT32, tl.where(is_given(floats.base), width, 0)
    wide = tl.load(floats.base + first + columns, columns < tl.where(is_wide, width, 0), 0.0)
    bits = tl.load(
        floats.base.to(tl.pointer_type(tl.uint16)) + first + columns, columns < tl.where(is_wide, 0, width), 0
    )
    as_bfloat16 = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    narrow = tl.where(floats.kind == _BFLOAT16, as_bfloat16, bits.to(tl.float16, bitcast=True).to(tl.float32))
    return tl.where(is_wide, wide, narrow)
