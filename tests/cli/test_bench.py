"""`surefoot bench`."""

import pytest

from tests.cli.reports import read_report
from tests.support import HAS_GPU


@pytest.mark.parametrize("option", ["--case", "--rival"])
def test_an_unknown_name_is_refused_with_the_known_ones(surefoot, option):
    status, _, err = surefoot("bench", option, "nope")
    assert status == 1
    assert "'nope' matches none" in err
    assert ("decode-1x1k" if option == "--case" else "pytorch") in err


@pytest.mark.skipif(HAS_GPU, reason="needs a host with no GPU")
@pytest.mark.parametrize("arguments", [[], ["--case", "cpu", "--case", "top-k-8"]], ids=["all", "some"])
def test_it_says_that_it_needs_a_gpu(surefoot, arguments):
    status, _, err = surefoot("bench", *arguments)
    assert status == 1
    assert "no GPU" in err


@pytest.mark.gpu
def test_it_times_and_checks_each_contender(surefoot):
    status, out, _ = surefoot("bench", "--case", "decode-8x2k", "--case", "top-k-8", "--rival", "pytorch", "--json")
    results = [read_report("bench", line) for line in out.splitlines()]
    assert status == 0
    assert [result["case"] for result in results] == ["decode-8x2k", "top-k-8"]
    for result in results:
        assert list(result["timings"]) == ["surefoot", "pytorch"]
        assert all(timing["us"] > 0 and timing["problem"] is None for timing in result["timings"].values())
    assert all(timing["wall_us"] > 0 for timing in results[1]["timings"].values())


def test_the_cpu_comparison_needs_no_gpu(surefoot):
    pytest.importorskip("transformers")
    rivals = "--rival", "transformers", "--rival", "pytorch"
    status, out, err = surefoot("bench", "--case", "cpu*-1", "--repeats", 1, *rivals, "--json")
    result = read_report("bench", out)
    assert status == 0
    assert "CPU (threads: " in err
    assert "none of these cases is one for pytorch." in err
    assert (result["case"], list(result["timings"])) == ("cpu-top-k+top-p-1", ["surefoot", "transformers"])
    assert all(timing["us"] == timing["wall_us"] > 0 for timing in result["timings"].values())


def test_linear_layers_on_the_cpu_are_timed_and_summarised_beside_the_json(surefoot):
    status, out, err = surefoot("bench", "--case", "cpu-linear-*-3", "--repeats", 1, "--rival", "pytorch*", "--json")
    results = {
        result["case"]: result["timings"] for result in (read_report("bench", each) for each in out.splitlines())
    }
    assert status == 0
    assert len(results) == 7
    assert all(timings["surefoot"]["us"] > 0 for timings in results.values())
    assert results["cpu-linear-bf16-small-3"]["pytorch"]["us"] > 0
    assert results["cpu-linear-block-small-3"]["pytorch-scaled-mm"]["problem"].startswith("cannot serve: ")
    assert "bf16 at 3 1 of 1" in " ".join(err.split())


def test_with_no_repeats_it_checks_and_does_not_time(surefoot):
    status, out, _ = surefoot("bench", "--case", "cpu-linear-bf16-*-3", "--repeats", 0, "--rival", "none", "--json")
    ours = read_report("bench", out)["timings"]["surefoot"]
    assert (status, ours["us"], ours["problem"]) == (0, None, None)
    assert 0 < ours["error"] < 0.002


def test_a_long_group_is_named_and_not_listed(surefoot):
    status, _, err = surefoot("bench", "--case", "cliffs-nope")
    assert status == 1
    assert "the group cliffs-block (cliffs-block-" in err
    assert err.count("cliffs-block-") == 2


@pytest.mark.gpu
def test_linear_layers_are_timed_on_the_gpu_and_on_the_host(surefoot):
    cases = "--case", "linear-*-qkv-30b-16", "--case", "linear-bf16-qkv-30b-4096"
    status, out, _ = surefoot("bench", *cases, "--rival", "pytorch", "--repeats", 1, "--json")
    ours = [read_report("bench", line)["timings"]["surefoot"] for line in out.splitlines()]
    assert (status, len(ours)) == (0, 8)
    assert all(timing["us"] > 0 and timing["host_us"] > 0 for timing in ours)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chart.txt"], "must end in .svg"),
        (["nowhere/chart.svg"], "folder that exists"),
        (["chart.svg", "--rival", "none"], "none was chosen"),
        (["chart.svg", "--repeats", "0"], "takes none"),
    ],
)
def test_a_chart_that_could_not_be_drawn_is_refused_before_the_run(surefoot, arguments, message):
    status, _, err = surefoot("bench", "--plot", *arguments)
    assert status == 1
    assert message in err
