"""The formulas in float64, with nothing of the library's."""

import math

import torch

#: What the few float32 operations before the last rounding may lose, as a share of the terms' magnitude.
FLOAT32_ERROR = 16 * 2.0**-24


def norm(x, weight, eps=1e-6, offset=0):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (offset + weight.double())


def activation(name, gate):
    x = gate.double()
    if name == "silu":
        return x / (1 + (-x).exp())
    inner = torch.erf(x / math.sqrt(2)) if name == "gelu" else (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()
    return x * (1 + inner) / 2


def rotated(x, cos, sin, interleaved):
    """``cos`` and ``sin`` have a row for each token. Also gives the magnitude of each result's terms."""
    x, pairs = x.double(), cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    a, b, cos, sin = x[..., first], x[..., second], cos.double()[:, None], sin.double()[:, None]
    result, magnitude = x.clone(), x.abs()
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    magnitude[..., first] = magnitude[..., second] = a.abs() + b.abs()
    return result, magnitude


def assert_rounded_once(found, expected, magnitude=None):
    """Half a unit in the last place, and float32's own error."""
    assert found.shape == expected.shape
    kind = torch.finfo(found.dtype)
    unit = kind.eps * 2 ** expected.abs().clamp(min=kind.tiny).log2().floor()
    allowed = unit / 2 + FLOAT32_ERROR * (expected.abs() if magnitude is None else magnitude)
    wrong = ~((found.double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {list(wrong.shape)} are wrong, first at {wrong.nonzero()[0]}"
