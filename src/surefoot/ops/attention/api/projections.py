"""MLA's two products around attention over the latent, where there are few enough tokens to beat cuBLAS.

The weights of both are ``[heads, head_dim, latent]``: a head's rows of the up-projection, for K or for V.
"""

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.backends.tensors import head_tensor, is_aligned
from surefoot.ops.attention.backends.variants import projection_variants
from surefoot.ops.attention.kernels.arguments import HeadWeights, Sizes
from surefoot.runtime.loader import Launcher, load
from surefoot.runtime.variant import Variant, ceil_div

#: Each block of tokens reads the weights again, which cuBLAS avoids. So these serve only while all can run at once.
_MOST_PROGRAMS_PER_SM = 4


class LatentProjections:
    """The kernels are loaded here. Each call says whether it did the work, and if not leaves ``out`` as it was."""

    @classmethod
    def around(cls, attention: PagedAttention) -> "LatentProjections | None":
        """None if there are no kernels for its spec, or if it runs on none itself."""
        variants = projection_variants(attention.spec, gpu_of(attention.device))
        return (
            cls(variants, attention.spec.dtype, attention.device) if variants and attention.backend != "torch" else None
        )

    def __init__(self, variants: list[Variant], dtype: torch.dtype, device: torch.device) -> None:
        self._into, self._out_of = load(device, *([variant] for variant in variants))
        self._dtype, self._most_programs = dtype, _MOST_PROGRAMS_PER_SM * gpu_of(device).sms

    def into(self, q: Tensor, weights: Tensor, out: Tensor) -> bool:
        """Of q's first ``head_dim`` columns. The others, which are rotated, follow the product in ``out``."""
        _, head_dim, latent = weights.shape
        return self._project(self._into, q, weights, out, head_dim, latent)

    def out_of(self, x: Tensor, weights: Tensor, out: Tensor) -> bool:
        _, head_dim, latent = weights.shape
        return self._project(self._out_of, x, weights, out, latent, head_dim)

    def _project(self, launch: Launcher, x: Tensor, weights: Tensor, out: Tensor, k: int, n: int) -> bool:
        (tokens, heads, columns), tile = x.shape, launch.variants[0].constants
        grid, tail = (heads * ceil_div(n, tile.BLOCK_N), ceil_div(tokens, tile.BLOCK_M)), columns - k
        fits = 0 < grid[0] * grid[1] <= self._most_programs and k <= tile.BLOCK_K and tail <= n
        if not fits or (k | n | tail) % 8 or not all(map(self._can_read, (x, weights, out))):
            return False
        matrices = HeadWeights(*head_tensor("weights", weights), k, n, tail)
        launch((grid,), head_tensor("x", x) + matrices + head_tensor("out", out) + Sizes(tokens, heads))
        return True

    def _can_read(self, tensor: Tensor) -> bool:
        return tensor.dtype == self._dtype and is_aligned(tensor)
