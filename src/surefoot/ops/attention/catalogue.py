"""The specs whose kernels serve all the usual models.

Counts of heads, the window, sinks, causality and the softcap's value are run-time arguments, so one spec stands for
all of them. One with pages of 16 stands, with its dense form, for pages of any multiple of 16. A latent has no
dense form, so the portable kernels have it for pages of 16 alone.
"""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from surefoot.ops.attention.spec import FP8, AttentionSpec, head_sizes

#: With every option, and for any GQA ratio.
USUAL_HEAD_DIMS = (64, 128, 256)
#: With no softcap or ALiBi, and for GQA ratios up to 16.
OTHER_HEAD_DIMS = (32, 80, 96, 192, 512)
#: DeepSeek's MLA as vLLM caches it, with any count of query heads.
LATENT = head_sizes(576, 512)
#: Only over dense 16-bit K/V: DeepSeek's MLA decompressed, and the vision towers of SigLIP's width.
DENSE_ONLY = head_sizes(192, 128), head_sizes(72, 72)

_SCORING: tuple[dict[str, Any], ...] = ({}, {"softcap": 50.0}, {"alibi": True})
_GROUPS = (1, 32)  # above 16, the portable kernel decodes with a taller tile


def catalogue() -> Iterator[AttentionSpec]:
    shapes = [*product(USUAL_HEAD_DIMS, _GROUPS, _SCORING), *product(OTHER_HEAD_DIMS, _GROUPS[:1], _SCORING[:1])]
    paged = [
        *({"q_heads": group, "head_dim": dim, **scoring} for dim, group, scoring in shapes),
        {"q_heads": 1, **LATENT},
    ]
    for dtype, invariant in product((torch.bfloat16, torch.float16), (False, True)):
        spec = functools.partial(AttentionSpec, kv_heads=1, dtype=dtype, batch_invariant=invariant)
        yield from (spec(**shape, kv_dtype=kv_dtype) for shape, kv_dtype in product(paged, (None, *FP8)))
        yield from (spec(q_heads=1, page_size=None, **sizes) for sizes in DENSE_ONLY)
