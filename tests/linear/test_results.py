"""Every backend against float64."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.linear import reference
from tests.linear.case import FORMATS, HALVES, HAS_FP8, MAIN_FORMATS, Case, randn, same_bits, skip_unless_served
from tests.linear.reference import E4M3
from tests.support import DEVICE, HALF, HAS_GPU, floats

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
#: From the narrowest tile to past where cuBLAS takes over. No tile is full.
TOKENS = (1, 5, 13, 50, 100, 300, 1001) if HAS_GPU else (3,)


def ones(*shape, dtype=HALF):
    return torch.ones(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_format_and_type(backend, form, dtype):
    """The last block of scales is partial both ways."""
    skip_unless_served(backend, dtype, form=form)
    case = Case(form, 136, 144, dtype=dtype)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize("form", [*MAIN_FORMATS, "tensor-static"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_long_sum_is_rounded_once(backend, form, dtype):
    """So few rows that k is split, and so many columns that `quantize` takes them in turns."""
    skip_unless_served(backend, dtype, form=form)
    case = Case(form, 24, 8336 if HAS_GPU else 2064 if "-" in form else 1040, dtype=dtype, exact=True)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.float16, torch.float32), (torch.float32, torch.float16), (torch.bfloat16, torch.float16)],
    ids=str,
)
def test_a_weight_of_another_type_than_x_is_not_rounded(backend, dtype, weight_dtype):
    skip_unless_served(backend, dtype, weight_dtype)
    case = Case(dtype=dtype, weight_dtype=weight_dtype, k=48)
    x = case.inputs(5)
    case.assert_matches(x, case.layer(backend)(x))


@pytest.mark.parametrize("form", ["dense", "block-dynamic", "channel", "nvfp4", "int4g128"])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (1, 272), (7, 48), (129, 16)])
def test_any_n_and_any_multiple_of_16_for_k(backend, form, n, k):
    case = Case(form, n, k, exact=True)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize("k", [32, 1024], ids=["whole", "split"])
@pytest.mark.parametrize("kind", ["none", "float32", "strided", "strided float32", "one number"])
def test_every_kind_of_bias(backend, kind, k):
    case = Case("dense", 40, k, exact=True)
    wide = (randn(81) * 4096).round() / 256  # more bits than 16-bit types have
    biases = {"none": None, "float32": wide[:40], "strided": wide.to(HALF)[1::2], "strided float32": wide[1::2]}
    case.bias = (biases | {"one number": case.bias[:1].expand(40)})[kind]
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_without_fp8_inputs_every_code_meets_every_bit_of_x(backend, dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    codes = codes[codes & 0x7F != 0x7F]
    matrix = torch.zeros(254, 16, dtype=torch.uint8, device=DEVICE)
    matrix[:, 5] = codes
    x = torch.zeros(100 if HAS_GPU else 4, 16, dtype=dtype, device=DEVICE)
    x[:, 5] = randn(len(x))
    x[:2, 5] = floats([1, 1 + torch.finfo(dtype).eps])
    linear = sf.Linear(sf.Weight.fp8(matrix.view(E4M3), 1.0), dtype=dtype, backend=backend)
    expected = (x[:, 5:6].double() * codes.view(E4M3).double()).to(dtype)
    for tokens in (2, len(x)):
        assert torch.equal(linear(x[:tokens]), expected[:tokens])


@pytest.mark.skipif(HAS_GPU and not HAS_FP8, reason="this GPU does not round x")
@pytest.mark.parametrize("form", [form for form in FORMATS if "-" in form])
def test_an_identity_shows_how_x_is_rounded(backend, form):
    """With one term in each sum, the tensor cores lose nothing, and the bound is that of float32."""
    case = Case(form, 144, 144, bias=False)
    case.values, case.scales = torch.eye(144, device=DEVICE).to(E4M3), torch.ones_like(case.scales)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        x[:, 1::3] /= 4096  # to e4m3's subnormals
        x[0, 7] = 30
        expected, doubt = reference.rounded(x, case.input_scales(x))
        allowed = reference.allowed_error(expected, case.matrix(), None, HALF, doubt=doubt)
        assert ((linear(x) - expected).abs() <= allowed).all()
        assert ((x - expected).abs() > allowed).any()


def test_fp8_inputs_never_rounds_for_a_dense_weight(backend):
    case = Case()
    x, linear = case.inputs(3), sf.Linear(case.weight(), dtype=HALF, fp8_inputs=True, input_scale=1.0, backend=backend)
    assert same_bits(linear(x), case.layer(backend, bias=None)(x))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("form", [*MAIN_FORMATS, "tensor-static"])
def test_a_row_of_nan_or_infinity_disturbs_no_other(backend, form):
    case = Case(form, 40, 144)
    linear = case.layer(backend)
    for x in map(case.inputs, [tokens + 4 for tokens in TOKENS]):
        clean = linear(x)
        x[0, -1], x[2], x[-1, 0] = math.inf, math.nan, -math.inf
        y, others = linear(x), [1, *range(3, len(x) - 1)]
        assert same_bits(y[others], clean[others])
        assert y[2].isnan().all()


@pytest.mark.parametrize("form", ["dense", "tensor", "block", "tensor-dynamic", "block-dynamic"])
def test_float16_overflows_only_where_the_result_does(backend, form):
    """Each product, and each half of the sum, is far beyond 65,504. The bias brings the first column back in range."""
    case = Case(form, 8, 1024, dtype=torch.float16, exact=True)
    values = ones(8, 1024, dtype=torch.float32) * 256
    values[:, 512:] *= -1
    values[:2, -1] = 0
    case.values, case.bias = values.to(case.values.dtype), floats([-448 * 256 + 5, 0, 1, 2, 3, 4, 5, 6])
    case.scales = None if case.scales is None else torch.ones_like(case.scales)
    linear = case.layer(backend)
    for tokens in TOKENS:
        y = linear(ones(tokens, 1024, dtype=torch.float16) * 448)
        assert (y == floats([5, math.inf, 1, 2, 3, 4, 5, 6])).all()


@pytest.mark.parametrize("form", ["channel-dynamic", "block-dynamic"])
def test_a_block_or_a_row_of_zeros_adds_nothing(backend, form):
    case = Case(form, 8, 384, exact=True)
    linear = case.layer(backend)
    for x in map(case.inputs, [tokens + 1 for tokens in TOKENS]):
        x[0, 128:256], x[1] = 0, 0
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize("fp8_inputs", [False, True])
@pytest.mark.parametrize("shape", [(), (8,), (1, 1)], ids=["tensor", "channel", "block"])
def test_a_scale_is_not_rounded_to_a_power_of_two(backend, shape, fp8_inputs):
    scales, block = torch.full(shape, 0.75, device=DEVICE), (128, 128) if len(shape) == 2 else None
    weight = sf.Weight.fp8(ones(8, 128, dtype=E4M3), scales, block)
    assert (sf.Linear(weight, dtype=HALF, fp8_inputs=fp8_inputs, backend=backend)(ones(1, 128)) == 96).all()


@pytest.mark.parametrize("fp8_inputs", [False, True])
def test_shards_of_half_a_block_keep_its_scale(backend, fp8_inputs):
    """k = 256, cut four ways by tensor parallelism. Each shard is a view."""
    codes, scales, x = ones(8, 256, dtype=E4M3), floats([[1, 2]]), ones(1, 256)
    for rank, expected in enumerate([64, 64, 128, 128]):
        columns = slice(64 * rank, 64 * rank + 64)
        weight = sf.Weight.fp8(codes[:, columns], scales[:, rank // 2, None], (128, 128))
        assert (sf.Linear(weight, dtype=HALF, fp8_inputs=fp8_inputs, backend=backend)(x[:, columns]) == expected).all()


@pytest.mark.parametrize("form", ["block", "channel-dynamic", "block-dynamic", "block-static"])
def test_what_the_workspace_held_changes_no_bit(kernel_backend, form):
    case = Case(form, 8, 1040)
    workspace = torch.empty(case.layer(kernel_backend).workspace_bytes, dtype=torch.uint8, device=DEVICE)
    linear = case.layer(kernel_backend, workspace=workspace)
    for x in map(case.inputs, TOKENS if HAS_GPU else [1]):
        results = []
        for byte in (0, 0x7F, 0xFF):
            workspace.fill_(byte)
            results.append(linear(x))
        case.assert_matches(x, results[0])
        assert all(same_bits(each, results[0]) for each in results[1:])


@settings(max_examples=100 if HAS_GPU else 12)
@given(
    form=st.sampled_from(FORMATS),
    dtype=st.sampled_from(HALVES),
    n=st.integers(1, 3000 if HAS_GPU else 140),
    sixteens=st.integers(1, 200 if HAS_GPU else 18),
    tokens=st.integers(0, 20) | st.integers(0, 1000 if HAS_GPU else 70),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
)
def test_random_layers(backend, form, dtype, n, sixteens, tokens, switches):
    assume((backend, form, dtype) != ("hopper", "mxfp4", torch.float16))
    bias, exact, batch_invariant, is_round = switches
    torch.manual_seed(0)
    case = Case(form, n + -n % 8 * is_round, 16 * sixteens, dtype=dtype, bias=bias, exact=exact)
    x = case.inputs(tokens)
    case.assert_matches(x, case.layer(backend, batch_invariant=batch_invariant, max_tokens=max(tokens, 1))(x))
