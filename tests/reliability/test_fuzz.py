"""Random specs, batches, layouts, backends and filters, against float64. Guard bytes surround all that is written."""

import torch

import surefoot as sf
from tests.reliability import cases
from tests.sampling.rows import KINDS, make_row
from tests.sampling.test_logprobs import check as check_logprobs
from tests.sampling.test_results import check_kept
from tests.support import DEVICE, HAS_GPU, GuardedAllocations, floats, ints

BLOCK = 125 if HAS_GPU else 4
#: The order in memory of K-or-V, pages, slots and heads.
LAYOUTS = [(0, 1, 2, 3), (0, 1, 3, 2), (1, 0, 2, 3), (1, 0, 3, 2), (1, 3, 2, 0), (3, 0, 1, 2)]
FILTERS = {
    "temperature": [1.0, 1.0, 0.0, 0.25, 0.7, 2.0, 50.0],
    "top_k": [0, 0, 0, -1, 1, 2, 20, 128, 129, 700, 4000],
    "top_p": [1.0, 1.0, 1.0, 0.0, 0.001, 0.5, 0.9, 0.999],
    "min_p": [0.0] * 5 + [1e-4, 0.05, 0.5, 1.0],
}


def appended_anew(case, layout):
    """The case's cache in another layout, with NaN wherever `append` has not written."""
    old, slots = case.cache, torch.cat([ints([], torch.int64), *case.slots])
    shape = (2, *old.k.shape)
    dim, v_dim = old.k.shape[3], old.v.shape[3]
    pools = torch.empty([*(shape[axis] for axis in layout), max(dim, v_dim)], dtype=old.k.dtype, device=DEVICE)
    k, v = pools.movedim((0, 1, 2, 3), layout)
    cache = sf.KVCache(k[..., :dim], (k if case.latent else v)[..., :v_dim], k_scale=old.k_scale, v_scale=old.v_scale)
    values = (pool.flatten(0, 1)[slots].float() * scale for pool, scale in ((old.k, old.k_scale), (old.v, old.v_scale)))
    k_new, v_new = (each.to(case.q.dtype) for each in values)
    cache.append(k_new, None if case.latent else v_new, slots)
    return cache


def test_attention(block, seeds):
    kind = cases.attention_kind(block)
    for seed in seeds:
        with cases.seeded(seed) as dice:
            case = cases.attention_case(dice, **kind)
            backend, limits = cases.attention_backend(dice, case), cases.limits_for(dice, case)
            q = dice.choice([case.q, case.q.repeat(1, 2, 1)[:, case.q.shape[1] :]])
            with GuardedAllocations():
                cache = appended_anew(case, dice.choice(LAYOUTS))
                if dice.random() < 0.25:
                    offsets = torch.randint_like(case.batch.seq_lens, 9999)
                    out, lse = cases.in_one_call(case, q, cache, backend, case.batch.seq_lens + offsets, offsets)
                else:
                    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if dice.random() < 0.7 else None
                    out = case.server(backend, limits)(q, cache, lse=lse, **cases.layer_options(case))
            case.assert_matches(out, lse)


def random_filters(dice, rows):
    """As the calls take them, and as plain numbers for each row."""
    given, each = {}, [{} for _ in range(rows)]
    for name, choices in FILTERS.items():
        is_shared = dice.random() < 0.6
        values = [dice.choice(choices)] * rows if is_shared else dice.choices(choices, k=rows)
        given[name] = values[0] if is_shared else (ints if name == "top_k" else floats)(values)
        for row, value in zip(each, values, strict=True):
            row[name] = value
    return given, each


def test_sampling(block, seeds):
    vocab, dtype = cases.sampling_kind(block)
    for seed in seeds:
        with cases.seeded(seed) as dice:
            rows, backend = 1 + cases.spread(dice, 150 if HAS_GPU else 2), dice.choice(["triton"] * 4 + ["torch"])
            before, after = dice.choice([(0, 0), (0, 0), (1, 2), (0, 24)])
            logits = torch.full((rows, before + vocab + after), 6e4, dtype=dtype, device=DEVICE)[:, before:][:, :vocab]
            kinds = torch.stack([make_row(kind, vocab) for kind in dice.choices(KINDS, k=2)])
            logits[:] = kinds[torch.randint(2, (rows,))]
            (given, each), row = random_filters(dice, rows), dice.randrange(rows)
            stream = {"seeds": torch.randint(2**62, (rows,), device=DEVICE), "positions": seed}
            drafts = logits.nan_to_num(-1e4).argmax(-1, keepdim=True)

            with GuardedAllocations():
                tokens = sf.Sampler(vocab, rows, dtype=dtype, device=DEVICE, backend=backend)(logits, **given, **stream)
                alone = sf.sample(
                    logits[row, None], **each[row], seeds=stream["seeds"][row, None], positions=seed, backend=backend
                )
                filtered = sf.filter_logits(logits, **given, backend=backend)
                chains, accepted = sf.verify_draft(logits[:, None].expand(-1, 2, -1), drafts, **given, backend=backend)
                check_logprobs(
                    logits[row, None], ints([dice.randrange(vocab)]), cases.spread(dice, min(vocab, 200)), backend
                )

            drawn = [int(tokens[row]), *chains[row, : 1 + accepted[row]].tolist()]
            check_kept(logits[row], filtered[row], drawn, **each[row])
            assert tokens[row] == alone
            assert accepted[row] == (chains[row, 0] == drafts[row, 0])
