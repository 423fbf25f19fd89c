"""Random linear layers, experts, routers, norms, activations and RoPE, against float64, between guard bytes.

The formats take turns, so any 18 cases in a row have them all.
"""

import torch

import surefoot as sf
from tests.elementwise import reference
from tests.elementwise.cases import ALIGNED, E4M3, E5M2, MISALIGNED, RopeCase, laid_out, randn
from tests.linear.case import FORMATS, HALVES, Case
from tests.moe.case import Case as ExpertsCase
from tests.moe.test_route import assert_routes
from tests.reliability.cases import seeded, spread
from tests.support import DEVICE, HALF, HAS_GPU, GuardedAllocations, ints

BLOCK = 126 if HAS_GPU else 3


def format_of(seed):
    return FORMATS[seed * 7 % len(FORMATS)]


def backend_of(dice):
    return dice.choice(["auto"] * 6 * HAS_GPU + ["triton"] * 3 + ["torch"])


def dtype_of(block):
    return HALVES[(block % 4 == 3) * HAS_GPU]


def layout_of(dice):
    return dice.choice(ALIGNED * 4 + MISALIGNED)


def limit_of(dice, tokens):
    return {"max_tokens": dice.choice([max(1, tokens), tokens + 3000, None]), "batch_invariant": dice.random() < 0.3}


def test_linear(block, seeds):
    for seed in seeds:
        with seeded(seed) as dice:
            tokens, n = (1 + spread(dice, most) for most in ((2000, 6000) if HAS_GPU else (20, 140)))
            n, k = dice.choice([n, n + -n % 8]), 16 + 16 * spread(dice, 400 if HAS_GPU else 40)
            case = Case(format_of(seed), n, k, dtype=dtype_of(block), bias=dice.random() < 0.5)
            x = laid_out(case.inputs(tokens), layout_of(dice))
            with GuardedAllocations():
                y = case.layer(backend_of(dice), **limit_of(dice, tokens))(x)
            case.assert_matches(x, y)


def test_experts(block, seeds):
    """Its tolerance is for a norm over many columns, so no layer is very narrow.

    Where the activations are rounded to e4m3, the first product is exact. Otherwise the reference itself would move by
    nearly the whole tolerance with the last bits of those sums.
    """
    for seed in seeds:
        with seeded(seed) as dice:
            tokens, count = (1 + spread(dice, most) for most in ((1500, 20) if HAS_GPU else (6, 3)))
            sizes = (64 + 16 * spread(dice, 60 if HAS_GPU else 6) for _ in range(2))
            options = {"activation": dice.choice(["silu", "silu", "gelu_tanh", "swiglu_oai", "relu2"])}
            if options["activation"] != "relu2":
                options |= {"limit": dice.choice([None, 2.0]), "interleaved": dice.random() < 0.3}
            top_k, bias = dice.randint(1, min(count, 9)), dice.random() < 0.5
            options["exact"] = "-" in format_of(seed)
            case = ExpertsCase(format_of(seed), count, top_k, *sizes, dtype=dtype_of(block), bias=bias, **options)
            (x, ids, weights), backend = case.inputs(tokens), backend_of(dice)
            x, logits = laid_out(x, dice.choice(ALIGNED * 4 + MISALIGNED[:2])), randn(tokens, count)
            with GuardedAllocations():
                experts = case.layer(backend, **limit_of(dice, tokens))
                if dice.random() < 0.4:
                    y, (ids, weights) = experts.from_logits(x, logits), sf.route(logits, top_k=top_k, backend="torch")
                else:
                    ids = ids.where(torch.rand_like(weights) >= dice.choice([0, 0, 0.3]), -1)
                    y = experts(x, ids, weights)
            case.assert_matches(x, ids, weights, y)


def test_route(block, seeds):
    """Sums of scores that differ in float64 may tie in float32, so with a bias the logits are all alike."""
    for seed in seeds:
        with seeded(seed) as dice:
            groups, size = dice.choice([1, 1, 2, 4, 8]), 1 + spread(dice, 127)
            top_groups, experts = dice.randint(1, groups), groups * size
            options = {
                "top_k": 1 + spread(dice, min(top_groups * size, 64) - 1),
                "scoring": dice.choice(["softmax", "sigmoid"]),
                "renormalize": dice.random() < 0.5,
                "scale": dice.choice([1.0, 2.5]),
            }
            logits = randn(1 + spread(dice, 12 if HAS_GPU else 1), experts, dtype=dice.choice([HALF, torch.float32]))
            if dice.random() < 0.3:
                bias = torch.randint(-999, 999, (experts,), device=DEVICE) / 1024
                logits, options = logits * 0, options | {"scoring": "sigmoid", "bias": bias}
            with GuardedAllocations():
                backend = dice.choice(["triton"] * 4 + ["torch"])
                assert_routes(logits, backend, groups=groups, top_groups=top_groups, **options)


def test_norms_and_activations(block, seeds):
    """A layer is given each result too, already rounded for it where that can be."""
    dtype = dtype_of(block)
    for seed in seeds:
        with seeded(seed) as dice:
            tokens, width = 1 + spread(dice, 600 if HAS_GPU else 3), 16 + 16 * spread(dice, 1023 if HAS_GPU else 140)
            x, other = (laid_out(randn(tokens, width, dtype=dtype), layout_of(dice)) for _ in range(2))
            weight, offset = randn(width, dtype=dice.choice([dtype, torch.float32])), dice.randint(0, 1)
            name, eps = dice.choice(["silu", "gelu", "gelu_tanh"]), dice.choice([1e-6, 0.5])
            case, own = Case(dice.choice(FORMATS[4:10]), 8, width, dtype=dtype), {"dtype": dtype, "backend": "triton"}
            with GuardedAllocations():
                norm = sf.RMSNorm(weight, eps=eps, zero_centered=bool(offset), **own)
                activation = sf.GatedActivation(name, device=DEVICE, **own)
                layer = case.layer("auto" if HAS_GPU else "triton", **limit_of(dice, tokens))
                alone, (normed, sums), activated = norm(x), norm.with_residual(x, other), activation(x, other)
                after_norm = layer(norm.with_residual(x, other, round_for=layer)[0])
                after_activation = layer(activation(x, other, round_for=layer))
            reference.assert_rounded_once(alone, reference.norm(x, weight, eps, offset))
            reference.assert_rounded_once(sums, x.double() + other.double())
            reference.assert_rounded_once(normed, reference.norm(sums, weight, eps, offset))
            expected = reference.activation(name, x) * other.double()
            reference.assert_rounded_once(activated, expected, (x.double() * other).abs())
            case.assert_matches(normed, after_norm)
            case.assert_matches(activated, after_activation)


def test_rope(block, seeds):
    for seed in seeds:
        with seeded(seed) as dice:
            dim, tokens = 8 * dice.randint(2, 64), 1 + spread(dice, 600 if HAS_GPU else 5)
            options = {
                "heads": (dice.randint(1, 20), dice.randint(1, 9)),
                "norms": dice.choice(["", "q", "k", "qk"]),
                "interleaved": dice.random() < 0.5,
                "kv_dtype": dice.choice([None, None, E4M3] + [E5M2] * HAS_GPU),
            }
            case = RopeCase(dim, 8 * dice.randint(1, dim // 16), tokens=tokens, dtype=dtype_of(block), **options)
            case.positions = dice.choice([case.positions, None])
            case.slots = case.slots.where(case.slots < case.SLOTS, ints(-1, case.slots.dtype))
            case.check(case.rope("triton"), layout_of(dice), writes=dice.random() < 0.8)
