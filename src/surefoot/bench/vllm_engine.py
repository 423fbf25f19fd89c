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
_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
#: Their configs.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3 | _8B,
    "qwen3-32b-fp8": _QWEN3 | _32B | {"quantization_config": _BLOCK_FP8},
}
_DEVIATION, _CODES_DEVIATION = 0.02, 50


class RandomWeights:
    """vLLM mixes this into its worker. Its own dummy weights make all logits nearly equal, which no model does."""

    model_runner: Any

    def randomise_weights(self) -> None:
        torch.manual_seed(0)
        for name, parameter in self.model_runner.get_model().named_parameters():
            weight = parameter.data
            if "weight_scale" in name:
                weight.fill_(_DEVIATION / _CODES_DEVIATION)
            elif weight.dtype == torch.float8_e4m3fn:
                weight.copy_(torch.empty_like(weight, dtype=torch.bfloat16).normal_(0, _CODES_DEVIATION))
            else:
                weight.normal_(0 if weight.ndim > 1 else 1, _DEVIATION)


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

    def seconds(self, workload: Workload) -> float:
        try:
            self._pipe.send(workload)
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

    extension = f"{__name__}.RandomWeights"
    engine = vllm.LLM(load_format="dummy", skip_tokenizer_init=True, worker_extension_cls=extension, **arguments)
    engine.collective_rpc("randomise_weights")
    vocab = engine.llm_engine.model_config.get_vocab_size()
    while True:
        try:
            sizes = [(prompt, output) for count, prompt, output in pipe.recv() for _ in range(count)]
        except EOFError:
            engine.llm_engine.engine_core.shutdown()  # or this process would wait for ever for its children
            return
        torch.manual_seed(0)
        prompts = [{"prompt_token_ids": torch.randint(vocab, (length,)).tolist()} for length, _ in sizes]
        options = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **SAMPLING) for _, n in sizes]
        start = time.perf_counter()
        engine.generate(prompts, options, use_tqdm=False)
        pipe.send(time.perf_counter() - start)
