"""Attention's tiles fit every kind of GPU, for unusual specs too. No GPU need be present."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.ops.attention.backends.hopper_tiles import choose_hopper_tilings
from surefoot.ops.attention.backends.hopper_variants import hopper_variants
from surefoot.ops.attention.backends.tiles import Tilings, choose_tilings, shared_bytes
from surefoot.ops.attention.backends.variants import append_variants, attention_variants, merge_variant
from tests.runtime.targets import SLOW_TARGETS, TARGETS, compiled_shared_bytes

USUAL = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128)
DEMANDING = {
    "every option": sf.AttentionSpec(
        q_heads=64, kv_heads=2, head_dim=72, page_size=None, kv_dtype=torch.float8_e5m2, softcap=30, alibi=True
    ),
    "wide": sf.AttentionSpec(q_heads=16, kv_heads=8, head_dim=256, dtype=torch.float16),
    "invariant": replace(USUAL, batch_invariant=True),
    "invariant and wide": sf.AttentionSpec(q_heads=16, kv_heads=8, head_dim=256, batch_invariant=True),
    "MLA": sf.AttentionSpec(q_heads=128, kv_heads=1, head_dim=576, v_head_dim=512),
    "MLA's prefill": sf.AttentionSpec(q_heads=16, kv_heads=16, head_dim=192, v_head_dim=128, page_size=None),
    "widest": sf.AttentionSpec(q_heads=8, kv_heads=2, head_dim=512, dtype=torch.float32),
}
HOPPER_HEADS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512), (576, 512)]
# Between them, they have all that can be added to the plain kernel.
QUICK_HOPPER = ((96, 96), torch.float8_e4m3fn, True, 1), ((576, 512), None, False, 16)


def on_targets(demanding, quick):
    """The demanding specs are slow tests, except for the target named ``quick``."""

    def is_quick(spec, arch):
        return arch == quick or (spec is USUAL and arch not in SLOW_TARGETS)

    cases = [
        pytest.param(gpu, spec, id=f"{name}-{arch}", marks=() if is_quick(spec, arch) else pytest.mark.slow)
        for name, spec in {"usual": USUAL, **demanding}.items()
        for arch, gpu in TARGETS.items()
    ]
    return pytest.mark.parametrize(("gpu", "spec"), cases)


@on_targets({"invariant": DEMANDING["invariant"]}, quick="sm90")
def test_the_small_attention_kernels(gpu, spec):
    variants = attention_variants(spec, choose_tilings(spec, gpu), gpu)
    for variant in (
        variants.plan,
        variants.combine,
        *append_variants(spec, gpu),
        merge_variant(128, torch.bfloat16, gpu),
    ):
        assert compiled_shared_bytes(variant, gpu) <= 32 << 10


@on_targets(DEMANDING, quick="sm120")  # of NVIDIA's, it has the least shared memory
def test_decode_and_prefill_stay_within_the_bound_that_chose_their_tiles(gpu, spec):
    tilings = choose_tilings(spec, gpu)
    variants = attention_variants(spec, tilings, gpu)
    for variant, tiling in zip((variants.decode, variants.prefill), tilings, strict=True):
        assert compiled_shared_bytes(variant, gpu) <= shared_bytes(tiling, spec, gpu), variant.describe()


@pytest.mark.parametrize(
    ("dims", "kv_dtype", "batch_invariant", "page_size"),
    [
        pytest.param(*case, marks=() if case in QUICK_HOPPER else pytest.mark.slow)
        for case in product(HOPPER_HEADS, [None, torch.float8_e4m3fn], [False, True], [16, 1])
        if not (case[2] and case[0][1] == 512)
    ],
    ids=str,
)
def test_the_hopper_kernels(dims, kv_dtype, batch_invariant, page_size):
    options = {"dtype": torch.float16, "softcap": 30, "alibi": True} if dims[0] == 64 else {}
    spec = sf.AttentionSpec(q_heads=28, kv_heads=4, head_dim=dims[0], v_head_dim=dims[1], kv_dtype=kv_dtype, **options)
    spec = replace(spec, batch_invariant=batch_invariant, page_size=page_size)
    variants = hopper_variants(spec, choose_hopper_tilings(spec), GPUS["h100"])
    assert not batch_invariant or variants.decode.constants.BLOCK_N == variants.prefill.constants.BLOCK_N
    for variant in (variants.decode, variants.prefill):
        assert compiled_shared_bytes(variant, GPUS["h100"]) > 0


@given(
    gpu=st.sampled_from(list(GPUS.values())),
    group=st.integers(1, 128),
    head_dim=st.integers(1, 72).map(lambda eighths: 8 * eighths),
    v_head_dim=st.integers(1, 64).map(lambda eighths: 8 * eighths),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    kv_dtype=st.sampled_from([None, torch.float8_e5m2]),
    batch_invariant=st.booleans(),
)
def test_any_spec_gets_tiles_that_fit_any_gpu(gpu, group, head_dim, v_head_dim, dtype, kv_dtype, batch_invariant):
    spec = sf.AttentionSpec(q_heads=group, kv_heads=1, head_dim=8, dtype=dtype, kv_dtype=kv_dtype)
    spec = replace(spec, head_dim=head_dim, v_head_dim=v_head_dim, batch_invariant=batch_invariant)
    decode, prefill = choose_tilings(spec, gpu)
    variants = attention_variants(spec, Tilings(decode, prefill), gpu)
    assert not batch_invariant or variants.decode == variants.prefill
    assert prefill.block_m % decode.block_m == 0
    assert all(shared_bytes(tiling, spec, gpu) <= gpu.shared_bytes for tiling in (decode, prefill))
