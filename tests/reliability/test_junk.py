"""Junk in device tensors gives a useless result, but no stray access and no hang.

Under the interpreter every access is checked. On a GPU, guard bytes show a stray write; to see reads too, run these
under `compute-sanitizer`, as docs/reliability.md says.
"""

import contextlib
import math
import os

import pytest
import torch

import surefoot as sf
from surefoot.ops.attention.backends import worklist_backend
from surefoot.ops.attention.backends.tensors import block_table_of
from tests.attention.scenario import Scenario
from tests.elementwise.cases import E4M3, RopeCase, randn
from tests.linear.case import FORMATS, Case
from tests.moe.case import Case as ExpertsCase
from tests.reliability import cases
from tests.reliability.bounds import checked_accesses
from tests.sampling.rows import KINDS, make_row
from tests.support import DEVICE, HALF, HAS_GPU, GuardedAllocations, floats, ints

BLOCK = 20 if HAS_GPU else 2
INTEGERS = [-(2**31), -(2**30), -7, -1, 0, 1, 15, 17, 1000, 2**20, 2**30 - 1, 2**30, 2**31 - 1]
REALS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e-45, 1e-5, 1.0, 1.0000001, 3e38]


def watched():
    """The sanitizer knows each allocation's exact bounds, and guards would hide them."""
    if not HAS_GPU:
        return checked_accesses()
    return contextlib.nullcontext() if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else GuardedAllocations()


def spoilt(dice, tensor, *near_misses):
    """In place."""
    junk = floats(REALS) if tensor.is_floating_point() else ints([*INTEGERS, *near_misses], tensor.dtype)
    values = junk[torch.randint(len(junk), tensor.shape)].to(tensor.dtype)
    return tensor.copy_(values.where(torch.rand(tensor.shape, device=DEVICE) < dice.choice([0, 0.2, 1]), tensor))


def test_attention(block, seeds):
    kind = cases.attention_kind(block)
    for seed in seeds:
        with cases.seeded(seed) as dice:
            case = cases.attention_case(dice, **kind)
            backend, limits = cases.attention_backend(dice, case), cases.limits_for(dice, case)
            batch, options, (pages, page_size, heads, _) = case.batch, cases.layer_options(case), case.cache.k.shape
            edges = pages, pages * page_size, len(case.q) + 1, page_size * batch.block_table.shape[1] + 1
            for tensor in (*vars(batch).values(), *options.values(), case.q):
                if isinstance(tensor, torch.Tensor):
                    spoilt(dice, tensor, *edges)
            slots = spoilt(dice, ints([0] * len(case.q), dice.choice([torch.int32, torch.int64])), *edges)
            with watched():
                k, v = (pool.new_empty(pool.shape).copy_(pool) for pool in (case.cache.k, case.cache.v))
                v = k[..., : v.shape[3]] if case.latent else v
                cache = sf.KVCache(k, v, k_scale=spoilt(dice, floats([1])), v_scale=spoilt(dice, floats([1])))
                cache.append(case.q[:, :heads], case.q.repeat(1, 1, 2)[:, :heads, : v.shape[3]], slots)
                lse = case.q.new_empty(case.q.shape[:2], dtype=torch.float32)
                out = case.server(backend, limits)(case.q, cache, lse=lse, **options)
                offsets = spoilt(dice, torch.zeros_like(batch.seq_lens))
                cases.in_one_call(case, case.q, cache, backend, batch.seq_lens, offsets)
                sf.merge_attention(out, lse, out, spoilt(dice, lse.clone()))
            getattr(torch, DEVICE).synchronize()  # where a fault would be raised


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_window_that_begins_past_the_table(batch_invariant):
    case = Scenario([(1, 40)], window=9, page_size=48, batch_invariant=batch_invariant)
    case.batch.seq_lens.fill_(2**30)
    with watched():
        assert not case.server()(case.q, case.cache).any()


@pytest.mark.parametrize("rows", [0, 3])
def test_key_stops_beside_a_q_that_is_shorter_than_its_plan(rows):
    case = Scenario([(9, 40)], key_stops=[40] * 9)
    with watched():
        assert case.server()(case.q[:rows], case.cache).isfinite().all()


@pytest.mark.skipif(HAS_GPU, reason="it tests the interpreter's check")
def test_a_read_past_a_tensor_is_noticed(monkeypatch):
    case = Scenario([(1, 40)])
    monkeypatch.setattr(worklist_backend, "block_table_of", lambda *given: (*block_table_of(*given)[:4], 2**20))
    case.batch.seq_lens.fill_(100)
    with pytest.raises(Exception, match="out of bounds"), watched():
        case.server()(case.q, case.cache)


def test_sampling(block, seeds):
    vocab, dtype = cases.sampling_kind(block)
    for seed in seeds:
        with cases.seeded(seed) as dice:
            rows, backend = 1 + cases.spread(dice, 20 if HAS_GPU else 1), dice.choice(["triton"] * 4 + ["torch"])
            logits = spoilt(dice, make_row(dice.choice(KINDS), vocab).to(dtype).repeat(rows, 2, 1))
            probs = spoilt(dice, torch.rand(rows, 1, vocab, device=DEVICE))
            tokens = spoilt(dice, ints([[0]] * rows, torch.int64), vocab, 2**32, -(2**63), 2**63 - 1)
            filters = {name: spoilt(dice, floats([0.3] * rows)) for name in ("temperature", "top_p", "min_p")}
            filters |= {"top_k": spoilt(dice, ints([0] * rows), vocab - 1, vocab), "backend": backend}
            with watched():
                drawn = sf.sample(logits[:, 1], seeds=tokens[:, 0], positions=tokens[:, 0], **filters)
                sf.filter_logits(logits[:, 1], **filters)
                report = sf.logprobs(logits[:, 1], tokens[:, 0], top=min(vocab, 20), backend=backend)
                chains, _ = sf.verify_draft(logits, tokens, dice.choice([probs, None]), **filters)
            for ids in (drawn, chains, report.top_ids):
                assert ((ids >= -1) & (ids < vocab)).all()


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_linear(block, seeds):
    """Every tensor ends where its last element does, and the workspace is no larger than these tokens need."""
    for seed in seeds:
        with cases.seeded(seed) as dice:
            tokens, n = (1 + cases.spread(dice, most) for most in ((600, 3000) if HAS_GPU else (8, 140)))
            n, k = dice.choice([n, n + -n % 8]), 16 + 16 * cases.spread(dice, 300 if HAS_GPU else 70)
            case = Case(FORMATS[seed * 7 % len(FORMATS)], n, k)
            x, backend = case.inputs(tokens), dice.choice(["auto", "auto", "triton"]) if HAS_GPU else "triton"
            case.values = spoilt(dice, case.values.float()).to(case.values.dtype)
            for tensor in (x, case.scales, case.input_scale, case.bias):
                if tensor is not None and tensor.itemsize == 1:  # fp4's scales
                    tensor.view(torch.uint8).random_(256)
                elif tensor is not None:
                    spoilt(dice, tensor)
            with watched():
                case.layer(backend, max_tokens=tokens, batch_invariant=dice.random() < 0.3)(x)
            getattr(torch, DEVICE).synchronize()  # where a fault would be raised


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts(block, seeds):
    for seed in seeds:
        with cases.seeded(seed) as dice:
            tokens, count = (1 + cases.spread(dice, most) for most in ((900, 24) if HAS_GPU else (6, 4)))
            sizes = (16 + 16 * cases.spread(dice, 40 if HAS_GPU else 9) for _ in range(2))
            activation, top_k = dice.choice(["silu", "relu2"]), dice.randint(1, min(count, 9))
            case = ExpertsCase(FORMATS[seed * 7 % len(FORMATS)], count, top_k, *sizes, activation=activation)
            x, ids, weights = (spoilt(dice, each, count, count + 1) for each in case.inputs(tokens))
            places = dice.choice([None, spoilt(dice, ints(range(count)), count)])
            logits, bias = (spoilt(dice, randn(*shape).float()) for shape in ((tokens, count), (count,)))
            backend = dice.choice(["auto", "auto", "triton"]) if HAS_GPU else "triton"
            groups = dice.choice([each for each in range(1, count + 1) if not count % each])
            rule = {"bias": dice.choice([None, bias]), "groups": groups, "top_groups": -(-top_k * groups // count)}
            with watched():
                experts = case.layer(backend, max_tokens=tokens, expert_map=places)
                experts(x, ids, weights)
                experts.from_logits(x, logits, **rule)
            getattr(torch, DEVICE).synchronize()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_elementwise_rows(block, seeds):
    for seed in seeds:
        with cases.seeded(seed) as dice:
            tokens, width = (
                1 + cases.spread(dice, 600 if HAS_GPU else 4),
                16 + 16 * cases.spread(dice, 1000 if HAS_GPU else 140),
            )
            x, other, weight = (spoilt(dice, randn(*shape)) for shape in ((tokens, width), (tokens, width), (width,)))
            name, case = dice.choice(["silu", "gelu", "gelu_tanh"]), Case(dice.choice(FORMATS[4:10]), 8, width)
            with watched():
                norm, layer = sf.RMSNorm(weight, backend="triton"), case.layer("triton", max_tokens=tokens)
                activation = sf.GatedActivation(name, dtype=HALF, device=DEVICE, backend="triton")
                for to in (None, layer):
                    norm.with_residual(x, other, round_for=to)
                    activation(x, other, round_for=to)
                assert norm(x).shape == x.shape
            getattr(torch, DEVICE).synchronize()  # where a fault would be raised


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_elementwise_rope(block, seeds):
    """Every tensor is an allocation of its own. Slots may repeat."""
    for seed in seeds:
        with cases.seeded(seed) as dice:
            dim, tokens = 8 * dice.randint(2, 64), 1 + cases.spread(dice, 600 if HAS_GPU else 5)
            heads = dice.randint(1, 20), dice.randint(1, 9)
            options = {"interleaved": dice.random() < 0.5, "kv_dtype": dice.choice([None, E4M3]), "norms": "qk"}
            case = RopeCase(dim, 8 * dice.randint(1, dim // 16), tokens=tokens, heads=heads, **options)
            positions = spoilt(dice, case.positions, len(case.cos), 2**32, -(2**63), 2**63 - 1)
            slots = spoilt(dice, case.slots[: dice.randint(1, tokens)].to(dice.choice([torch.int32, torch.int64])), 14)
            with watched():
                tensors = *case.split(), case.cos, case.sin
                q, k, v, cos, sin = (spoilt(dice, each.new_empty(each.shape).copy_(each)) for each in tensors)
                pools = (k.new_empty((5, 3, heads[1], dim), dtype=case.kv_dtype) for _ in range(2))
                cache = sf.KVCache(*pools, k_scale=spoilt(dice, floats([1])), v_scale=spoilt(dice, floats([1])))
                case.rope("triton")(q, k, cos, sin, positions, v=v, cache=cache, slots=slots)
            getattr(torch, DEVICE).synchronize()  # where a fault would be raised
