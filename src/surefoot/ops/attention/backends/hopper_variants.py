"""Declares the `hopper` backend's kernels. It shares `plan`, `combine` and `append` with the portable one."""

from dataclasses import replace

import torch

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.hopper_tiles import HopperTiling, HopperTilings, gathers, plan_tilings
from surefoot.ops.attention.backends.tiles import choose_tilings
from surefoot.ops.attention.backends.variants import KERNELS, AttentionVariants, attention_variants
from surefoot.ops.attention.kernels.hopper.arguments import (
    BOX_SLOTS,
    TALL_BOX_SLOTS,
    Codes,
    HopperConstants,
    Maps,
    head_pieces,
)
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.variant import I32, Variant, parameters, tensor_map


def box_of(head_dim: int, itemsize: int, slots: int) -> tuple[int, int, int, int]:
    """What one TMA copy takes from ``[pages, kv_heads, page_size, head_dim]``: up to 128 bytes of a head's piece."""
    return 1, 1, slots, min(128 // itemsize, head_pieces(head_dim)[0])


def has_tall_boxes(spec: AttentionSpec, tiling: HopperTiling) -> bool:
    """Whether the kernel has the code to copy them. It does so only from pages that they divide."""
    may_gather = gathers(spec) or spec.batch_invariant  # and then a loader has no registers for a third way
    return tiling.tall_boxes and tiling.block_n >= TALL_BOX_SLOTS and not may_gather


def hopper_variants(spec: AttentionSpec, tilings: HopperTilings, gpu: Gpu) -> AttentionVariants:
    if spec.cache_dtype == torch.float8_e5m2:  # see `Codes`
        spec = replace(spec, kv_dtype=torch.float8_e4m3fn)
    portable = attention_variants(spec, choose_tilings(spec, gpu), gpu)
    prefill_rows = plan_tilings(spec, tilings, gpu).prefill.block_m
    decode, prefill = (_attend(spec, tiling, prefill_rows, portable.decode) for tiling in tilings)
    return portable._replace(decode=decode, prefill=prefill)


def _attend(spec: AttentionSpec, tiling: HopperTiling, prefill_rows: int, portable: Variant) -> Variant:
    itemsize = spec.cache_dtype.itemsize
    dims = spec.head_dim, spec.value_dim
    boxes = (box_of(dim, itemsize, slots) for slots in (BOX_SLOTS, TALL_BOX_SLOTS) for dim in dims)
    maps = Maps(*(tensor_map(spec.cache_dtype, box, swizzle=box[-1] * itemsize) for box in boxes))
    common = portable.constants._replace(
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        PARTS=prefill_rows // tiling.block_m,
        PREFETCH_N=tiling.prefetch_n,
    )
    constants = HopperConstants(
        **{name: value for name, value in common._asdict().items() if name in HopperConstants._fields},
        WIDE=tiling.is_wide,
        SWAP_AB=tiling.swap_ab,
        GATHERS=gathers(spec),
        TALL_BOXES=has_tall_boxes(spec, tiling),
        STAGES=tiling.stages,
        FP8_STAGES=tiling.fp8_stages,
        Q_STAGES=tiling.q_stages,
        Q_IN_REGS=tiling.q_in_regs,
        Q_FIRST_IN_REGS=tiling.q_first_in_regs,
        PINGPONG=tiling.pingpong,
        INTRA_WG_OVERLAP=tiling.intra_wg_overlap,
        CONSUMER_REGISTERS=tiling.registers.consumer,
        PRODUCER_REGISTERS=tiling.registers.producer,
        UPCAST_REGISTERS=tiling.registers.upcaster,
    )
    declared, registers = parameters(maps=maps, codes=Codes(I32)) + portable.parameters, tiling.mean_registers
    return Variant(
        f"{KERNELS}.hopper.attend", "attend", declared, constants, registers=registers, strict=portable.strict
    )
