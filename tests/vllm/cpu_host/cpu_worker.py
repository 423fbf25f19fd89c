"""vLLM's CPU worker looks up a few compiled names. With custom operators off it calls only the first."""

import importlib.util

import torch
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401
from vllm.v1.worker.gpu.sample import logprob

for name in ("init_cpu_memory_env", "silu_and_mul", "gelu_new", "gelu_tanh_and_mul", "gelu_and_mul", "gelu_fast"):
    setattr(torch.ops._C, name, lambda *arguments: None)

torch.cuda.get_device_capability = lambda device=None: (9, 0)  # vLLM's Triton attention asks, whatever the device

# Interpreted, its kernel takes half a second for each row of a real vocabulary.
logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())

if importlib.util.find_spec("vllm.model_executor.kernels.linear.fp8"):  # from 0.36 on
    import cpu_fp8  # noqa: F401
