"""What cannot be served is refused, in words that name the argument."""

import pytest
import torch

import surefoot as sf
from tests.linear.reference import E4M3
from tests.linear.test_refusals import zeros
from tests.support import HALF


def dense(*shape, **options):
    return sf.Weight.dense(zeros(*shape, **options))


def layer(w_in=None, w_out=None, **options):
    w_in, w_out = dense(4, 32, 48) if w_in is None else w_in, dense(4, 48, 16) if w_out is None else w_out
    return sf.Experts(w_in, w_out, **{"top_k": 2, "dtype": HALF, "max_tokens": 3} | options)


def call(tokens=3, **changes):
    routing = {"ids": zeros(tokens, 2, dtype=torch.int32), "weights": zeros(tokens, 2, dtype=torch.float32)}
    return layer()(**{"x": zeros(tokens, 48)} | routing | changes)


def route(logits=None, **options):
    return sf.route(zeros(3, 8) if logits is None else logits, **{"top_k": 2} | options)


REFUSALS = {
    "w_in is a Tensor; it must be a Weight": lambda: layer(zeros(4, 32, 48)),
    r"w_out has shape \[48, 16\]; it must have an axis of experts": lambda: layer(w_out=dense(48, 16)),
    r"w_in has shape \[4, 32, 48\]; with relu2 .* \[4, 16, 48\]": lambda: layer(activation="relu2"),
    r"w_in has shape \[3, 32, 48\]": lambda: layer(dense(3, 32, 48)),
    "they must have one format": lambda: layer(sf.Weight.fp8(zeros(4, 32, 48, dtype=E4M3), 1.0)),
    "w_in is on meta": lambda: layer(dense(4, 32, 48, device="meta"), dense(4, 48, 16, device="meta")),
    "width is 8; it must be a multiple of 16": lambda: layer(dense(4, 16, 48), dense(4, 48, 8)),
    "experts is 1025; it must be an integer from 1 to 1,024": lambda: layer(dense(1025, 32, 16), dense(1025, 16, 16)),
    "top_k is 65": lambda: layer(top_k=65),
    "activation is 'gelu'; it must be one of silu, gelu_tanh, swiglu_oai, relu2": lambda: layer(activation="gelu"),
    "limit is given, and relu2 has no gate": lambda: layer(dense(4, 16, 48), activation="relu2", limit=7),
    "limit is -1": lambda: layer(limit=-1),
    r"bias_in has shape \[4, 16\]; it must be \[4, 32\]": lambda: layer(bias_in=zeros(4, 16)),
    "bias_out has strides": lambda: layer(bias_out=zeros(48, 4).T),
    "expert_map is int64; convert it to int32": lambda: layer(expert_map=zeros(8, dtype=torch.int64)),
    "expert_map has 2,000 experts": lambda: layer(expert_map=zeros(2000, dtype=torch.int32)),
    "intermediate_scale is given, but without fp8_inputs": lambda: layer(intermediate_scale=1.0),
    "max_tokens is 16777216; it must be an integer from 1 to 8,388,608": lambda: layer(max_tokens=1 << 24),
    "backend is 'cutlass'": lambda: layer(backend="cutlass"),
    "x has 4 tokens, and max_tokens is 3": lambda: call(4),
    "x is float32; convert it": lambda: call(x=zeros(3, 48, dtype=torch.float32)),
    "ids is int64; convert it to int32": lambda: call(ids=zeros(3, 2, dtype=torch.int64)),
    r"weights has shape \[3, 3\]; it must be \[3, 2\]": lambda: call(weights=zeros(3, 3, dtype=torch.float32)),
    "out has strides .* so its rows overlap": lambda: call(out=zeros(48).expand(3, 48)),
    r"logits has shape \[3, 5\]; it must be \[3, 4\]": lambda: layer().from_logits(zeros(3, 48), zeros(3, 5)),
    "logits has 1,025 experts": lambda: route(zeros(1, 1025)),
    "logits has strides": lambda: route(zeros(8, 3).T),
    "logits has 16,777,216 tokens": lambda: route(zeros(8).expand(1 << 24, 8)),
    "top_k is 9; it must be an integer from 1 to 8": lambda: route(top_k=9),
    "scoring is 'tanh'": lambda: route(scoring="tanh"),
    "groups is 3, which does not divide the 8 experts": lambda: route(groups=3),
    "top_k is 3, and the best 1 of 4 groups hold 2": lambda: route(top_k=3, groups=4),
    r"bias has shape \[7\]": lambda: route(bias=zeros(7)),
    "padding is uint8; convert it to bool": lambda: route(padding=zeros(3, dtype=torch.uint8)),
    "scale is nan": lambda: route(scale=float("nan")),
    "out is a Tensor; it must be a pair": lambda: route(out=zeros(3, 2)),
    r"out\[1\] is float16": lambda: route(out=(zeros(3, 2, dtype=torch.int32), zeros(3, 2, dtype=torch.float16))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(sf.InputError, match=message):
        REFUSALS[message]()


def test_a_small_workspace_is_refused_with_the_size_that_is_needed():
    with pytest.raises(sf.WorkspaceError, match=f"needs {layer().workspace_bytes}. Allocate Experts.workspace_needed"):
        layer(workspace=zeros(64, dtype=torch.uint8))


def test_a_weight_that_is_not_aligned_is_left_to_pytorch():
    with pytest.raises(sf.InputError, match="backend='triton' cannot serve this: w_out has strides"):
        layer(w_out=sf.Weight.dense(zeros(4, 48, 17)[..., :16]), backend="triton")
