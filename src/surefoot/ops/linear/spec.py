"""What a linear layer is like."""

from dataclasses import dataclass

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.linear.kernels.arguments import MXFP4
from surefoot.ops.linear.packing import PACKINGS, Packing

E4M3 = torch.float8_e4m3fn
MAX_SIZE = 1 << 24
K_MULTIPLE = 16  # so that every row of e4m3 is aligned for TMA


@dataclass(frozen=True, kw_only=True)
class LinearSpec:
    """With the GPU, its types, ``packing`` and ``fp8_inputs`` decide the kernels. The rest only choose among those."""

    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16  # of x and of the result
    weight_dtype: torch.dtype = torch.bfloat16
    block_scales: bool = False
    fp8_inputs: bool = False
    batch_invariant: bool = False
    packing: str | None = None  # of a 4-bit weight, whose weight_dtype is uint8

    def __post_init__(self) -> None:
        checks.integer_field(self, "n", 1, MAX_SIZE)
        checks.integer_field(self, "k", 1, MAX_SIZE)
        if self.k % K_MULTIPLE:
            raise InputError(f"k is {self.k}; it must be a multiple of {K_MULTIPLE}. Pad the weight and x with zeros.")
        checks.dtype("dtype", self.dtype, checks.FLOATS)
        if self.packing not in (None, *PACKINGS):
            raise InputError(f"packing is {self.packing!r}; it must be None or one of {', '.join(PACKINGS)}.")
        checks.dtype("weight_dtype", self.weight_dtype, (torch.uint8,) if self.packing else (*checks.FLOATS, E4M3))
        for name in ("block_scales", "fp8_inputs", "batch_invariant"):
            object.__setattr__(self, name, checks.switch(name, getattr(self, name)))
        if not self.is_fp8 and (self.block_scales or self.fp8_inputs):
            raise InputError("block_scales and fp8_inputs are only for a weight_dtype of float8_e4m3fn.")

    @property
    def is_fp8(self) -> bool:
        return self.weight_dtype == E4M3

    @property
    def packed(self) -> Packing | None:
        return PACKINGS[self.packing] if self.packing else None

    @property
    def bytes_per_weight(self) -> float:
        return self.packed.bytes_per_weight if self.packed else self.weight_dtype.itemsize

    @property
    def dtype_holds_weights(self) -> bool:
        """Exactly, as the tensor cores need them. float16 has too few exponents for MXFP4's scales."""
        if self.packing == MXFP4:
            return self.dtype != torch.float16
        return self.weight_dtype in (self.dtype, E4M3, torch.uint8)

    @property
    def has_aligned_results(self) -> bool:
        """Whether each row of a contiguous result is a multiple of 16 bytes."""
        return not self.n * self.dtype.itemsize % 16

    def describe_format(self) -> str:
        """All but the shape."""
        dtype, weights = checks.dtype_name(self.dtype), self.packing or checks.dtype_name(self.weight_dtype)
        facts = {
            f"{weights} weights": True,
            "block scales": self.block_scales,
            f"{dtype} inputs{' rounded to fp8' * self.fp8_inputs}": dtype != weights,
            "batch-invariant": self.batch_invariant,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)
