"""Experts give the float64 result, in every format and for any routing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.linear.case import FORMATS, HALVES, MAIN_FORMATS, randn, same_bits, skip_unless_served
from tests.moe.case import Case
from tests.support import DEVICE, HALF, HAS_GPU, Guarded, floats, ints, sparse_storage

#: Lone tiles, one planner and, on a GPU, several.
TOKENS = (1, 2, 9, 70, 300, 1000) if HAS_GPU else (1, 9)


@pytest.mark.parametrize("form", FORMATS)
def test_every_format(backend, form):
    case = Case(form, hidden=272, width=144, activation="relu2", exact=True)
    experts = case.layer(backend)
    for inputs in map(case.inputs, TOKENS):
        case.assert_matches(*inputs, experts(*inputs))


@pytest.mark.parametrize("form", ["dense", "block", "block-dynamic", "nvfp4", "mxfp4", "int4g32"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu"},
        {"activation": "gelu_tanh", "bias": False},
        {"activation": "swiglu_oai", "interleaved": True},
        {"activation": "silu", "limit": 0.5},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_gated_activation(backend, form, options):
    """The gate ends inside a block of scales. x is large enough to reach gpt-oss's limit."""
    case = Case(form, experts=3, **options)
    experts = case.layer(backend)
    for x, *routing in map(case.inputs, TOKENS[1::2]):
        x *= 8 if options["activation"] == "swiglu_oai" else 1
        case.assert_matches(x, *routing, experts(x, *routing))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("form", ["dense", "channel"])
def test_every_type_with_a_bias_in_float32(backend, form, dtype):
    skip_unless_served(backend, dtype)
    case = Case(form, dtype=dtype)
    inputs, bias = case.inputs(5), torch.stack([each.bias for each in case.second]).float()
    case.assert_matches(*inputs, case.layer(backend, bias_out=bias)(*inputs))


@settings(max_examples=60 if HAS_GPU else 6)
@given(data=st.data(), form=st.sampled_from(MAIN_FORMATS), seed=st.integers(0, 1000))
def test_any_shape_and_any_ids(backend, data, form, seed):
    """Ids may repeat within a token, and lie outside the experts."""
    torch.manual_seed(seed)
    count, top_k = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 11 if HAS_GPU else 3))
    hidden, width = (16 * data.draw(st.integers(1, 40 if HAS_GPU else 9)) for _ in range(2))
    case, tokens = Case(form, count, 1, hidden, width), data.draw(st.integers(1, 700 if HAS_GPU else 12))
    x, ids = case.inputs(tokens)[0], torch.randint(-2, count + 2, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    inputs = x, ids, randn(tokens, top_k)
    case.assert_matches(*inputs, case.layer(backend, top_k=top_k, max_tokens=tokens)(*inputs))


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_a_thousand_experts_and_several_planners(backend, form):
    case = Case(form, 1024, 16, 32, 16, bias=False)
    x, ids, weights = case.inputs(4000 if HAS_GPU else 40)
    ids = ids if HAS_GPU else ids % 3 * 511  # the interpreter takes its time over each tile
    case.assert_matches(x, ids, weights, case.layer(backend, max_tokens=len(x))(x, ids, weights))


@pytest.mark.parametrize("experts", [2, 40])
def test_an_id_outside_the_experts_adds_nothing_whatever_its_weight(backend, experts):
    """With 40 experts, each slot is a tile of its own."""
    case = Case(experts=experts, hidden=32, width=16)
    x, ids, weights = case.inputs(2)[0], ints([[0, -1], [-1, -1]]), floats([[0.5, torch.nan], [torch.inf, 1]])
    out = case.layer(backend)(x, ids, weights, out=torch.full_like(x, torch.nan))
    case.assert_matches(x, ids, weights, out)
    assert out[0].any()
    assert not out[1].any()


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("form", ["dense", "block-dynamic", "channel-dynamic"])
def test_logits_give_the_bits_of_route_and_then_the_call(backend, form, tokens):
    case = Case(form, 16, 3, 2064 if tokens == 1 else 48, 16)  # a row too long for one program to round
    options = {"scoring": "sigmoid", "bias": randn(16), "groups": 4, "top_groups": 2, "scale": 2.5}
    options["padding"] = torch.arange(tokens, device=DEVICE) > 17
    experts, x, logits = case.layer(backend), case.inputs(tokens)[0], randn(tokens, 16).to(HALF)
    routing, found = sf.route(logits, top_k=3, backend=backend, **options), experts.from_logits(x, logits, **options)
    case.assert_matches(x, *routing, found)
    assert same_bits(found, experts(x, *routing))


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_map_says_which_experts_are_this_layer_s(backend, tokens):
    case, places = Case(experts=3, hidden=32, width=16), ints([-1, 2, -1, 0, 7, 1])
    experts, x, logits = (
        case.layer(backend, top_k=4, expert_map=places),
        case.inputs(1)[0].expand(tokens, -1),
        randn(tokens, 6),
    )
    ids, weights = sf.route(logits, top_k=4, backend=backend)
    case.assert_matches(x, places[ids], weights, experts.from_logits(x, logits))
    local, ids[0, :2] = places[ids], ints([6, -1])
    local[0, :2] = -1
    case.assert_matches(x, local, weights, experts(x, ids, weights))


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_strided_tensors_and_out_in_place(backend, form, offset):
    case = Case(form)
    experts, (x, ids, weights) = case.layer(backend), case.inputs(5)
    expected, buffer = experts(x, ids, weights), Guarded((5, case.hidden + 24), x.dtype)
    wide = buffer.tensor[:, 8 + offset :][:, : case.hidden].copy_(x)
    found = experts(wide, *(each.repeat(1, 3)[:, 2:4] for each in (ids, weights)), out=wide)
    assert found is wide
    assert same_bits(found, expected)
    assert buffer.intact()
    assert buffer.tensor[:, :8].isnan().all()
    assert buffer.tensor[:, -15:].isnan().all()


def test_weights_that_are_views_of_larger_ones(backend):
    case = Case(bias=False)
    inputs, expected = case.inputs(3), case.layer(backend)
    padded = [
        torch.nn.functional.pad(each._stored.values, (8, 8, 3, 2), value=torch.nan) for each in (case.w_in, case.w_out)
    ]
    case.w_in, case.w_out = (sf.Weight.dense(each[:, 3:-2, 8:-8]) for each in padded)
    assert same_bits(case.layer(backend)(*inputs), expected(*inputs))


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_rows_two_to_the_thirty_apart(backend, form):
    case = Case(form)
    experts, (x, *routing) = case.layer(backend), case.inputs(3)
    far = sparse_storage(2**31 + 2 * case.hidden, x.dtype).as_strided((3, 2 * case.hidden), (2**30, 1))
    source, out = far.chunk(2, 1)
    assert same_bits(experts(source.copy_(x), *routing, out=out), experts(x, *routing))


def test_no_tokens(backend):
    case = Case()
    experts, inputs = case.layer(backend), case.inputs(0)
    assert experts(*inputs).shape == experts.from_logits(inputs[0], randn(0, 5)).shape == (0, case.hidden)


@pytest.mark.parametrize("form", ["int4g64", "wide32"])
def test_int4_with_a_width_of_one_group(backend, form):
    """That side alone would be packed in longer groups."""
    case = Case(form, 3, 2, 128, int(form[-2:]))
    inputs = case.inputs(3)
    case.assert_matches(*inputs, case.layer(backend)(*inputs))
