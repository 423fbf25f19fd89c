"""The router's product, for adapters. A linear layer would split so small a product, and take a second launch."""

import torch
from torch import Tensor

from surefoot.ops.linear.backends.base import is_aligned, row_stride
from surefoot.ops.linear.spec import K_MULTIPLE
from surefoot.ops.moe.api.routing import backend_on
from surefoot.ops.moe.backends.torch_backend import TorchBackend
from surefoot.ops.moe.backends.variants import logits_variant
from surefoot.ops.moe.kernels.arguments import MAX_ROUTER_WIDTH
from surefoot.runtime.loader import load_once
from surefoot.runtime.variant import address_of

#: Every logit reads its own two rows, which pays only while the GPU holds all the programs at once.
_MOST_LOGITS = 1024


def few_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """``x @ weight.T + bias`` in float32, or None where a linear layer is the better way."""
    (tokens, k), n, device = x.shape, len(weight), x.device
    suits = 0 < tokens * n <= _MOST_LOGITS and k <= MAX_ROUTER_WIDTH and not k % K_MULTIPLE and k == weight.shape[1]
    if not (suits and x.dtype == weight.dtype and x.itemsize == 2 and is_aligned(x) and is_aligned(weight)):
        return None
    if bias is not None and (bias.dtype, bias.shape) != (x.dtype, (n,)):
        return None
    if backend_on(device, "auto") is TorchBackend:
        return None
    out = torch.empty(tokens, n, dtype=torch.float32, device=device)
    xs, weights, outs = ((matrix.data_ptr(), row_stride(matrix)) for matrix in (x, weight, out))
    rows = *xs, *weights, address_of(bias), 0 if bias is None else bias.stride(0), *outs
    load_once(logits_variant, device, x.dtype)(((tokens * n, 1),), (*rows, tokens, n, k))
    return out
