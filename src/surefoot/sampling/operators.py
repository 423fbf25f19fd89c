"""The sampling calls on checked arguments, with scratch of their own; under torch.compile, opaque operators."""

import math

import torch
from torch import Tensor

from surefoot.sampling.backends import Backend, backend_for, choose_backend
from surefoot.sampling.parameters import READY, Drafts, Parameters
from surefoot.sampling.results import Logprobs, Verified, empty_logprobs, empty_verified


def sample(logits: Tensor, parameters: Parameters, backend: str) -> Tensor:
    if not torch.compiler.is_compiling():
        return _sample(logits, parameters, backend)
    tokens: Tensor = _sample_operator(logits, _as_tensors(logits, parameters), backend)
    return tokens


def filter_logits(logits: Tensor, parameters: Parameters, backend: str) -> Tensor:
    if not torch.compiler.is_compiling():
        return _filter(logits, parameters, backend)
    kept: Tensor = _filter_operator(logits, _as_tensors(logits, parameters), backend)
    return kept


def logprobs(logits: Tensor, tokens: Tensor, top: int, backend: str) -> Logprobs:
    return Logprobs(*(_logprobs_operator if torch.compiler.is_compiling() else _logprobs)(logits, tokens, top, backend))


def verify(logits: Tensor, drafts: Drafts, parameters: Parameters, backend: str) -> Verified:
    if not torch.compiler.is_compiling():
        return _verify(logits, drafts, parameters, backend)
    return Verified(*_verify_operator(logits, *drafts, _as_tensors(logits, parameters), backend))


def _sample(logits: Tensor, parameters: Parameters, backend: str) -> Tensor:
    out, (implementation, scratch) = _empty_tokens(logits), _prepare(logits, backend)
    if out.numel():
        implementation.sample(logits, parameters, scratch, out)
    return out


def _filter(logits: Tensor, parameters: Parameters, backend: str) -> Tensor:
    out, (implementation, scratch) = _empty_kept(logits), _prepare(logits, backend)
    if out.numel():
        implementation.filter(logits, parameters, scratch, out)
    return out


def _logprobs(logits: Tensor, tokens: Tensor, top: int, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, (implementation, scratch) = empty_logprobs(logits, top), _prepare(logits, backend, top)
    if len(logits):
        implementation.logprobs(logits, tokens, scratch, out)
    return out


def _verify(logits: Tensor, drafts: Drafts, parameters: Parameters, backend: str) -> Verified:
    out, (implementation, scratch) = empty_verified(logits), _prepare(logits, backend)
    if len(logits):
        implementation.verify(logits, drafts, parameters, scratch, out)
    return out


def _prepare(logits: Tensor, backend: str, alternatives: int = 0) -> tuple[Backend, Tensor]:
    (*rows, vocab), device = logits.shape, logits.device
    implementation = backend_for(choose_backend(backend, vocab, device, alternatives).name, vocab, logits.dtype, device)
    return implementation, logits.new_empty(implementation.scratch_bytes(math.prod(rows)), dtype=torch.uint8)


def _empty_tokens(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def _empty_kept(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


def _as_tensors(logits: Tensor, values: Parameters) -> list[Tensor]:
    """An operator's argument cannot be a number at one call and a tensor at the next."""
    return [
        value.detach() if isinstance(value, Tensor) else logits.new_full(logits.shape[:1], value, dtype=dtype)
        for value, (dtype, *_) in zip(values, READY, strict=False)
    ]


@torch.library.custom_op("surefoot::sample", mutates_args=())
def _sample_operator(logits: Tensor, parameters: list[Tensor], backend: str) -> Tensor:
    return _sample(logits, parameters, backend)


@torch.library.custom_op("surefoot::filter_logits", mutates_args=())
def _filter_operator(logits: Tensor, parameters: list[Tensor], backend: str) -> Tensor:
    return _filter(logits, parameters, backend)


@torch.library.custom_op("surefoot::verify_draft", mutates_args=())
def _verify_operator(
    logits: Tensor, tokens: Tensor, probs: Tensor | None, parameters: list[Tensor], backend: str
) -> tuple[Tensor, Tensor]:
    return _verify(logits, Drafts(tokens, probs), parameters, backend)


_logprobs_operator = torch.library.custom_op("surefoot::logprobs", _logprobs, mutates_args=())

_sample_operator.register_fake(_empty_tokens)
_filter_operator.register_fake(_empty_kept)
_logprobs_operator.register_fake(lambda logits, tokens, top, backend: tuple(empty_logprobs(logits, top)))
_verify_operator.register_fake(lambda logits, *_: tuple(empty_verified(logits)))
