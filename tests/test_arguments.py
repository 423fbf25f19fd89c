"""NumPy's scalars count as Python's, and what cannot be taken is refused in words that say what to do."""

import dataclasses
import random

import numpy
import pytest
import torch

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.linear.case import Case
from tests.support import DEVICE, HALF, ints


def test_a_spec_of_numpy_scalars_is_the_plain_spec():
    fields = {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "window": 9, "softcap": 2.0}
    fields |= {"causal": True, "sinks": False, "alibi": True, "batch_invariant": False}
    spec = sf.AttentionSpec(**{name: numpy.array(value)[()] for name, value in fields.items()})
    assert repr(spec) == repr(sf.AttentionSpec(**fields))  # which names its engine in a compiled graph


@pytest.mark.filterwarnings("error:overflow")
@pytest.mark.parametrize("causal", [True, False])
def test_attention_takes_numpy_scalars(backend, causal):
    case = Scenario([(1, 40), (100, 120)])
    plain = {"causal": causal, "batch_invariant": False, "return_lse": True, "scale": 0.25}
    given = {name: numpy.float16(value) if name == "scale" else numpy.bool_(value) for name, value in plain.items()}
    results = [
        sf.paged_attention(
            case.q, case.cache, dataclasses.replace(case.batch, max_query_len=longest), backend=backend, **options
        )
        for options, longest in ((plain, 100), (given, numpy.int8(100)))
    ]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.filterwarnings("error:overflow")
def test_sampling_takes_numpy_scalars(backend):
    logits, sampler = torch.randn(4, 50, device=DEVICE), sf.Sampler(numpy.int64(50), device=DEVICE, backend=backend)
    given = {"temperature": numpy.float16(2), "top_k": numpy.uint8(20), "top_p": numpy.float32(0.75)}
    given |= {"min_p": numpy.float64(0.01), "seeds": numpy.int32(3), "positions": numpy.uint64(9)}
    expected = sampler(logits, **{name: value.item() for name, value in given.items()})
    assert torch.equal(sampler(logits, **given), expected)
    assert torch.equal(sf.sample(logits, **given, backend=backend), expected)


@pytest.mark.filterwarnings("error:overflow")
def test_a_linear_layer_takes_numpy_scalars(backend):
    case = Case("tensor-static")
    given = {"max_tokens": numpy.int8(100), "input_scale": numpy.float16(0.125)}
    given |= {"fp8_inputs": numpy.True_, "batch_invariant": numpy.False_}
    plain = {name: value.item() for name, value in given.items()}
    first, second = (
        sf.Linear(sf.Weight.fp8(case.values, scale), dtype=HALF, backend=backend, **options)
        for scale, options in ((numpy.float32(0.75), given), (0.75, plain))
    )
    x = case.inputs(3)
    assert torch.equal(first(x), second(x))
    assert first._engine.key == second._engine.key  # which names it in a compiled graph


@pytest.mark.filterwarnings("error:overflow")
def test_a_norm_and_a_rope_take_numpy_scalars(backend):
    def run(head_dim, eps, switch):
        norm = sf.RMSNorm(weight, eps=eps, zero_centered=switch, backend=backend)
        rope = sf.Rope(head_dim, interleaved=switch, q_norm=norm, dtype=HALF, device=DEVICE, backend=backend)
        q, k = heads.clone()
        rope(q, k, *angles)
        return rope._key, norm(heads[0]).tolist(), q.tolist()  # the key names it in a compiled graph

    weight, heads, angles = (torch.randn(shape, device=DEVICE).to(HALF) for shape in (64, (2, 3, 1, 64), (2, 3, 32)))
    assert run(numpy.int8(64), numpy.float16(0.125), numpy.True_) == run(64, 0.125, True)


def test_a_temperature_beyond_float32_counts_as_the_highest(backend):
    logits = torch.randn(4, 50, device=DEVICE)
    for call in (sf.Sampler(50, device=DEVICE, backend=backend), sf.sample):
        assert torch.equal(call(logits, temperature=1e300, seeds=1), call(logits, temperature=1e30, seeds=1))
    hottest, hot = (sf.filter_logits(logits, temperature=value, backend=backend) for value in (1e300, 1e30))
    assert torch.equal(hottest, hot)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"generator": numpy.random.default_rng(0)}, "is a numpy.random.Generator; it must be a torch.Generator"),
        ({"generator": random.Random(0)}, "is a random.Random; it must be a torch.Generator"),
        ({"temperature": [0.5, 0.7]}, "temperature is a list; it must be one number, or a tensor with a value for"),
        ({"top_k": (1, 2)}, "top_k is a tuple; it must be one number, or a tensor"),
        ({"top_p": numpy.ones(2)}, "top_p is a numpy.ndarray; it must be one number, or a tensor"),
        ({"temperature": numpy.float16("inf")}, "inf.*it must be a finite number of at least 0"),
        ({"temperature": 10**400}, "it must fit in float32"),
        ({"min_p": numpy.True_}, "min_p is .*True.*it must be a finite number from 0 to 1"),
    ],
)
def test_a_sampler_says_what_it_needs(backend, arguments, message):
    for call in (sf.Sampler(10, device=DEVICE, backend=backend), sf.sample):
        with pytest.raises(sf.InputError, match=message):
            call(torch.zeros(2, 10, device=DEVICE), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": 1e300}, r"scale is 1e\+300; it must fit in float32"),
        ({"scale": torch.tensor(0.5)}, "scale is a Tensor; it must be a finite number"),
        ({"window": torch.tensor(5)}, "window is a Tensor; it must be an integer"),
        ({"causal": None}, "causal is None; it must be True or False"),
        ({"causal": 1}, "causal is an int; it must be True or False"),
        ({"sinks": numpy.zeros(4)}, "sinks is a numpy.ndarray; it must be a torch.Tensor"),
    ],
)
def test_attention_says_what_it_needs(arguments, message):
    case = Scenario([(1, 5)])
    with pytest.raises(sf.InputError, match=message):
        sf.paged_attention(case.q, case.cache, case.batch, **arguments)


def test_a_cache_made_in_inference_mode_is_appended_to_outside_it(backend, monkeypatch):
    monkeypatch.setenv("SUREFOOT_ATTENTION", backend)
    with torch.inference_mode():
        pools = torch.zeros(2, 3, 16, 2, 64, dtype=HALF, device=DEVICE)
    new, expected = torch.randn(2, 2, 2, 64, device=DEVICE).to(HALF), pools.clone()
    expected[:, 1, 1:3] = new
    sf.KVCache(*pools).append(*new, ints([17, 18]))
    assert torch.equal(pools, expected)
