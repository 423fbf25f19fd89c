"""Sampling and filtering on checked arguments, with scratch of their own; under torch.compile, opaque operators."""

import torch
from torch import Tensor

from surefoot.sampling.backends import Backend, backend_for, choose_backend
from surefoot.sampling.parameters import Filters, Stream

_DTYPES = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64, torch.int64)  # Filters, then Stream


def sample(logits: Tensor, filters: Filters, stream: Stream, backend: str) -> Tensor:
    if not torch.compiler.is_compiling():
        return _sample(logits, filters, stream, backend)
    tokens: Tensor = _sample_operator(logits, _as_tensors(logits, *filters, *stream), backend)
    return tokens


def filter_logits(logits: Tensor, filters: Filters, backend: str) -> Tensor:
    if not torch.compiler.is_compiling():
        return _filter(logits, filters, backend)
    kept: Tensor = _filter_operator(logits, _as_tensors(logits, *filters), backend)
    return kept


def _sample(logits: Tensor, filters: Filters, stream: Stream, backend: str) -> Tensor:
    out, (implementation, scratch) = _empty_tokens(logits), _prepare(logits, backend)
    if out.numel():
        implementation.sample(logits, filters, stream, scratch, out)
    return out


def _filter(logits: Tensor, filters: Filters, backend: str) -> Tensor:
    out, (implementation, scratch) = _empty_kept(logits), _prepare(logits, backend)
    if out.numel():
        implementation.filter(logits, filters, scratch, out)
    return out


def _prepare(logits: Tensor, backend: str) -> tuple[Backend, Tensor]:
    rows, vocab = logits.shape
    implementation = backend_for(choose_backend(backend, vocab, logits.device).name, vocab, logits.dtype, logits.device)
    return implementation, logits.new_empty(implementation.scratch_bytes(rows), dtype=torch.uint8)


def _empty_tokens(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def _empty_kept(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


def _as_tensors(logits: Tensor, *values: float | Tensor) -> list[Tensor]:
    """An operator's argument cannot be a number at one call and a tensor at the next."""
    return [
        value if isinstance(value, Tensor) else logits.new_full(logits.shape[:1], value, dtype=dtype)
        for value, dtype in zip(values, _DTYPES, strict=False)
    ]


@torch.library.custom_op("surefoot::sample", mutates_args=())
def _sample_operator(logits: Tensor, parameters: list[Tensor], backend: str) -> Tensor:
    return _sample(logits, Filters(*parameters[:4]), Stream(*parameters[4:]), backend)


@torch.library.custom_op("surefoot::filter_logits", mutates_args=())
def _filter_operator(logits: Tensor, parameters: list[Tensor], backend: str) -> Tensor:
    return _filter(logits, Filters(*parameters), backend)


_sample_operator.register_fake(_empty_tokens)
_filter_operator.register_fake(_empty_kept)
