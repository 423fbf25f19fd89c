"""One layer's tensors, with inputs for it and the check of its results."""

import pytest
import torch

import surefoot as sf
from tests.linear import four_bit, reference
from tests.linear.reference import BLOCK, E4M3
from tests.support import DEVICE, HALF, HAS_GPU

#: A format is the weight's kind of scale, then how x is rounded, if it is.
SCALES = ("tensor", "channel", "block")
FORMATS = ("dense", *(kind + rounding for rounding in ("", "-dynamic", "-static") for kind in SCALES), *four_bit.KINDS)
#: One for each path through the kernels.
READ_IN_PLACE = ("dense", "block", "channel-dynamic", "block-dynamic")
MAIN_FORMATS = (*READ_IN_PLACE, *(four_bit.KINDS[:5] if HAS_GPU else ("nvfp4", "int4g64")))
HALVES = (torch.bfloat16, torch.float16) if HAS_GPU else (torch.float16,)
HAS_FP8 = HAS_GPU and torch.cuda.get_device_capability() >= (8, 9) and not torch.version.hip


def skip_unless_served(backend, *dtypes, form=None):
    if backend == "hopper" and form == "mxfp4" and torch.float16 in dtypes:
        pytest.skip("the Hopper kernel takes MXFP4 only with bfloat16")
    if backend == "triton" and not HAS_GPU and torch.bfloat16 in dtypes:
        pytest.skip("the interpreter computes bfloat16 wrongly")
    if backend == "hopper" and (torch.float32 in dtypes or len(set(dtypes)) > 1):
        pytest.skip("the Hopper kernel takes one 16-bit type")


def same_bits(first, second):
    return first.shape == second.shape and torch.equal(bytes_of(first), bytes_of(second))


def bytes_of(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def _integers(least, most, *shape):
    return torch.randint(least, most + 1, shape, device=DEVICE).float()


def _powers_of_two(*shape):
    return (1 << _integers(0, 2, *shape).long()).float()


class Case:
    """With ``exact``, its numbers have so few bits that e4m3 holds x and no sum is rounded, in whatever order.

    Only the last rounding remains, so there is one right result, to the bit. Otherwise results are about 1.
    """

    def __init__(self, form="dense", n=72, k=144, *, dtype=HALF, bias=True, exact=False, weight_dtype=None):
        self.kind, _, self.rounding = form.partition("-")
        k = four_bit.suitable_k(self.kind, k)
        self.n, self.k, self.dtype, self.exact, self.extra = n, k, dtype, exact, None
        values = _integers(-7, 7, n, k) if exact else randn(n, k)
        if self.kind in four_bit.KINDS:
            _, self.values, self.scales, self.extra = four_bit.random_checkpoint(self.kind, n, k, exact)
        elif self.kind == "dense":
            self.values, self.scales = (values / (8 if exact else k**0.5)).to(weight_dtype or dtype), None
        else:
            shape = {"tensor": (), "channel": (n,), "block": (-(-n // BLOCK), -(-k // BLOCK))}[self.kind]
            self.values = (values if exact else (values * 64).clamp(-448, 448)).to(E4M3)
            self.scales = (
                _integers(1, 7, *shape) / 32 if exact else (0.5 + torch.rand(shape, device=DEVICE)) / 64 / k**0.5
            )
        self.bias = (_integers(-100, 100, n) / 4 if exact else randn(n)).to(dtype) if bias else None
        static_scale = 1 / 8 if exact else 0.006  # at which a few of x saturate
        self.input_scale = torch.tensor(static_scale, device=DEVICE) if self.rounding == "static" else None

    def checkpoint(self):
        return four_bit.Checkpoint(self.kind, self.values, self.scales, self.extra)

    def weight(self):
        if self.kind in four_bit.KINDS:
            return self.checkpoint().weight()
        if self.scales is None:
            return sf.Weight.dense(self.values)
        return sf.Weight.fp8(self.values, self.scales, (BLOCK, BLOCK) if self.kind == "block" else None)

    def layer(self, backend="auto", **options):
        own = {"bias": self.bias, "dtype": self.dtype, "input_scale": self.input_scale, "max_tokens": 1024}
        linear = sf.Linear(self.weight(), fp8_inputs=bool(self.rounding), backend=backend, **own | options)
        self._has_kernels = HAS_GPU and linear.backend != "torch"
        return linear

    def inputs(self, tokens):
        """Each token, and each 128 columns of it, has its own size, so that a scale from the wrong place shows."""
        groups = -(-self.k // BLOCK)
        if not self.exact:
            sizes = 0.25 + torch.rand(tokens, groups, device=DEVICE)
            return (randn(tokens, self.k) * sizes.repeat_interleave(BLOCK, 1)[:, : self.k]).to(self.dtype)
        x = _integers(-7, 7, tokens, self.k)
        x[:, ::BLOCK] = 7  # 448 / 64, so a dynamic scale is a power of two
        return (x * _powers_of_two(tokens, groups).repeat_interleave(BLOCK, 1)[:, : self.k]).to(self.dtype)

    def matrix(self):
        if self.kind in four_bit.KINDS:
            return self.checkpoint().matrix()
        return reference.matrix_of(self.values, self.scales)

    def input_scales(self, x):
        if self.rounding == "static":
            return self.input_scale.double().expand(x.shape)
        return reference.dynamic_scales(x, BLOCK if self.kind == "block" else self.k)

    def wrong(self, x, y):
        """Where y, from the layer that was built last, is not the result for x."""
        assert (y.shape, y.dtype) == ((len(x), self.n), self.dtype)
        matrix, doubt = self.matrix(), None
        if self.exact:
            return y != reference.product(x, matrix, self.bias).to(self.dtype)
        if rounds := bool(self.rounding) and (HAS_FP8 or not self._has_kernels):
            x, doubt = reference.rounded(x, self.input_scales(x))
        fp8_sums = rounds and self._has_kernels
        allowed = reference.allowed_error(x.double(), matrix, self.bias, self.dtype, doubt=doubt, fp8_sums=fp8_sums)
        return ~((y.double() - reference.product(x, matrix, self.bias)).abs() <= allowed)

    def assert_matches(self, x, y):
        assert not (places := described(self.wrong(x, y))), places


def described(wrong):
    """Empty if nothing is."""
    if not wrong.any():
        return ""
    (first_token, first_row), (last_token, last_row) = (ends.tolist() for ends in wrong.nonzero().aminmax(dim=0))
    where = f"tokens {first_token} to {last_token}, columns {first_row} to {last_row}"
    return f"{int(wrong.sum())} of {list(wrong.shape)} are wrong, in {where}"
