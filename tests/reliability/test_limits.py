"""A size past a stated limit is refused before anything is allocated, compiled or read."""

import pytest
import torch

import surefoot as sf
from tests.support import DEVICE, HALF


def repeated(*shape, dtype=HALF):
    """Of any size, in one row's memory. Copying any of the large ones would take terabytes."""
    return torch.zeros(shape[-1], dtype=dtype, device=DEVICE).expand(shape)


def weight(*shape):
    return sf.Weight.dense(repeated(*shape))


def experts(count=4, **options):
    return sf.Experts(weight(count, 32, 16), weight(count, 16, 16), **{"top_k": 2, "dtype": HALF} | options)


def attention(**limits):
    spec = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128, dtype=HALF)
    return sf.PagedAttention(spec, sf.Limits(**limits), device=DEVICE)


PAST_A_LIMIT = {
    "n is 1099511627776": lambda: sf.Linear(weight(1 << 40, 16), dtype=HALF),
    "max_tokens is 1099511627776": lambda: sf.Linear(weight(16, 16), dtype=HALF, max_tokens=1 << 40),
    "experts is 1099511627776": lambda: experts(1 << 40),
    "top_k is 65": lambda: experts(100, top_k=65),
    "max_tokens is 16777216": lambda: experts(max_tokens=1 << 24),
    "logits has 1,099,511,627,776 tokens": lambda: sf.route(repeated(1 << 40, 8), top_k=2),
    "head_dim is 1099511627776": lambda: sf.Rope(1 << 40, dtype=HALF, device=DEVICE),
    "max_tokens is 1073741824": lambda: attention(max_tokens=1 << 30),
    "vocab is 1099511627776": lambda: sf.Sampler(1 << 40, device=DEVICE),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_nothing_is_loaded_first(message, nothing_loaded):
    before = sf.stats()
    with pytest.raises(sf.InputError, match=message):
        PAST_A_LIMIT[message]()
    assert sf.stats() == before


@pytest.mark.parametrize("max_tokens", [8, None])
def test_a_call_with_too_many_tokens(max_tokens):
    x, ids = repeated(1 << 40, 16), repeated(1 << 40, 2, dtype=torch.int32)
    with pytest.raises(sf.InputError, match="1099511627776 tokens"):
        sf.Linear(weight(16, 16), dtype=HALF, max_tokens=max_tokens)(x)
    with pytest.raises(sf.InputError, match="1099511627776 tokens"):
        experts(max_tokens=max_tokens)(x, ids, repeated(1 << 40, 2, dtype=torch.float32))
