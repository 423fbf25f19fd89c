"""Bad input gets an error that names the cause."""

import pytest
import torch

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HALF, HAS_HOPPER, floats, ints


@pytest.fixture
def case():
    return Scenario([(1, 40), (3, 20)])


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view_as(tensor)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q_heads": 6}, "q_heads is 6.*multiple of kv_heads"),
        ({"kv_heads": 0}, "kv_heads is 0"),
        ({"head_dim": 60}, "head_dim is 60.*multiple of 8"),
        ({"head_dim": 576}, "head_dim is 576.*512"),
        ({"head_dim": 584, "v_head_dim": 512}, "head_dim is 584.*576"),
        ({"v_head_dim": 576}, "v_head_dim is 576.*512"),
        ({"v_head_dim": 20}, "v_head_dim is 20.*multiple of 8"),
        ({"head_dim": 64.0}, "head_dim is 64.0.*integer"),
        ({"page_size": 0}, "page_size is 0"),
        ({"dtype": torch.float64}, "dtype is float64"),
        ({"dtype": "bfloat16"}, "dtype is 'bfloat16'; it must be the torch dtype"),
        ({"kv_dtype": torch.int8}, "kv_dtype.*int8"),
        ({"window": 0}, "window is 0"),
        ({"window": 8, "causal": False}, "window needs causal"),
        ({"softcap": -1}, "softcap is -1"),
        ({"softcap": float("nan")}, "softcap is nan"),
        ({"sinks": torch.ones(8)}, "sinks is a Tensor.*True or False"),
        ({"batch_invariant": "yes"}, "batch_invariant"),
    ],
)
def test_a_bad_spec(fields, message):
    with pytest.raises(sf.InputError, match=message):
        sf.AttentionSpec(**({"q_heads": 8, "kv_heads": 4, "head_dim": 64} | fields))


@pytest.mark.parametrize("field", ["max_requests", "max_tokens", "max_context", "max_workspace_bytes"])
def test_a_negative_limit(field):
    with pytest.raises(ValueError, match=f"{field} is -1"):
        sf.Limits(**{field: -1})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda k: sf.KVCache(k[0], k[0]), r"k has shape.*\[pages, page_size"),
        (lambda k: sf.KVCache(k, k[:, :, :1]), r"v has shape.*16, 2, v_head_dim\]"),
        (lambda k: sf.KVCache(k, k[..., :32]).append(k[0], k[0], ints([0] * 16)), r"v_new has shape.*2, 32\]"),
        (lambda k: sf.KVCache(k, k[..., 32:]).append(k[0], None, ints([0] * 16)), "v_new is None.*view"),
        (lambda k: sf.KVCache(k, k.float()), "v is float32"),
        (lambda k: sf.KVCache(k[..., ::2], k[..., ::2]), "k has strides.*last must be 1"),
        (lambda k: sf.KVCache(k.view(torch.uint8), k.view(torch.uint8)), "4-bit"),
        (lambda k: sf.KVCache(k, k, k_scale=floats([1, 2])), "per-head scales"),
        (lambda k: sf.KVCache(k, k, v_scale=0), "v_scale is 0"),
        (lambda k: sf.KVCache(k, k).append(k[0], k[0], ints([0])), r"slots has shape \[1\]; it must be \[16\]"),
        (lambda k: sf.KVCache(k, k).append(k[0, :, :1], k[0], ints([0])), "k_new has shape"),
        (lambda k: sf.Batch(ints([0, 1]), ints([1, 1]), ints([[0], [0]])), r"cu_seqlens_q has shape \[2\].*\[3\]"),
        (lambda k: sf.Batch(ints([0, 1]), floats([1]), ints([[0]])), "seq_lens is float32"),
        (lambda k: sf.Batch(ints([0, 1]), ints([1]), ints([[0]]), key_stops=ints([[1]])), "key_stops has shape"),
        (lambda k: sf.Batch([0, 1], ints([1]), ints([[0]])), "cu_seqlens_q is a list"),
        (lambda k: sf.merge_attention(k[0], k[0, :, :, 0], k[0], k[0, :, :, 0]), "lse_a is.*float32"),
    ],
)
def test_bad_tensors(case, build, message):
    with pytest.raises(sf.InputError, match=message):
        build(case.cache.k)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, c: a(c.q[:, :2], c.cache), r"q has shape \[4, 2, 64\]"),
        (lambda a, c: a(c.q.float(), c.cache), "q is float32"),
        (lambda a, c: a(c.q.to("meta"), c.cache), "q is on meta"),
        (lambda a, c: a(c.q.repeat(2, 1, 1), c.cache), "8 tokens.*max_tokens is 4"),
        (lambda a, c: a(shifted(c.q), c.cache), "q starts 2 bytes past.*aligned"),
        (lambda a, c: a(c.q, c.cache, out=shifted(c.q)), "out starts 2 bytes past"),
        (lambda a, c: a(c.q, c.cache, out=c.q[:3]), "out has shape"),
        (lambda a, c: a(c.q, c.cache, lse=c.q[..., 0]), "lse is"),
        (lambda a, c: a(c.q, (c.cache.k, c.cache.v)), "cache is a tuple"),
        (
            lambda a, c: a(c.q, sf.KVCache(c.cache.k[:, :8], c.cache.v[:, :8])),
            r"cache.k has shape.*\[pages, 16, 2, 64\]",
        ),
        (lambda a, c: a(c.q, sf.KVCache(c.cache.k, c.cache.v[..., :32])), r"cache.v has shape.*2, 64\]"),
        (lambda a, c: a(c.q, sf.KVCache(c.cache.k, shifted(c.cache.v))), "cache.v starts 2 bytes past"),
        (lambda a, c: a(c.q, c.cache, sinks=floats([0] * 4)), "sinks is given.*sinks=False"),
        (lambda a, c: a(c.q, c.cache, scale=float("inf")), "scale is inf"),
        (lambda a, c: a.plan(Scenario([(1, 1)] * 3).batch), "3 requests.*max_requests is 2"),
        (lambda a, c: a.plan(sf.Batch(ints([0, 1]), ints([1]).long(), ints([[0]]))), "seq_lens is int64.*int32"),
    ],
)
def test_a_bad_call(case, backend, call, message):
    with pytest.raises(sf.InputError, match=message):
        call(case.server(backend), case)


def test_sinks_that_the_spec_promised_are_required_as_float32(backend):
    case = Scenario([(1, 5)], sinks=floats([0] * 4))
    with pytest.raises(sf.InputError, match="sinks is missing"):
        case.server(backend)(case.q, case.cache)
    with pytest.raises(sf.InputError, match=r"sinks is .*float32"):
        case.server(backend)(case.q, case.cache, sinks=case.options["sinks"].to(HALF))


def test_calling_without_a_plan(case):
    attention = sf.PagedAttention(case.spec(), case.limits(), device=DEVICE)
    with pytest.raises(sf.InputError, match=r"call plan\(batch\)"):
        attention(case.q, case.cache)


def test_dense_kv_has_one_page_per_request(case):
    spec = sf.AttentionSpec(q_heads=4, kv_heads=2, head_dim=64, page_size=None)
    with pytest.raises(sf.InputError, match="page_size=None"):
        sf.PagedAttention(spec, case.limits(), device=DEVICE, backend="torch").plan(case.batch)


@pytest.mark.parametrize(
    ("name", "message"),
    [("hopper", "true float32" if HAS_HOPPER else "needs an sm90 GPU"), ("flash", "one of auto, hopper, triton")],
)
def test_a_backend_that_cannot_serve_is_not_swapped(name, message):
    with pytest.raises(sf.InputError, match=message):
        Scenario([(1, 5)], dtype=torch.float32).run(name)


def test_triton_on_the_cpu_needs_the_interpreter_and_no_bfloat16(monkeypatch):
    spec = sf.AttentionSpec(q_heads=4, kv_heads=2, head_dim=64, dtype=torch.bfloat16)
    for interpret, message in (("0", "TRITON_INTERPRET=1"), ("1", "bfloat16")):
        monkeypatch.setenv("TRITON_INTERPRET", interpret)
        with pytest.raises(sf.InputError, match=message):
            sf.PagedAttention(spec, sf.Limits(), device="cpu", backend="triton")


@pytest.mark.parametrize(
    ("tensor", "index", "value", "message"),
    [
        ("block_table", (0, 2), 99, r"block_table\[0, 2\] is 99"),
        ("block_table", (1, 0), -1, r"block_table\[1, 0\] is -1"),
        ("seq_lens", 1, -3, r"seq_lens\[1\] is -3"),
        ("seq_lens", 0, 5000, r"seq_lens\[0\] is 5000.*80 slots"),
        ("cu_seqlens_q", 2, 0, r"cu_seqlens_q\[2\] is 0"),
        ("cu_seqlens_q", 2, 9, r"cu_seqlens_q\[2\] is 9"),
        ("cu_seqlens_q", 0, 1, r"cu_seqlens_q\[0\] is 1"),
    ],
)
def test_check_mode_names_a_wrong_value(case, backend, monkeypatch, tensor, index, value, message):
    monkeypatch.setenv("SUREFOOT_CHECK", "1")
    getattr(case.batch, tensor)[index] = value
    with pytest.raises(sf.InputError, match=message):
        case.run(backend)


def test_check_mode_allows_junk_that_is_never_read_but_not_a_wild_slot(backend, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CHECK", "1")
    case = Scenario([(1, 100), (0, 0)], window=20)
    assert (case.batch.block_table[0, :5] == -1).all()
    case.check(backend)
    with pytest.raises(sf.InputError, match=r"slots\[0\] is 9999"):
        case.cache.append(case.q[:, :2], case.q[:, :2], ints([9999]))
