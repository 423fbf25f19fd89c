"""FlashInfer's caches and page lists, as views that the kernels read in place."""

from collections.abc import Sequence

from torch import Tensor

from surefoot import checks
from surefoot.attention import value_checks
from surefoot.attention.batch import Batch
from surefoot.attention.kernels.arguments import LONGEST
from surefoot.attention.spec import FP8
from surefoot.errors import InputError

PagedCache = Tensor | Sequence[Tensor]

_CACHE_TYPES = (*checks.FLOATS, *FP8)


def is_head_major(kv_layout: str) -> bool:
    if kv_layout not in ("NHD", "HND"):
        raise InputError(f"kv_layout is {kv_layout!r}; it must be 'NHD' or 'HND'.")
    return kv_layout == "HND"


def paged(cache: PagedCache, head_major: bool) -> tuple[Tensor, Tensor]:
    """K and V, from a pair or from one tensor with both at dimension 1. Pages of one token may lack that dimension."""
    if isinstance(cache, Tensor) and cache.ndim in (4, 5) and cache.shape[1] == 2:
        cache = cache.unbind(1)
    elif not isinstance(cache, tuple | list) or len(cache) != 2:
        found = f"has shape {list(cache.shape)}" if isinstance(cache, Tensor) else f"is a {type(cache).__name__}"
        raise InputError(f"paged_kv_cache {found}; it must be a pair (k, v), or a tensor of shape [pages, 2, ...].")

    def view(pool: Tensor) -> Tensor:
        if isinstance(pool, Tensor) and pool.ndim == 3:
            return pool[:, None]
        checks.tensor("paged_kv_cache", pool, ("pages", "page_size", "kv_heads", "head_dim"), _CACHE_TYPES)
        return pool.transpose(1, 2) if head_major else pool

    return view(cache[0]), view(cache[1])


def ragged(k: Tensor, v: Tensor, head_major: bool) -> tuple[Tensor, Tensor]:
    """As a cache of one page."""
    for name, tensor in {"k": k, "v": v}.items():
        checks.tensor(name, tensor, ("keys", "kv_heads", "head_dim"), _CACHE_TYPES)
    return paged((k[None], v[None]), head_major)


def paged_batch(queries: Tensor, indptr: Tensor, pages: Tensor, lengths: Tensor, page_size: int) -> Batch:
    """Every request has the whole list as its row of the block table, and starts where its own pages do."""
    if len(pages) * page_size > LONGEST:
        raise InputError(f"The page list has {len(pages) * page_size:,} slots; it must have at most {LONGEST:,}.")
    if value_checks.are_due(lengths.device):
        value_checks.check_own_pages(lengths, indptr, page_size)
    return Batch(queries, lengths, pages.expand(len(lengths), -1), kv_starts=indptr[:-1] * page_size)
