"""Tensors in several layouts, and one RoPE call with the check of its results."""

import pytest
import torch

import surefoot as sf
from surefoot.ops.elementwise.backends.torch_backend import TorchBackend
from tests.elementwise import reference
from tests.linear.case import same_bits
from tests.support import DEVICE, HALF, Guarded, ints

DTYPES = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
#: The kernels take the first two, and the twin the others.
ALIGNED, MISALIGNED = ("contiguous", "padded"), ("shifted", "odd rows", "every other")


def randn(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def laid_out(tensor, layout):
    """A copy, with NaN in its gaps."""
    *others, width = tensor.shape
    wider, columns = {
        "contiguous": (width, slice(None)),
        "padded": (width + 24, slice(8, 8 + width)),
        "shifted": (width + 8, slice(1, 1 + width)),
        "odd rows": (width + 3, slice(width)),
        "every other": (2 * width, slice(0, None, 2)),
    }[layout]
    return tensor.new_full((*others, wider), torch.nan)[..., columns].copy_(tensor)


def calls_to_the_twin(monkeypatch):
    """A list that gets the name of each."""
    calls = []

    def watch(name, real):
        monkeypatch.setattr(TorchBackend, name, lambda *arguments: (calls.append(name), real(*arguments))[1])

    for name in ("norm", "pairwise", "rope"):
        watch(name, getattr(TorchBackend, name))
    return calls


class RopeCase:
    """q, k and v are parts of one product, as in a model. The cache has 5 pages of 3 slots, between guard bytes."""

    ROWS, SLOTS = 11, 15

    def __init__(
        self, dim=64, pairs=None, *, tokens=3, heads=(3, 2), norms="", interleaved=False, dtype=HALF, kv_dtype=None
    ):
        self.options = {"interleaved": interleaved, "dtype": dtype, "kv_dtype": kv_dtype, "device": DEVICE}
        self.dim, self.heads, self.kv_dtype = dim, heads, kv_dtype or dtype
        self.qkv = randn(tokens, heads[0] + 2 * heads[1], dim, dtype=dtype)
        angles = 10 * torch.randn(max(self.ROWS, tokens), pairs or dim // 2, device=DEVICE)
        self.cos, self.sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype).chunk(2, 1)  # vLLM's table
        self.positions = torch.randint(self.ROWS, (tokens,), device=DEVICE)
        self.slots = torch.randperm(max(self.SLOTS, tokens), device=DEVICE)[:tokens]
        # The two differ in all that a norm has.
        gains = {"q": (randn(dim, dtype=dtype), 1e-6, 0), "k": (randn(dim, dtype=torch.float32), 0.25, 1)}
        self.gains = {name: gains[name] for name in norms}
        self.scales = {"k_scale": 0.004, "v_scale": ints(3, torch.float32) / 64} if kv_dtype else {}

    def rope(self, backend):
        options = {"dtype": self.options["dtype"], "backend": "torch"}
        norms = {
            f"{name}_norm": sf.RMSNorm(weight, eps=eps, zero_centered=bool(offset), **options)
            for name, (weight, eps, offset) in self.gains.items()
        }
        return sf.Rope(self.dim, **norms, **self.options, backend=backend)

    def split(self, layout="contiguous"):
        return laid_out(self.qkv, layout).split([self.heads[0], self.heads[1], self.heads[1]], 1)

    def cache(self):
        self.guarded = Guarded((5, 2, self.heads[1], 3, self.dim), self.kv_dtype)
        return sf.KVCache(*self.guarded.tensor.transpose(2, 3).unbind(1), **self.scales)

    def check(self, rope, layout="contiguous", writes=True):
        (q, k, v), cache = self.split(layout), self.cache()
        table = (self.cos, self.sin) if self.positions is not None else (self.cos[: len(q)], self.sin[: len(q)])
        rope(q, k, *table, self.positions, **({"v": v, "cache": cache, "slots": self.slots} if writes else {}))
        assert self.guarded.intact()
        self.assert_rotated(q, k)
        assert same_bits(v, self.split()[2])
        expected, written = self.cache(), len(self.slots) * writes
        expected.append(k[:written], v[:written], self.slots[:written])
        assert same_bits(cache.k, expected.k)
        assert same_bits(cache.v, expected.v)

    def assert_rotated(self, q, k):
        rows = slice(len(q)) if self.positions is None else self.positions.clamp(0, len(self.cos) - 1)
        for name, found, x in zip("qk", (q, k), self.split(), strict=False):
            x = reference.norm(x, *self.gains[name]) if name in self.gains else x
            expected = reference.rotated(x, self.cos[rows], self.sin[rows], self.options["interleaved"])
            reference.assert_rounded_once(found, *expected)
