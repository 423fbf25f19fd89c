"""Random specs from within what docs/bundles.md says that ``--all`` covers. As a program, it serves 200 of them."""

import random
import sys

import torch

import surefoot as sf
from surefoot.ops.elementwise.self_test import Samples, check_samples
from surefoot.ops.elementwise.spec import ACTIVATIONS, ElementwiseSpec
from surefoot.ops.linear.self_test import SampleLayer, check_linear
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.sampling.self_test import check_sampling
from surefoot.ops.sampling.spec import SamplingSpec
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HAS_GPU, ints

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
LATENT = {"dim": 576, "v_dim": 512, "latent": True, "page_size": 16}


def random_attention(dice, requests=()):
    dim = dice.choice([64, 128, 256] * 3 + [32, 80, 96, 192, 512])
    is_usual, kv_heads = dim in (64, 128, 256), dice.randint(1, 8)
    q_heads = kv_heads * dice.choice([dice.randint(1, 16), dice.randint(1, 71 if is_usual else 16)])
    by_head = torch.rand(q_heads, device=DEVICE)
    masks = {}, {"causal": False}, {"window": dice.randint(1, 500)}
    scorings = [{}, {"softcap": dice.uniform(5, 50)}, {"alibi_slopes": by_head / 8}] if is_usual else [{}]
    cache = {
        "dim": dim,
        "page_size": dice.choice([16, 32, 48, 64, 528, None]),
        "kv_dtype": dice.choice([None, None, *FP8]),
    }
    if not is_usual:
        dense = {"page_size": None, "kv_dtype": None}
        cache |= dice.choice([{}, {}, dense | {"dim": 72}, dense | {"dim": 192, "v_dim": 128}, LATENT])
    return Scenario(
        requests,
        heads=(q_heads, 1 if "latent" in cache else kv_heads),
        **cache,
        dtype=dice.choice([torch.bfloat16, torch.float16]),
        batch_invariant=dice.random() < 0.3,
        **dice.choice(masks) | dice.choice(scorings) | dice.choice([{}, {"sinks": by_head}]),
    )


def random_sampling(dice):
    return SamplingSpec(round(2 ** dice.uniform(5, 22)), dice.choice([torch.float32, torch.bfloat16, torch.float16]))


def random_linear(dice):
    dtype = dice.choice([torch.bfloat16, torch.float16])
    fp8 = {"weight_dtype": FP8[0], "block_scales": dice.random() < 0.5, "fp8_inputs": dice.random() < 0.5}
    shape = {"n": dice.randint(32, 2000), "k": 16 * dice.randint(1, 128)}
    weights = dice.choice([{"weight_dtype": dtype}, fp8])
    return LinearSpec(**shape, dtype=dtype, batch_invariant=dice.random() < 0.3, **weights)


def random_elementwise(dice):
    dtype, style = dice.choice([torch.bfloat16, torch.float16]), dice.choice(["rope", "interleaved_rope"])
    return [
        ElementwiseSpec(operation="rms_norm", dtype=dtype, width=8 * round(2 ** dice.uniform(2, 11))),
        ElementwiseSpec(operation=dice.choice([*ACTIVATIONS, "add"]), dtype=dtype),
        ElementwiseSpec(
            operation=style, dtype=dtype, width=8 * dice.randint(4, 64), kv_dtype=dice.choice([None, *FP8])
        ),
    ]


def serve(dice):
    case = random_attention(
        dice, [(1, dice.randint(1, 3000)), (3, 40), (dice.choice([1, 150]), dice.randint(150, 600))]
    )
    attention = case.server("auto")
    assert attention.backend != "torch" or not HAS_GPU, attention.explain()
    by_head = {name: case.options[name] for name in ("sinks", "alibi_slopes") if name in case.options}
    new = torch.randn_like(case.q[:1, : case.cache.k.shape[2]])
    case.cache.append(new, new[..., : case.cache.v.shape[3]], case.slots[0][-1:])
    lse = torch.empty(case.q.shape[:2], device=DEVICE)
    out = attention(case.q, case.cache, lse=lse, **by_head)
    case.assert_matches(out, lse)
    assert torch.equal(sf.merge_attention(out, lse, out, lse)[0], out)

    spec = random_sampling(dice)
    sampler = sf.Sampler(spec.vocab, dtype=spec.dtype, device=DEVICE)
    assert sampler.backend != "torch" or not HAS_GPU, sampler.explain()
    assert check_sampling(sampler) is None
    logits = torch.randn(1, spec.vocab, device=DEVICE).to(spec.dtype)
    assert sf.logprobs(logits, ints([0]), top=1).top_ids.item() == logits.argmax().item()

    layer = SampleLayer(random_linear(dice), torch.device(DEVICE))
    assert layer.backend != "torch" or not HAS_GPU, layer.explain()
    assert check_linear(layer) is None, layer.spec

    samples = Samples(random_elementwise(dice), torch.device(DEVICE))
    assert all(each.backend != "torch" for each in samples.operators.values()) or not HAS_GPU
    assert check_samples(samples) is None


if __name__ == "__main__":
    sys.modules["triton"] = None
    for seed in range(200):
        print(seed, flush=True)
        serve(random.Random(seed))
    assert sf.stats()["compiled"] == 0
