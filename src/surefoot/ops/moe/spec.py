"""What a layer of experts is like."""

import math
from dataclasses import dataclass

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.linear.spec import K_MULTIPLE, MAX_SIZE, LinearSpec
from surefoot.ops.moe.kernels.arguments import GATED, MAX_EXPERTS, MAX_TOP_K, RELU2, Activation

_GELU_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh(y)) / 2 is sigmoid(2y)
ACTIVATIONS = {
    "silu": Activation(GATED, 1.0, 0.0, math.inf, 0.0),
    "gelu_tanh": Activation(GATED, _GELU_SLOPE, 0.044715 * _GELU_SLOPE, math.inf, 0.0),
    "swiglu_oai": Activation(GATED, 1.702, 0.0, 7.0, 1.0),
    "relu2": Activation(RELU2, 0.0, 0.0, 0.0, 0.0),
}
#: Of one call. So a slot's number, and a tile's by the rows of a weight, fit in 32 bits.
MAX_SLOTS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """With the GPU, its types, ``packing`` and ``fp8_inputs`` decide the kernels. The rest only choose among those."""

    experts: int
    top_k: int
    hidden: int
    width: int
    gated: bool = True
    dtype: torch.dtype = torch.bfloat16  # of x, of what passes between the products, and of the result
    weight_dtype: torch.dtype = torch.bfloat16
    block_scales: bool = False
    fp8_inputs: bool = False
    batch_invariant: bool = False
    packing: str | None = None

    def __post_init__(self) -> None:
        checks.integer_field(self, "experts", 1, MAX_EXPERTS)
        checks.integer_field(self, "top_k", 1, MAX_TOP_K)
        for name in ("hidden", "width"):
            checks.integer_field(self, name, 1, MAX_SIZE // 2)
            if (size := getattr(self, name)) % K_MULTIPLE:
                raise InputError(
                    f"{name} is {size}; it must be a multiple of {K_MULTIPLE}. Pad the weights with zeros."
                )
        object.__setattr__(self, "gated", checks.switch("gated", self.gated))
        checked = self.projection(1, K_MULTIPLE)
        for name in ("block_scales", "fp8_inputs", "batch_invariant"):
            object.__setattr__(self, name, getattr(checked, name))

    def projection(self, n: int, k: int) -> LinearSpec:
        return LinearSpec(
            n=n,
            k=k,
            dtype=self.dtype,
            weight_dtype=self.weight_dtype,
            block_scales=self.block_scales,
            fp8_inputs=self.fp8_inputs,
            batch_invariant=self.batch_invariant,
            packing=self.packing,
        )

    @property
    def projections(self) -> tuple[LinearSpec, LinearSpec]:
        """One expert's two linear layers."""
        return self.projection(self.width * (1 + self.gated), self.hidden), self.projection(self.hidden, self.width)
