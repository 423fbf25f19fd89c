"""Attention's cases beyond the standard ones: MLA, other shapes, and the sweep of speculative decoding."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from surefoot.bench import runner, workloads
from surefoot.ops.attention.bench.case import AttentionCase, SweepCases
from surefoot.ops.attention.bench.contenders import CONTENDERS
from surefoot.ops.benchmark import CannotServe
from tests.bench import attention_rivals
from tests.support import DEVICE, HAS_GPU, HAS_HOPPER

ENTRIES = {entry.workload.name: entry for entry in workloads.select(["mla*", "shapes*", "speculative*"])}
DRAFTS, MIXED = ((2, 3, 70), (1, 3, 130)), ((2, 20, 20), (1, 30, 90), (1, 1, 7))


def small(name, requests=DRAFTS, **changes):
    return replace(ENTRIES[name].workload, requests=requests, **changes)


@pytest.fixture
def rivals(monkeypatch):
    """The real ones on a GPU."""
    if not HAS_GPU:
        attention_rivals.install(monkeypatch)
    elif not (HAS_HOPPER and importlib.util.find_spec("vllm")):
        pytest.skip("needs vLLM and a Hopper GPU")


def test_they_run_only_when_named():
    assert len(ENTRIES) == 9 + 9 + 6 + 13 + 960
    assert not any(entry.workload.name in ENTRIES for entry in workloads.select(["*"]))


def test_a_latent_is_counted_once_and_v_at_its_own_size():
    names = "mla-decode-h16-32x4x4k", "mla-fp8-h16-32x4x4k", "mla-prefill-h16-512", "mla-prefill-h16-context"
    drafts, fp8, prefill, context = (ENTRIES[name].workload for name in names)
    assert drafts.bytes_moved == 32 * (4096 * 576 * 2 + 4 * 16 * (576 + 512) * 2)
    assert fp8.bytes_moved == 32 * (4096 * 576 + 4 * 16 * (576 + 512) * 2)
    assert drafts.flops == fp8.flops == 32 * 2 * 16 * (576 + 512) * (4093 + 4094 + 4095 + 4096)
    assert prefill.bytes_moved == 2 * 512 * 16 * (192 + 128) * 2
    assert prefill.flops == 2 * 16 * (192 + 128) * 512 * 513 // 2
    assert context.flops == 2 * 16 * (192 + 128) * 2048 * 16384


@pytest.mark.parametrize("name", ["mla-decode-h16-1x4k", "mla-fp8-h16-1x4k"])
def test_v_is_a_view_of_the_latent(name):
    case = AttentionCase(small(name), DEVICE, layers=2)
    assert (case.k[1].shape[1:], case.v[1].shape[1:]) == ((64, 1, 576), (64, 1, 512))
    assert case.v[1].data_ptr() == case.k[1].data_ptr() != case.k[0].data_ptr()


def test_prefill_s_v_is_half_of_the_up_projection_s_output():
    case = AttentionCase(small("mla-prefill-h16-512", MIXED), DEVICE, layers=1)
    assert (case.k[0].shape, case.k[0].is_contiguous()) == ((1, 137, 16, 192), True)
    assert (case.v[0].shape, case.v[0].stride()[1:]) == ((1, 137, 16, 128), (16 * 256, 256, 1))


@pytest.mark.parametrize(
    ("workload", "rival"),
    [
        (small("mla-decode-h16-1x4k"), "fa3"),
        (small("mla-decode-h16-1x4k"), "flashmla"),
        (small("mla-fp8-h16-1x4k"), "flashmla"),
        (small("mla-prefill-h16-512", MIXED), "fa3"),
        (small("mla-prefill-h16-context", MIXED), "fa3-one-split"),
        (small("shapes-vision-d72-4k", MIXED), "fa3"),
        (small("shapes-prefill-page1-4k", MIXED), "fa3"),
        (small("shapes-decode-fp8-d64"), "fa3"),
        (small("speculative-chunk-gqa7-3x4x2048", MIXED, window=24), "fa3-one-split"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.usefixtures("rivals")
def test_surefoot_and_the_rival_pass_the_check_and_a_wrong_result_fails(workload, rival):
    case = AttentionCase(workload, DEVICE, layers=2)
    for run in (CONTENDERS[name](case) for name in ("surefoot", rival)):
        assert case.check(run)[1]
        assert not case.check(lambda layer, run=run: run(layer + 1))[1]


@pytest.mark.parametrize(
    ("workload", "rival", "reason"),
    [
        (small("mla-fp8-h16-1x4k"), "fa3", "fp8"),
        (small("shapes-prefill-d512-4k"), "fa3", "256"),
        (small("mla-decode-h16-1x4k", MIXED), "flashmla", "new tokens"),
        (small("mla-decode-h16-1x4k", page_size=16), "flashmla", "pages of 64"),
    ],
)
def test_a_rival_says_why_it_cannot_serve(workload, rival, reason):
    with pytest.raises(CannotServe, match=reason):
        CONTENDERS[rival](AttentionCase(workload, DEVICE, layers=1))


@pytest.mark.parametrize(
    ("name", "others"), [("mla-decode-h16-1x4k", ["flashmla"]), ("shapes-vision-d80-4k", [])], ids=["mla", "vision"]
)
@pytest.mark.usefixtures("rivals")
def test_a_run_leaves_out_the_contenders_that_do_not_cover_the_case(name, others):
    suite = ENTRIES[name].suite._replace(case=lambda workload: AttentionCase(workload, DEVICE, layers=1))
    result = runner.run(workloads.Entry(small(name), suite), list(CONTENDERS)[1:], repeats=0)
    problems = {name: timing.problem for name, timing in result.timings.items()}
    assert problems == dict.fromkeys(["surefoot", "surefoot-invariant", "fa3", "fa3-one-split", *others])


def test_flashmla_comes_with_vllm(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", {"vllm": "installed"}.get)
    assert runner.select_rivals(["flash*"]) == ["flashmla"]


def test_the_sweep_s_cases_share_memory_with_each_other_but_not_between_layers():
    cases = SweepCases(DEVICE)
    sizes = ((1, 2, 20),), ((2, 3, 40),), ((1, 4, 30),)
    _, larger, last = (cases(small("speculative-alone-gqa7-1x2x2048", requests)) for requests in sizes)
    assert [k.data_ptr() for k in last.k] == [k.data_ptr() for k in larger.k]
    assert not torch.equal(last.k[0], last.k[1])
    assert last.check(CONTENDERS["surefoot"](last))[1]
