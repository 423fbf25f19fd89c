"""The specs whose kernels serve all the usual models. No kernel depends on n or k, so one shape stands for all."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from surefoot.ops.linear.packing import PACKINGS
from surefoot.ops.linear.spec import E4M3, LinearSpec

_SWITCH = False, True
_FP8: list[dict[str, Any]] = [
    {"weight_dtype": E4M3, "block_scales": blocks, "fp8_inputs": rounds} for blocks, rounds in product(_SWITCH, _SWITCH)
]
#: No checkpoint has int4 with float32 scales.
_FOUR_BIT: list[dict[str, Any]] = [
    {"weight_dtype": torch.uint8, "packing": name} for name, each in PACKINGS.items() if not each.has_wide_scales
]


def catalogue() -> Iterator[LinearSpec]:
    for dtype, invariant in product((torch.bfloat16, torch.float16), _SWITCH):
        for weights in ({"weight_dtype": dtype}, *_FP8, *_FOUR_BIT):
            yield LinearSpec(n=4096, k=4096, dtype=dtype, batch_invariant=invariant, **weights)
