"""Which engines of `bench.whole_model` share the GPU, and how they are timed, with stand-ins for them."""

import json
from types import SimpleNamespace

import pytest

from surefoot.bench import whole_model


@pytest.mark.parametrize(
    ("model", "options", "most", "layers"),
    [
        ("gpt-oss-20b", {}, 2, 24),
        ("gpt-oss-20b", {"together": False}, 1, 24),
        ("deepseek-v2-lite", {}, 2, 27),
        ("llama-70b-nvfp4", {}, 1, 80),
        ("llama-70b-nvfp4", {"layers": 4}, 2, 4),
    ],
)
def test_engines_run_in_turn_where_they_would_not_fit(monkeypatch, tmp_path, capsys, model, options, most, layers):
    alive, counts = set(), []

    def start(folder, backend, arguments, environment, log):
        assert json.loads((folder / "config.json").read_text())["num_hidden_layers"] == layers
        alive.add(backend)
        counts.append(len(alive))
        pace = 1 if backend else 3
        log.write_text(f"init engine (profile) took {pace} s")
        return SimpleNamespace(
            seconds=lambda work, on_gpu=False: pace * work[0][2], close=lambda: alive.remove(backend)
        )

    monkeypatch.setattr(whole_model, "Engine", start)
    whole_model.main([model], logs=tmp_path, **options)
    assert max(counts) == most
    assert [json.loads(line)["speed_up"] for line in capsys.readouterr().out.splitlines()] == [{"surefoot": 3}] * 6


def test_several_models_start_side_by_side_and_none_is_timed_until_all_are_up(monkeypatch, tmp_path, capsys):
    events = []

    def start(folder, backend, arguments, environment, log):
        def seconds(work, on_gpu=False):
            events.append(log.stem)
            return work[0][2] * (len(log.stem.rpartition("-")[0]) if backend is None else 1)

        log.write_text("init engine (profile) took 1 s")
        return SimpleNamespace(seconds=seconds, close=lambda: events.append("closed"))

    monkeypatch.setattr(whole_model, "Engine", start)
    whole_model.main(["qwen3-8b", "gpt-oss-20b"], logs=tmp_path)
    assert events[:2] == ["qwen3-8b-default", "gpt-oss-20b-default"]
    assert events[: events.index("qwen3-8b-surefoot")].count("closed") == 2
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    steps = {line["model"]: line["speed_up"]["surefoot"] for line in lines if line["measure"] == "step of 8"}
    assert steps == {"qwen3-8b": 8, "gpt-oss-20b": 11}


def test_a_compilation_in_most_runs_does_not_count_against_an_engine():
    stalls = {72: iter([1.0, 4.5, 0]), 8: iter([4.5, 0, 2.0, 1.0]), 1: iter([0, 0, 3.0, 3.0])}

    def seconds(work):
        ((_, _, tokens),) = work
        return 0.2 + 0.007 * tokens + next(stalls[tokens])

    times = dict(whole_model.race({"it": SimpleNamespace(seconds=seconds)}, whole_model.Sizes(requests=(64,)), 3))
    assert times == {"step of 64": {"it": pytest.approx(7)}, "prefill of 4096": {"it": pytest.approx(207)}}


@pytest.mark.parametrize(
    ("model", "token_bytes"), [("deepseek-v2-lite", 27 * 576 * 2), ("qwen3-8b", 36 * 2 * 8 * 128 * 2)]
)
def test_the_cache_holds_every_request_in_pages_of_64_and_little_more(model, token_bytes):
    arguments = whole_model.arguments_for(whole_model.MODELS[model], whole_model.Sizes())
    assert 64 * 256 < arguments["kv_cache_memory_bytes"] / token_bytes < 64 * 320
