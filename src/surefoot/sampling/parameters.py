"""Checks the per-row parameters and brings them to the types that the backends take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot import checks
from surefoot.errors import InputError

_REALS = (*checks.FLOATS, torch.float64, *checks.INTEGERS)
_INT32_MAX = 2**31 - 1

_Rows = tuple[tuple[int], torch.device]  # the shape and device of a per-row tensor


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
    rows = (logits.shape[0],), logits.device
    return Filters(
        _real("temperature", temperature, math.inf, rows),
        _top_k(top_k, rows),
        _real("top_p", top_p, 1, rows),
        _real("min_p", min_p, 1, rows),
    )


def stream_for(
    logits: Tensor,
    seeds: int | Tensor | None,
    positions: int | Tensor | None,
    generator: torch.Generator | None,
    room: Tensor | None = None,
) -> Stream:
    """Missing seeds are drawn by PyTorch, into ``room`` if given, which makes them fresh on each replay of a graph."""
    count = logits.shape[0]
    rows = (count,), logits.device
    positions = 0 if positions is None else _counter("positions", positions, rows)
    if seeds is not None:
        return Stream(_counter("seeds", seeds, rows), positions)
    if generator is not None:
        checks.instance("generator", generator, torch.Generator)
        if generator.device.type != logits.device.type:
            raise InputError(f"generator is on {generator.device}; make one on {logits.device}, where the logits are.")
    if torch.compiler.is_compiling() and generator is None:
        return Stream(torch.randint(2**62, (count,), device=logits.device), positions)
    fresh = logits.new_empty(count, dtype=torch.int64) if room is None else room[:count]
    return Stream(fresh.random_(generator=generator), positions)


def _counter(name: str, value: int | Tensor, rows: _Rows) -> int | Tensor:
    if not isinstance(value, Tensor):
        return checks.integer(name, value, -(2**63), 2**63 - 1)
    return value if _is_ready(value, torch.int64, rows) else _per_row(name, value, checks.INTEGERS, rows).long()


def _real(name: str, value: float | Tensor, most: float, rows: _Rows) -> float | Tensor:
    if not isinstance(value, Tensor):
        return checks.number(name, value, 0, most)
    return value if _is_ready(value, torch.float32, rows) else _per_row(name, value, _REALS, rows).float()


def _top_k(value: int | Tensor, rows: _Rows) -> int | Tensor:
    if not isinstance(value, Tensor):
        return max(0, min(checks.integer("top_k", value, -(2**63), 2**63 - 1), _INT32_MAX))
    if _is_ready(value, torch.int32, rows):
        return value
    value = _per_row("top_k", value, _REALS, rows)
    if value.is_floating_point():
        value = value.float().nan_to_num(0)
    return (value.clamp(0, 2**30) if value.itemsize >= 4 else value).int()


def _is_ready(value: Tensor, dtype: torch.dtype, rows: _Rows) -> bool:
    """As a server passes it at every step. Even a conversion that does nothing takes longer than this."""
    return value.dtype == dtype and (value.shape, value.device) == rows and not value.requires_grad


def _per_row(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], rows: _Rows) -> Tensor:
    shape, device = rows
    value = value.expand(shape) if value.ndim == 0 else value
    checks.tensor(name, value, shape, dtypes, device)
    return value.detach()
