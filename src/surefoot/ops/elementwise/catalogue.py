"""The specs whose kernels serve all the usual models: one for each size class."""

from collections.abc import Iterator
from itertools import product

import torch

from surefoot.ops.attention.spec import FP8
from surefoot.ops.elementwise.backends.variants import HEAD_DIMS, NORM_WIDTHS
from surefoot.ops.elementwise.kernels.arguments import PAIRWISE
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, NORM, ROPE, ElementwiseSpec


def catalogue() -> Iterator[ElementwiseSpec]:
    for dtype in (torch.bfloat16, torch.float16):
        yield from (ElementwiseSpec(operation=NORM, dtype=dtype, width=width) for width in NORM_WIDTHS)
        yield from (ElementwiseSpec(operation=operation, dtype=dtype) for operation in PAIRWISE)
        for operation, width, kv_dtype in product((ROPE, INTERLEAVED_ROPE), HEAD_DIMS, (None, *FP8)):
            yield ElementwiseSpec(operation=operation, dtype=dtype, width=width, kv_dtype=kv_dtype)
