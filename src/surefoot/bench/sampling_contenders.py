"""How each library is called for sampling, from raw logits to token ids."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.bench.attention_case import Layer
from surefoot.bench.sampling_case import SamplingCase
from surefoot.sampling.sampler import Sampler


def surefoot(case: SamplingCase) -> Layer:
    sampler = Sampler(case.workload.vocab, max(256, case.workload.rows), device=case.seeds.device)
    given = {"temperature": case.temperature, "top_k": case.top_k, "top_p": case.top_p, "seeds": case.seeds}
    parameters: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    out = torch.empty_like(case.seeds)
    return lambda layer: sampler(case.logits[layer], out=out, positions=case.positions[layer], **parameters)


def pytorch(case: SamplingCase) -> Layer:
    """A sort for the filters, and an exponential race for the draw."""

    def race(probabilities: Tensor) -> Tensor:
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)

    def run(layer: int) -> Tensor:
        logits = case.logits[layer].div_(case.temperature[:, None])
        if case.top_k is None and case.top_p is None:
            return race(logits.softmax(-1))
        ranked, order = logits.sort(-1, descending=True)
        if case.top_k is not None:
            ranked.masked_fill_(ranked < ranked.gather(1, case.top_k[:, None].long() - 1), -math.inf)
        probabilities = ranked.softmax(-1)
        if case.top_p is not None:
            probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= case.top_p[:, None], 0)
        return order.gather(1, race(probabilities))

    return run


def vllm_triton(case: SamplingCase) -> Layer:
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

    rows = torch.arange(case.workload.rows, dtype=torch.int32, device=case.seeds.device)
    filtered = case.top_k is not None or case.top_p is not None

    def run(layer: int) -> Any:
        logits = case.logits[layer]
        if filtered:
            apply_temperature(logits, rows, case.temperature)
            logits = apply_top_k_top_p_triton(logits, case.top_k, case.top_p, has_topp_only_rows=case.top_k is None)
        return gumbel_sample(logits, rows, case.temperature, case.seeds, case.positions[layer], not filtered, False)

    return run


def flashinfer(case: SamplingCase) -> Layer:
    from flashinfer import sampling

    def run(layer: int) -> Any:
        logits = case.logits[layer]
        if case.top_k is not None and case.top_p is not None:
            scaled = logits.div_(case.temperature[:, None])
            return sampling.top_k_top_p_sampling_from_logits(scaled, case.top_k, case.top_p)
        probabilities = sampling.softmax(logits, case.temperature)
        if case.top_k is not None:
            return sampling.top_k_sampling_from_probs(probabilities, case.top_k)
        if case.top_p is not None:
            return sampling.top_p_sampling_from_probs(probabilities, case.top_p)
        return sampling.sampling_from_probs(probabilities)

    return run


def flashinfer_cake(case: SamplingCase) -> Layer | None:
    """FlashInfer's top-k sampler, which needs a bound on k from the host."""
    from flashinfer import cake_sampling, sampling

    if case.top_k is None:
        return None
    top_p = torch.ones_like(case.temperature) if case.top_p is None else case.top_p
    return lambda layer: cake_sampling.top_k_top_p_sampling_from_probs(
        sampling.softmax(case.logits[layer], case.temperature), case.top_k, top_p, top_k_max=case.workload.top_k
    )


CONTENDERS: dict[str, Callable[[SamplingCase], Layer | None]] = {
    "surefoot": surefoot,
    "vllm-triton": vllm_triton,
    "flashinfer": flashinfer,
    "flashinfer-cake": flashinfer_cake,
    "pytorch": pytorch,
}
