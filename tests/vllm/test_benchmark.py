"""The end-to-end benchmark's machinery, on a miniature model."""

import re
from contextlib import closing

import pytest

import surefoot as sf
from surefoot.bench import under_vllm
from tests.vllm import engine
from tests.vllm.test_generation import miniature


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in engine.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if not engine.HAS_GPU:
        monkeypatch.syspath_prepend(engine.CPU_HOST)  # a spawned process takes this one's path


def test_it_times_each_workload(tmp_path):
    with closing(under_vllm.Engine(miniature(tmp_path, "qwen3"), "CUSTOM", engine.ARGUMENTS)) as ours:
        (result,) = under_vllm.race(ours, ours, {"short": [(2, 5, 3)]}, repeats=2)
    assert len(result["ours"]) == len(result["theirs"]) == 2
    assert 0.1 < result["speed_up"] < 10


@pytest.mark.parametrize("multiprocessing", ["1", "0"])
def test_the_requests_of_every_run_share_their_first_step(tmp_path, multiprocessing):
    arguments = engine.ARGUMENTS | {"disable_log_stats": False, "enable_logging_iteration_details": True}
    environment, log = {"VLLM_ENABLE_V1_MULTIPROCESSING": multiprocessing}, tmp_path / "log"
    with closing(under_vllm.Engine(miniature(tmp_path, "qwen3"), "CUSTOM", arguments, environment, log)) as ours:
        for _ in range(4):
            ours.seconds([(8, 3, 2)])
    assert re.findall(r"([1-9]\d*) context requests", log.read_text()) == ["8"] * 4


def test_an_engine_that_fails_is_an_error_and_not_a_wait(tmp_path):
    with closing(under_vllm.Engine(tmp_path, "CUSTOM", {})) as broken, pytest.raises(sf.SurefootError, match="stopped"):
        broken.tokens_per_second([(1, 1, 1)])
