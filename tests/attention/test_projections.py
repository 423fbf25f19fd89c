"""MLA's products into the latent's space and out of it."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.attention.api import projections as module
from surefoot.ops.attention.exports import LatentProjections
from tests.linear import reference
from tests.support import DEVICE, HALF, HAS_GPU, Guarded


def projections(latent=512, backend="auto" if HAS_GPU else "triton", **options):
    shape = {"q_heads": 4, "kv_heads": 1, "head_dim": latent + 64, "v_head_dim": latent, "dtype": HALF}
    attention = sf.PagedAttention(sf.AttentionSpec(**shape | options), sf.Limits(), device=DEVICE, backend=backend)
    with mock.patch.object(module, "_MOST_PROGRAMS_PER_SM", 4 if HAS_GPU else 100):  # a CPU counts as very few SMs
        return LatentProjections.around(attention)


def randn(*shape):
    return torch.randn(shape, device=DEVICE).to(HALF)


def assert_products(found, x, matrices):
    for head, matrix in enumerate(matrices.double()):
        rows = x[:, head].double()
        error = (found[:, head].double() - reference.product(rows, matrix, None)).abs()
        assert (error <= reference.allowed_error(rows, matrix, None, HALF)).all()


@settings(max_examples=40 if HAS_GPU else 8)
@given(
    tokens=st.integers(1, 40),
    heads=st.integers(1, 5),
    head_dim=st.sampled_from([128, 64, 40]),
    latent=st.sampled_from([512, 256, 392]),
)
def test_results_from_the_two_halves_of_an_up_projection(tokens, heads, head_dim, latent):
    ours, (for_k, for_v) = projections(latent), randn(heads, 2 * head_dim, latent).chunk(2, 1)
    q, x = randn(tokens, heads + 1, head_dim + 64)[:, 1:], randn(tokens, heads, latent)
    absorbed, out = Guarded((tokens, heads, latent + 64), HALF), Guarded((tokens, heads, head_dim), HALF)

    assert ours.into(q, for_k, absorbed.tensor)
    assert ours.out_of(x, for_v, out.tensor)

    assert_products(absorbed.tensor[..., :latent], q[..., :head_dim], for_k.mT)
    assert torch.equal(absorbed.tensor[..., latent:], q[..., head_dim:])
    assert_products(out.tensor, x, for_v)
    assert absorbed.intact()
    assert out.intact()


@pytest.mark.parametrize(
    ("tokens", "weights"),
    [
        (0, lambda: randn(4, 128, 512)),
        (4096, lambda: randn(4, 128, 512)),
        (1, lambda: randn(4, 192, 512)),
        (1, lambda: randn(4, 512, 128).mT),
        (1, lambda: randn(4, 128, 512).float()),
    ],
    ids=["no tokens", "many tokens", "a wide head", "another layout", "another type"],
)
def test_what_it_does_not_take_is_left_alone(tokens, weights):
    matrices, out = weights(), torch.zeros(tokens, 4, 576, dtype=HALF, device=DEVICE)
    assert not projections().into(randn(tokens, 4, matrices.shape[1] + 64), matrices, out)
    assert not out.any()


@pytest.mark.parametrize(
    "options", [{"batch_invariant": True}, {"dtype": torch.float32}, {"backend": "torch"}], ids=str
)
def test_there_are_none_for(options):
    assert projections(**options) is None
