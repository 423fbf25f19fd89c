"""vLLM in a process of its own, on a model with random weights."""

import multiprocessing
import os
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from surefoot.errors import SurefootError

Workload = Sequence[tuple[int, int, int]]  # a count of requests, and the prompt's and the output's tokens in each

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


class Engine:
    """It starts in the background. With no ``backend`` vLLM chooses, and with no ``log`` it writes to stderr."""

    def __init__(
        self,
        model: Path,
        backend: str | None,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        self.backend, self._log, context = backend, log, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        options = {**arguments, "model": str(model), "attention_backend": backend}
        self._process = context.Process(target=_serve, args=(theirs, options, environment or {}, log))
        self._process.start()
        theirs.close()

    def seconds(self, workload: Workload, on_gpu: bool = False) -> float:
        """On the clock, or else those in which the GPU was busy."""
        try:
            self._pipe.send((workload, on_gpu))
            return float(self._pipe.recv())
        except (EOFError, ConnectionError):
            where = f"in {self._log}" if self._log else "above"
            raise SurefootError(f"vLLM stopped with {self.backend or 'its defaults'}; its log is {where}.") from None

    def tokens_per_second(self, workload: Workload) -> float:
        return sum(count * output for count, _, output in workload) / self.seconds(workload)

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def _serve(pipe: Connection, arguments: dict[str, Any], environment: Mapping[str, str], log: Path | None) -> None:
    os.environ.update(environment)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), sys.stderr.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, which is for the results
    import vllm

    extension = "surefoot.bench.vllm_worker.WorkerExtension"
    engine = vllm.LLM(load_format="dummy", skip_tokenizer_init=True, worker_extension_cls=extension, **arguments)
    vocab = engine.llm_engine.model_config.get_vocab_size()
    while True:
        try:
            workload, on_gpu = pipe.recv()
        except EOFError:
            engine.llm_engine.engine_core.shutdown()  # or this process would wait for ever for its children
            return
        torch.manual_seed(0)
        sizes = [(prompt, output) for count, prompt, output in workload for _ in range(count)]
        prompts = [{"prompt_token_ids": torch.randint(vocab, (length,)).tolist()} for length, _ in sizes]
        options = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **SAMPLING) for _, n in sizes]
        engine.sleep(level=0)  # or the first requests would start without the rest, and no two runs would batch alike
        engine.enqueue(prompts, options, use_tqdm=False)
        if on_gpu:
            engine.collective_rpc("watch_gpu")
        start = time.perf_counter()
        engine.wake_up(tags=["scheduling"])
        engine.wait_for_completion(use_tqdm=False)
        pipe.send(engine.collective_rpc("gpu_seconds")[0] if on_gpu else time.perf_counter() - start)
