"""MLA and vision towers in the commands."""

import json

import pytest

import surefoot as sf
from surefoot.deploy import doctor
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from surefoot.deploy.tuning import subjects_of
from surefoot.devices import GPUS
from tests.cli.reports import read_report
from tests.deploy.bundles import stand_in_for_the_compiler
from tests.deploy.configs import DEEPSEEK_V3, GEMMA3_4B, save


@pytest.fixture
def bundled(surefoot, tmp_path, monkeypatch):
    """Builds a bundle for one config, and gives the doctor's report on another, with compiling off."""
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [])
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")

    def check(built, checked, target, *options):
        assert surefoot("bundle", "build", save(tmp_path, built), "--target", target, "--out", tmp_path / "out")[0] == 0
        monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path / "out"))
        monkeypatch.setenv("SUREFOOT_COMPILE", "off")
        return read_report(
            "doctor", surefoot("doctor", save(tmp_path, checked), "--target", target, *options, "--json")[1]
        )

    return check


@pytest.mark.parametrize(
    ("options", "ok"), [([], True), (["--server", "library"], True), (["--kv-dtype", "fp8"], False)]
)
def test_a_bundle_for_mla_suits_either_server(bundled, options, ok):
    report = bundled(DEEPSEEK_V3, DEEPSEEK_V3, "h100", *options)
    assert (report["verdict"], report["ok"]) == ("served", ok)


@pytest.mark.parametrize(
    ("built", "target", "is_noted"),
    [({}, "a100", False), ({"vision_config": None}, "a100", True), ({"vision_config": None}, "b200", False)],
    ids=["bundled", "lacking", "lacking, but it stays vLLM's"],
)
def test_a_bundle_holds_the_tower_and_text_is_served_without_it(bundled, built, target, is_noted):
    report = bundled(GEMMA3_4B | built, GEMMA3_4B, target)
    assert (report["ok"], any("vision tower" in note for note in report["notes"])) == (True, is_noted)
    assert report["model"]["vllm_flags"] == []


def test_the_workspace_of_mla_is_the_latent_s_and_two_for_prefill(surefoot, tmp_path):
    _, out, _ = surefoot("workspace", save(tmp_path, DEEPSEEK_V3), "--target", "h100", "--tp", 8, "--json")
    latent = sf.AttentionSpec(q_heads=16, kv_heads=1, head_dim=576, v_head_dim=512)
    prefill = sf.AttentionSpec(q_heads=16, kv_heads=16, head_dim=192, v_head_dim=128, page_size=None)
    sizes = [sf.workspace_bytes(spec, sf.Limits(), device="h100") for spec in (latent, prefill, prefill)]
    assert json.loads(out)["attention_bytes"] == sum(sizes)


def test_the_workspace_says_that_it_leaves_out_the_tower(surefoot, tmp_path):
    _, out, err = surefoot("workspace", save(tmp_path, GEMMA3_4B), "--target", "a100", "--json")
    assert {each["head_dim"] for each in read_report("workspace", out)["attention"]} == {256}
    assert "leaves out the vision tower" in err


def test_the_doctor_runs_each_form_of_mla_and_the_tower(surefoot, tmp_path, monkeypatch):
    every = doctor._specs_to_try
    monkeypatch.setattr(
        doctor, "_specs_to_try", lambda *given: [each for each in every(*given) if isinstance(each, sf.AttentionSpec)]
    )
    monkeypatch.setenv("SUREFOOT_ATTENTION", "torch")
    tower = {"hidden_size": 144, "num_attention_heads": 2}
    config = {"model_type": "kimi_vl", "text_config": {"num_attention_heads": 2}, "vision_config": tower}
    report = read_report("doctor", surefoot("doctor", save(tmp_path, config), "--target", "a100", "--json")[1])
    assert [(each["name"].split(", ")[1], each["problem"]) for each in report["operations"]] == [
        ("2/1 heads of 576 (512 in V)", None),
        ("2/2 heads of 192 (128 in V)", None),
        ("2/2 heads of 72", None),
    ]


def test_a_tower_is_tuned_only_on_request(tmp_path):
    deployment = Deployment.of(read_model(save(tmp_path, GEMMA3_4B), servers=list(Server)), GPUS["h100"])
    found = [any("of 72" in each.bucket for each in subjects_of(deployment, names)) for names in ([], ["attention"])]
    assert found == [False, True]
