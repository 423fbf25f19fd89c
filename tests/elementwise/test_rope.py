"""`Rope`. Each check also holds the cache, bit for bit, to what `KVCache.append` writes."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.elementwise.backends import torch_backend
from tests.elementwise.cases import ALIGNED, E4M3, E5M2, MISALIGNED, RopeCase, calls_to_the_twin, each_dtype, laid_out
from tests.linear.case import same_bits, skip_unless_served
from tests.support import DEVICE, HALF, HAS_GPU, ints

each_style = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@each_style
@pytest.mark.parametrize(
    ("dim", "pairs"), [(16, 8), (64, 32), (80, 16), (96, 48), (128, 64), (128, 32), (192, 96), (256, 32), (512, 256)]
)
def test_every_size_class_whole_and_partial(monkeypatch, backend, dim, pairs, interleaved):
    calls, case = calls_to_the_twin(monkeypatch), RopeCase(dim, pairs, tokens=2, norms="qk", interleaved=interleaved)
    case.check(case.rope(backend))
    assert len(calls) == (backend == "torch")


@each_dtype
@pytest.mark.parametrize("norms", ["", "q", "k"])
def test_types_and_norms_without_a_cache(backend, dtype, norms):
    skip_unless_served(backend, dtype)
    case = RopeCase(norms=norms, dtype=dtype)
    case.check(case.rope(backend), writes=False)


@pytest.mark.parametrize("heads", [(1, 1), (8, 8), (17, 9), (0, 2), (2, 0)])
def test_heads_that_fill_a_program_or_not(backend, heads):
    case = RopeCase(128, tokens=2, heads=heads)
    case.check(case.rope(backend))


def test_without_positions_each_token_has_its_own_row(backend):
    case = RopeCase()
    case.positions = None
    case.check(case.rope(backend))


@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64], ids=str)
def test_the_cache_with_scales_at_which_some_values_saturate(backend, kv_dtype, slot_dtype):
    if backend == "triton" and kv_dtype == E5M2 and not HAS_GPU:
        pytest.skip("the interpreter rounds to e5m2 wrongly")
    case = RopeCase(96, kv_dtype=kv_dtype, norms="k")
    case.slots, case.scales = case.slots.to(slot_dtype), case.scales or {"k_scale": 0.3}
    case.check(case.rope(backend))


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("layout", ["contiguous", "shifted"])
def test_tokens_past_the_slots_are_rotated_and_not_written(backend, count, layout):
    case = RopeCase()
    case.slots = case.slots[:count]
    case.check(case.rope(backend), layout)


def test_junk_positions_are_clamped_and_junk_slots_are_skipped(backend):
    case, far = RopeCase(tokens=8, heads=(1, 1)), [2**31, 2**32 + 1, 2**63 - 1, -(2**63), -(2**32)]
    case.positions = ints([-1, case.ROWS, 3, *far], torch.int64).repeat_interleave(2)[::2]
    case.slots = ints([-1, case.SLOTS, case.SLOTS - 1, *far], torch.int64).repeat_interleave(2)[::2]
    case.check(case.rope(backend))


def test_the_setting_that_checks_slots(backend, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CHECK", "on")
    case = RopeCase()
    (q, k, v), slots = case.split(), ints([0, -1, case.SLOTS])
    with pytest.raises(sf.InputError, match="slots"):
        case.rope(backend)(q, k, case.cos, case.sin, case.positions, v=v, cache=case.cache(), slots=slots)


@pytest.mark.parametrize("layout", ALIGNED + MISALIGNED)
def test_any_strides_are_served_and_only_misaligned_ones_by_the_twin(monkeypatch, layout):
    calls, case = calls_to_the_twin(monkeypatch), RopeCase(tokens=2)
    case.check(case.rope("triton"), layout)
    case.cos, case.sin = laid_out(case.cos, layout), laid_out(case.sin, layout)
    case.check(case.rope("triton"))
    assert len(calls) == 2 * (layout in MISALIGNED)


def test_tables_of_different_strides():
    case = RopeCase()
    case.sin = case.sin.contiguous()
    case.check(case.rope("triton"))


@each_style
def test_a_count_of_pairs_that_the_kernel_lacks_keeps_the_write_that_does_not_wait(monkeypatch, interleaved):
    monkeypatch.delattr(torch_backend, "append_with_torch")
    case = RopeCase(80, 10, interleaved=interleaved)
    case.check(case.rope("triton"))


def test_no_tokens(backend):
    case = RopeCase(tokens=0)
    case.check(case.rope(backend))
    case.positions = None
    case.check(case.rope(backend))


def test_positions_that_bfloat16_cannot_tell_apart(backend):
    dtype, angles = HALF if backend == "triton" else torch.bfloat16, torch.arange(300.0, device=DEVICE)
    cos, sin = (each[:, None].repeat(1, 8).to(dtype) for each in (angles.cos(), angles.sin()))
    q = torch.zeros(2, 1, 16, dtype=dtype, device=DEVICE)
    q[..., 0] = 1
    sf.Rope(16, dtype=dtype, device=DEVICE, backend=backend)(q, q.clone(), cos, sin, ints([256, 257], torch.int64))
    expected = torch.tensor([[math.cos(position), math.sin(position)] for position in (256, 257)])
    assert torch.equal(q[:, 0, ::8].cpu(), expected.to(dtype))


@each_style
def test_a_token_has_the_same_bits_alone_and_among_others(backend, interleaved):
    case = RopeCase(tokens=5, norms="qk", interleaved=interleaved)
    case.qkv[1] = torch.nan
    rope, together = case.rope(backend), case.split()[:2]
    rope(*together, case.cos, case.sin, case.positions)
    for rows in (slice(0, 1), slice(2, 5)):
        apart = [each[rows] for each in case.split()[:2]]
        rope(*apart, case.cos, case.sin, case.positions[rows])
        assert all(map(same_bits, apart, (each[rows] for each in together)))


@settings(max_examples=15)
@given(seed=st.integers(0, 999))
def test_any_shape(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    dim = 8 * dice.randint(2, 40)
    pairs, heads = 8 * dice.randint(1, dim // 16), (dice.randint(1, 9), dice.randint(1, 3))
    options = {"norms": dice.choice(["", "qk"]), "kv_dtype": dice.choice([None, E4M3])}
    case = RopeCase(dim, pairs, tokens=dice.randint(1, 2), heads=heads, interleaved=dice.random() < 0.5, **options)
    case.check(case.rope("triton"), dice.choice(ALIGNED))
