"""All that adapters may use of attention: the public calls, and a few helpers for translating to them."""

from surefoot.ops.attention.api.cache import KVCache, Scale
from surefoot.ops.attention.api.merge import merge_attention
from surefoot.ops.attention.api.one_call import paged_attention
from surefoot.ops.attention.api.page_list import batch_of_page_list
from surefoot.ops.attention.api.planner import Step, StepPlanner
from surefoot.ops.attention.api.projections import LatentProjections
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.backends.tensors import aligned
from surefoot.ops.attention.backends.workspace import for_short_queries
from surefoot.ops.attention.batch import Batch, as_int32, batch_of_key_ranges, batch_of_ragged
from surefoot.ops.attention.spec import FP8, MAX_HEAD_DIM, MAX_QK_DIM, AttentionSpec, are_head_sizes, head_sizes

__all__ = [
    "FP8",
    "MAX_HEAD_DIM",
    "MAX_QK_DIM",
    "AttentionSpec",
    "Batch",
    "KVCache",
    "LatentProjections",
    "PagedAttention",
    "Scale",
    "Step",
    "StepPlanner",
    "aligned",
    "are_head_sizes",
    "as_int32",
    "batch_of_key_ranges",
    "batch_of_page_list",
    "batch_of_ragged",
    "for_short_queries",
    "head_sizes",
    "merge_attention",
    "paged_attention",
]
