"""Checks the per-row parameters and brings them to the types that the backends take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot import checks
from surefoot.errors import InputError

_REALS = (*checks.FLOATS, torch.float64, *checks.INTEGERS)
_INT32_MAX = 2**31 - 1


class Filters(NamedTuple):
    """Each is a number in range, or a tensor with one unchecked value per row: float32, but int32 for top_k."""

    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor


class Stream(NamedTuple):
    """What a row's random numbers depend on. Tensors are int64."""

    seeds: int | Tensor
    positions: int | Tensor


class Drafts(NamedTuple):
    tokens: Tensor  # int64 [rows, n]
    probs: Tensor | None  # float32 [rows, n, vocab]


def logits_for(
    name: str,
    logits: Tensor,
    shape: tuple[int | str, ...] = ("rows", "vocab"),
    dtypes: tuple[torch.dtype, ...] = checks.FLOATS,
    device: torch.device | None = None,
) -> Tensor:
    checks.tensor(name, logits, shape, dtypes, device)
    if not logits.shape[-1]:
        raise InputError(f"{name} has shape {list(logits.shape)}; the vocabulary must have at least one token.")
    logits = logits.detach() if logits.requires_grad else logits
    return logits if logits.stride(-1) == 1 else logits.contiguous()


def drafts_for(logits: Tensor, tokens: Tensor, probs: Tensor | None) -> Drafts:
    rows, slots, vocab = logits.shape
    if not slots:
        raise InputError(f"target_logits has shape {list(logits.shape)}; n drafted tokens need n + 1 sets of logits.")
    checks.tensor("draft_tokens", tokens, (rows, slots - 1), checks.INTEGERS, logits.device)
    if probs is not None:
        floats = (*checks.FLOATS, torch.float64)
        probs = logits_for("draft_probs", probs, (rows, slots - 1, vocab), floats, logits.device).float()
    return Drafts(tokens.long(), probs)


def filters_for(
    logits: Tensor, temperature: float | Tensor, top_k: int | Tensor, top_p: float | Tensor, min_p: float | Tensor
) -> Filters:
    return Filters(
        _real("temperature", temperature, math.inf, logits),
        _top_k(top_k, logits),
        _real("top_p", top_p, 1, logits),
        _real("min_p", min_p, 1, logits),
    )


def stream_for(
    logits: Tensor,
    seeds: int | Tensor | None,
    positions: int | Tensor | None,
    generator: torch.Generator | None,
    room: Tensor | None = None,
) -> Stream:
    """Missing seeds are drawn by PyTorch, into ``room`` if given, which makes them fresh on each replay of a graph."""
    positions = 0 if positions is None else _counter("positions", positions, logits)
    if seeds is not None:
        return Stream(_counter("seeds", seeds, logits), positions)
    if generator is not None:
        checks.instance("generator", generator, torch.Generator)
        if generator.device.type != logits.device.type:
            raise InputError(f"generator is on {generator.device}; make one on {logits.device}, where the logits are.")
    rows = logits.shape[0]
    if torch.compiler.is_compiling() and generator is None:
        return Stream(torch.randint(2**62, (rows,), device=logits.device), positions)
    fresh = logits.new_empty(rows, dtype=torch.int64) if room is None else room[:rows]
    return Stream(fresh.random_(generator=generator), positions)


def _counter(name: str, value: int | Tensor, logits: Tensor) -> int | Tensor:
    if isinstance(value, Tensor):
        return _per_row(name, value, checks.INTEGERS, logits).long()
    return checks.integer(name, value, -(2**63), 2**63 - 1)


def _real(name: str, value: float | Tensor, most: float, logits: Tensor) -> float | Tensor:
    if isinstance(value, Tensor):
        return _per_row(name, value, _REALS, logits).float()
    return checks.number(name, value, 0, most)


def _top_k(value: int | Tensor, logits: Tensor) -> int | Tensor:
    if not isinstance(value, Tensor):
        return max(0, min(checks.integer("top_k", value, -(2**63), 2**63 - 1), _INT32_MAX))
    value = _per_row("top_k", value, _REALS, logits)
    if value.is_floating_point():
        value = value.float().nan_to_num(0)
    return (value.clamp(0, 2**30) if value.itemsize >= 4 and value.dtype != torch.int32 else value).int()


def _per_row(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], logits: Tensor) -> Tensor:
    if value.shape != logits.shape[:1] or value.dtype not in dtypes or value.device != logits.device:
        value = value.expand(logits.shape[0]) if value.ndim == 0 else value
        checks.tensor(name, value, logits.shape[:1], dtypes, logits.device)
    return value.detach() if value.requires_grad else value
