"""A decode step, a prefill and the start under vLLM, beside its defaults: ``python -m surefoot.bench.whole_model``.

The engines share the GPU. They start together, each with empty caches of its own, and then take turns. Where they
would not fit, each runs alone. Several models start side by side, first on one engine and then on the next.
Give Surefoot a bundle, or its start includes compiling its kernels.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from surefoot.bench.vllm_engine import Engine
from surefoot.bench.vllm_models import ARGUMENTS, LARGE, MODELS, with_layers

_PAGE, _CACHE_ITEMSIZE = 16, 2
_CACHES = (
    *("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("DG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "HUMMING_CACHE_DIR", "SUREFOOT_CACHE_DIR"),
)
_INIT_ENGINE = re.compile(r"init engine .*? took ([\d.]+) s")

DEFAULT = "default"
#: Each engine's backend and environment.
ENGINES: Mapping[str, tuple[str | None, dict[str, str]]] = {
    DEFAULT: (None, {}),
    "surefoot": ("SUREFOOT", {}),
    "surefoot-invariant": ("SUREFOOT", {"VLLM_BATCH_INVARIANT": "1"}),
    "custom": ("CUSTOM", {}),
}


class Sizes(NamedTuple):
    requests: tuple[int, ...] = (1, 8, 64)
    prompt: int = 128
    short: int = 8  # output tokens. A step's time is the difference between two runs, over their difference in steps
    long: int = 72
    prefill: int = 4096


def arguments_for(config: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
    """With little more cache than the runs need, so that several engines fit."""
    longest, most = sizes.prefill + _PAGE, max(sizes.requests)
    tokens = max(longest, most * (sizes.prompt + sizes.long + _PAGE)) * 5 // 4  # vLLM's blocks may be larger
    token_bytes = config["num_hidden_layers"] * _cached_columns(config) * _CACHE_ITEMSIZE
    return {
        "max_model_len": longest,
        "max_num_seqs": most,
        "max_num_batched_tokens": sizes.prefill,
        "enable_prefix_caching": False,  # or the repeats would skip their prefill
        "gpu_memory_utilization": 0.05,  # only checked against the free memory
        "kv_cache_memory_bytes": tokens * token_bytes,
    }


def _cached_columns(config: Mapping[str, Any]) -> int:
    """Of one token in one layer: MLA's latent, or else K and V."""
    if "kv_lora_rank" in config:
        return int(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    return int(2 * config["num_key_value_heads"] * config["head_dim"])


def race(engines: Mapping[str, Engine], sizes: Sizes, repeats: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Each measure, with every engine's milliseconds. A short run of each comes first, and is not timed."""

    def fastest_ms(*runs: tuple[int, int, int]) -> dict[str, list[float]]:
        """Not the median: vLLM's own kernels may still compile during a run, which takes seconds."""
        times = [[[engine.seconds([run]) for run in runs] for engine in engines.values()] for _ in range(repeats)]
        return dict(zip(engines, (1e3 * np.min(times, axis=0)).tolist(), strict=True))

    prefill, steps = (1, sizes.prefill, 1), sizes.long - sizes.short
    for engine in engines.values():
        for run in (prefill, *((count, sizes.prompt, sizes.short) for count in sizes.requests)):
            engine.seconds([run])
    for count in sizes.requests:
        times = fastest_ms((count, sizes.prompt, sizes.long), (count, sizes.prompt, sizes.short))
        yield f"step of {count}", {name: (long - short) / steps for name, (long, short) in times.items()}
    yield f"prefill of {sizes.prefill}", {name: ms for name, (ms,) in fastest_ms(prefill).items()}


def gpu_step_ms(engine: Engine, sizes: Sizes) -> float:
    """At one request the host may take longer than the GPU. Profiling slows later steps, so this comes last."""
    long, short = (
        engine.seconds([(1, sizes.prompt, tokens)], on_gpu=True) for tokens in (2 * sizes.short, sizes.short)
    )
    return 1e3 * (long - short) / sizes.short


def init_engine_ms(log: Path) -> float:
    """As vLLM reports it: from the loaded weights to a warm engine with its CUDA graphs."""
    return 1e3 * float(_INIT_ENGINE.findall(log.read_text(encoding="utf-8", errors="replace"))[0])


def main(
    models: Annotated[list[str], typer.Argument(help=f"Of {', '.join(MODELS)}. They must fit on the GPU together.")],
    logs: Annotated[
        Path, typer.Option(help="The folder for the engines' logs.", exists=True, file_okay=False)
    ] = Path(),
    engine: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(ENGINES)}. Default: the first two.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100)] = 3,
    layers: Annotated[int | None, typer.Option(min=1, help="Only the first ones, for a short trial.")] = None,
    together: Annotated[
        bool | None,
        typer.Option("--together/--in-turn", help="Default: in turn for several models, or one that is too large."),
    ] = None,
) -> None:
    """Prints a line of JSON for each measure, with each engine's milliseconds and its speed-up over vLLM's defaults."""
    names = list(dict.fromkeys(engine or list(ENGINES)[:2]))
    if set(models) - set(MODELS) or set(names) - set(ENGINES):
        raise typer.BadParameter(f"the models are {', '.join(MODELS)}, and the engines {', '.join(ENGINES)}.")
    configs = {model: with_layers(MODELS[model], layers) if layers else MODELS[model] for model in models}
    if together is None:
        together = len(configs) == 1 and _fit_together(models[0], configs[models[0]], len(names))
    results: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for group in [names] if together else [[name] for name in names]:
        for model, label, times in _run(configs, group, logs, repeats):
            results[model, label] |= times
            _print(model, label, results[model, label], is_final=names[-1] in group)


def _fit_together(model: str, config: Mapping[str, Any], engines: int) -> bool:
    return model not in LARGE or engines * config["num_hidden_layers"] <= MODELS[model]["num_hidden_layers"]


def _run(
    configs: Mapping[str, Mapping[str, Any]], names: Sequence[str], logs: Path, repeats: int
) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each model's measures on these engines, which all share the GPU."""
    sizes = Sizes()
    with ExitStack() as stack:
        started = {
            model: {name: stack.enter_context(_started(model, config, name, sizes, logs)) for name in names}
            for model, config in configs.items()
        }
        for engines in started.values():  # none is timed while another still starts
            for engine in engines.values():
                engine.seconds([(1, sizes.prompt, 1)])
        for model, engines in started.items():
            for label, times in race(engines, sizes, repeats):
                yield model, label, times
            yield model, "GPU's time in a step of 1", {name: gpu_step_ms(each, sizes) for name, each in engines.items()}
            yield model, "init engine", {name: init_engine_ms(_log_of(model, name, logs)) for name in names}


@contextmanager
def _started(model: str, config: Mapping[str, Any], name: str, sizes: Sizes, logs: Path) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        backend, environment = ENGINES[name]
        environment = environment | {cache: str(Path(folder, cache)) for cache in _CACHES}
        arguments = arguments_for(config, sizes) | ARGUMENTS.get(model, {})
        with closing(Engine(Path(folder), backend, arguments, environment, _log_of(model, name, logs))) as engine:
            yield engine


def _log_of(model: str, name: str, logs: Path) -> Path:
    return logs / f"{model}-{name}.log"


def _print(model: str, measure: str, times: Mapping[str, float], is_final: bool) -> None:
    """What still lacks an engine goes to stderr, so that a failure does not lose it."""
    speed_ups = {name: times[DEFAULT] / ms for name, ms in times.items() if DEFAULT in times and name != DEFAULT}
    line = json.dumps({"model": model, "measure": measure, "ms": times, "speed_up": speed_ups})
    print(line, file=sys.stdout if is_final else sys.stderr, flush=True)


if __name__ == "__main__":
    typer.run(main)
