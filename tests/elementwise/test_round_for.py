"""A norm or an activation that rounds for the next layer gives that layer's own bits."""

import pytest
import torch

import surefoot as sf
from surefoot.ops.linear.api.layer import Rounded
from tests.elementwise.cases import laid_out, randn
from tests.linear.case import HAS_FP8, Case, same_bits
from tests.support import DEVICE, HALF, HAS_GPU, HAS_HOPPER, GuardedAllocations

pytestmark = pytest.mark.skipif(HAS_GPU and not HAS_FP8, reason="layers do not round x on this GPU")
each_scale = pytest.mark.parametrize("form", ["block-dynamic", "channel-dynamic", "tensor-static"])
each_limit = pytest.mark.parametrize("max_tokens", [300, None])
TOKENS = (1, 12, 300) if HAS_GPU else (2,)


@pytest.fixture(params=["triton", *["hopper"] * HAS_HOPPER])
def layer_for(request):
    """Batch-invariant, or a plan for an x that is already rounded might split k otherwise."""

    def build(form, k, **options):
        case = Case(form, 8, k)
        return case, case.layer(request.param, **{"batch_invariant": True} | options)

    return build


@each_scale
@each_limit
@pytest.mark.parametrize(("k", "fuses"), [(256, False), (272, True), (2064, True)])
def test_a_norm(layer_for, form, max_tokens, k, fuses):
    """Rows of up to 256 share a program."""
    (case, layer), norm = layer_for(form, k, max_tokens=max_tokens), sf.RMSNorm(randn(k), backend="triton")
    for x in map(case.inputs, TOKENS):
        residual = randn(*x.shape)
        normed, sums = norm.with_residual(x, residual)
        with GuardedAllocations():
            rounded, own_sums = norm.with_residual(x, residual, round_for=layer)
            found = layer(rounded)
        assert (isinstance(rounded, Rounded), same_bits(own_sums, sums)) == (fuses, True)
        assert same_bits(found, layer(normed))


@each_scale
@each_limit
@pytest.mark.parametrize("k", [144, 2064])
def test_an_activation(layer_for, form, max_tokens, k):
    """A token's one scale needs the whole row, and a program has 2,048 columns."""
    case, layer = layer_for(form, k, max_tokens=max_tokens)
    activation = sf.GatedActivation(dtype=HALF, device=DEVICE, backend="triton")
    for up in map(case.inputs, TOKENS):
        gate, out = randn(*up.shape), randn(len(up), 8)
        with GuardedAllocations():
            rounded = activation(gate, up, round_for=layer)
            layer(rounded, out)
            expected = layer(activation(gate, up))
        assert isinstance(rounded, Rounded) == (k <= 2048 or form != "channel-dynamic")
        assert same_bits(out, expected)


@each_scale
def test_a_layer_that_may_split_k_is_right(layer_for, form):
    (case, layer), norm = layer_for(form, 1040, batch_invariant=False), sf.RMSNorm(randn(1040), backend="triton")
    for x in map(case.inputs, TOKENS):
        case.assert_matches(norm(x), layer(norm(x, round_for=layer)))


@pytest.mark.parametrize("why", ["dense", "exact inputs", "the layer's twin", "the twin", "misaligned", "no tokens"])
def test_it_gives_a_tensor_where_it_cannot_round(why):
    case = Case({"dense": "dense", "exact inputs": "block"}.get(why, "block-dynamic"), 8, 272)
    layer = case.layer("torch" if why == "the layer's twin" else "triton")
    x = laid_out(case.inputs(0 if why == "no tokens" else 2), "shifted" if why == "misaligned" else "padded")
    backend = "torch" if why == "the twin" else "triton"
    norm, activation = (
        sf.RMSNorm(randn(272), backend=backend),
        sf.GatedActivation(dtype=HALF, device=DEVICE, backend=backend),
    )
    assert torch.equal(norm(x, round_for=layer), norm(x))
    assert torch.equal(activation(x, x, round_for=layer), activation(x, x))


def test_what_is_refused():
    case, norm = Case("block-dynamic", 8, 272), sf.RMSNorm(randn(272), backend="triton")
    layer, other, x = case.layer("triton", max_tokens=2), case.layer("triton"), case.inputs(2)
    calls = {
        "rounded for another layer": lambda: other(norm(x, round_for=layer)),
        "out has shape": lambda: layer(norm(x, round_for=layer), x),
        "out and round_for are both given": lambda: norm(x, x, round_for=layer),
        "round_for is a Tensor": lambda: norm(x, round_for=x),
        r"up to 2 rows of 272 .* the result is \[3, 272\]": lambda: norm(case.inputs(3), round_for=layer),
        r"the result is \[2, 1, 272\]": lambda: norm(x[:, None], round_for=layer),
        "the result is .* in float32": lambda: sf.RMSNorm(norm.weight.float())(x.float(), round_for=layer),
        "x is a Rounded": lambda: norm(norm(x, round_for=layer)),
    }
    for message, call in calls.items():
        with pytest.raises(sf.InputError, match=message):
            call()
