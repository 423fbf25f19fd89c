"""A linear layer in float64, and how far the number formats let a result lie from it."""

import torch

BLOCK = 128
E4M3 = torch.float8_e4m3fn


def matrix_of(values, scales):
    """Scales have no axis, one for the rows, or two for the blocks."""
    n, k = values.shape
    if scales is None:
        return values.double()
    if scales.dim() == 2:
        return values.double() * scales.double().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return values.double() * scales.double().reshape(-1, 1)


def nearest_e4m3(values):
    """Three bits after the leading one, subnormal below 2^-6, ties to even, and no more than 448."""
    values = values.clamp(-448, 448)
    binades = sum((values.abs() >= 2.0**power).long() for power in range(-5, 9))
    steps = (1 << binades).double() / 512
    return (values / steps).round() * steps


def dynamic_scales(x, group):
    """Each element's: its group's largest magnitude over 448, or 1 for a group of zeros."""
    parts = [part.abs().amax(1, keepdim=True).expand_as(part) for part in x.double().split(group, 1)]
    amax = torch.cat(parts, 1)
    return torch.where(amax > 0, amax / 448, 1)


def rounded(x, scales):
    """x in e4m3, and the doubt in it: three float32 roundings lead to a code, so a near tie may fall either way."""
    low, high = (nearest_e4m3(x.double() / scales * (1 + side * 2.0**-22)) * scales for side in (-1, 1))
    return (low + high) / 2, (high - low).abs() / 2


def product(x, matrix, bias):
    return x.double() @ matrix.T + (0 if bias is None else bias.double())


def allowed_error(x, matrix, bias, dtype, *, doubt=None, fp8_sums=False):
    """The error of the sums, and then one rounding to ``dtype``.

    Errors of a sum of k terms grow as the root of k. Each is a whole unit of float32, since tensor cores truncate, and
    8 more cover the scales and the bias. With fp8 operands they keep 13 bits after the leading one for 128 terms, whose
    root is below 16.
    """
    magnitudes = product(x.abs(), matrix.abs(), None if bias is None else bias.abs())
    error = magnitudes * ((x.shape[1] ** 0.5 + 8) * 2.0**-23 + fp8_sums * 16 * 2.0**-13)
    if doubt is not None:
        error += doubt @ matrix.abs().T
    info = torch.finfo(dtype)
    return error + (product(x, matrix, bias).abs() + error).clamp(min=info.tiny) * info.eps / 2
