"""V with a head size of its own, and MLA, where it is the first columns of K."""

import pytest
import torch

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HALF, HAS_GPU, floats, ints

E4M3 = torch.float8_e4m3fn
MLA = {"dim": 576, "v_dim": 512, "latent": True}
#: A decode that is split, drafts, a request with no keys, and a prefill over a prefix.
MIXED = [(1, 700), (3, 65), (1, 0), (21, 90)]


@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [
        (192, 128, HALF),  # DeepSeek's prefill: K in two parts
        (136, 72, torch.float32),  # both parts of K, and V, are padded
        (128, 64, HALF),  # K in one part
        (64, 128, HALF),  # V the wider
        (576, 512, HALF),  # MLA's sizes, with a V that is no view
    ],
    ids=str,
)
def test_a_v_of_another_size(backend, dim, v_dim, dtype):
    Scenario(MIXED, dim=dim, v_dim=v_dim, dtype=dtype, sinks=floats([0, 1, 2, 3]), padding=2).check(backend)


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (320, 256), (512, 448), (192, 128)], ids=str)
def test_a_v_that_is_a_view_of_k(backend, dim, v_dim):
    Scenario(MIXED, heads=(4, 1), dim=dim, v_dim=v_dim, latent=True, scales=(0.5, 2.0)).check(backend)


@pytest.mark.parametrize("heads", [12, 32])
def test_mla_over_an_fp8_cache_that_ends_one_key_into_a_block(backend, heads):
    """Kernels that pad the heads to 16 or 64, or the keys to 64, have read past both."""
    Scenario([(1, 65), (2, 65)], heads=(heads, 1), **MLA, kv_dtype=E4M3, scales=(0.3, 0.3)).check(backend)


def view_of(latent):
    """Its one head has another stride than the latent's."""
    return latent[:, :, 0, :512].unsqueeze(2)


def test_half_of_a_latent_s_scales_is_refused():
    latent = torch.zeros(2, 4, 1, 576, device=DEVICE).to(E4M3)
    with pytest.raises(sf.InputError, match="give the latent's scale as both"):
        sf.KVCache(latent, latent[..., :512], k_scale=0.1)


def test_a_view_is_read_once(monkeypatch):
    if HAS_GPU:
        pytest.skip("it counts the interpreter's loads")
    from triton.runtime.interpreter import InterpreterBuilder

    case, load, reads = Scenario([(1, 64)], heads=(16, 1), **MLA), InterpreterBuilder.create_masked_load, []
    case.cache = sf.KVCache(case.cache.k, view_of(case.cache.k))
    first, size = case.cache.k.data_ptr(), case.cache.k.nbytes

    def counted(self, pointers, mask, *rest, **options):
        reads.append(((pointers.data >= first) & (pointers.data < first + size) & mask.data).sum())
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    case.check("triton")
    assert sum(reads) == 64 * 576


@pytest.mark.parametrize("latent", [False, True])
def test_a_server_loads_all_that_its_cache_needs(backend, monkeypatch, latent):
    monkeypatch.setenv("SUREFOOT_ATTENTION", backend)
    case = Scenario([(1, 40), (5, 5)], heads=(2, 1), dim=320, v_dim=256, latent=latent)
    case.skip_unless_covered(backend)
    attention, loaded, new = case.server(backend), sf.stats(), case.q[:, :1]
    case.cache.append(new, None if latent else -new[..., :256], torch.cat([case.slots[0][-1:], case.slots[1]]))
    case.assert_matches(attention(case.q, case.cache))
    assert sf.stats() == loaded


def test_the_workspace_holds_results_of_the_size_of_v():
    def size(**dims):
        return sf.workspace_bytes(sf.AttentionSpec(q_heads=8, kv_heads=8, **dims), sf.Limits(), device="h100")

    assert size(head_dim=192, v_head_dim=128) == size(head_dim=128) == size(head_dim=128, v_head_dim=128)


def test_compiled_code_gets_an_output_of_the_size_of_v(backend):
    case = Scenario([(2, 20)], heads=(2, 1), dim=96, v_dim=64, latent=True)
    case.skip_unless_covered(backend)
    attention, new, slots = case.server(backend), case.q[:, :1].clone(), case.slots[0][-2:]

    @torch.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    def step(q, latent):
        cache = sf.KVCache(latent, latent[..., :64])
        cache.append(new, None, slots)
        return attention(q, cache) + 0, sf.paged_attention(q, cache, case.batch, backend=backend) + 0

    outs = step(case.q, case.cache.k)
    assert torch.equal(case.cache.k.flatten(0, 1)[slots], new)
    for out in outs:
        case.assert_matches(out)


class TestAppend:
    @pytest.fixture(autouse=True)
    def _on_each_backend(self, backend, monkeypatch):
        monkeypatch.setenv("SUREFOOT_ATTENTION", backend)
        self.latent = torch.zeros(2, 4, 1, 576, device=DEVICE).to(E4M3)
        self.new = torch.randn(3, 1, 576, device=DEVICE).to(E4M3).to(HALF)

    def assert_holds(self, rows):
        expected = torch.zeros(8, 1, 576, device=DEVICE)
        expected[[6, 1]] = rows[[0, 2]].float()
        assert torch.equal(self.latent.flatten(0, 1).float(), expected)

    def test_a_whole_latent_is_written_by_its_scale(self):
        sf.KVCache(self.latent, view_of(self.latent), k_scale=0.5, v_scale=0.5).append(self.new, None, ints([6, -1, 1]))
        self.assert_holds(2 * self.new)

    def test_v_takes_the_place_of_the_first_columns(self):
        sf.KVCache(self.latent, self.latent[..., :512]).append(self.new, -self.new[..., :512], ints([6, -1, 1]))
        self.assert_holds(torch.cat([-self.new[..., :512], self.new[..., 512:]], -1))

    def test_the_two_parts_of_a_latent_need_not_be_joined(self):
        compressed, rotated = (part.clone() for part in self.new.split(512, -1))
        sf.KVCache(self.latent[..., 512:], self.latent[..., :512]).append(rotated, compressed, ints([6, -1, 1]))
        self.assert_holds(self.new)
