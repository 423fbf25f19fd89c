"""Tile shapes: the ones measured on the H100, and the rule that shrinks them to fit any GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from surefoot.devices import Gpu
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.variant import next_power_of_2

SMALLEST = 16  # the least extent of a matrix product
_NARROWEST_LATENT = 256
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each resident program


class Costs(NamedTuple):
    """What the plan weighs a split against. Times are in keys: one is a worker's time per key when all are busy."""

    item: int  # starting and finishing an item
    merge: int  # having any splits to merge
    saturation: float  # the share of the workers that can use the whole GPU
    jitter: float = 0.0  # how late the slowest worker ends, as a share of an item's time
    vector: float = 0.0  # writing one partial result, and reading it again
    stagger: float = 0.0  # more jitter where workers come from the other queue, each at its own time


@dataclass(frozen=True)
class Tiling:
    block_m: int  # packed query rows in a tile
    block_n: int  # keys in a block
    warps: int
    stages: int
    programs: int  # resident on one SM
    costs: Costs
    prefetch_n: int = 0  # keys that a worker prefetches while the kernel before it still runs


class Tilings(NamedTuple):
    decode: Tiling
    prefill: Tiling


_STREAMING = Costs(item=32, merge=48, saturation=0.95)
_MULTIPLYING = Costs(item=128, merge=256, saturation=1.0)

# By the wider of `HeadBlocks`' qk and v, for 16-bit queries. Measured on an H100 80GB HBM3 with the cases of
# `surefoot bench`. The rows for 512 are not measured, and nor is any row with a V of another size.
_DECODE = {
    64: Tiling(
        block_m=16, block_n=64, warps=2, stages=3, programs=4, costs=_STREAMING._replace(saturation=0.8), prefetch_n=128
    ),
    128: Tiling(block_m=16, block_n=128, warps=4, stages=3, programs=1, costs=_STREAMING, prefetch_n=128),
    256: Tiling(block_m=16, block_n=64, warps=4, stages=3, programs=1, costs=_STREAMING, prefetch_n=64),
    512: Tiling(block_m=16, block_n=32, warps=4, stages=2, programs=2, costs=_STREAMING),
}
# Converting fp8 takes more warps than streaming 16-bit keys does. Measured at head dim 128.
_DECODE_FP8 = Tiling(block_m=16, block_n=32, warps=2, stages=4, programs=4, costs=_STREAMING, prefetch_n=64)
_PREFILL = {
    64: Tiling(block_m=128, block_n=64, warps=4, stages=3, programs=2, costs=_MULTIPLYING),
    128: Tiling(block_m=128, block_n=64, warps=8, stages=3, programs=1, costs=_MULTIPLYING),
    256: Tiling(block_m=128, block_n=64, warps=8, stages=2, programs=1, costs=_MULTIPLYING),
    512: Tiling(block_m=32, block_n=32, warps=8, stages=2, programs=1, costs=_MULTIPLYING),
}
# With batch invariance one kernel serves both queues, so no GPU or compiler can make them round differently. It holds
# two sets of sums, hence the shorter tiles.
_INVARIANT = {
    64: Tiling(block_m=64, block_n=64, warps=4, stages=3, programs=3, costs=_STREAMING),
    128: Tiling(block_m=64, block_n=64, warps=4, stages=3, programs=2, costs=_STREAMING),
    256: Tiling(block_m=64, block_n=32, warps=8, stages=3, programs=1, costs=_STREAMING),
    512: Tiling(block_m=16, block_n=32, warps=8, stages=2, programs=1, costs=_STREAMING),
}
# A latent's queries and sums both stay in registers. Of the tiles compiled for sm90, this is the largest whose loops
# spill none.
_LATENT = Tiling(block_m=16, block_n=32, warps=8, stages=3, programs=1, costs=_STREAMING)
# True float32 has no tensor cores, and its products live in registers.
_FLOAT32 = Tilings(
    Tiling(block_m=16, block_n=32, warps=4, stages=2, programs=2, costs=_STREAMING),
    Tiling(block_m=32, block_n=32, warps=8, stages=2, programs=2, costs=_MULTIPLYING),
)


def padded_dim(head_dim: int) -> int:
    return max(SMALLEST, next_power_of_2(head_dim))


class HeadBlocks(NamedTuple):
    """The powers of two that hold a head. Where V is narrower than K, a tail saves padding: 576 is 512 and 64."""

    qk: int
    tail: int  # 0 for none
    v: int
    is_latent: bool  # as in MLA, a block of K can serve as that of V. The tiles are sized for that


def head_blocks(spec: AttentionSpec) -> HeadBlocks:
    qk, tail, v = padded_dim(spec.head_dim), 0, padded_dim(spec.value_dim)
    if qk > max(v, spec.head_dim):
        qk, tail = qk // 2, padded_dim(spec.head_dim - qk // 2)
    return HeadBlocks(qk, tail, v, spec.value_dim < spec.head_dim and qk == v >= _NARROWEST_LATENT)


def choose_tilings(spec: AttentionSpec, gpu: Gpu) -> Tilings:
    heads = head_blocks(spec)
    dims = max(64, heads.qk, heads.v)
    if spec.batch_invariant or heads.is_latent:
        for_16_bits = _LATENT if heads.is_latent else _INVARIANT[dims]
        tiling = _fit(_FLOAT32.decode if spec.dtype == torch.float32 else for_16_bits, spec, gpu)
        return Tilings(tiling, replace(tiling, costs=_MULTIPLYING))
    decode, prefill = _FLOAT32 if spec.dtype == torch.float32 else (_DECODE[dims], _PREFILL[dims])
    if spec.dtype.itemsize == 2 and spec.cache_dtype.itemsize == 1 and dims <= 128:
        decode = _DECODE_FP8
    prefill = _fit(prefill, spec, gpu)
    # A decode tile takes a whole GQA group if it can, so that each key is read once. It divides a prefill tile.
    rows = min(max(decode.block_m, next_power_of_2(spec.group)), 32, prefill.block_m)
    return Tilings(_fit(replace(decode, block_m=rows), spec, gpu), prefill)


def shared_bytes(tiling: Tiling, spec: AttentionSpec, gpu: Gpu) -> int:
    """A bound on the shared memory that Triton gives the kernel. The cross-compile tests hold it to that."""
    heads, size = head_blocks(spec), spec.dtype.itemsize
    k_dims = heads.qk + heads.tail
    dims = max(k_dims, heads.v)
    if tiling.stages == 1 and gpu.arch.startswith("gfx"):  # the operands pass through it one at a time
        return max(tiling.block_m, tiling.block_n) * dims * size + 2048
    # The warpgroup instructions of Hopper and Blackwell read their operands from shared memory, which takes a buffer.
    asynchronous = gpu.capability in range(90, 120) and tiling.block_m >= 64
    buffers = max(1, tiling.stages - (not asynchronous))
    blocks = buffers * tiling.block_n * (k_dims + (0 if heads.is_latent else heads.v)) * spec.cache_dtype.itemsize
    converted = 0 if spec.cache_dtype == spec.dtype else (1 + asynchronous) * tiling.block_n * dims * size
    keeps_p = asynchronous and tiling.block_m >= SMALLEST * tiling.warps  # in registers: no two warps share a row
    q_and_p = tiling.block_m * (dims + (0 if keeps_p else tiling.block_n)) * size
    return blocks + converted + q_and_p + 2048


def _fit(tiling: Tiling, spec: AttentionSpec, gpu: Gpu) -> Tiling:
    for candidate in _ever_smaller(tiling):
        needed = shared_bytes(candidate, spec, gpu)
        if needed <= gpu.shared_bytes:
            break
    resident = (gpu.shared_bytes + _RESERVED_BYTES) // (needed + _RESERVED_BYTES)
    return replace(candidate, programs=max(1, min(candidate.programs, resident)))


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    """Gives up first what costs the least speed."""
    yield tiling
    for field, least in (("stages", 2), ("block_n", 32), ("block_m", 64), ("block_n", SMALLEST), ("block_m", SMALLEST)):
        while (value := getattr(tiling, field)) > least:
            tiling = replace(tiling, **{field: value - 1 if field == "stages" else value // 2})
            yield tiling
    yield replace(tiling, stages=1)
