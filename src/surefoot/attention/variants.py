"""Declares the attention kernels. A spec and a GPU decide the whole list; no batch ever adds to it."""

from typing import NamedTuple

import torch

from surefoot.attention.kernels import arguments as args
from surefoot.attention.layouts import alignment
from surefoot.attention.spec import AttentionSpec
from surefoot.attention.tiles import Tiling, Tilings, padded_dim
from surefoot.devices import Gpu
from surefoot.runtime.variant import F32, I32, I64, Variant, pointer, stride

_KERNELS = "surefoot.attention.kernels"
_ELEMENTS_PER_PROGRAM = 4096  # in the kernels that only move data: 32 for each of 128 threads

_INTS, _FLOATS = pointer(torch.int32), pointer(torch.float32)
_RECORDS = pointer(torch.int32, 16)
_EXTENT = args.Extent(I32, I32)
_LSE = args.Lse(_FLOATS, stride())
_VISIBILITY = args.Visibility(I32, I32)
_TABLE = args.Table(_INTS, stride(), I32, I32, I32)
_SCORING = args.Scoring(F32, F32, _FLOATS, _FLOATS)
_WORK = args.Work(_RECORDS, _RECORDS, _RECORDS, _RECORDS, _RECORDS, pointer(torch.float32, 16), _FLOATS, I32)
_CREW = args.Crew(I32, I32, I32)
_RECIPE = args.Recipe(_INTS, _INTS, _INTS, _INTS, _INTS, _INTS, I32, I32, I32, I32, I32, I32, F32, F32, F32, F32)


class AttentionVariants(NamedTuple):
    plan: Variant
    decode: Variant
    prefill: Variant
    finish: Variant
    append: Variant


def attention_variants(spec: AttentionSpec, tilings: Tilings, gpu: Gpu) -> AttentionVariants:
    return AttentionVariants(
        _plan(spec, gpu),
        _attend(spec, tilings.decode, tilings, gpu),
        _attend(spec, tilings.prefill, tilings, gpu),
        _finish(spec, gpu),
        append_variant(spec.head_dim, spec.dtype, spec.cache_dtype, gpu),
    )


def append_variant(head_dim: int, dtype: torch.dtype, cache_dtype: torch.dtype, gpu: Gpu) -> Variant:
    dims, rows, pool = padded_dim(head_dim), _rows(dtype), _pool(head_dim, cache_dtype)
    heads = min(8, _ELEMENTS_PER_PROGRAM // (4 * dims))
    constants = args.AppendConstants(head_dim, dims, 4, heads, torch.finfo(cache_dtype).max, gpu.has_pdl)
    parameters = (rows, rows, args.Slots(_INTS, I32, I32, I64), _EXTENT, pool, pool)
    return Variant(f"{_KERNELS}.append", "append", parameters, constants)


def merge_variant(head_dim: int, dtype: torch.dtype, gpu: Gpu) -> Variant:
    dims, result = padded_dim(head_dim), (_rows(dtype), _LSE)
    constants = args.MergeConstants(head_dim, dims, _ELEMENTS_PER_PROGRAM // (2 * dims), gpu.has_pdl)
    return Variant(f"{_KERNELS}.merge", "merge", (*result, *result, *result, _EXTENT), constants)


def _plan(spec: AttentionSpec, gpu: Gpu) -> Variant:
    requests = args.Requests(_INTS, _INTS, _INTS, _INTS, I32, I32, I32, I32, I32)
    parameters = (requests, _VISIBILITY, _WORK, _RECIPE, _RECIPE)
    constants = args.PlanConstants(BLOCK=256, INVARIANT=spec.batch_invariant, PDL=gpu.has_pdl)
    # With no figure for the registers, ptxas spills some to make room for more programs. There are only two.
    return Variant(f"{_KERNELS}.plan", "plan", parameters, constants, warps=8, registers=128)


def _attend(spec: AttentionSpec, tiling: Tiling, tilings: Tilings, gpu: Gpu) -> Variant:
    rows, pool = _rows(spec.dtype), _pool(spec.head_dim, spec.cache_dtype)
    constants = args.AttendConstants(
        HEAD_DIM=spec.head_dim,
        DIMS=padded_dim(spec.head_dim),
        GROUP=spec.group,
        PAGE_SIZE=spec.page_size or 0,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        SOFTCAP=bool(spec.softcap),
        ALIBI=spec.alibi,
        INVARIANT=spec.batch_invariant,
        PARTS=tilings.prefill.rows // tiling.rows,
        WARM_KEYS=tiling.warm_keys if gpu.has_pdl else 0,
        PDL=gpu.has_pdl,
    )
    parameters = (pool, pool, rows, _TABLE, _VISIBILITY, rows, _LSE, _EXTENT, _WORK, _SCORING, _CREW)
    return Variant(
        f"{_KERNELS}.attend", "attend", parameters, constants, tiling.warps, tiling.stages, strict=spec.batch_invariant
    )


def _finish(spec: AttentionSpec, gpu: Gpu) -> Variant:
    dims = padded_dim(spec.head_dim)
    vectors = min(16 if spec.batch_invariant else 32, _ELEMENTS_PER_PROGRAM // dims)
    constants = args.FinishConstants(spec.head_dim, dims, spec.group, vectors, spec.batch_invariant, gpu.has_pdl)
    parameters = (
        _pool(spec.head_dim, spec.cache_dtype),
        _TABLE,
        _VISIBILITY,
        _rows(spec.dtype),
        _LSE,
        _EXTENT,
        _WORK,
        _SCORING,
    )
    return Variant(f"{_KERNELS}.finish", "finish", parameters, constants, strict=spec.batch_invariant)


def _rows(dtype: torch.dtype) -> args.Rows:
    step = stride(16 // dtype.itemsize)
    return args.Rows(pointer(dtype, 16), step, step)


def _pool(head_dim: int, dtype: torch.dtype) -> args.Pool:
    unit = alignment(head_dim, dtype)
    step = stride(unit // dtype.itemsize)
    return args.Pool(pointer(dtype, unit), step, step, step, F32, _FLOATS)
