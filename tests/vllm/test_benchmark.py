"""The end-to-end benchmark's machinery, on a miniature model."""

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


def test_an_engine_that_fails_is_an_error_and_not_a_wait(tmp_path):
    with closing(under_vllm.Engine(tmp_path, "CUSTOM", {})) as broken, pytest.raises(sf.SurefootError, match="stopped"):
        broken.tokens_per_second([(1, 1, 1)])
