"""Bad input is refused by name, before anything is written."""

import pytest
import torch

import surefoot as sf
from surefoot.ops.elementwise.exports import Add
from tests.elementwise.cases import E4M3, RopeCase, randn
from tests.linear.case import same_bits
from tests.support import DEVICE, HALF, ints

HERE = {"dtype": HALF, "device": DEVICE}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.RMSNorm([1.0]), "weight is a list"),
        (lambda: sf.RMSNorm(randn(2, 8)), r"weight has shape \[2, 8\]"),
        (lambda: sf.RMSNorm(randn(0)), "it has no values"),
        (lambda: sf.RMSNorm(randn(8).to("meta")), "it has no values"),
        (lambda: sf.RMSNorm(randn(8).double()), "weight is float64"),
        (lambda: sf.RMSNorm(randn(8), dtype=torch.float32), "convert it to float32"),
        (lambda: sf.RMSNorm(randn(8), dtype="float16"), "dtype is 'float16'"),
        (lambda: sf.RMSNorm(randn(8), eps=-1), "eps is -1"),
        (lambda: sf.RMSNorm(randn(8), eps=float("nan")), "eps is nan"),
        (lambda: sf.RMSNorm(randn(8), zero_centered=1), "zero_centered is an int"),
        (lambda: sf.RMSNorm(randn(8), backend="hopper"), "it must be one of auto, triton, torch"),
        (lambda: sf.RMSNorm(randn(12), backend="triton"), "the width is 12"),
        (lambda: sf.GatedActivation("relu", **HERE), "it must be one of silu, gelu, gelu_tanh"),
        (lambda: sf.GatedActivation("add", **HERE), "activation is 'add'"),
        (lambda: sf.GatedActivation(dtype=torch.int8, device=DEVICE), "dtype is int8"),
        (lambda: sf.Rope(1, **HERE), "head_dim is 1"),
        (lambda: sf.Rope(520, **HERE, backend="triton"), "multiples of 8 up to 512"),
        (lambda: sf.Rope(64, **HERE, interleaved="yes"), "interleaved is a str"),
        (lambda: sf.Rope(64, **HERE, kv_dtype=torch.float32), "kv_dtype is float32"),
        (lambda: sf.Rope(64, **HERE, q_norm=randn(64)), "q_norm is a Tensor"),
        (lambda: sf.Rope(64, **HERE, k_norm=sf.RMSNorm(randn(128))), r"k_norm.weight has shape \[128\]"),
    ],
)
def test_construction(build, message):
    with pytest.raises(sf.InputError, match=message):
        build()


def test_a_setting_that_cannot_serve(monkeypatch):
    monkeypatch.setenv("SUREFOOT_ELEMENTWISE", "triton")
    with pytest.raises(sf.SettingsError, match="SUREFOOT_ELEMENTWISE=triton cannot serve this"):
        sf.RMSNorm(randn(12))


def test_the_calls_of_norms_and_activations(backend):
    norm, activation = sf.RMSNorm(randn(64), backend=backend), sf.GatedActivation(**HERE, backend=backend)
    x, out = randn(2, 2, 64).unbind()
    calls = {
        "x is None": lambda: norm(None),
        r"x has shape \[64\]": lambda: norm(x[0]),
        r"x has shape \[2, 32\]": lambda: norm(x[:, :32]),
        r"x has shape \[1, 1, 2, 64\]": lambda: norm(x[None, None]),
        "x is float32": lambda: norm(x.float()),
        "x is on meta": lambda: norm(x.to("meta")),
        r"out has shape \[1, 64\]": lambda: norm(x, out[:1]),
        "it must be contiguous": lambda: norm(x, randn(2, 128)[:, :64]),
        "residual is None": lambda: norm.with_residual(x, None),
        "residual has shape": lambda: norm.with_residual(x, x[:1]),
        "residual_out is float32": lambda: norm.with_residual(x, x, residual_out=x.float()),
        "out and residual_out are the same": lambda: norm.with_residual(x, x, out, residual_out=out),
        "gate has shape": lambda: activation(x[None], x[None]),
        "up has shape": lambda: activation(x, x[:, :8]),
        "out is float32": lambda: activation(x, x, x.float()),
        "residual is float32": lambda: Add(HALF, DEVICE)(x, x.float()),
    }
    for message, call in calls.items():
        with pytest.raises(sf.InputError, match=message):
            call()


def test_the_call_of_a_rope(backend):
    case = RopeCase()
    (q, k, v), cos, rope = case.split(), case.cos, case.rope(backend)
    good = {"q": q, "k": k, "cos": cos, "sin": case.sin, "positions": case.positions}
    good |= {"v": v, "cache": case.cache(), "slots": case.slots}
    changes = {
        "q has shape": {"q": q.flatten(1)},
        "k has shape": {"k": k[:2]},
        "q and k are the same tensor": {"q": k},
        "k has strides .* rotated in place": {"k": k[:, :1].expand(k.shape)},
        "cos is float32": {"cos": cos.float()},
        "sin has shape": {"sin": cos[:4]},
        r"cos has shape \[11, 32\]; it must be \[3, pairs\]": {"positions": None},
        "a column for each pair": {"cos": cos.repeat(1, 2), "sin": cos.repeat(1, 2)},
        "at least one row": {"cos": cos[:0], "sin": cos[:0]},
        "positions is int32": {"positions": case.positions.int()},
        "positions has shape": {"positions": case.positions[:2]},
        "give all of v, cache and slots": {"slots": None},
        "v has shape": {"v": q},
        "cache is a Tensor": {"cache": k},
        "build the Rope with kv_dtype=torch.float8_e4m3fn": {"cache": RopeCase(kv_dtype=E4M3).cache()},
        "cache.k has shape": {"cache": RopeCase(heads=(1, 1)).cache()},
        "slots is float32": {"slots": case.slots.float()},
        "slots has 4 entries": {"slots": ints([0, 1, 2, 3])},
    }
    for message, change in changes.items():
        with pytest.raises(sf.InputError, match=message):
            rope(**good | change)
    assert all(map(same_bits, (q, k, v), case.split()))
