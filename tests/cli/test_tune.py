"""`surefoot tune`, with stand-ins for the compiler and the trials."""

from dataclasses import replace

import pytest
import torch

from surefoot import devices
from surefoot.cli import options
from surefoot.deploy import bundle, doctor
from surefoot.deploy.model import read_model
from surefoot.ops.attention.tuning.subjects import TileSubject
from surefoot.runtime import cache
from surefoot.runtime.store import Store, key_of
from surefoot.tuning import screening, subject, table, worker
from surefoot.tuning.subject import Trial
from surefoot.tuning.timing import Time
from tests.cli.reports import read_report
from tests.deploy.bundles import edit_manifest, stand_in_for_the_compiler
from tests.deploy.configs import QWEN3_32B, attention_of, save

CARD = replace(devices.GPUS["h100"], name="NVIDIA H100 80GB HBM3")


@pytest.fixture
def model(monkeypatch, tmp_path):
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")
    monkeypatch.setattr(screening, "spilled_bytes", lambda binary, scratch: 0)
    monkeypatch.setattr(options, "local_gpu", lambda: None)
    return save(tmp_path, QWEN3_32B)


@pytest.fixture
def trials(monkeypatch):
    """A host with an H100, on which a third stage speeds up Hopper's decode."""
    made = []

    def try_out(self, tried, default, candidate):
        made.append(candidate)
        us = 8.0 if (tried.title, candidate) == ("hopper decode", "stages=3") else 10.0
        return Trial([Time(10.0, 10.0, 10.0)], [Time(us, us, us)])

    monkeypatch.setattr(options, "local_gpu", lambda: CARD)
    monkeypatch.setattr(devices, "resolve", torch.device)
    monkeypatch.setattr(worker.Worker, "try_out", try_out)
    return made


def test_explain_gives_every_candidate_s_fate_with_no_gpu(surefoot, model, monkeypatch, tmp_path):
    compile_variant = cache.compile_variant

    def compile_badly(variant, *rest):
        binary = compile_variant(variant, *rest)
        return binary._replace(shared_bytes=1 << 20) if variant.stages == 4 else binary

    monkeypatch.setattr(cache, "compile_variant", compile_badly)
    status, out, _ = surefoot("tune", model, "--explain", "--target", "a100")
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert status == 0
    assert lines >= {
        "triton decode (64/8 heads of 128, bfloat16, pages of 16)",
        "default kept",
        "stages=4 hard limit: it needs 1,048,576 bytes of shared memory, and a100 has 166,912",
        "block_m=32 preference: a decode fills only 8 of its 32 rows",
        "hopper hard limit: it needs an sm90 GPU such as the H100, and this is a100",
    }
    assert not (tmp_path / "cache" / table.FILE).exists()


def test_it_ends_with_default_against_tuned_and_a_second_run_repeats_no_trial(surefoot, model, trials):
    status, out, _ = surefoot("tune", model)
    rows = [line.split() for line in out.partition("winner\n")[2].splitlines()]
    assert (status, len(rows)) == (0, 6)
    assert rows[0][:6] == ["hopper", "decode", "10.0", "8.0", "1.25", "stages=3"]
    assert rows[-1][:6] == ["sampler", "backend", "10.0", "10.0", "1.00", "triton"]

    count, report = len(trials), read_report("tune", surefoot("tune", model, "--json")[1])
    assert (report["gpu"], report["subjects"][0]["winner"], len(trials)) == (CARD.name, "stages=3", count)


def test_linear_layers_are_tuned_when_named_and_their_results_go_into_a_bundle(
    surefoot, model, trials, monkeypatch, tmp_path
):
    monkeypatch.setenv("SUREFOOT_LINEAR", "triton")
    command = "tune", model, "--operator", "linear", "--out", tmp_path / "bundle", "--json"
    subjects = read_report("tune", surefoot(*command)[1])["subjects"]
    assert {(each["subject"], each["winner"]) for each in subjects} == {("triton linear", "default")}
    assert subjects[0]["shape"] == "10240 x 5120, bfloat16 weights, 1 to 8 tokens"
    assert len(table.results_in(tmp_path / "bundle")) == len(subjects) == 5 * 3


def test_ctrl_c_says_how_to_resume(surefoot, model, trials, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(worker.Worker, "try_out", interrupt)
    status, _, err = surefoot("tune", model)
    assert (status, err.splitlines()[-1]) == (130, "Interrupted. The same command resumes where this stopped.")


def test_a_default_that_cannot_be_timed_is_an_error(surefoot, model, trials, monkeypatch):
    monkeypatch.setattr(worker.Worker, "try_out", lambda *_: "out of memory")
    status, out, err = surefoot("tune", model)
    assert (status, "failed: out of memory" in out, "nothing was stored" in err) == (1, True, True)


def test_a_folder_that_cannot_be_a_bundle_is_refused_before_any_trial(surefoot, model, trials, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = surefoot("tune", model, "--out", tmp_path / "file")
    assert (status, "cannot be written" in err, trials) == (1, True, [])


def test_a_bundle_gets_the_results_and_the_winners_and_keeps_them_when_rebuilt(surefoot, model, trials, tmp_path):
    folder, (spec,) = tmp_path / "bundle", attention_of(read_model(model))
    (winner,) = (each for each in TileSubject(spec, CARD, "hopper", "decode").candidates() if each.name == "stages=3")
    key = key_of(winner.variants[0], "sm90")
    assert surefoot("tune", model, "--out", folder)[0] == 0
    assert table.results_in(folder) == table.results_in(tmp_path / "cache")
    assert bundle.build(folder, []) == (0, 0, 0)
    assert key in Store.open(folder).entries

    edit_manifest(folder, lambda manifest: manifest["kernels"].pop(key))
    assert len(bundle.verify(folder).problems) == 1
    assert bundle.build(folder, []).added == 1


def test_results_that_an_upgrade_outdated_are_reported_until_they_are_replaced(
    surefoot, model, trials, monkeypatch, tmp_path
):
    def stale(command, *arguments):
        report = read_report(command, surefoot(*command.split(), *arguments, "--json")[1])
        assert report["ok"]
        return {each["subject"] for each in report["stale_tuning"]}

    folder, real = tmp_path / "bundle", subject.source_hash
    surefoot("tune", model, "--out", folder)
    assert not stale("bundle verify", folder)
    monkeypatch.setattr(subject, "source_hash", lambda *names: "edited" if "hopper" in names[0] else real(*names))
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [])
    outdated = {"hopper decode", "hopper prefill", "attention backend"}
    assert stale("bundle verify", folder) == stale("doctor", model, "--target", "h100") == outdated
    assert "hopper decode (64/8 heads of 128" in surefoot("bundle", "verify", folder)[1]
    surefoot("tune", model, "--out", folder)
    assert not stale("bundle verify", folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "PyTorch sees no GPU here. --explain needs none"),
        (["--budget", "0"], "--budget is 0"),
        (["--budget", "nan"], "--budget is nan"),
        (["--target", "h100"], "--target goes only with --explain"),
        (["--operator", "Linear"], "it must be one of attention, sampling, linear"),
        (["--explain", "--operator", "attention", "--batch-invariant"], "nothing to tune"),
        (["--explain", "--out", "x"], "neither --out nor --fresh"),
        (["--explain", "--target", "h1000"], "it must be one of"),
    ],
    ids=str,
)
def test_refusals(surefoot, model, arguments, message):
    status, out, err = surefoot("tune", model, *arguments)
    assert (status, out, message in err) == (1, "", True)
