"""Declares the attention kernels. No count of heads, and no batch, is among their constants."""

from typing import NamedTuple

import torch

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.tensors import alignment
from surefoot.ops.attention.backends.tiles import SMALLEST, Tiling, Tilings, head_blocks, padded_dim
from surefoot.ops.attention.kernels import arguments as args
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.fits import stored_dtype
from surefoot.runtime.variant import F32, I32, I64, Parameters, Type, Variant, parameters, pointer, stride

KERNELS = "surefoot.ops.attention.kernels"
_ELEMENTS_PER_PROGRAM = 4096  # in the kernels that only move data: 32 for each of 128 threads
#: Of the weights, for each program. 16 heads then leave half of an H100's SMs free for attention to start on.
_PROJECTED_ELEMENTS, _PROJECTED_HEAD_DIM = 16_384, 128

_INTS, _FLOATS = pointer(torch.int32), pointer(torch.float32)
_RECORDS = pointer(torch.int32, 16)
_SIZES = args.Sizes(I32, I32)
_LSE = args.Lse(_FLOATS, stride())
_MASK_ARGS = args.MaskArgs(I32, I32, _INTS)
_GQA_SIZES = args.GqaSizes(I32, I32, I32, I32, I32)
_SCALE = args.Scale(F32, _FLOATS)
_TABLE = args.BlockTable(_INTS, stride(), I32, I32, I32, I32, I32, I32)
_SCORE_ARGS = args.ScoreArgs(F32, F32, _FLOATS, _FLOATS)
_WORK = args.WorkList(_RECORDS, _RECORDS, _RECORDS, _RECORDS, _RECORDS, pointer(torch.float32, 16), _FLOATS, I32)
_CHOICE = args.QueueChoice(I32, I32, I32)
_QUEUE = args.QueueParams(
    _INTS, _INTS, _INTS, _INTS, _INTS, _INTS, I32, I32, I32, I32, I32, F32, F32, F32, F32, F32, F32
)


class AttentionVariants(NamedTuple):
    plan: Variant
    decode: Variant
    prefill: Variant
    combine: Variant


def attention_variants(spec: AttentionSpec, tilings: Tilings, gpu: Gpu) -> AttentionVariants:
    return AttentionVariants(
        _plan(spec, gpu),
        _attend(spec, tilings.decode, tilings, gpu),
        _attend(spec, tilings.prefill, tilings, gpu),
        _combine(spec, gpu),
    )


def appended_dims(spec: AttentionSpec) -> list[tuple[int, int]]:
    """The head sizes that `append` may be given. Where V is a view of K, it writes V and the rest of K."""
    rest = spec.head_dim - spec.value_dim
    return [(k_dim, spec.value_dim) for k_dim in (spec.head_dim, rest) if k_dim > 0]


def append_variants(spec: AttentionSpec, gpu: Gpu) -> list[Variant]:
    return [append_variant(*dims, spec.dtype, spec.cache_dtype, gpu) for dims in appended_dims(spec)]


def append_variant(k_dim: int, v_dim: int, dtype: torch.dtype, cache_dtype: torch.dtype, gpu: Gpu) -> Variant:
    blocks, largest = (padded_dim(k_dim), padded_dim(v_dim)), torch.finfo(cache_dtype).max
    heads = min(8, _ELEMENTS_PER_PROGRAM // (4 * max(blocks)))
    constants = args.AppendConstants(k_dim, blocks[0], v_dim, blocks[1], 4, heads, largest, gpu.has_pdl)
    rows, slots = _head_tensor(dtype), args.Slots(_INTS, I32, I32, I64)
    declared = parameters(k_new=rows, v_new=rows, slots=slots, sizes=_SIZES) + _cache(k_dim, v_dim, cache_dtype, gpu)
    return Variant(f"{KERNELS}.append", "append", declared, constants)


def merge_variant(head_dim: int, dtype: torch.dtype, gpu: Gpu) -> Variant:
    dims, rows = padded_dim(head_dim), _head_tensor(dtype)
    constants = args.MergeConstants(head_dim, dims, _ELEMENTS_PER_PROGRAM // (2 * dims), gpu.has_pdl)
    declared = parameters(out_a=rows, lse_a=_LSE, out_b=rows, lse_b=_LSE, out=rows, lse=_LSE, sizes=_SIZES)
    # Strict, or an FMA would leave the greater LSE's rounding error in its weight.
    return Variant(f"{KERNELS}.merge", "merge", declared, constants, strict=True)


def projection_variants(spec: AttentionSpec, gpu: Gpu) -> list[Variant]:
    """Into a latent's space and out of it. With batch invariance the count of tokens may not choose a kernel."""
    heads, rows, size = head_blocks(spec), _head_tensor(spec.dtype), Type("i32", 8)
    if not heads.is_latent or spec.batch_invariant or spec.dtype == torch.float32:
        return []
    declared = parameters(x=rows, weights=args.HeadWeights(*rows, size, size, size), out=rows, sizes=_SIZES)
    tiles = (
        args.ProjectConstants(SMALLEST, k, _PROJECTED_ELEMENTS // k, is_k_major, gpu.has_pdl)
        for k, is_k_major in ((_PROJECTED_HEAD_DIM, False), (heads.v, True))
    )
    return [Variant(f"{KERNELS}.project", "project", declared, tile, max_carveout=True) for tile in tiles]


def _plan(spec: AttentionSpec, gpu: Gpu) -> Variant:
    requests = args.Requests(_INTS, _INTS, _INTS, _INTS, I32, I32, I32, I32, I32)
    declared = parameters(batch=requests, mask_args=_MASK_ARGS, work=_WORK, decode=_QUEUE, prefill=_QUEUE)
    constants = args.PlanConstants(BLOCK=256, INVARIANT=spec.batch_invariant, PDL=gpu.has_pdl)
    # With no figure for the registers, ptxas spills some to make room for more programs. There are only two.
    return Variant(f"{KERNELS}.plan", "plan", declared, constants, warps=8, registers=128)


def _attend(spec: AttentionSpec, tiling: Tiling, tilings: Tilings, gpu: Gpu) -> Variant:
    heads = head_blocks(spec)
    constants = args.AttendConstants(
        HEAD_DIM=spec.head_dim,
        BLOCK_D=heads.qk,
        BLOCK_TAIL=heads.tail,
        BLOCK_DV=heads.v,
        LATENT=heads.is_latent,
        HEAD_DIM_V=spec.value_dim,
        WHOLE_PAGES=spec.page_size is not None and tiling.block_n % spec.page_size == 0,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        SOFTCAP=bool(spec.softcap),
        ALIBI=spec.alibi,
        INVARIANT=spec.batch_invariant,
        PARTS=tilings.prefill.block_m // tiling.block_m,
        PREFETCH_N=tiling.prefetch_n if gpu.has_pdl else 0,
        PDL=gpu.has_pdl,
    )
    declared = (
        _cache(spec.head_dim, spec.value_dim, spec.cache_dtype, gpu)
        + parameters(q=_head_tensor(spec.dtype))
        + _shared_with_combine(spec)
        + parameters(choice=_CHOICE)
    )
    return Variant(
        f"{KERNELS}.attend", "attend", declared, constants, tiling.warps, tiling.stages, strict=spec.batch_invariant
    )


def _combine(spec: AttentionSpec, gpu: Gpu) -> Variant:
    dims = padded_dim(spec.value_dim)
    elements = min((16 if spec.batch_invariant else 32) * dims, _ELEMENTS_PER_PROGRAM)
    constants = args.CombineConstants(
        spec.value_dim, dims, elements, spec.batch_invariant, gpu.has_pdl, gpu.arch == "sm90"
    )
    declared = parameters(v_scale=_SCALE) + _shared_with_combine(spec)
    # With no more registers, two programs can wait on an SM beside a decode's.
    return Variant(f"{KERNELS}.combine", "combine", declared, constants, registers=128, strict=spec.batch_invariant)


def _shared_with_combine(spec: AttentionSpec) -> Parameters:
    out = _head_tensor(spec.dtype)
    return parameters(
        table=_TABLE, mask_args=_MASK_ARGS, out=out, lse=_LSE, sizes=_GQA_SIZES, work=_WORK, score_args=_SCORE_ARGS
    )


def _head_tensor(dtype: torch.dtype) -> args.HeadTensor:
    step = stride(16 // dtype.itemsize)
    return args.HeadTensor(pointer(dtype, 16), step, step)


def _cache(k_dim: int, v_dim: int, dtype: torch.dtype, gpu: Gpu) -> Parameters:
    k, v = _cache_tensor(k_dim, dtype, gpu), _cache_tensor(v_dim, dtype, gpu)
    return parameters(k=k, k_scale=_SCALE, v=v, v_scale=_SCALE)


def _cache_tensor(head_dim: int, dtype: torch.dtype, gpu: Gpu) -> args.CacheTensor:
    unit = alignment(head_dim, dtype)
    step = stride(unit // dtype.itemsize)
    return args.CacheTensor(pointer(stored_dtype(dtype, gpu), unit), step, step, step)
