"""The summary of a run beside the best rivals."""

import json
from dataclasses import asdict

from surefoot.bench import summary, workloads
from surefoot.bench.runner import Result, Timing


def result(case, **timings):
    return Result(case, "", 1, 1, {name.replace("_", "-"): timing for name, timing in timings.items()})


RESULTS = [
    result(
        "linear-block-qkv-8b-16",
        surefoot=Timing(10.0, 9.0, 0.020),
        surefoot_invariant=Timing(5.0, error=0.024),  # faster than any rival, and not one
        vllm_cutlass=Timing(90.0, error=0.020),
        vllm_deepgemm=Timing(80.0, error=0.030),
    ),
    result(
        "linear-block-out-8b-16",
        surefoot=Timing(10.0, 13.0, 0.020),
        surefoot_invariant=Timing(20.0, error=0.020),
        vllm_cutlass=Timing(5.0, error=0.020),
        vllm_deepgemm=Timing(problem="wrong"),
    ),
    result("linear-block-down-8b-16", surefoot=Timing(problem="wrong"), vllm_cutlass=Timing(1.0, error=0.020)),
    result("linear-block-out-8b-64", surefoot=Timing(10.0)),
    result("decode-1x1k", surefoot=Timing(10.0), fa3=Timing(1.0)),
]


def test_it_compares_each_case_with_its_own_best_rival(capsys):
    summary.print_summaries(RESULTS)
    out = " ".join(capsys.readouterr().out.split())
    assert "block at 16 2 of 3 2.00 0.50 1.00 2.00 1.20 11.00 13.00 block at 64 0 of 1 The cases" in out
    assert out.endswith(
        "linear-block-out-8b-16 10.0 vllm-cutlass 5.0 2.00 linear-block-qkv-8b-16 10.0 vllm-deepgemm 80.0 0.12"
    )


def test_saved_lines_are_read_back():
    assert list(summary.read(json.dumps(asdict(each)) for each in RESULTS)) == RESULTS


def printed(capsys, results):
    summary.print_summaries(results)
    return " ".join(capsys.readouterr().out.split())


def test_mla_is_compared_with_the_better_of_its_rivals_in_each_case(capsys):
    results = [
        result("mla-decode-h16-1x4k", surefoot=Timing(10.0), fa3=Timing(20.0), flashmla=Timing(30.0)),
        result("mla-decode-h64-64x4k", surefoot=Timing(100.0), fa3=Timing(90.0), flashmla=Timing(72.0)),
        result("mla-fp8-h16-1x4k", surefoot=Timing(10.0), fa3=Timing(problem="cannot serve"), flashmla=Timing(11.0)),
    ]
    out = printed(capsys, results)
    assert "group compared speed-up lowest" in out
    assert "mla-decode 2 of 2 1.20 0.72 mla-fp8 1 of 1 1.10 1.10" in out


def test_the_speculative_sweep_names_every_cliff_and_nothing_else(capsys):
    names = [entry.workload.name for entry in workloads.select(["speculative*"])]
    times = [104.0, 50.0, *range(106, 118)]
    results = [result(name, surefoot=Timing(us), fa3=Timing(100.0)) for name, us in zip(names, times, strict=False)]
    out = printed(capsys, results)
    assert "12 of 14 cases take over 1.05 times as long" in out
    assert [word for word in out.split() if word in names] == names[13:1:-1]
    assert printed(capsys, results[:2]).endswith(
        "0 of 2 cases take over 1.05 times as long as the fastest rival, in µs."
    )
