"""``Batch(key_stops=...)``: a query also sees its request's later keys, up to its stop."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HAS_GPU, capture, floats, ints


def stops_of(requests, *images):
    """For each request, the (start, stop) of its images. Text gets 0."""
    positions = [range(keys - queries, keys) for queries, keys in requests]
    return [
        next((stop for start, stop in spans if start <= position < stop), 0)
        for own, spans in zip(positions, images, strict=True)
        for position in own
    ]


#: Images that cross tiles and blocks; one that began in an earlier chunk and ends in a later one; a split decode.
REQUESTS = [(230, 230), (40, 100), (1, 900)]
STOPS = stops_of(REQUESTS, [(3, 20), (30, 200), (200, 229)], [(50, 70), (90, 300)], [(0, 10)])


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 24}, {"heads": (7, 1), "batch_invariant": True}, {"alibi_slopes": floats([0.1, 0.2, 0, 0.05])}],
    ids=["plain", "window", "invariant", "ALiBi"],
)
def test_the_tokens_of_an_image_see_each_other(backend, options):
    case = Scenario(REQUESTS, key_stops=STOPS, padding=3, **options)
    case.assert_matches(*case.run(backend, return_lse=True, batch_invariant=case.batch_invariant))
    case.batch = replace(case.batch, max_query_len=1)  # wrong, so the decode kernel takes the prefills in parts
    case.assert_matches(case.run(backend))


def test_an_image_is_what_it_would_be_without_a_mask(backend):
    """It checks the reference too."""
    case = Scenario([(50, 50)], key_stops=[50] * 50)
    unmasked = sf.paged_attention(
        case.q, case.cache, replace(case.batch, key_stops=None), causal=False, backend=backend
    )
    case.assert_matches(unmasked)
    assert torch.equal(case.run(backend), unmasked)


def test_stops_that_lie_behind_their_queries_change_no_bit(backend):
    case = Scenario([(70, 100), (1, 40)], key_stops=[*range(-39, 31), 40])
    plain = sf.paged_attention(case.q, case.cache, replace(case.batch, key_stops=None), backend=backend)
    assert torch.equal(case.run(backend), plain)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_furthest_stop_may_be_any_row_of_a_tile_that_is_split(backend, batch_invariant):
    stops = [0] * 1100
    stops[5], stops[140] = 1090, 700
    case = Scenario([(1100, 1100)], heads=(1, 1), key_stops=stops, batch_invariant=batch_invariant)
    case.assert_matches(case.server(backend)(case.q, case.cache))


def test_with_batch_invariance_the_stops_of_other_tokens_change_no_bit(backend):
    case = Scenario([(90, 560)], key_stops=[500] * 30 + [0] * 60, batch_invariant=True)
    first = case.run(backend, batch_invariant=True)
    case.batch.key_stops[30:] = 560
    second = case.run(backend, batch_invariant=True)
    assert torch.equal(first[:30], second[:30])
    assert not torch.equal(first[30], second[30])


@settings(max_examples=8)
@given(queries=st.integers(1, 40), keys=st.integers(0, 80), window=st.none() | st.integers(1, 50), data=st.data())
def test_any_stops(queries, keys, window, data):
    stops = data.draw(st.lists(st.integers(-2, 90) | st.just(2**31 - 1), min_size=queries, max_size=queries))
    case = Scenario([(queries, keys)], heads=(3, 1), key_stops=stops, window=window)
    for backend in ("triton", "torch"):
        case.check(backend)


def test_int64_stops_are_converted_for_one_call_and_refused_by_a_server(backend):
    case = Scenario([(9, 9)], key_stops=[9] * 9)
    case.batch = replace(case.batch, key_stops=torch.full([9], 2**32 + 1, device=DEVICE))
    case.check(backend)
    with pytest.raises(sf.InputError, match=r"key_stops is int64.*int32"):
        case.server(backend)


def test_too_few_stops_are_refused(backend):
    case = Scenario([(9, 9)], key_stops=[9] * 8)
    for call in (lambda: case.run(backend), lambda: case.server(backend)(case.q, case.cache)):
        with pytest.raises(sf.InputError, match="key_stops has 8 entries, and q has 9 rows"):
            call()


def test_compiled_code_passes_them_on(backend):
    case = Scenario([(9, 12)], key_stops=[0, 0, 9, 9, 9, 9, 0, 12, 12])
    attention = sf.PagedAttention(case.spec(), case.limits(), device=DEVICE, backend=backend)

    @torch.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    def step(q):
        attention.plan(case.batch)
        return attention(q, case.cache), sf.paged_attention(q, case.cache, case.batch, backend=backend)

    for out in step(case.q):
        case.assert_matches(out)


def test_a_graph_replays_with_new_stops(gpu_backend):
    case = Scenario(REQUESTS, key_stops=[0] * len(STOPS))
    attention, out = case.server(gpu_backend), torch.empty_like(case.q)
    graph = capture(lambda: (attention.plan(case.batch), attention(case.q, case.cache, out=out)))
    case.batch.key_stops.copy_(ints(STOPS))
    graph.replay()
    case.assert_matches(out)
