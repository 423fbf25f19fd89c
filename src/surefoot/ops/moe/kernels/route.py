"""Chooses each token's experts. One warp takes a token, so that a maximum is a single instruction."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Matrix, Quantized, Sizes
from surefoot.ops.linear.kernels.quantize import quantize_slice
from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import Floats, Padding, RouteConstants, Routing, Rule, Tiles
from surefoot.ops.moe.kernels.floats import load_floats
from surefoot.ops.moe.kernels.tiles import NO_EXPERT, local_experts, write_lone_tiles
from surefoot.runtime.kernels.common import INF, is_given, load_or
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_ROUNDED_COLUMNS, _MAX_TOP_K = tl.constexpr(arguments.ROUNDED_COLUMNS), tl.constexpr(arguments.MAX_TOP_K)
_OUT = tl.constexpr(-(2**31))  # a key below every number's


@triton.jit
def route(
    logits: Floats,
    choice_bias: Floats,
    rule: Rule,
    padding: Padding,
    routing: Routing,
    tiles: Tiles,
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    C: RouteConstants,
) -> None:
    """Writes the ids and the weights, and lone tiles if those are asked for. Grid: the tokens, then slices of x."""
    pdl_launch_dependents(C.PDL)
    token = tl.program_id(0)
    if token < routing.tokens:
        pdl_wait(C.PDL)
        is_padding = load_or(padding.base, token, 0) != 0
        ids, weights = _choose(logits, choice_bias, rule, routing, token, C)
        ids, weights = tl.where(is_padding, NO_EXPERT, ids), tl.where(is_padding, 0.0, weights)
        ranks = tl.arange(0, _MAX_TOP_K)
        tl.store(routing.ids + token * routing.ids_stride + ranks, ids, ranks < routing.top_k)
        tl.store(routing.weights + token * routing.weights_stride + ranks, weights, ranks < routing.top_k)
        if is_given(tiles.records) & ~is_given(tiles.count):
            write_lone_tiles(tiles, token * routing.top_k + ranks, local_experts(routing, ids), ranks < routing.top_k)
    elif C.ROUNDS:
        quantize_slice(x, quantized, sizes, token - routing.tokens, _ROUNDED_COLUMNS, True, C.PDL)


@triton.jit
def _choose(
    logits: Floats, bias: Floats, rule: Rule, routing: Routing, token: tl.tensor, C: RouteConstants
) -> tuple[tl.tensor, tl.tensor]:
    experts = tl.arange(0, C.EXPERTS)
    exists, biases = experts < routing.choices, load_floats(bias, 0, experts, routing.choices)
    values = tl.where(exists, load_floats(logits, token, experts, routing.choices), -INF)
    keys = _key_of(values)  # in the scores' order, and they do not tie where scores saturate
    if rule.is_softmax:
        powers = tl.exp(values - _value_of(tl.max(keys)))
        scores = powers * (1 / tl.sum(powers))
    else:
        scores = tl.sigmoid(values)
    if is_given(bias.base):
        keys = _key_of(scores + biases)
    keys = tl.where(exists, keys, _OUT)
    if rule.top_groups * rule.group_size < routing.choices:
        keys = _in_best_groups(keys, rule, routing.choices, is_given(bias.base))
    ids = _best(keys, routing.top_k)
    weights = tl.where(tl.arange(0, _MAX_TOP_K) < routing.top_k, tl.gather(scores, ids, 0), 0.0)
    if rule.renormalizes:
        total = tl.sum(weights)
        weights /= tl.where(total == 0, 1.0, total)
    return ids, weights * rule.scale


@triton.jit
def _in_best_groups(keys: tl.tensor, rule: Rule, choices: tl.tensor, by_two: tl.tensor) -> tl.tensor:
    """A group stands at its first expert, with its best key, or with the sum of its best two."""
    experts = tl.arange(0, keys.numel)
    standing = tl.full(keys.shape, _OUT, tl.int32)
    for first in range(0, choices, rule.group_size):
        own = tl.where(_is_within(experts, first, rule.group_size), keys, _OUT)
        best = tl.max(own)
        if by_two & (rule.group_size > 1):
            second = tl.max(tl.where(experts == _first_with(own, best), _OUT, own))
            best = _key_of(_value_of(best) + _value_of(second))
        standing = tl.where(experts == first, best, standing)
    kept = tl.full(keys.shape, _OUT, tl.int32)
    for _ in range(rule.top_groups):
        first = _first_with(standing, tl.max(standing))
        standing, kept = (
            tl.where(experts == first, _OUT, standing),
            tl.where(_is_within(experts, first, rule.group_size), keys, kept),
        )
    return kept


@triton.jit
def _best(keys: tl.tensor, count: tl.tensor) -> tl.tensor:
    ids = tl.zeros([_MAX_TOP_K], tl.int32)
    for rank in range(count):
        best = _first_with(keys, tl.max(keys))
        keys = tl.where(tl.arange(0, keys.numel) == best, _OUT, keys)
        ids = tl.where(tl.arange(0, _MAX_TOP_K) == rank, best, ids)
    return ids


@triton.jit
def _is_within(experts: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (experts - first).to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def _first_with(keys: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == key, tl.arange(0, keys.numel), keys.numel))


@triton.jit
def _key_of(values: tl.tensor) -> tl.tensor:
    """An integer in the same order. NaN counts as minus infinity, and the two zeros are equal."""
    bits = tl.where(values == values, values, -INF).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)
