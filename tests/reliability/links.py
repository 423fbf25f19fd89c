"""A *link* is some operators that lead from x to out, both ``[tokens, WIDTH]``. Each function here builds one."""

import functools

import torch

import surefoot as sf
from surefoot.ops.attention.exports import LatentProjections
from tests.attention.scenario import Scenario
from tests.elementwise.cases import randn
from tests.linear.case import Case
from tests.moe.case import Case as ExpertsCase
from tests.support import DEVICE, HALF, ints

WIDTH = 1024
FORMATS = "dense", "block", "block-dynamic", "channel-dynamic", "nvfp4", "mxfp4", "int4g128"


@functools.cache
def shared_workspace():
    """For every linear layer and every layer of experts here, the writers and readers included."""
    return torch.empty(64 << 20, dtype=torch.uint8, device=DEVICE)


def linear(form, n=WIDTH, k=WIDTH):
    return Case(form, n, k).layer(workspace=shared_workspace())


def experts(form):
    return ExpertsCase(form, 8, 2, WIDTH, 256).layer(workspace=shared_workspace())


def products(form, tokens):
    first, second = linear(form, n=4096), linear(form, k=4096)
    return lambda x, out: second(first(x), out)


def mixture(form, tokens):
    first, second, ids = experts(form), experts(form), ints([[0, 1]] * tokens)

    def link(x, out):
        y = first.from_logits(x, x[:, :8])
        second(y, *sf.route(y[:, 8:16], top_k=2, out=(ids, torch.empty_like(ids, dtype=torch.float32))), out)

    return link


def mlp(form, tokens):
    norm, activation = sf.RMSNorm(randn(WIDTH)), sf.GatedActivation()
    up, down = linear(form, n=4096), linear(form, k=2048)

    def link(x, out):
        normed, _ = norm.with_residual(x, x, round_for=up)
        down(activation(*up(normed).chunk(2, 1), round_for=down), out)

    return link


def paged(tokens, heads, **kind):
    """Up to three requests, whose new tokens' slots are returned too."""
    counts = [tokens] if tokens < 3 else [1, 1, tokens - 2]
    case = Scenario([(count, 700 + count) for count in counts], heads=heads, **kind)
    return case, torch.cat([own[-count:] for own, count in zip(case.slots, counts, strict=True)])


def attention(backend, tokens):
    """Two layers share a plan and a workspace. One writes its cache in RoPE, and the other with `append`."""
    case, slots = paged(tokens, (8, 2), dim=128)
    server, rope, (cos, sin) = case.server(backend), sf.Rope(128), randn(2, tokens, 64)

    def link(x, out):
        q = x.view(tokens, 8, 128)
        server.plan(case.batch)
        case.cache.append(q[:, :2], q[:, 2:4], slots)
        q, k = server(q, case.cache), q[:, 4:6]
        rope(q, k, cos, sin, v=q[:, 6:].clone(), cache=case.cache, slots=slots)
        server(q, case.cache, out=out.view(q.shape))

    return link


def mla(heads, tokens):
    case, slots = paged(tokens, (heads, 1), dim=576, v_dim=512, latent=True)
    server, (for_k, for_v) = case.server("hopper"), (randn(heads, 256, 512) / 16).chunk(2, 1)
    projections, q, k = LatentProjections.around(server), case.q, case.cache.k
    to_heads, from_heads = linear("dense", n=192 * heads), linear("dense", k=128 * heads)

    def link(x, out):
        sf.KVCache(k[..., 512:], k[..., :512]).append(x[:, None, :64], x[:, None, 512:], slots)
        short, values = to_heads(x).view(tokens, heads, 192), x.new_empty(tokens, heads, 128)
        if not projections.into(short, for_k, q):
            q.copy_(short.repeat(1, 1, 3))
        if not projections.out_of(attended := server(q, case.cache), for_v, values):
            values.copy_(attended[..., :128])
        from_heads(values.flatten(1), out)

    return link


def sampling(_, tokens):
    head, sampler = linear("dense", n=32_000), sf.Sampler(32_000, tokens, dtype=HALF)
    table, seeds = randn(32_000, WIDTH), ints(range(tokens), torch.int64)
    return lambda x, out: torch.index_select(table, 0, sampler(head(x), top_p=0.9, seeds=seeds).clamp(min=0), out=out)


LINKS = [
    *((products, form) for form in FORMATS),
    *((mixture, form) for form in FORMATS),
    *((mlp, form) for form in ("dense", "block-dynamic", "channel-dynamic")),
    *((attention, backend) for backend in ("hopper", "triton")),
    *((mla, heads) for heads in (16, 32)),
    (sampling, "top-p"),
]
