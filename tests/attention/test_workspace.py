"""The workspace's size, its ceiling, and that the kernels stay inside it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.devices import GPUS
from tests.attention import reference
from tests.attention.scenario import Scenario, least_size
from tests.support import DEVICE, HALF, HAS_GPU, Guarded, ints

SPEC = sf.AttentionSpec(q_heads=64, kv_heads=4, head_dim=128)


def size(spec=SPEC, device="h100", **limits):
    return sf.workspace_bytes(spec, sf.Limits(**limits), device=device)


def ceilings(case):
    """Sizes from the one with no ceiling down to the least that works, which allows no split."""
    limits = {"max_requests": len(case.requests), "max_tokens": len(case.q)}
    least = least_size(case.spec(), DEVICE, **limits)
    room = size(case.spec(), DEVICE, **limits) - least
    return [least + (room >> shift) for shift in range(0, room.bit_length() - 9, 2 if HAS_GPU else 3)] + [least]


def run_guarded(case, backend="triton", limits=None, **arguments):
    limits = limits or case.limits()
    workspace = Guarded([sf.workspace_bytes(case.spec(), limits, device=DEVICE)], torch.uint8)
    out, lse = Guarded(case.q.shape, case.q.dtype), Guarded(case.q.shape[:2], torch.float32)
    attention = case.server(backend, limits, workspace=workspace.tensor)
    attention(case.q, case.cache, out=out.tensor, lse=lse.tensor, **arguments)
    assert all(buffer.intact() for buffer in (workspace, out, lse))
    return out.tensor, lse.tensor


def test_the_shape_that_overflowed_394_mib_takes_at_most_32():
    assert size(max_requests=8192, max_tokens=8192) <= 32 << 20


def test_the_size_does_not_grow_with_the_context():
    assert size(max_context=1024) == size(max_context=1 << 24)


def test_gpu_names_are_exact():
    assert size(device="H100") > size(device="h100-pcie")
    with pytest.raises(sf.InputError, match=r"h1000.*h100-pcie"):
        size(device="h1000")


@pytest.mark.gpu
def test_a_gpu_and_its_name_give_the_same_size():
    if torch.cuda.get_device_name() != "NVIDIA H100 80GB HBM3":
        pytest.skip("needs the 132-SM H100")
    assert size(device="cuda") == size(device="h100")


@given(ceiling=st.integers(0, 40 << 20), gpu=st.sampled_from(list(GPUS)), requests=st.integers(1, 10_000))
def test_a_ceiling_is_met_or_refused_with_the_least_that_works(ceiling, gpu, requests):
    least = least_size(SPEC, gpu, max_requests=requests)
    assert size(device=gpu, max_requests=requests, max_workspace_bytes=least) == least
    if ceiling >= least:
        assert least <= size(device=gpu, max_requests=requests, max_workspace_bytes=ceiling) <= ceiling
    with pytest.raises(sf.WorkspaceError, match=str(least)):
        size(device=gpu, max_requests=requests, max_workspace_bytes=min(ceiling, least - 1))


@pytest.mark.parametrize("variable", ["SUREFOOT_WORKSPACE_BYTES", "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"])
def test_the_setting_is_the_default_ceiling(monkeypatch, variable):
    unconstrained = size()
    monkeypatch.setenv(variable, "2MiB")
    assert size() <= 2 << 20 < unconstrained == size(max_workspace_bytes=1 << 30)
    monkeypatch.setenv(variable, "100")
    with pytest.raises(sf.WorkspaceError, match=f"{variable} is 100 bytes"):
        sf.PagedAttention(SPEC, sf.Limits(), device="cpu")


@pytest.mark.slow
def test_every_ceiling_gives_the_right_result(kernel_backend):
    case = Scenario([(1, 1500), (1, 3), (10, 1700), (2, 400)])
    sizes = ceilings(case)
    assert len(sizes) > 3
    for ceiling in sizes:
        case.assert_matches(*run_guarded(case, kernel_backend, limits=case.limits(max_workspace_bytes=ceiling)))


@pytest.mark.parametrize("window", [128, 4096])
def test_a_sink_counts_once_at_every_split_count(kernel_backend, window):
    sinks = torch.full((4,), math.log(window), device=DEVICE)
    case = Scenario([(1, 4096)], window=window, sinks=sinks)
    case.cache.k.zero_()
    case.cache.v.fill_(1)
    for ceiling in ceilings(case):
        out, _ = run_guarded(case, kernel_backend, limits=case.limits(max_workspace_bytes=ceiling), sinks=sinks)
        assert (out == 0.5).all()


@pytest.mark.slow("triton")
def test_a_buffer_of_exactly_the_queried_size_serves_528_decodes(backend):
    lengths = [1 + request * 37 % 700 for request in range(528)] if HAS_GPU else [300] + [1, 0] * 263 + [5]
    case = Scenario([(1, length) for length in lengths], heads=(32, 2), dim=256)
    case.assert_matches(*run_guarded(case, backend))
    needed = sf.workspace_bytes(case.spec(), case.limits(), device=DEVICE)
    with pytest.raises(sf.WorkspaceError, match=f"{needed - 1} bytes.*{needed}"):
        case.server(backend, workspace=torch.empty(needed - 1, dtype=torch.uint8, device=DEVICE))


def test_the_queried_size_covers_16384_requests_with_an_lse(backend):
    if backend == "triton" and not HAS_GPU:
        pytest.skip("too many for the interpreter")
    case = Scenario([(1, 3)], heads=(64, 8))
    expected_out, expected_lse = case.expected()
    case.requests, case.q = case.requests * 16384, case.q.repeat(16384, 1, 1)
    case.batch = sf.Batch(
        ints(range(16385)), case.batch.seq_lens.repeat(16384), case.batch.block_table.repeat(16384, 1)
    )
    out, lse = run_guarded(case, backend)
    reference.assert_close(out, expected_out.expand_as(out))
    reference.assert_lse_close(lse, expected_lse.expand_as(lse))


@pytest.mark.parametrize("options", [{}, {"dim": 256, "kv_dtype": torch.float8_e4m3fn}], ids=str)
def test_the_batch_with_the_most_tiles_fits(kernel_backend, options):
    # 65 and 385 tokens are two rows more than whole prefill tiles; 9 are the fewest that count as prefill.
    case = Scenario([(65, 65), (9, 9), (385, 385), (9, 9)], **options)
    case.assert_matches(*run_guarded(case, kernel_backend))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_junk_in_the_batch_writes_nothing_outside_the_tensors(backend, seed, batch_invariant):
    """The cache has NaN on both sides and none inside, so a stray read would show too."""
    torch.manual_seed(seed)
    requests = [(1, 1100 if batch_invariant else 200), (20, 60), (3, 30)]
    case = Scenario(requests, kv_starts=[0, 1, 2], junk=0.0, batch_invariant=batch_invariant)
    k, v = (Guarded(case.cache.k.shape, HALF) for _ in "kv")
    for pool, source in ((k, case.cache.k), (v, case.cache.v)):
        pool._bytes.fill_(0xFF)
        pool.tensor.copy_(source)
    case.cache = sf.KVCache(k.tensor, v.tensor)
    junk = ints([-(2**31), -7, -1, 0, 5, 23, 25, len(k.tensor), 1000, 2**30, 2**31 - 1])
    for tensor in (case.batch.cu_seqlens_q, case.batch.seq_lens, case.batch.block_table, case.batch.kv_starts):
        spoilt = torch.rand(tensor.shape, device=DEVICE) < 0.4
        tensor[spoilt] = junk[torch.randint(len(junk), (int(spoilt.sum()),))]
    out, _ = run_guarded(case, backend)
    never_written = (out.view(torch.int16) == -1).all(-1)
    assert out[~never_written].isfinite().all()
