"""Every backend against the float64 reference."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.attention.backends import variants
from tests.attention import reference
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HALF, HAS_GPU, floats, ints, sparse_storage

# A decode long enough to split, a prefill of several tiles, a draft, a chunk after a prefix, and the empty cases.
MIXED = [(1, 700), (150, 150), (0, 9), (3, 40), (1, 1), (20, 900), (2, 0), (12, 5)]
SMALL = [(1, 300), (40, 70), (2, 19)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False},
        {"window": 1},
        {"window": 100},
        {"softcap": 1.5},
        {"softcap": 1e6},
        {"softcap": 0},
        {"scale": 0.3},
        {"scale": -0.1},
        {"scale": 0.0},
        {"sinks": [0.5, -math.inf, 4.0, -2.0]},
        {"alibi_slopes": [0.5, 0.1, 0.01, 0.0]},
        {"alibi_slopes": [0.5, 0.1, 0.01, 0.0], "causal": False},
        {"window": 33, "softcap": 5.0, "sinks": [1.0, 2.0, 3.0, 0.0], "alibi_slopes": [0.2, 0.1, 0.05, 0.02]},
    ],
    ids=str,
)
def test_options_on_a_mixed_batch(backend, options):
    options = {name: floats(value) if isinstance(value, list) else value for name, value in options.items()}
    Scenario(MIXED, padding=3, **options).check(backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(backend, dtype):
    if dtype == torch.bfloat16 and backend == "triton" and not HAS_GPU:
        pytest.skip("the interpreter computes bfloat16 wrongly")
    Scenario(MIXED, dtype=dtype).check(backend)


@pytest.mark.parametrize("dim", [8, 72, 80, 96, 128, 256, 512])
def test_head_dims(backend, dim):
    Scenario(SMALL, dim=dim).check(backend)


def test_the_largest_float32_head(backend):
    Scenario(SMALL, dim=512, dtype=torch.float32).check(backend)


# No grouping; a group that does not divide a tile; one that fills a taller decode tile; one that needs several.
@pytest.mark.parametrize("heads", [(3, 3), (5, 1), (32, 1), (71, 1)], ids=str)
def test_gqa_ratios(backend, heads):
    Scenario([(1, 300), (9, 40), (2, 19)], heads=heads).check(backend)


def test_kv_heads_in_several_sections(kernel_backend):
    """The fewer the workers, the less work it takes to fill several."""
    tokens, heads = (1500, 256) if HAS_GPU else (130, 32)
    Scenario([(tokens, tokens)], heads=(heads, heads)).check(kernel_backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 512])
@pytest.mark.parametrize("others", [0, 5, 200])
def test_tiles_of_very_different_numbers_of_splits(gpu_backend, dim, others):
    requests = [(1 + index % 3, 300 + 1777 * index % 5000) for index in range(others)]
    Scenario([*requests[::2], (1, 150_000), *requests[1::2], (40, 9000)], heads=(5, 1), dim=dim).check(gpu_backend)


@pytest.mark.parametrize("page_size", [1, 7, 48, 256])
def test_page_sizes_with_a_first_key_inside_a_page(backend, page_size):
    Scenario(SMALL, page_size=page_size, kv_starts=[5, 0, 300]).check(backend)


@pytest.mark.parametrize(
    ("kv_dtype", "dim"),
    [(torch.float8_e4m3fn, 128), (torch.float8_e5m2, 72), (torch.float8_e5m2, 64), (torch.float8_e4m3fn, 256)],
    ids=str,
)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_fp8_cache_gives_the_dequantised_result(backend, kv_dtype, dim, as_tensors):
    scales = (floats([0.25]), floats(0.5)) if as_tensors else (0.25, 0.5)
    Scenario([(1, 700), (20, 900), (3, 5)], kv_dtype=kv_dtype, dim=dim, scales=scales).check(backend)


@pytest.mark.gpu
def test_an_e4m3_cache_as_gpus_without_the_type_read_and_write_it(nothing_loaded, monkeypatch):
    monkeypatch.setattr(variants, "stored_dtype", lambda dtype, gpu: torch.uint8 if dtype.itemsize == 1 else dtype)
    case = Scenario(SMALL, kv_dtype=torch.float8_e4m3fn, scales=(0.5, 2.0))
    new = torch.randn(2, 2, 64, device=DEVICE).to(HALF)
    case.cache.append(new, new, case.slots[0][:1].repeat(2))
    assert torch.equal(case.keys_and_values(0)[0][0], (new[1] * 2).to(torch.float8_e4m3fn).double() / 2)
    case.check("triton")


def test_fp8_cache_under_float32_queries(backend):
    Scenario(SMALL, dtype=torch.float32, kv_dtype=torch.float8_e4m3fn).check(backend)


@settings(max_examples=150 if HAS_GPU else 20)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 3) | st.integers(0, 80), st.integers(0, 900), st.integers(0, 20)), max_size=5
    ),
    window=st.none() | st.integers(1, 300),
    hint=st.none() | st.integers(0, 100),
    padding=st.integers(0, 2),
)
@pytest.mark.slow("triton")
def test_any_batch_with_any_hint(backend, requests, window, hint, padding):
    starts = [start for *_, start in requests] or None
    case = Scenario([request[:2] for request in requests], window=window, kv_starts=starts, padding=padding)
    old = case.batch
    case.batch = sf.Batch(old.cu_seqlens_q, old.seq_lens, old.block_table, kv_starts=old.kv_starts, max_query_len=hint)
    case.check(backend)


@pytest.mark.parametrize("causal", [True, False])
def test_dense_kv_with_left_padding(backend, causal):
    k, v = torch.randn(2, 3, 2, 50, 64, device=DEVICE).to(HALF).transpose(2, 3)  # head-major, as in Transformers
    q, starts = torch.randn(3, 50, 4, 64, device=DEVICE).to(HALF), [0, 17, 50]
    batch = sf.Batch(ints([0, 50, 100, 150]), 50 - ints(starts), ints([[0], [1], [2]]), kv_starts=ints(starts))
    out = sf.paged_attention(q.flatten(0, 1), sf.KVCache(k, v), batch, causal=causal, backend=backend)
    parts = [reference.attention(q[r], k[r, start:], v[r, start:], causal=causal)[0] for r, start in enumerate(starts)]
    reference.assert_close(out, torch.cat(parts))


def test_ragged_kv_of_any_length_needs_no_new_kernel(backend):
    loaded = []
    for edges in ([0, 30, 31, 90], [0, 5, 200, 333]):
        q, k, v = (torch.randn(edges[-1], heads, 64, device=DEVICE).to(HALF) for heads in (4, 2, 2))
        batch = sf.Batch(ints(edges), ints(edges).diff(), ints([[0]] * 3), kv_starts=ints(edges[:-1]))
        out = sf.paged_attention(q, sf.KVCache(k[None], v[None]), batch, backend=backend)
        parts = zip(*(x.tensor_split(edges[1:-1]) for x in (q, k, v)), strict=True)
        reference.assert_close(out, torch.cat([reference.attention(*part)[0] for part in parts]))
        loaded.append(sf.stats()["loaded"])
    assert loaded[0] == loaded[1]


@pytest.mark.parametrize("layout", ["head-major", "interleaved", "side by side", "k and v differ"])
def test_strided_tensors_give_the_same_bits(backend, layout):
    case = Scenario(SMALL)
    k, v, expected = case.cache.k, case.cache.v, case.run(backend)
    head_major = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)]
    k, v = {
        "head-major": head_major,
        "interleaved": torch.stack([k, v], dim=1).unbind(1),
        "side by side": torch.cat([k, v], dim=-1).transpose(1, 2).contiguous().transpose(1, 2).split(64, dim=-1),
        "k and v differ": (head_major[0], v),
    }[layout]
    fused = torch.cat([case.q, case.q, case.q], dim=1)
    out = torch.zeros_like(fused)
    case.server(backend)(fused[:, 4:8], sf.KVCache(k, v), out=out[:, 8:])
    assert torch.equal(out[:, 8:], expected)
    assert not out[:, :8].any()


@pytest.mark.parametrize("shared", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_a_cache_that_is_expanded_over_pages_slots_or_heads(backend, shared):
    case = Scenario(SMALL, junk=1.0)
    corner = tuple(slice(1, 2) if axis in shared else slice(None) for axis in range(3))
    case.cache = sf.KVCache(*(pool[corner].expand_as(pool) for pool in (case.cache.k, case.cache.v)))
    case.check(backend)


def test_an_empty_cache_gives_zeros(backend):
    case = Scenario([(1, 5), (20, 20)])
    case.cache = sf.KVCache(case.cache.k[:0], case.cache.v[:0])
    assert not case.run(backend).any()


def test_one_call_converts_the_small_arguments(backend):
    case = Scenario(SMALL, sinks=floats([1, 2, 3, 4]))
    q = torch.zeros(case.q.numel() + 1, dtype=HALF, device=DEVICE)[1:].view_as(case.q).copy_(case.q)
    old = case.batch
    batch = sf.Batch(old.cu_seqlens_q.long(), old.seq_lens.long().repeat_interleave(2)[::2], old.block_table.long())
    case.assert_matches(sf.paged_attention(q, case.cache, batch, sinks=case.options["sinks"].half(), backend=backend))


def test_the_same_batch_gives_the_same_bits(backend):
    case = Scenario(MIXED)
    assert torch.equal(case.run(backend), case.run(backend))


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
def test_autocast_does_not_lower_the_precision(options):
    case = Scenario(SMALL, dtype=torch.float32, **options)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = case.run("torch")
    case.assert_matches(out)


def test_no_requests(backend):
    out, lse = Scenario([], padding=2).run(backend, return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()
    assert Scenario([]).run(backend).shape == (0, 4, 64)


def test_page_ids_whose_offsets_pass_32_bits(backend):
    case = Scenario([(1, 13), (9, 13)], heads=(8, 8), dim=128)
    big = sparse_storage(131_075 * 16 * 8 * 128, HALF).view(-1, 16, 8, 128)
    big[131_072:] = case.cache.k
    case.cache = sf.KVCache(case.cache.k, case.cache.k)
    batch = sf.Batch(case.batch.cu_seqlens_q, case.batch.seq_lens, case.batch.block_table + 131_072)
    assert torch.equal(sf.paged_attention(case.q, sf.KVCache(big, big), batch, backend=backend), case.run(backend))


def test_query_rows_whose_offsets_pass_32_bits(backend):
    case = Scenario([(1, 700), (16, 900)])
    strides = (2**27 + 2**10, 64, 1)
    storage = sparse_storage(16 * strides[0] + 1024, HALF)
    q, out = (storage.as_strided(case.q.shape, strides, offset) for offset in (0, 512))
    case.server(backend)(q.copy_(case.q), case.cache, out=out)
    assert torch.equal(out, case.run(backend))


@pytest.mark.gpu
def test_a_query_tensor_of_over_2_to_the_31_elements():
    case = Scenario([(64, 64)], heads=(32, 8), dim=128)
    copies = 2**31 // case.q.numel() + 2
    old = case.batch
    batch = sf.Batch(
        ints(range(0, 64 * copies + 1, 64)), old.seq_lens.repeat(copies), old.block_table.repeat(copies, 1)
    )
    out = sf.paged_attention(case.q.repeat(copies, 1, 1), case.cache, batch)
    case.assert_matches(out[-64:])


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "requests",
    [[(1, 100_000)], [(1, 300)] * 300 + [(1, 30_000)], [(1, 2000)] * 40 + [(700, 5000), (64, 20_000), (4, 3000)]],
    ids=["one long", "skewed", "mixed"],
)
def test_batches_that_fill_the_gpu(gpu_backend, requests, dim):
    Scenario(requests, heads=(32, 8), dim=dim).check(gpu_backend)


@pytest.mark.parametrize(
    ("dim", "kv_dtype"), [(64, None), (128, None), (256, None), (128, torch.float8_e4m3fn)], ids=str
)
@pytest.mark.parametrize("hint", [None, 1])
def test_many_short_items_of_every_shape_give_the_same_bits_every_time(gpu_backend, dim, kv_dtype, hint):
    """Each worker goes through dozens of items, which are full, partly filled or empty, and start and end anywhere."""
    requests = [(1 + index * index % 71 * (index % 3 == 0), index * 53 % 400) for index in range(300)]
    starts = [index % 23 for index in range(300)]
    case = Scenario(requests, heads=(32, 8), dim=dim, kv_dtype=kv_dtype, kv_starts=starts, window=200)
    case.batch = replace(case.batch, max_query_len=hint)
    attention = case.server(gpu_backend)
    first = attention(case.q, case.cache)
    case.assert_matches(first)
    assert all(torch.equal(out, first) for out in [attention(case.q, case.cache) for _ in range(50)])


@pytest.mark.parametrize("trend", [0.02, -0.02, 3.0])
def test_scores_that_keep_rising_or_falling(backend, trend):
    case = Scenario([(1, 900), (40, 900)])
    case.q[..., 0] = 8
    for slots in case.slots:
        case.cache.k.flatten(0, 1)[slots, :, 0] = (trend * torch.arange(900, device=DEVICE)[:, None]).to(HALF)
    case.check(backend)


def test_an_out_made_in_inference_mode_is_written(backend):
    case = Scenario(SMALL)
    with torch.inference_mode():
        out = torch.empty_like(case.q)
    case.assert_matches(case.server(backend)(case.q, case.cache, out=out))


def test_out_may_be_q(backend):
    case = Scenario(MIXED)
    q = case.q.clone()
    case.assert_matches(case.server(backend)(q, case.cache, out=q))


@pytest.mark.parametrize("table_padding", [0, -1])
@pytest.mark.parametrize("queries", [1, 13])
def test_nan_in_unused_slots_and_pages_changes_no_bit(backend, queries, table_padding):
    case = Scenario([(queries, 13)])
    assert case.cache.k[0].isnan().all()
    assert case.cache.v[1, 13:].isnan().all()
    case.batch.block_table[:, 1:] = table_padding
    clean = sf.KVCache(case.cache.k.nan_to_num(0), case.cache.v.nan_to_num(0))
    assert torch.equal(case.run(backend), sf.paged_attention(case.q, clean, case.batch, backend=backend))


def test_a_window_counts_the_query_s_own_key(backend):
    case = Scenario([(10, 10)], window=4)
    case.cache.k.zero_()
    case.cache.v[1, :10] = torch.arange(10, device=DEVICE)[:, None, None]
    assert (case.run(backend)[-1] == 7.5).all()


def test_a_request_with_no_keys_overwrites_out_with_zeros(backend):
    case = Scenario([(1, 5), (1, 9), (1, 3), (1, 0)])
    out, lse = torch.full_like(case.q, math.nan), torch.full((4, 4), math.nan, device=DEVICE)
    case.server(backend)(case.q, case.cache, out=out, lse=lse)
    case.assert_matches(out, lse)
    assert not out[3].any()
    assert (lse[3] == -math.inf).all()


def test_each_query_head_reads_its_own_kv_head(backend):
    case = Scenario([(1, 300), (25, 25)], heads=(28, 4))
    case.cache.v[:] = torch.arange(4, device=DEVICE)[:, None]
    expected = (torch.arange(28, device=DEVICE) // 7)[:, None].expand_as(case.q)
    reference.assert_close(case.run(backend), expected.double())
