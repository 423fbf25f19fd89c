"""What a small operator is like."""

from dataclasses import dataclass

import torch

from surefoot import checks
from surefoot.ops.attention.spec import FP8
from surefoot.ops.elementwise.kernels.arguments import ADD, PAIRWISE

NORM, ROPE, INTERLEAVED_ROPE = "rms_norm", "rope", "interleaved_rope"
ACTIVATIONS = tuple(name for name in PAIRWISE if name != ADD)
MAX_WIDTH = 1 << 24


@dataclass(frozen=True, kw_only=True)
class ElementwiseSpec:
    operation: str
    dtype: torch.dtype = torch.bfloat16
    width: int = 0  # of a norm, or RoPE's head dim. The other kernels take any
    kv_dtype: torch.dtype | None = None  # of the cache that RoPE writes, if it is not ``dtype``

    def __post_init__(self) -> None:
        checks.one_of("operation", self.operation, (NORM, ROPE, INTERLEAVED_ROPE, *PAIRWISE))
        checks.dtype("dtype", self.dtype, checks.FLOATS)
        checks.integer_field(self, "width", self.operation not in PAIRWISE, MAX_WIDTH)
        checks.dtype("kv_dtype", self.cache_dtype, (self.dtype, *FP8))
        if self.kv_dtype == self.dtype:
            object.__setattr__(self, "kv_dtype", None)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.dtype if self.kv_dtype is None else self.kv_dtype

    def describe(self) -> str:
        width = f" of {self.width}" if self.width else ""
        cache = f", {checks.dtype_name(self.kv_dtype)} cache" if self.kv_dtype else ""
        return f"{self.operation}{width}, {checks.dtype_name(self.dtype)}{cache}"
