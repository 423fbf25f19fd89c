"""Picks a sampling backend, and builds each once."""

import functools

import torch

from surefoot import settings
from surefoot.devices import gpu_of
from surefoot.runtime.backends import Choice, choose, triton_obstacle
from surefoot.runtime.finder import check_start_up
from surefoot.sampling.kernels.arguments import MOST_ALTERNATIVES
from surefoot.sampling.torch_backend import TorchBackend
from surefoot.sampling.triton_backend import TritonBackend
from surefoot.sampling.tuning import SamplerBackends
from surefoot.sampling.variants import MAX_VOCAB
from surefoot.tuning.subject import stored

Backend = TritonBackend | TorchBackend


def choose_backend(asked: str, vocab: int, device: torch.device, alternatives: int = 0) -> Choice:
    # The kernels compute in float32 whatever the logits are.
    obstacle = vocab_obstacle(vocab) or triton_obstacle(device, torch.float32)
    if alternatives > MOST_ALTERNATIVES:
        obstacle = f"top is {alternatives:,}, and the kernels rank at most {MOST_ALTERNATIVES:,} alternatives"
    measured = None if obstacle else stored(SamplerBackends(vocab, gpu_of(device)))
    return choose(asked, settings.SAMPLER, {"triton": obstacle, "torch": None}, device, measured)


def vocab_obstacle(vocab: int) -> str | None:
    if vocab > MAX_VOCAB:
        return f"the vocabulary has {vocab:,} tokens, and the kernels take at most {MAX_VOCAB:,}"
    return None


@functools.cache
def backend_for(name: str, vocab: int, dtype: torch.dtype, device: torch.device) -> Backend:
    check_start_up()
    return TritonBackend(vocab, dtype, device) if name == "triton" else TorchBackend()
