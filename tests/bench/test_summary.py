"""The summary of a run beside the best rivals."""

import json
from dataclasses import asdict

from surefoot.bench import summary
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
