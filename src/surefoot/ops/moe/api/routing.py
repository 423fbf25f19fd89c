"""From a router's logits to each token's experts."""

import functools

import torch
from torch import Tensor

from surefoot import checks
from surefoot.devices import gpu_of
from surefoot.errors import InputError
from surefoot.ops.moe.backends import BACKENDS
from surefoot.ops.moe.backends.base import ExpertsBackend, RouterLogits, TopK
from surefoot.ops.moe.kernels.arguments import MAX_EXPERTS, MAX_TOP_K, Rule
from surefoot.ops.moe.spec import MAX_SLOTS, ExpertsSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.opaque import opaque

_SCORINGS = "softmax", "sigmoid"
#: Routing has the same kernels for every spec, and every backend that a device has can serve this one.
_ANY_SPEC = ExpertsSpec(experts=1, top_k=1, hidden=16, width=16, dtype=torch.float16, weight_dtype=torch.float16)


def route(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    padding: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """``[tokens, experts]`` to int32 ids and float32 weights, both ``[tokens, top_k]``. Best first; ties to the lower.

    scoring:     "softmax" or "sigmoid", of the logits
    renormalize: a token's weights are divided by their sum
    bias:        ``[experts]``, added to the scores for choosing only
    groups:      the experts lie in this many equal runs, and only the ``top_groups`` best can be chosen from. A group
                 ranks by its best score, or with a bias by the sum of its best two
    scale:       multiplies the weights, last of all
    padding:     bool ``[tokens]``. A token for which it is set gets ids of -1 and weights of 0
    """
    rule = scored(logits, top_k, scoring, renormalize, bias, groups, top_groups, scale, padding).rule
    shape, device = (len(logits), int(top_k)), logits.device
    if out is None:
        out = (
            torch.empty(shape, dtype=torch.int32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device),
        )
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise InputError(f"out is {checks.a_type(out)}; it must be a pair of tensors, for the ids and the weights.")
    else:
        for name, tensor in zip(("out[0]", "out[1]"), chosen(*out, shape, device, ("out[0]", "out[1]")), strict=True):
            checks.separate_rows(name, tensor)
    _route(logits, bias, padding, *rule, backend, out[0], out[1])
    return out[0], out[1]


def scored(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
    padding: Tensor | None,
) -> RouterLogits:
    """Checks them."""
    checks.tensor("logits", logits, ("tokens", "experts"), checks.FLOATS)
    checks.unit_stride("logits", logits)
    tokens, experts = logits.shape
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"logits has {experts:,} experts; there must be from 1 to {MAX_EXPERTS:,}.")
    if bias is not None:
        checks.tensor("bias", bias, (experts,), checks.FLOATS, logits.device)
        checks.unit_stride("bias", bias)
    if padding is not None:
        checks.tensor("padding", padding, (tokens,), (torch.bool,), logits.device)
        checks.unit_stride("padding", padding)
    checks.one_of("scoring", scoring, _SCORINGS)
    top_k, groups = (
        checks.integer("top_k", top_k, 1, min(experts, MAX_TOP_K)),
        checks.integer("groups", groups, 1, experts),
    )
    if experts % groups:
        raise InputError(f"groups is {groups}, which does not divide the {experts} experts.")
    top_groups, size = checks.integer("top_groups", top_groups, 1, groups), experts // groups
    if top_k > top_groups * size:
        raise InputError(f"top_k is {top_k}, and the best {top_groups} of {groups} groups hold {top_groups * size}.")
    if tokens * top_k > MAX_SLOTS:
        raise InputError(f"logits has {tokens:,} tokens, and with top_k={top_k} the limit is {MAX_SLOTS // top_k:,}.")
    renormalize, scale = checks.switch("renormalize", renormalize), checks.number("scale", scale)
    return RouterLogits(logits, bias, padding, Rule(scoring == "softmax", renormalize, size, top_groups, scale))


def chosen(
    ids: Tensor, weights: Tensor, shape: tuple[int, int], device: torch.device, names: tuple[str, str] = TopK._fields
) -> TopK:
    """Checks them."""
    for name, tensor, dtype in zip(names, (ids, weights), (torch.int32, torch.float32), strict=True):
        checks.tensor(name, tensor, shape, (dtype,), device)
        checks.unit_stride(name, tensor)
    return TopK(ids, weights)


@opaque("route", mutates=["ids", "weights"])
def _route(
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    is_softmax: bool,
    renormalizes: bool,
    group_size: int,
    top_groups: int,
    scale: float,
    backend: str,
    ids: Tensor,
    weights: Tensor,
) -> None:
    chosen_backend = backend_on(logits.device, backend)
    if len(logits):
        rule = Rule(is_softmax, renormalizes, group_size, top_groups, scale)
        chosen_backend.route(RouterLogits(logits, bias, padding, rule), TopK(ids, weights))


def backend_on(device: torch.device, asked: str) -> type[ExpertsBackend]:
    return BACKENDS[BACKENDS.choose(asked, _fits(device)).name]


@functools.cache
def _fits(device: torch.device) -> dict[str, Fit]:
    check_start_up()
    return BACKENDS.fits(_ANY_SPEC, gpu_of(device))
