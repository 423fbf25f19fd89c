"""Runs vLLM in a process of its own, on the GPU if there is one. As a program, it is that process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

HAS_GPU = torch.cuda.is_available()
CPU_HOST, CHECKOUT = str(Path(__file__).with_name("cpu_host")), str(Path(__file__).parents[2])
#: Steps of 32 tokens, so that any longer prompt is prefilled in chunks.
ARGUMENTS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}
if HAS_GPU:
    ARGUMENTS["gpu_memory_utilization"] = 0.03
    ARGUMENTS["compilation_config"] = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "FULL"}
else:
    ARGUMENTS["enforce_eager"] = True


class Run(NamedTuple):
    rounds: list  # for each call of generate, a dict for each request
    log: str


def environment(**changes):
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    values = os.environ | loopback | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    values.pop("PYTHONDONTWRITEBYTECODE", None)  # each process would spend half a minute more on imports
    path = None if HAS_GPU else CPU_HOST, values.get("PYTHONPATH"), CHECKOUT
    values["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    if not HAS_GPU:
        values |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return values | changes


def start(model, rounds, env=None, program=__file__, **arguments):
    """Each round is a list of (prompt's token ids, SamplingParams' arguments), or else a call on the engine.

    That is a dict of a method's name and its arguments. Under "lora" it names the adapter for the later rounds.
    Among the arguments, "images" are a prompt's files. A pooling model gives each token's "hidden" state.
    """
    job = json.dumps({"arguments": {"model": str(model)} | ARGUMENTS | arguments, "rounds": rounds})
    env = environment(**{"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {}))
    command = [sys.executable, "-P", program]
    # Not a pipe, whose reader would also wait for any process that vLLM leaves behind.
    with tempfile.NamedTemporaryFile("w+", prefix="vllm-", suffix=".log") as log:
        process = subprocess.run(command, input=job, env=env, text=True, timeout=900, stdout=log, stderr=log)
        process.stdout = Path(log.name).read_text()
    return process


def run(model, rounds, env=None, **arguments):
    process = start(model, rounds, env, **arguments)
    log, _, rest = process.stdout.partition("\nRESULTS ")
    assert rest, log[-6000:]
    return Run(json.loads(rest.splitlines()[0]), log)


def _report(request):
    (completion,) = request.outputs
    steps = [{token: entry.logprob for token, entry in step.items()} for step in completion.logprobs or []]
    prompt = [
        step[token].logprob
        for token, step in zip(request.prompt_token_ids, request.prompt_logprobs or [], strict=False)
        if step
    ]
    return {
        "tokens": list(completion.token_ids),
        "logprobs": steps,
        "prompt": prompt,
        "cached": request.num_cached_tokens,
    }


def _kinds_of_layer(worker):
    impls = [layer.impl for layer in worker.vllm_config.compilation_config.static_forward_context.values()]
    return sorted({(type(impl).__name__, impl.num_heads, impl.num_kv_heads, impl.head_size) for impl in impls})


if __name__ == "__main__":
    import vllm
    from PIL import Image
    from vllm.lora.request import LoRARequest

    job = json.load(sys.stdin)
    engine, results = vllm.LLM(**{"skip_tokenizer_init": True} | job["arguments"]), []
    adapter = None
    for requests in job["rounds"]:
        if isinstance(requests, dict):
            ((method, arguments),) = requests.items()
            if method == "lora":
                adapter = LoRARequest("adapter", 1, arguments)
            else:
                getattr(engine, method)(**arguments)
            continue
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        if job["arguments"].get("runner") == "pooling":
            pooled = engine.encode(prompts, pooling_task="token_embed", use_tqdm=False)
            results.append([{"hidden": each.outputs.data.tolist()} for each in pooled])
            continue
        for prompt, (_, options) in zip(prompts, requests, strict=True):
            if paths := options.pop("images", None):
                prompt["multi_modal_data"] = {"image": [Image.open(path) for path in paths]}
            # JSON's keys are strings.
            options["logit_bias"] = {int(token): bias for token, bias in options.get("logit_bias", {}).items()} or None
        options = [vllm.SamplingParams(detokenize=False, ignore_eos=True, **options) for _, options in requests]
        results.append(list(map(_report, engine.generate(prompts, options, use_tqdm=False, lora_request=adapter))))
    if "speculative_config" in job["arguments"]:
        counts = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
        print("DRAFTS", *(counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")))
        print("LAYERS", json.dumps(engine.collective_rpc(_kinds_of_layer)[0]))
    print("\nRESULTS", json.dumps(results), flush=True)
