"""The benchmark's cases, its checks and its report."""

from types import SimpleNamespace

import pytest

from surefoot.bench import chart, report, workloads
from surefoot.bench.runner import Result, Timing
from surefoot.ops.attention.bench import contenders as attention_contenders
from surefoot.ops.attention.bench.case import AttentionCase
from surefoot.ops.attention.bench.workloads import AttentionWorkload
from surefoot.tuning import timing
from tests.support import DEVICE


def select(patterns):
    return [entry.workload for entry in workloads.select(patterns)]


def test_the_standard_cases_and_their_work():
    cases = {case.name: case for case in select(["*"]) if not case.group.startswith(("sampling-", "linear-", "moe-"))}
    assert cases.pop("cold-start").group == "start-up"
    assert len(cases) == 24 + 16
    assert cases["decode-64x4k"].bytes_moved == 64 * (4096 * 8 * 128 * 2 * 2 + 32 * 128 * 2 * 2)
    assert cases["decode-window-64x4k"].flops == 64 * 4 * 64 * 64 * 128
    assert cases["prefill-512"].flops == 4 * 32 * 128 * 512 * 513 // 2
    assert [case.name for case in select(["mixed", "*-2k"])][:2] == ["prefill-2k", "mixed-2k+64"]


@pytest.mark.parametrize("window", [None, 24])
@pytest.mark.parametrize("name", ["surefoot", "surefoot-as-flashinfer", "surefoot-as-flash-attn", "pytorch"])
def test_the_attention_check_passes_a_right_result_and_fails_a_wrong_one(name, window):
    workload = AttentionWorkload("small", "", (4, 2, 64), ((2, 1, 70), (2, 20, 20), (1, 30, 90)), window)
    case = AttentionCase(workload, DEVICE, layers=2)
    run = attention_contenders.CONTENDERS[name](case)
    assert case.check(run)[1]
    assert not case.check(lambda layer: run(layer + 1))[1]
    assert not case.check(lambda layer: run(layer) * 1.02)[1]
    assert not case.check(lambda layer: case.out)[1]


def test_wall_time_includes_the_wait_and_not_the_reset(monkeypatch):
    clock = SimpleNamespace(now=0.0, queued=0.0)

    def queue(seconds):
        clock.now += 1e-6
        clock.queued += seconds

    def wait():
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    runs = {"quick": lambda _: queue(5e-6), "slow": lambda _: queue(50e-6)}
    times = timing.wall_times(runs, 2, 3, lambda: queue(1.0), wait)
    assert {name: time.median for name, time in times.items()} == pytest.approx({"quick": 6, "slow": 51})


def test_the_report_gives_times_rates_and_ratios(capsys):
    ours = Timing(us=100.0, host_us=12.0, wall_us=115.0)
    timings = {"surefoot": ours, "fa3": Timing(us=125.0), "pytorch": Timing(problem="wrong")}
    results = [Result("a", "decode", 290_000_000, 10**9, timings), Result("b", "prefill", 10**6, 45 * 10**9, timings)]
    report.print_tables(results)
    out = " ".join(capsys.readouterr().out.split())
    assert "a 100.0 2.90 TB/s 12.0 115.0 125.0 (1.25x) failed" in out
    assert "b 100.0 450 TFLOP/s" in out
    assert next(report.problems(results)) == "a, pytorch: wrong"


def test_the_sweep_runs_only_when_named_and_uses_vllm_s_layout():
    assert not any(case.group == "sweep" for case in select(["*"]))
    (workload,) = select(["sweep-3x128"])
    case = AttentionCase(workload, DEVICE, layers=1)
    assert case.k[0].stride() == (8 * 16 * 256, 256, 16 * 256, 1)
    assert case.v[0].data_ptr() - case.k[0].data_ptr() == 256
    assert case.check(attention_contenders.surefoot(case))[1]


def test_the_chart_names_every_case_and_each_rival_that_ran(tmp_path):
    pytest.importorskip("matplotlib")
    timings = {"surefoot": Timing(us=100.0), "fa3": Timing(us=125.0), "pytorch": Timing(problem="wrong")}
    results = [Result("first", "", 1, 1, timings), Result("second", "", 1, 1, {"surefoot": Timing(problem="wrong")})]
    chart.draw(results, tmp_path / "chart.svg", "H100")
    text = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(words in text for words in ("first  (100.0 µs)", "second  (failed)", "fa3", "H100"))
    assert "pytorch" not in text
