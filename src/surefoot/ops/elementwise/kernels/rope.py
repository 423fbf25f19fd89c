"""All that lies between the QKV product and attention: the heads' norms, RoPE and the cache write."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.append import load_slots, to_cached
from surefoot.ops.attention.kernels.arguments import CacheTensor, Scale, Sizes, Slots
from surefoot.ops.attention.kernels.paging import addresses
from surefoot.ops.elementwise.kernels.arguments import Angles, HeadCounts, NormWeight, RopeConstants, Rows, Shape
from surefoot.ops.elementwise.kernels.norm import inverse_rms, load_gains, start_of
from surefoot.runtime.kernels.common import is_given, prefetch
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def rope(
    q: Rows,
    k: Rows,
    v: Rows,
    shape: Shape,
    counts: HeadCounts,
    q_norm: NormWeight,
    k_norm: NormWeight,
    angles: Angles,
    slots: Slots,
    k_cache: CacheTensor,
    k_scale: Scale,
    v_cache: CacheTensor,
    v_scale: Scale,
    C: RopeConstants,
) -> None:
    """Normalises and rotates q and k in place, and writes k and v at the tokens' slots.

    Grid: (tokens, blocks of HEADS heads: those of q, then of k, then, if there is a cache, of v).
    """
    pdl_launch_dependents(C.PDL)
    token, q_blocks, kv_blocks = tl.program_id(0), tl.cdiv(counts.q, C.HEADS), tl.cdiv(counts.kv, C.HEADS)
    block = tl.program_id(1) - q_blocks
    if block < 0:
        _rotate_in_place(q, token, _heads(tl.program_id(1), C), counts.q, shape.width, q_norm, angles, C)
    elif block < kv_blocks:
        heads = _heads(block, C)
        keys = _rotate_in_place(k, token, heads, counts.kv, shape.width, k_norm, angles, C)
        _write_to_cache(k_cache, k_scale, keys, slots, token, heads, counts, shape.width, C)
    else:
        heads, dims = _heads(block - kv_blocks, C), tl.arange(0, C.BLOCK_D)[None, :]
        pdl_wait(C.PDL)
        values = tl.load(start_of(v, token, heads) + dims, (heads < counts.kv) & (dims < shape.width))
        _write_to_cache(v_cache, v_scale, values, slots, token, heads, counts, shape.width, C)


@triton.jit
def _heads(block: tl.tensor, C: RopeConstants) -> tl.tensor:
    return block * C.HEADS + tl.arange(0, C.HEADS)[:, None]


@triton.jit
def _rotate_in_place(
    x: Rows,
    token: tl.tensor,
    heads: tl.tensor,
    head_count: tl.tensor,
    head_dim: tl.tensor,
    norm: NormWeight,
    angles: Angles,
    C: RopeConstants,
) -> tl.tensor:
    """A pair (a, b) becomes (a cos - b sin, b cos + a sin). Each thread loads its elements' partners for itself."""
    dims = tl.arange(0, C.BLOCK_D)[None, :] + tl.zeros_like(heads)  # one shape, and so one layout, for every load
    if C.INTERLEAVED:
        is_first, pairs, partners = dims % 2 == 0, dims // 2, dims ^ 1
    else:
        is_first = dims < angles.pairs
        pairs = tl.max_contiguous(tl.multiple_of(dims - tl.where(is_first, 0, angles.pairs), [1, 8]), [1, 8])
        partners = tl.max_contiguous(tl.multiple_of(pairs + tl.where(is_first, angles.pairs, 0), [1, 8]), [1, 8])
    rotates, starts = dims < 2 * angles.pairs, start_of(x, token, heads)
    valid, has_norm = (heads < head_count) & (dims < head_dim), is_given(norm.base) | is_given(norm.wide)
    gains, partners_gains = load_gains(norm, dims, head_dim), load_gains(norm, partners, head_dim)
    if C.PDL:  # the position may still change, but if it does not, its angles are in the L2 when they are wanted
        likely = _row_of_angles(angles, token) + tl.minimum(tl.arange(0, 4) * (C.BLOCK_D // 8), angles.pairs - 1)
        prefetch(tl.join(angles.cos + likely, angles.sin + likely))

    pdl_wait(C.PDL)
    stored, others = tl.load(starts + dims, valid, 0.0), tl.load(starts + partners, valid & rotates, 0.0)
    row = _row_of_angles(angles, token)
    cos, sin = tl.load(angles.cos + row + pairs, rotates, 1.0), tl.load(angles.sin + row + pairs, rotates, 0.0)
    own, others = stored.to(tl.float32), others.to(tl.float32)
    if has_norm:
        scale = inverse_rms(stored, head_dim, norm.eps)
        own, others = own * scale * gains, others * scale * partners_gains
    rotated = (own * cos + tl.where(is_first, -others, others) * sin).to(stored.dtype)
    tl.debug_barrier()  # every partner has been read
    tl.store(starts + dims, rotated, valid)
    return rotated


@triton.jit
def _row_of_angles(angles: Angles, token: tl.tensor) -> tl.tensor:
    position = tl.load(angles.positions + token, is_given(angles.positions), token, volatile=True)
    return tl.minimum(tl.maximum(position, 0), angles.rows - 1) * angles.stride


@triton.jit
def _write_to_cache(
    cache: CacheTensor,
    scale: Scale,
    values: tl.tensor,
    slots: Slots,
    token: tl.tensor,
    heads: tl.tensor,
    counts: HeadCounts,
    head_dim: tl.tensor,
    C: RopeConstants,
) -> None:
    slot, dims = load_slots(slots, token, Sizes(counts.slots, counts.kv)), tl.arange(0, C.BLOCK_D)[None, :]
    if (slot >= 0) & (slot < slots.capacity):
        targets = addresses(cache, slot // slots.page_size, slot % slots.page_size, heads) + dims
        tl.store(targets, to_cached(values, cache, scale, C), (heads < counts.kv) & (dims < head_dim))
