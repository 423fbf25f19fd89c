"""The requests of one step."""

from dataclasses import KW_ONLY, dataclass, replace

import torch

from surefoot import checks
from surefoot.errors import InputError


@dataclass(frozen=True, eq=False)
class Batch:
    """Integer tensors on the device, describing any mix of prefill, draft verification and decode.

    cu_seqlens_q:  ``[requests + 1]``; request r owns rows ``cu_seqlens_q[r]:cu_seqlens_q[r + 1]`` of q.
    seq_lens:      ``[requests]``; its number of keys, the new tokens included.
    block_table:   ``[requests, pages per request]``; its pages, in order.
    kv_starts:     ``[requests]``; the slot of its first key, counted through its pages. Default 0.
    key_stops:     ``[tokens]``; a query also sees its request's later keys before this position, as in an image.
    max_query_len: a hint that lets a decode-only step skip a launch. A wrong one costs time, not correctness.
    """

    cu_seqlens_q: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    _: KW_ONLY
    kv_starts: torch.Tensor | None = None
    key_stops: torch.Tensor | None = None
    max_query_len: int | None = None

    def __post_init__(self) -> None:
        checks.tensor("seq_lens", self.seq_lens, ("requests",), checks.INTEGERS)
        requests, device = self.seq_lens.shape[0], self.seq_lens.device
        checks.tensor("cu_seqlens_q", self.cu_seqlens_q, (requests + 1,), checks.INTEGERS, device)
        checks.tensor("block_table", self.block_table, (requests, "pages per request"), checks.INTEGERS, device)
        if self.kv_starts is not None:
            checks.tensor("kv_starts", self.kv_starts, (requests,), checks.INTEGERS, device)
        if self.key_stops is not None:
            checks.tensor("key_stops", self.key_stops, ("tokens",), checks.INTEGERS, device)
        if self.max_query_len is not None:
            checks.integer("max_query_len", self.max_query_len, 0, 2**63 - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class OffsetBatch(Batch):
    """For `paged_attention` only. Request r has ``seq_lens[r] - key_offsets[r]`` keys.

    The plan kernel subtracts them, which saves a launch. They must be int32, contiguous and on the cache's device.
    """

    key_offsets: torch.Tensor | None


def batch_of_key_ranges(
    cu_seqlens_q: torch.Tensor,
    key_ranges: tuple[torch.Tensor | None, torch.Tensor],
    block_table: torch.Tensor,
    kv_starts: torch.Tensor | None,
    max_query_len: int,
) -> Batch:
    """For `paged_attention`, from each request's first key (None for 0) and its end, where lengths are not at hand."""
    firsts, ends = key_ranges
    options = {"kv_starts": kv_starts, "key_offsets": firsts}
    return OffsetBatch(cu_seqlens_q, ends, block_table, max_query_len=max_query_len, **options)


def batch_of_ragged(cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, max_query_len: int | None = None) -> Batch:
    """For requests whose keys lie end to end in one page."""
    starts = cu_seqlens_k[:-1]
    table = starts.new_zeros(len(starts), 1)
    return Batch(cu_seqlens_q, cu_seqlens_k.diff(), table, kv_starts=starts, max_query_len=max_query_len)


def without_offsets(batch: Batch, key_offsets: torch.Tensor | None) -> Batch:
    return batch if key_offsets is None else replace(batch, seq_lens=batch.seq_lens - key_offsets)


def as_int32(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With a last stride of 1."""
    if tensor.dtype == torch.int32 and tensor.device == device and tensor.stride(-1) == 1:
        return tensor
    if tensor.dtype == torch.int64:  # a value past 32 bits must stay out of range, not wrap into it
        tensor = tensor.clamp(-(2**31), 2**31 - 1)
    return tensor.to(device, torch.int32).contiguous()


def tensors_of(batch: Batch) -> dict[str, torch.Tensor]:
    names = "cu_seqlens_q", "seq_lens", "block_table", "kv_starts", "key_stops"
    return {name: tensor for name in names if (tensor := getattr(batch, name)) is not None}


def require_key_stops_for(tokens: int, key_stops: torch.Tensor) -> None:
    if key_stops.shape[0] < tokens:
        raise InputError(f"key_stops has {key_stops.shape[0]} entries, and q has {tokens} rows; give one for each.")
