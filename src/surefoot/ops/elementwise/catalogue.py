"""The specs whose forms serve all the usual models."""

from collections.abc import Iterator
from itertools import product

import torch

from surefoot.ops.attention.spec import FP8
from surefoot.ops.elementwise.backends.variants import HEAD_DIMS, NORM_WIDTHS
from surefoot.ops.elementwise.kernels.arguments import SILU
from surefoot.ops.elementwise.spec import NORM, ROPE, ElementwiseSpec


def catalogue() -> Iterator[ElementwiseSpec]:
    for dtype in (torch.bfloat16, torch.float16):
        yield ElementwiseSpec(operation=NORM, dtype=dtype, width=NORM_WIDTHS[0])
        yield ElementwiseSpec(operation=SILU, dtype=dtype)
        for width, kv_dtype in product(HEAD_DIMS, (None, *FP8)):
            yield ElementwiseSpec(operation=ROPE, dtype=dtype, width=width, kv_dtype=kv_dtype)
