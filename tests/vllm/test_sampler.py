"""vLLM's sampling options, with our draw under them."""

import math
import re
import subprocess
import sys

import pytest
import torch
import transformers

import surefoot as sf
from tests.support import DEVICE
from tests.vllm import engine
from tests.vllm.test_generation import miniature

PROMPT = [7, 150, 9, 33]
FILTERED = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "min_p": 0.05}
SEEDED = FILTERED | {"seed": 5, "max_tokens": 8}
#: All greedy, so vLLM's own sampler must give the same tokens.
PROCESSED = [
    {"temperature": 0, "max_tokens": 8, "logprobs": 2} | options
    for options in (
        {},
        {"repetition_penalty": 0.3},
        {"presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"logit_bias": {"11": 100.0}},
        {"allowed_token_ids": [4, 5, 6]},
    )
]
ROUNDS = {
    "processed": [*PROCESSED, SEEDED],
    "alone": [SEEDED, SEEDED | {"seed": 6}],
    "draws": [FILTERED | {"max_tokens": 1, "logprobs": 20}] * 48,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    return miniature(tmp_path_factory.mktemp("llama"), "llama")


def serve(model, names, env, **arguments):
    requests = [[(PROMPT, options) for options in ROUNDS[name]] for name in names]
    rounds, log = engine.run(model, requests, env, **arguments)
    return dict(zip(names, rounds, strict=True), log=log)


@pytest.fixture(scope="module")
def ours(model):
    return serve(model, list(ROUNDS), {"SUREFOOT_SAMPLER": "triton"}, logprobs_mode="processed_logprobs")


def test_penalties_processors_and_logprobs_are_as_with_vllm_s_sampler(model, ours, monkeypatch):
    monkeypatch.setitem(ROUNDS, "greedy", PROCESSED)
    theirs = serve(model, ["greedy"], {"SUREFOOT_VLLM_SAMPLER": "off"}, logprobs_mode="processed_logprobs")
    assert "sampler triton," in ours["log"]
    assert "sampler vLLM's," in theirs["log"]
    assert "keeps vLLM's sampler" not in theirs["log"]
    assert len({tuple(result["tokens"]) for result in theirs["greedy"]}) == len(PROCESSED)
    for found, expected in zip(ours["processed"], theirs["greedy"], strict=False):
        assert found["tokens"] == expected["tokens"]
        for token, step, expected_step in zip(found["tokens"], found["logprobs"], expected["logprobs"], strict=True):
            assert step[str(token)] == pytest.approx(expected_step[str(token)], abs=1e-4)


def test_a_seeded_request_repeats_itself_beside_any_others(ours):
    same, other = (result["tokens"] for result in ours["alone"])
    assert ours["processed"][-1]["tokens"] == same != other


def test_draws_and_processed_logprobs_follow_the_filters(model, ours):
    logits = transformers.AutoModelForCausalLM.from_pretrained(model)(torch.tensor([PROMPT])).logits[:, -1].detach()
    for warper in (
        transformers.TemperatureLogitsWarper(FILTERED["temperature"]),
        transformers.MinPLogitsWarper(FILTERED["min_p"]),
        transformers.TopKLogitsWarper(FILTERED["top_k"]),
        transformers.TopPLogitsWarper(FILTERED["top_p"]),
    ):
        logits = warper(None, logits)
    kept = {str(token): value for token, value in enumerate(logits.log_softmax(-1)[0].tolist()) if value > -math.inf}
    drawn = {str(result["tokens"][0]) for result in ours["draws"]}
    assert len(drawn) > 2
    assert drawn <= set(kept)
    reported = {token: value for token, value in ours["draws"][0]["logprobs"][0].items() if value > -1000}
    assert reported == pytest.approx(kept, abs=1e-3)


def test_a_sampler_that_is_not_the_one_we_know_is_kept_with_a_warning(model, tmp_path):
    """Another plugin stands in for a later vLLM, and gives the sampler a filter that we would skip."""
    (tmp_path / "later-0.dist-info").mkdir()
    (tmp_path / "later-0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: later\nVersion: 0\n")
    (tmp_path / "later-0.dist-info/entry_points.txt").write_text("[vllm.general_plugins]\nlater = later:change\n")
    (tmp_path / "later.py").write_text(
        "def change():\n"
        "    from vllm.v1.worker.gpu.sample.states import SamplingStates\n"
        "    SamplingStates.apply_typical_p = print\n"
    )
    path = f"{tmp_path}:{engine.environment().get('PYTHONPATH', '')}"
    (results,), log = engine.run(model, [[(PROMPT, PROCESSED[3])]], {"PYTHONPATH": path})
    assert "Surefoot keeps vLLM's sampler: its stages differ in apply_typical_p" in log
    assert "sampler vLLM's," in log
    assert results[0]["tokens"] == [11] * 8


def our_own_draws(model):
    """What the library draws for SEEDED, with no vLLM. vLLM's sampler has other random numbers."""
    stock, tokens = transformers.AutoModelForCausalLM.from_pretrained(model), list(PROMPT)
    for _ in range(SEEDED["max_tokens"]):
        logits = stock(torch.tensor([tokens])).logits[:, -1].detach().to(DEVICE)
        tokens += sf.sample(logits, **FILTERED, seeds=SEEDED["seed"], positions=len(tokens) - 1).tolist()
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize(
    ("backend", "env", "attention"),
    [("CUSTOM", {}, "(triton|torch)"), ("TRITON_ATTN", {"SUREFOOT_VLLM_SAMPLER": "always"}, "vLLM's")],
    ids=["with our attention", "beside vLLM's attention, by one setting"],
)
def test_our_sampler_takes_over(tmp_path, backend, env, attention):
    model = miniature(tmp_path, "qwen3", head_dim=32, num_hidden_layers=1)  # the least head that vLLM's kernel takes
    env = env | {"TRITON_F32_DEFAULT": "ieee"}  # or vLLM's kernel would multiply in TF32
    ((result,),), log = engine.run(model, [[(PROMPT, SEEDED)]], env, attention_backend=backend)
    assert len(re.findall(rf"Surefoot: attention {attention}, sampler (triton|torch),", log)) == 1
    assert result["tokens"] == our_own_draws(model)


def load_plugins(**env):
    """Prints our modules that were imported, and whether vLLM's sampler was changed."""
    program = """
import sys, vllm.plugins
vllm.plugins.load_general_plugins()
from vllm.v1.worker.gpu.sample.sampler import Sampler
print(*sorted(name for name in sys.modules if name.startswith("surefoot")), hasattr(Sampler.__init__, "__wrapped__"))
"""
    command = [sys.executable, "-P", "-c", program]
    return subprocess.run(command, env=engine.environment(**env), text=True, capture_output=True)


def test_without_the_flag_nothing_of_ours_is_even_imported():
    last = load_plugins().stdout.splitlines()[-1]
    assert last == "surefoot surefoot.errors surefoot.integrations surefoot.integrations.vllm False"


def test_without_the_flag_on_leaves_vllm_s_sampler_alone():
    assert load_plugins(SUREFOOT_VLLM_SAMPLER="on").stdout.endswith(" False\n")


def test_a_misspelt_setting_stops_vllm_even_without_the_flag():
    process = load_plugins(SUREFOOT_VLLM_SAMPLER="allways")
    assert process.returncode
    assert "SUREFOOT_VLLM_SAMPLER is 'allways'; set it to always, or one of 1/0" in process.stderr
