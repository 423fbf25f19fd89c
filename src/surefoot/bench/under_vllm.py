"""Output tokens per second under vLLM, beside its own backends: ``python -m surefoot.bench.under_vllm``.

The model has Qwen3-8B's shape and random weights. Two engines share the GPU, ours and one rival, and take turns.
"""

import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from surefoot.bench.vllm_engine import Engine, Workload
from surefoot.bench.vllm_models import MODELS

OURS, RIVALS = "CUSTOM", ("FLASH_ATTN", "TRITON_ATTN")
WORKLOADS: dict[str, Workload] = {
    "batch 1": [(1, 1024, 128)],
    "batch 64": [(64, 1024, 128)],
    "long and short": [(30, 256, 256), (3, 15_000, 128), (31, 256, 128)],
}
ARGUMENTS = {
    "max_model_len": 16_384,
    "max_num_seqs": 64,
    "enable_prefix_caching": False,  # or the repeats would skip their prefill
    "gpu_memory_utilization": 0.4,
    "kv_cache_memory_bytes": 11 << 30,
}


def race(ours: Engine, rival: Engine, workloads: Mapping[str, Workload], repeats: int) -> Iterator[dict[str, Any]]:
    """Each engine first runs a short form of every workload, which is not timed."""
    for engine in (ours, rival):
        for workload in workloads.values():
            engine.tokens_per_second([(count, min(prompt, 2048), 4) for count, prompt, _ in workload])
    for name, workload in workloads.items():
        own, other = zip(*([e.tokens_per_second(workload) for e in (ours, rival)] for _ in range(repeats)), strict=True)
        ratio = statistics.median(own) / statistics.median(other)
        yield {"workload": name, "rival": rival.backend, "speed_up": ratio, "ours": own, "theirs": other}


def main(
    rival: Annotated[list[str] | None, typer.Option(help="One of vLLM's attention backends. May repeat.")] = None,
    repeats: Annotated[list[int] | None, typer.Option(min=1, max=100, help="Default: 3.")] = None,
) -> None:
    """Prints a line of JSON for each rival and workload, with each run's output tokens per second."""
    runs, *others = set(repeats or [3])
    if others:
        raise typer.BadParameter("it takes one value.", param_hint="--repeats")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS["qwen3-8b"]), encoding="utf-8")
        with closing(Engine(Path(folder), OURS, ARGUMENTS)) as ours:
            for name in rival or RIVALS:
                with closing(Engine(Path(folder), name, ARGUMENTS)) as theirs:
                    for result in race(ours, theirs, WORKLOADS, runs):
                        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
