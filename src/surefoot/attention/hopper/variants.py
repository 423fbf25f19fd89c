"""Declares the `hopper` backend's kernels. It shares `plan`, `finish` and `append` with the portable one."""

from surefoot.attention.hopper.kernels.arguments import BOX_SLOTS, HopperConstants, Maps
from surefoot.attention.hopper.tiles import Shape, Shapes, plan_tilings
from surefoot.attention.spec import AttentionSpec
from surefoot.attention.tiles import choose_tilings
from surefoot.attention.variants import AttentionVariants, attention_variants
from surefoot.devices import Gpu
from surefoot.runtime.variant import Variant, tensor_map

_WIDEST_SWIZZLE = 128  # bytes


def box_of(spec: AttentionSpec) -> tuple[int, int, int, int]:
    """What one TMA copy takes from ``[pages, kv_heads, page_size, head_dim]``."""
    return 1, 1, BOX_SLOTS, min(spec.head_dim, _WIDEST_SWIZZLE // spec.cache_dtype.itemsize)


def hopper_variants(spec: AttentionSpec, shapes: Shapes, gpu: Gpu) -> AttentionVariants:
    portable = attention_variants(spec, choose_tilings(spec, gpu), gpu)
    prefill_rows = plan_tilings(spec, shapes, gpu).prefill.rows
    narrow, wide = (_attend(spec, shape, prefill_rows, portable.decode) for shape in shapes)
    return portable._replace(decode=narrow, prefill=wide)


def _attend(spec: AttentionSpec, shape: Shape, prefill_rows: int, portable: Variant) -> Variant:
    box = box_of(spec)
    cache = tensor_map(spec.cache_dtype, box, swizzle=box[-1] * spec.cache_dtype.itemsize)
    common = portable.constants._replace(
        ROWS=shape.rows, KEYS=shape.keys, PARTS=prefill_rows // shape.rows, WARM_KEYS=shape.warm_keys
    )
    constants = HopperConstants(
        **common._asdict(),
        STAGES=shape.stages,
        FP8_STAGES=shape.fp8_stages,
        Q_STAGES=shape.q_stages,
        HOLD_Q=shape.hold_q,
        TURNS=shape.turns,
        OVERLAPS=shape.overlaps,
        CONSUMER_REGISTERS=shape.registers.consumer,
        PRODUCER_REGISTERS=shape.registers.producer,
        WIDENER_REGISTERS=shape.registers.widener,
    )
    parameters = (Maps(cache, cache), *portable.parameters)
    module = "surefoot.attention.hopper.kernels.attend"
    return Variant(module, "attend", parameters, constants, registers=shape.mean_registers, strict=portable.strict)
