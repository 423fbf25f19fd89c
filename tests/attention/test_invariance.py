"""With ``batch_invariant=True``, a token's bits depend on its query and its keys alone."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import surefoot as sf
from tests.attention import reference
from tests.attention.scenario import Scenario, least_size
from tests.support import DEVICE, HALF, HAS_GPU, floats

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
#: Each compiles kernels of its own. Windows, sinks and scales do not, so they are drawn afresh for each scenario.
KINDS = {
    "usual": {"heads": (8, 2), "dim": 128},
    "float16, group of 7, softcap": {"heads": (7, 1), "dim": 128, "dtype": torch.float16, "softcap": 3.0},
    "narrow, ALiBi, long pages": {"heads": (2, 2), "dim": 64, "page_size": 48, "alibi": True},
    "wide": {"heads": (4, 2), "dim": 256},
    "fp8": {"heads": (8, 2), "dim": 128, "kv_dtype": E4M3},
    "narrow fp8, dense": {"heads": (8, 1), "dim": 64, "kv_dtype": E5M2, "page_size": None},
    "wide fp8": {"heads": (2, 1), "dim": 256, "kv_dtype": E4M3},
    "two pieces, pages of 1": {"heads": (4, 2), "dim": 96, "page_size": 1},
    "MLA's prefill": {"heads": (2, 2), "dim": 192, "v_dim": 128, "page_size": None},
    "two pieces in fp8": {"heads": (4, 1), "dim": 192, "kv_dtype": E4M3},
    "MLA": {"heads": (4, 1), "dim": 576, "v_dim": 512, "latent": True},
    "float32, odd sizes": {"heads": (3, 1), "dim": 72, "dtype": torch.float32, "page_size": 7},
}
SMALL = {"heads": (2, 1), "dim": 64}


class Request:
    """The last ``queries`` tokens of a request with ``keys`` keys, which a server may attend to in any steps."""

    def __init__(self, backend, queries, keys, *, batch_invariant=True, alibi=False, **kind):
        if alibi:
            kind["alibi_slopes"] = torch.rand(kind["heads"][0], device=DEVICE) / 64
        self.backend, self.kind = backend, kind | {"batch_invariant": batch_invariant}
        self.first, self.stop = keys - queries, keys
        self.whole = Scenario([(queries, keys)], **self.kind)
        self.whole.skip_unless_covered(backend)
        # Far apart in size, so that a key that a token does not see would show if it took part in any rounding.
        values = self.whole.cache.v.flatten(0, 1)
        values.copy_(values.float() * 4.0 ** torch.randint(-3, 3, (len(values), 1, 1), device=DEVICE))

    def step(self, start, stop, before=(), after=(), kv_start=0, hint=None, room=None, spare=0):
        """The bits of tokens ``start:stop``, among other requests and in new pages. ``room`` is for partial results."""
        requests, place = [*before, (stop - start, stop), *after], len(before)
        case = Scenario(requests, kv_starts=[kv_start] * len(requests), padding=spare % 3, **self.kind)
        rows, seen = slice(*case.edges[place : place + 2]), max(0, start + 1 - (self.kind.get("window") or stop))
        case.q[rows] = self.whole.q[start - self.first : stop - self.first]
        for own, source in ((case.cache.k, self.whole.cache.k), (case.cache.v, self.whole.cache.v)):
            stored = source.view(torch.uint8).flatten(0, 1)[self.whole.slots[0][seen:stop]]
            own.view(torch.uint8).flatten(0, 1)[case.slots[place][seen:]] = stored

        spec = case.spec()
        sizes = {"max_requests": len(requests) + spare, "max_tokens": len(case.q) + spare}
        ceiling = None if room is None else least_size(spec, DEVICE, **sizes) + room
        limits = sf.Limits(**sizes, max_workspace_bytes=ceiling)
        workspace = torch.full([sf.workspace_bytes(spec, limits, device=DEVICE)], 255, dtype=torch.uint8, device=DEVICE)
        attention = sf.PagedAttention(spec, limits, device=DEVICE, backend=self.backend, workspace=workspace)
        attention.plan(replace(case.batch, max_query_len=hint))
        lse = torch.full(case.q.shape[:2], math.nan, device=DEVICE)
        per_call = {name: self.kind.get(name) for name in ("scale", "sinks", "alibi_slopes")}
        return attention(case.q, case.cache, lse=lse, **per_call)[rows], lse[rows]

    def prefilled(self):
        """Checked against float64 on its last tokens: all of a long request's scores would take gigabytes."""
        (out, lse), case = self.step(self.first, self.stop), self.whole
        last = slice(None) if self.stop < 2000 else slice(-8, None)
        expected_out, expected_lse = reference.attention(case.q[last], *case.keys_and_values(0), **case.options)
        reference.assert_close(out[last], expected_out)
        reference.assert_lse_close(lse[last], expected_lse)
        return out, lse

    def agrees(self, whole, start, stop, **circumstances):
        parts = zip(self.step(start, stop, **circumstances), whole, strict=True)
        rows = slice(start - self.first, stop - self.first)
        return all(torch.equal(part.view(torch.uint8), full[rows].view(torch.uint8)) for part, full in parts)


def circumstances(dice, longest):
    def mates():
        sizes = [dice.choice([1, 1, 1, 4, dice.randint(0, longest // 20)]) for _ in range(dice.choice([0, 1, 3]))]
        crowd = dice.choice([0, 0, 0, 40]) if HAS_GPU else 0
        return [(size, size + dice.randint(0, longest)) for size in sizes] + [(1, dice.randint(1, longest))] * crowd

    return {
        "before": mates(),
        "after": mates(),
        "kv_start": dice.choice([0, 0, 16, 80, dice.randint(1, 200)]),
        "hint": dice.choice([None, 1, 1000]),
        "room": dice.choice([None, None, 0, 1 << dice.randint(12, 23)]),
        "spare": dice.choice([0, 1, 500]),
    }


def disagreements(backend, kind, seed, batch_invariant):
    """Serves a random request whole, in random chunks and by single tokens. Yields the steps that differ."""
    dice = random.Random(f"{kind} {seed}")
    if HAS_GPU and backend != "torch":
        keys, longest = int(2 ** dice.uniform(7, 15.5)), 4000
        queries = min(keys, dice.choice([70, 300, 1100]))
    else:
        keys, queries, longest = dice.randint(1025, 1060), 40, 150
    options = {
        "window": dice.choice([None, None, dice.randint(1, 200), dice.randint(keys // 2, keys)]),
        "scale": dice.choice([None, None, 0.2, -0.05]),
        "scales": dice.choice([(None, None), (0.7, 1.3)]) if "kv_dtype" in KINDS[kind] else (None, None),
    }
    if dice.random() < 0.4:
        options["sinks"] = 4 * torch.randn(KINDS[kind]["heads"][0], device=DEVICE)
    request = Request(backend, queries, keys, batch_invariant=batch_invariant, **KINDS[kind], **options)

    whole, tokens = request.prefilled(), range(request.first, keys)
    chunks = pairwise(sorted({request.first, keys, *dice.sample(tokens, 3 if HAS_GPU else 1)}))
    singles = [(token, token + 1) for token in dice.sample(tokens, 3 if HAS_GPU else 1)]
    steps = [(keys - 1, keys, {}), *((*step, circumstances(dice, longest)) for step in (*chunks, *singles))]
    if HAS_GPU:
        steps.append((request.first, keys, circumstances(dice, longest)))
    return (step for step in steps if not request.agrees(whole, *step[:2], **step[2]))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            kind, marks=() if kind in ("usual", "float16, group of 7, softcap") else pytest.mark.slow("triton")
        )
        for kind in KINDS
    ],
)
def test_random_scenarios_give_the_same_bits(backend, kind):
    for seed in range({"hopper": 75, "triton": 25, "torch": 1}[backend] if HAS_GPU else 1):
        assert not list(disagreements(backend, kind, seed, batch_invariant=True)), seed


def test_the_same_scenarios_differ_with_the_mode_off(kernel_backend):
    seeds = range(10 if HAS_GPU else 1)
    differing = [seed for seed in seeds if any(disagreements(kernel_backend, "usual", seed, batch_invariant=False))]
    assert len(differing) > len(seeds) / 2


def test_a_request_of_3000_keys_alone_and_among_63_others(backend):
    request = Request(backend, 1, 3000, **(KINDS["usual"] if HAS_GPU else SMALL))
    others = [(1, 1 + index * 211 % (4000 if HAS_GPU else 60)) for index in range(63)]
    assert request.agrees(request.prefilled(), 2999, 3000, before=others[:20], after=others[20:])


@pytest.mark.slow
def test_a_prompt_of_1500_tokens_whole_in_chunks_of_37_and_one_token_at_a_time(backend):
    request = Request(backend, 1500, 1500, **(KINDS["usual"] if HAS_GPU else SMALL))
    whole, sparsely = request.prefilled(), backend == "triton" and not HAS_GPU  # the interpreter is slow
    for start in range(0, 1500, 37 * (13 if sparsely else 1)):
        assert request.agrees(whole, start, min(start + 37, 1500))
    for token in (0, 511, 512, 1499) if sparsely else range(1500):
        assert request.agrees(whole, token, token + 1)


def test_without_a_causal_mask_any_of_the_queries_give_the_same_bits(backend):
    request = Request(backend, 40, 600, causal=False, **(KINDS["usual"] if HAS_GPU else SMALL))
    whole = request.prefilled()
    assert request.agrees(whole, 599, 600)
    assert request.agrees(whole, 570, 600, before=[(3, 50)], room=0)


@pytest.mark.parametrize("keys", [8193, 32769, 131073, 1 << 20])
@pytest.mark.parametrize("window", [None, 9000])
def test_long_contexts_split_and_whole(gpu_backend, keys, window):
    request = Request(gpu_backend, 3, keys, window=window, **SMALL)
    whole = request.prefilled()
    assert request.agrees(whole, keys - 3, keys, room=0)
    assert request.agrees(whole, keys - 2, keys - 1, before=[(1, 50_000), (200, 200)])


def test_a_window_over_the_first_change_in_the_segments_length(backend):
    request = Request(backend, 3, 8194, window=8193, **SMALL)
    assert request.agrees(request.prefilled(), 8192, 8193, room=0)


def test_a_length_past_the_table_brings_in_nothing_that_the_workspace_held(kernel_backend):
    case = Scenario([(1, 600)], junk=0.0, batch_invariant=True, **SMALL)
    case.batch.seq_lens.fill_(20_000)
    size = sf.workspace_bytes(case.spec(), case.limits(), device=DEVICE)
    workspaces = (torch.full([size], byte, dtype=torch.uint8, device=DEVICE) for byte in (0, 255))
    assert torch.equal(*(case.server(kernel_backend, workspace=each)(case.q, case.cache) for each in workspaces))


def test_a_request_with_nothing_to_see_gives_zeros_or_its_sink(backend):
    for options in ({}, {"sinks": floats([0.5, -math.inf])}):
        case = Scenario([(2, 0), (0, 9), (40, 5), (1, 600)], padding=2, batch_invariant=True, **SMALL, **options)
        lse = torch.empty(case.q.shape[:2], device=DEVICE)
        case.assert_matches(case.server(backend)(case.q, case.cache, lse=lse, **options), lse)


def test_the_workspace_of_a_usual_server_is_at_most_64_mib():
    spec = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128, dtype=HALF, batch_invariant=True)
    assert sf.workspace_bytes(spec, sf.Limits(), device="h100") <= 64 << 20
