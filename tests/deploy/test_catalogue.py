"""One bundle for all the usual models. tests/whole_catalogue.py compiles it and serves from it."""

import functools
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.deploy.deployment import Deployment
from surefoot.devices import GPUS
from surefoot.ops.sampling.spec import SamplingSpec
from tests.deploy.random_models import FP8, random_attention, random_elementwise, random_linear, random_sampling, serve


@functools.cache
def catalogue(target):
    return frozenset(Deployment.catalogue(GPUS[target]).variants())


def needed(target, *specs):
    return set(Deployment("a model", specs, GPUS[target]).needed())


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
@given(dice=st.randoms())
def test_it_holds_the_kernels_of_any_usual_model(target, dice):
    specs = random_attention(dice).spec(), random_sampling(dice), random_linear(dice), *random_elementwise(dice)
    assert needed(target, *specs) <= catalogue(target)


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
@given(
    heads=st.integers(1, 128),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    kv_dtype=st.sampled_from([None, *FP8]),
    invariant=st.booleans(),
)
def test_it_holds_deepseek_s_mla_and_the_usual_towers(target, heads, dtype, kv_dtype, invariant):
    spec = functools.partial(sf.AttentionSpec, q_heads=heads, dtype=dtype, batch_invariant=invariant)
    dense = functools.partial(spec, kv_heads=heads, page_size=None, causal=False)
    latent = spec(kv_heads=1, head_dim=576, v_head_dim=512, kv_dtype=kv_dtype)
    towers = (dense(head_dim=head_dim) for head_dim in (64, 72, 80))
    assert needed(target, latent, dense(head_dim=192, v_head_dim=128), *towers) <= catalogue(target)


def test_it_has_no_dense_latent_since_no_server_passes_one():
    dense = sf.AttentionSpec(q_heads=16, kv_heads=1, head_dim=576, v_head_dim=512, page_size=None)
    assert {variant.function for variant in needed("a100", dense) - catalogue("a100")} == {"attend"}


def test_a_random_model_is_served():
    serve(random.Random(0))


def test_the_hopper_kernels_depend_on_no_count_of_heads_or_size_of_page():
    spec = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128)
    others = replace(spec, q_heads=28, kv_heads=4), replace(spec, kv_heads=32), replace(spec, page_size=528)
    assert needed("h100", *others) == needed("h100", spec)


def test_both_kinds_of_fp8_cache_share_the_hopper_kernels():
    e4m3, e5m2 = (needed("h100", sf.AttentionSpec(q_heads=8, kv_heads=8, head_dim=128, kv_dtype=kind)) for kind in FP8)
    assert {variant.function for variant in e4m3 ^ e5m2} == {"append"}


def test_vocabularies_of_like_size_share_their_kernels():
    assert needed("h100", SamplingSpec(151_936)) == needed("h100", SamplingSpec(201_088), SamplingSpec(262_144))
