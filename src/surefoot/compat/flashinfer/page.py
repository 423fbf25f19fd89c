"""``flashinfer.page``."""

import torch
from torch import Tensor

from surefoot import checks
from surefoot.compat.absent import module_getattr
from surefoot.compat.arguments import edges, indices, look_up, slots_of, write
from surefoot.compat.flashinfer._layouts import PagedCache, is_head_major, paged
from surefoot.ops.attention.exports import FP8, KVCache

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]
__getattr__ = module_getattr(__name__)


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's number of keys."""
    checks.tensor("kv_last_page_len", kv_last_page_len, ("requests",), checks.INTEGERS)
    checks.tensor("kv_indptr", kv_indptr, (len(kv_last_page_len) + 1,), checks.INTEGERS, kv_last_page_len.device)
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each of ``nnz`` new tokens' request, and its position there. ``seq_lens`` include them. Padding gets -1 and 0."""
    checks.instance("append_indptr", append_indptr, Tensor)
    device = append_indptr.device
    ends = edges("append_indptr", append_indptr, device)[1:]
    lengths = indices("seq_lens", seq_lens, ends.shape, device)
    tokens = torch.arange(checks.integer("nnz", nnz, 0, 2**31 - 1), dtype=torch.int32, device=device)
    requests = torch.searchsorted(ends, tokens, right=True, out_int32=True)
    is_real = requests < len(ends)
    places = (tokens + look_up(lengths - ends, requests, is_real)).int()
    requests, places = requests.where(is_real, -1), places.where(is_real, 0)
    return _into("batch_indices", batch_indices, requests), _into("positions", positions, places)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Write ``[tokens, kv_heads, head_dim]`` at each token's position. One outside its request's pages is skipped."""
    cache = KVCache(*paged(paged_kv_cache, is_head_major(kv_layout)))
    page_size, device = cache.k.shape[1], cache.k.device
    for name, new, pool in (("append_key", append_key, cache.k), ("append_value", append_value, cache.v)):
        checks.tensor(name, new, ("tokens", *pool.shape[2:]), (*checks.FLOATS, *FP8), device)
    requests = indices("batch_indices", batch_indices, append_key.shape[:1], device)
    positions = indices("positions", positions, requests.shape, device)
    indptr = edges("kv_indptr", kv_indptr, device)
    first, stop = (look_up(side, requests, positions >= 0) for side in (indptr[:-1], indptr[1:]))
    places = first + positions // page_size
    pages = look_up(indices("kv_indices", kv_indices, ("pages",), device), places, (first >= 0) & (places < stop))
    if append_key.dtype in FP8:  # which bfloat16 holds exactly
        append_key, append_value = append_key.bfloat16(), append_value.bfloat16()
    cache.append(append_key, append_value, slots_of(pages, positions, page_size))


def _into(name: str, out: Tensor | None, values: Tensor) -> Tensor:
    if out is None:
        return values
    checks.tensor(name, out, values.shape, (values.dtype,), values.device)
    return write(out, values)
