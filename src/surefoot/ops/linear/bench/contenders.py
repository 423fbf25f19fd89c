"""How each library is called for a linear layer, from bfloat16 x to a bfloat16 result.

A builder returns None for a format that is not its kernel's, and raises `CannotServe` for a shape that it refuses.
"""

from collections.abc import Callable
from functools import partial

import torch

from surefoot.ops.benchmark import Contender
from surefoot.ops.linear.api.layer import Linear
from surefoot.ops.linear.bench import four_bit, scaled_mm, vllm_contenders, vllm_four_bit
from surefoot.ops.linear.bench.case import LinearCase
from surefoot.ops.linear.bench.weights import LayerWeight, Weights
from surefoot.ops.linear.bench.workloads import BF16, Format
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.weight import Weight

_ROWS_AT_ONCE = 8192  # bounds the memory of their float32 copy


def surefoot(case: LinearCase, batch_invariant: bool = False) -> Contender:
    layers, x, out = linears(case.weights, batch_invariant), case.x, case.out
    return lambda layer: layers[layer](x, out)


def pytorch(case: LinearCase) -> Contender | None:
    """cuBLAS, on PyTorch's default settings. A quantised weight is widened beforehand, and so takes more memory."""
    if case.format.fp8_inputs:
        return None
    weights, x, out = case.weights, case.x, case.out
    transposed = weights.prepared(pytorch, lambda: [_in_bf16(weights, each).T for each in weights.layers])
    return lambda layer: torch.mm(x, transposed[layer], out=out)


CONTENDERS: dict[str, Callable[[LinearCase], Contender | None]] = {
    "surefoot": surefoot,
    "surefoot-invariant": partial(surefoot, batch_invariant=True),
    "pytorch": pytorch,
    "pytorch-scaled-mm": partial(scaled_mm.contender, quantizer_for=scaled_mm.plain_quantizer),
}
VLLM_CONTENDERS: dict[str, Callable[[LinearCase], Contender | None]] = {
    "vllm-scaled-mm": partial(scaled_mm.contender, quantizer_for=vllm_contenders.quantizer),
    "vllm-cutlass": vllm_contenders.cutlass,
    "vllm-deepgemm": vllm_contenders.deepgemm,
    "vllm-marlin": vllm_contenders.marlin,
    "vllm-machete": vllm_four_bit.machete,
    "vllm-humming": vllm_four_bit.humming,
}


def linears(weights: Weights, batch_invariant: bool) -> list[Linear]:
    """As a server builds them: once, for the default ``max_tokens``, on one workspace."""
    return weights.prepared((linears, batch_invariant), lambda: _new_linears(weights, batch_invariant))


def _new_linears(weights: Weights, batch_invariant: bool) -> list[Linear]:
    format = weights.matrix.format
    ours = [_ours(format, each) for each in weights.layers]
    size = Linear.workspace_needed(ours[0], fp8_inputs=format.fp8_inputs)
    workspace = torch.empty(size, dtype=torch.uint8, device=weights.device)
    return [
        Linear(weight, fp8_inputs=format.fp8_inputs, batch_invariant=batch_invariant, workspace=workspace)
        for weight in ours
    ]


def _ours(format: Format, weight: LayerWeight) -> Weight:
    if format.packed:
        return four_bit.ours(format.packed, *weight)
    block = (SCALE_BLOCK, SCALE_BLOCK) if format.block_scales else None
    return Weight.fp8(*weight, block) if format.is_fp8 else Weight.dense(weight.values)


def _in_bf16(weights: Weights, weight: LayerWeight) -> torch.Tensor:
    if weights.matrix.format == BF16:
        return weight.values
    parts = torch.arange(weights.matrix.n, device=weights.device).split(_ROWS_AT_ONCE)
    return torch.cat([weights.dequantize(weight, rows, torch.float32).bfloat16() for rows in parts])
