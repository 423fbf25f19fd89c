"""Which engines of `bench.whole_model` share the GPU, with stand-ins for them."""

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
    whole_model.main(model, logs=tmp_path, **options)
    assert max(counts) == most
    assert [json.loads(line)["speed_up"] for line in capsys.readouterr().out.splitlines()] == [{"surefoot": 3}] * 6


@pytest.mark.parametrize(
    ("model", "token_bytes"), [("deepseek-v2-lite", 27 * 576 * 2), ("qwen3-8b", 36 * 2 * 8 * 128 * 2)]
)
def test_the_cache_holds_every_request_in_pages_of_64_and_little_more(model, token_bytes):
    arguments = whole_model.arguments_for(whole_model.MODELS[model], whole_model.Sizes())
    assert 64 * 256 < arguments["kv_cache_memory_bytes"] / token_bytes < 64 * 320
