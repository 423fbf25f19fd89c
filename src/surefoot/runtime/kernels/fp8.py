"""Conversions to and from a stored type. GPUs before sm89 have no e4m3, so there its codes arrive as uint8."""

import triton
import triton.language as tl

# An fp8 value has so few bits that the top half of its float32 is its bfloat16, with no rounding to pay for.
_HALVES_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b16 a, b;
    .reg .b32 x, y;
    mov.b32 {a, b}, $1;
    cvt.f32.f16 x, a;
    cvt.f32.f16 y, b;
    prmt.b32 $0, x, y, 0x7632;
}""")


@triton.jit
def widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To a 16-bit type, on a GPU of NVIDIA's that has fp8."""
    values = codes.to(tl.float16)
    if dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(_HALVES_TO_BFLOAT16, "=r,r", [values], tl.bfloat16, True, 2)
    return values


@triton.jit
def from_stored(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact, if ``dtype`` is wider."""
    if stored.dtype == tl.uint8:
        values = _from_e4m3(stored).to(dtype)
    else:
        values = stored.to(dtype)
    return values


@triton.jit
def to_stored(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest even. The values must be NaN or within the type's range."""
    if dtype == tl.uint8:
        stored = _to_e4m3(values)
    else:
        stored = values.to(dtype)
    return stored


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Shifted into a float16, a code is its value over 256, subnormals included."""
    bits = codes.to(tl.uint16)
    magnitude = tl.where(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x7F) << 7)  # the top code is NaN
    return (magnitude | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    magnitude, size = bits & 0x7FFFFFFF, tl.abs(values)
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (127 - 7 << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # that sum's last bit is worth 2^-9, as a code's is
    codes = tl.where(size < 2.0**-6, subnormal, tl.where(values == values, normal, 0x7F))
    return (codes | bits >> 24 & 0x80).to(tl.uint8)
