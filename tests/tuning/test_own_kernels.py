"""Tuning attention and the sampler: when it happens, and what a stored result changes."""

import pickle
import shutil

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS, gpu_of, resolve
from surefoot.ops.attention.api import engine
from surefoot.ops.attention.backends import triton_backend, worklist_backend
from surefoot.ops.attention.tuning import probes
from surefoot.ops.attention.tuning.subjects import BackendSubject, TileSubject
from surefoot.ops.sampling.api import engine as sampling_engine
from surefoot.ops.sampling.backends import BACKENDS as SAMPLERS
from surefoot.ops.sampling.spec import SamplingSpec
from surefoot.ops.sampling.tuning import BackendSubject as SamplerSubject
from surefoot.runtime.cache import KERNELS
from surefoot.tuning import search, table, timing
from surefoot.tuning.subject import forget_stored
from surefoot.tuning.worker import Worker
from tests.attention.scenario import Scenario
from tests.integrations.models import miniature_pair
from tests.support import DEVICE, HAS_HOPPER, capture, ints
from tests.tuning.results import store
from tests.tuning.test_screening import GRID

GPU = gpu_of(resolve(DEVICE))
REQUESTS = [(1, 300), (40, 90)]
BATCHES = [[(1, 1328), (5, 18), (129, 463)], [(1, 523), (1, 37), (1, 2011)]]
pytestmark = pytest.mark.usefixtures("shared_kernels")


def test_a_default_start_with_an_empty_cache_times_nothing(cache):
    before, scenario = sf.stats()["trials"], Scenario(REQUESTS)
    scenario.assert_matches(scenario.server()(scenario.q, scenario.cache))
    sf.Sampler(100, device=DEVICE)
    assert sf.stats()["trials"] == before
    assert not (cache / table.FILE).exists()


@pytest.mark.parametrize("queue", ["decode", "prefill"])
def test_each_candidate_applies_with_tuning_off_in_the_same_workspace(cache, queue):
    scenario = Scenario(REQUESTS)
    subject, default = TileSubject(scenario.spec(), GPU, "triton", queue), scenario.server()
    for candidate in (subject.candidates()[1], subject.candidates()[-1]):
        store(cache, subject, candidate.name)
        tuned = scenario.server()
        assert f"{queue} is tuned to {candidate.name}: 8.0 µs, and the default took 10.0" in tuned.explain()
        assert tuned.explain().splitlines()[1:3] != default.explain().splitlines()[1:3]
        assert tuned.workspace_bytes == default.workspace_bytes
        scenario.assert_matches(tuned(scenario.q, scenario.cache))


def test_a_batch_invariant_spec_is_never_tuned_and_ignores_stored_results(cache, monkeypatch):
    scenario = Scenario(REQUESTS, batch_invariant=True)
    before, trials = scenario.server().explain(), sf.stats()["trials"]
    for queue in ("decode", "prefill"):
        subject = TileSubject(scenario.spec(), GPU, "triton", queue)
        store(cache, subject, subject.candidates()[1].name)
    assert scenario.server().explain() == before
    (cache / table.FILE).unlink()
    forget_stored()
    monkeypatch.setenv("SUREFOOT_AUTOTUNE", "on")
    assert scenario.server().explain() == before
    assert sf.stats()["trials"] == trials


def test_a_winner_that_is_no_candidate_or_a_damaged_table_leaves_the_defaults(cache):
    scenario = Scenario(REQUESTS)
    store(cache, TileSubject(scenario.spec(), GPU, "triton", "decode"), "keys=3")
    assert "tuned" not in scenario.server().explain().replace(str(cache), "")
    (cache / table.FILE).write_text('{"format": "surefoot-tuning", "vers')
    forget_stored()
    with pytest.warns(UserWarning, match="tuning table .* is ignored"):
        scenario.assert_matches(scenario.server()(scenario.q, scenario.cache))


def test_a_winner_whose_kernel_cannot_be_loaded_does_not_stop_start_up(cache, monkeypatch):
    scenario, load = Scenario(REQUESTS), worklist_backend.load
    subject = TileSubject(scenario.spec(), GPU, "triton", "decode")
    winner = subject.candidates()[2]

    def load_all_but_the_winner(device, *chains):
        if any(winner.variants[0] in chain for chain in chains):
            raise sf.BundleError("It is not built.")
        return load(device, *chains)

    store(cache, subject, winner.name)
    monkeypatch.setattr(worklist_backend, "load", load_all_but_the_winner)
    with pytest.warns(UserWarning, match="default kernels run in place of the tuned ones. It is not built"):
        scenario.assert_matches(scenario.server()(scenario.q, scenario.cache))


def test_auto_follows_the_backend_that_was_timed_fastest_and_a_named_one_does_not(cache, monkeypatch):
    spec, h100, cuda = GRID[0], GPUS["h100"], torch.device("cuda", 0)
    for module in (engine, sampling_engine):
        monkeypatch.setattr(module, "gpu_of", lambda device: h100)
    assert engine.choose_backend("auto", spec, cuda).name == "hopper"
    assert sampling_engine.choose_backend("auto", SamplingSpec(1000), cuda).name == "triton"

    store(cache, BackendSubject(spec, h100), "triton")
    store(cache, SamplerSubject(1000, h100), "torch")
    choice = engine.choose_backend("auto", spec, cuda)
    assert (choice.name, "8.0 µs" in choice.losers["hopper"]) == ("triton", True)
    assert sampling_engine.choose_backend("auto", SamplingSpec(1000), cuda).name == "torch"
    assert engine.choose_backend("hopper", spec, cuda).name == "hopper"


@pytest.mark.gpu
def test_a_sampler_that_follows_a_result_keeps_its_workspace(cache):
    default = sf.Sampler(300)
    store(cache, SamplerSubject(300, GPU), "torch")
    assert (sf.Sampler(300).backend, sf.Sampler(300).workspace_bytes) == ("torch", default.workspace_bytes)


def test_a_transformers_model_is_not_tuned_in_its_forward_pass(tuning, monkeypatch):
    monkeypatch.setenv("SUREFOOT_ATTENTION", "triton")
    before, (_, ours) = sf.stats()["trials"], miniature_pair("llama")
    assert ours(ints([[5, 6]])).logits.isfinite().all()
    assert sf.stats()["trials"] == before


def test_a_trial_notices_wrong_numbers(monkeypatch):
    subject, device = TileSubject(Scenario(REQUESTS).spec(), GPU, "triton", "decode"), resolve(DEVICE)
    monkeypatch.setattr(probes, "STEPS", {"decode": []})
    monkeypatch.setattr(triton_backend.TritonBackend, "_launch", lambda *_: None)
    with pytest.raises(sf.SurefootError, match="wrong numbers"):
        subject.try_out("default", "default", device)

    monkeypatch.setattr(SAMPLERS["triton"], "sample", lambda *_: None)
    with pytest.raises(sf.SurefootError, match="wrong numbers"):
        SamplerSubject(5000, GPU).try_out("torch", "triton", device)


def try_out_here(worker, subject, default, candidate):
    """A worker's interpreter is several times slower than the one that conftest.py has patched."""
    return pickle.loads(pickle.dumps(subject)).try_out(default, candidate, torch.device("cpu"))


def test_tuning_happens_at_construction_once_and_never_in_a_call(tuning, cache, monkeypatch, tmp_path):
    every = TileSubject.candidates
    monkeypatch.setattr(TileSubject, "candidates", lambda self: every(self)[:2])  # the worker has them all
    if DEVICE == "cpu":
        monkeypatch.setattr(Worker, "try_out", try_out_here)
        monkeypatch.setattr(timing, "_WARM_UP_REPLAYS", 0)
    scenario, before = Scenario([(1, 20)], heads=(1, 1), dim=16), sf.stats()["trials"]
    scenario.check("triton")
    assert sf.stats()["trials"] == before

    scenario.assert_matches(scenario.server()(scenario.q, scenario.cache))
    assert len(table.results_in(cache)) == 2
    assert (tuned := sf.stats()["trials"]) >= before + 4

    (tmp_path / "other").mkdir()  # as the next start would
    shutil.copy(cache / table.FILE, tmp_path / "other")
    (tmp_path / "other" / KERNELS).symlink_to(cache / KERNELS)
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "other"))
    monkeypatch.setattr(search, "_attempted", set())
    scenario.server()
    assert sf.stats()["trials"] == tuned


@pytest.mark.gpu
def test_a_shape_first_seen_during_graph_capture_is_not_tuned(monkeypatch):
    scenario, before = Scenario(REQUESTS), sf.stats()["trials"]
    out = scenario.server("auto")(scenario.q, scenario.cache).zero_()
    monkeypatch.setenv("SUREFOOT_AUTOTUNE", "on")
    graph = capture(lambda: (scenario.server("auto")(scenario.q, scenario.cache, out=out), sf.Sampler(100)))
    graph.replay()
    scenario.assert_matches(out)
    assert sf.stats()["trials"] == before


def check_among_many_pages(spec, backend):
    for requests in BATCHES:
        options = {"window": spec.window, "softcap": spec.softcap}
        scenario = Scenario(requests, heads=(spec.q_heads, spec.kv_heads), dim=spec.head_dim, **options)
        table_of_few = scenario.batch.block_table
        for pages in (2048, 32768):
            places = torch.randperm(pages, device=DEVICE)[: len(scenario.cache.k)]
            k, v = scenario.cache.k.new_full((2, pages, *scenario.cache.k.shape[1:]), torch.nan)
            k[places], v[places] = scenario.cache.k, scenario.cache.v
            attention = scenario.server(backend)
            moved = torch.where(table_of_few < 0, -1, places[table_of_few]).int()
            hint = max(new for new, _ in requests)
            attention.plan(sf.Batch(scenario.batch.cu_seqlens_q, scenario.batch.seq_lens, moved, max_query_len=hint))
            scenario.assert_matches(attention(scenario.q, sf.KVCache(k, v)))


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, len(GRID), 8))
def test_the_grid_matches_the_reference_with_tuning_off(first):
    for spec in GRID[first : first + 8]:
        check_among_many_pages(spec, "auto")


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [GRID[19], GRID[-2]], ids=["8-2-128", "5-1-256"])
def test_a_sample_of_the_grid_matches_it_with_tuning_on(tuning, cache, spec):
    check_among_many_pages(spec, "hopper" if HAS_HOPPER else "triton")
    assert len(table.results_in(cache)) == 2
