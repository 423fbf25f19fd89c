"""The work list that the plan kernel writes, for more workers than the interpreter could attend with."""

from collections import Counter, namedtuple
from dataclasses import replace
from heapq import heappop, heappush
from itertools import accumulate, islice, pairwise
from math import inf

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.devices import GPUS, resolve
from surefoot.ops.attention.backends.triton_backend import TritonBackend
from surefoot.ops.attention.backends.workspace import lay_out
from surefoot.ops.attention.kernels.arguments import COUNTS_FIELDS
from tests.support import DEVICE, HALF, Guarded, ints

SPEC = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128, dtype=HALF)
Tile = namedtuple("Tile", "request token position kv_start row_start row_stop start stop splits keys vector item")
Queue = namedtuple("Queue", "items split_tiles params split_ends section")  # items are (tile, split) in order


def plan(requests, sms=132, vectors=None, spec=SPEC):
    """The decode queue and the prefill queue, for (queries, keys) pairs."""
    queries, keys = zip(*requests, strict=True)
    tokens = 8192 if spec.batch_invariant else max(1, sum(queries))  # its queues lend each other their room
    limits, device = sf.Limits(max_requests=len(requests), max_tokens=tokens), resolve(DEVICE)
    layout = lay_out(spec, limits, replace(GPUS["h100"], sms=sms))
    if vectors is not None:
        layout = replace(layout, decode=layout.decode._replace(vectors=vectors))
    workspace, backend = Guarded([layout.size], torch.uint8), TritonBackend(layout, device)
    backend.plan(workspace.tensor, sf.Batch(ints([0, *accumulate(queries)]), ints(keys), ints([[0]] * len(keys))))
    assert workspace.intact()

    work, *both = layout.place(0, False, backend._tilings)
    words = workspace.tensor.cpu().view(torch.int32)

    def entries(region, queue, count):
        records = words[region // 4 + queue :][: 2 * count : 2].tolist()
        return [Tile(*words[work.tiles // 4 + 12 * record :][:12].tolist()) for record in records]

    for queue, params in enumerate(both):
        items, split_tiles, vectors, section = words[work.counts // 4 + COUNTS_FIELDS * queue :][:4].tolist()
        listed = [(tile, index - tile.item) for index, tile in enumerate(entries(work.items, queue, items))]
        ends = words[work.items // 4 + 2 * items + queue :][: 2 * split_tiles : 2].tolist()
        assert vectors == max(ends, default=0)
        yield Queue(listed, entries(work.split_tiles, queue, split_tiles), params, ends, section)


def rooms_of(decode, prefill):
    """Where each queue's vectors begin and end, without batch invariance."""
    total = decode.params.vectors + prefill.params.vectors
    if not (decode.items and prefill.items):
        return (0, total), (0, total)
    rows = sum(tile.row_stop - tile.row_start for tile, split in decode.items if split == 0)
    border = max(decode.params.vectors, min(4 * SPEC.kv_heads * rows, total // 3))
    return (0, border), (border, total)


def length(tile, split):
    return min(tile.keys, tile.stop - tile.start - split * tile.keys)


@settings(max_examples=60)
@given(
    requests=st.lists(
        st.tuples(st.just(1) | st.integers(0, 200), st.integers(0, 500) | st.integers(0, 200_000)),
        min_size=1,
        max_size=8,
    ),
    repeat=st.sampled_from([1, 1, 50]),
    sms=st.integers(1, 300),
    vectors=st.none() | st.integers(0, 2000),
)
def test_the_items_hold_every_row_and_key_once_and_their_results_fit(requests, repeat, sms, vectors):
    requests, rows = requests * repeat, Counter()
    queues = list(plan(requests, sms, vectors))
    for queue, (first, end_of_room) in zip(queues, rooms_of(*queues), strict=True):
        tiles = {tile for tile, _ in queue.items}
        assert sorted(queue.items) == sorted((tile, split) for tile in tiles for split in range(tile.splits))
        for tile in tiles:
            rows[tile.request] += tile.row_stop - tile.row_start
            assert sum(length(tile, split) for split in range(tile.splits)) == tile.stop - tile.start
            assert tile.splits == 1 or length(tile, tile.splits - 1) > 0
        assert sorted(queue.split_tiles) == sorted(tile for tile in tiles if tile.splits > 1)

        free = first
        for tile, end in zip(queue.split_tiles, queue.split_ends, strict=True):
            assert tile.vector == free
            free = tile.vector + tile.splits * SPEC.kv_heads * (tile.row_stop - tile.row_start)
            assert free == first + end
        assert free <= end_of_room

        lengths = [tile.keys for tile, _ in queue.items]
        assert all(later <= earlier + lengths[0] / 100 for earlier, later in pairwise(lengths))
    assert rows == Counter({request: queries * SPEC.group for request, (queries, _) in enumerate(requests)})


@pytest.mark.parametrize(
    "requests",
    [[(1, 300)] * 30 + [(1, 60_000)] + [(1, 1100)] * 25, [(1, 131_072)], [(64, 20_000), (300, 300)], [(2048, 2048)]],
    ids=["a long decode among short ones", "one long decode", "a short query over a long context", "a prompt"],
)
def test_no_worker_is_left_as_the_tail(requests):
    (queue,) = (queue for queue in plan(requests) if queue.items)
    loads = [0] * queue.params.workers
    for item in queue.items:
        for _ in range(SPEC.kv_heads):
            heappush(loads, heappop(loads) + length(*item))
    assert max(loads) < 1.2 * sum(loads) / len(loads)


def test_beside_a_prefill_decodes_borrow_the_room_to_be_split():
    decode, prefill = plan([(4, 24_576)] * 5 + [(1024, 4096)], vectors=1000)  # two splits each would take 1,280
    assert prefill.items
    assert len(decode.split_tiles) == 5


@pytest.mark.parametrize(
    ("heads", "requests", "section"),
    [(128, [(4096, 4096)], 16), (24, [(16_384, 16_384)], 6), (128, [(256, 256)], 128), (128, [(1, 900)] * 200, 128)],
)
def test_many_kv_heads_go_through_a_long_prefill_in_sections(heads, requests, section):
    (queue,) = (queue for queue in plan(requests, spec=replace(SPEC, q_heads=heads, kv_heads=heads)) if queue.items)
    assert queue.section == section


def segment_starts(stop, window):
    """Straight from the table in `kernels/segments.py`."""
    key, length = 0, 512
    while key < stop:
        yield key
        key += length
        if key == length * length // 32 < window:
            length *= 2


@settings(max_examples=30)
@given(
    requests=st.lists(st.tuples(st.just(1) | st.integers(1, 40), st.integers(40, 600_000)), min_size=1, max_size=3),
    window=st.just(1 << 30) | st.integers(1, 50_000),
    vectors=st.none() | st.integers(0, 8000),
)
def test_with_batch_invariance_splits_hold_whole_segments_and_each_has_room(requests, window, vectors):
    free, queues = 0, list(plan(requests, vectors=vectors, spec=replace(SPEC, batch_invariant=True, window=window)))
    for queue in queues:
        for tile in sorted(queue.split_tiles, key=lambda tile: tile.vector):
            *starts, end = islice(segment_starts(inf, window), len(list(segment_starts(tile.stop, window))) + 1)
            origin = tile.start - tile.start % (end - starts[-1])
            cuts = range(origin, tile.stop, tile.keys)
            assert [split for each, split in queue.items if each == tile] == list(range(len(cuts)))
            assert set(cuts[1:]) <= {start for start in starts if start > tile.start}
            assert tile.splits == 1 + sum(start > tile.start for start in starts)
            assert tile.vector >= free
            free = tile.vector + tile.splits * SPEC.kv_heads * (tile.row_stop - tile.row_start)
    assert free <= sum(queue.params.vectors for queue in queues)


@pytest.mark.parametrize(
    "requests",
    [[(1, 16_000)], [(1, 131_072)] * 4, [(1, 1 << 20)], [(4, 100_000)] * 8, [(32, 131_072)], [(1, 900), (80, 32_768)]],
    ids=str,
)
def test_with_batch_invariance_a_few_long_contexts_still_have_work_for_every_sm(requests):
    queues = plan(requests, spec=replace(SPEC, batch_invariant=True))
    assert max(len(queue.items) for queue in queues) * SPEC.kv_heads > 0.9 * 132


@pytest.mark.parametrize("requests", [[(1, 4096)] * 64, [(512, 512)]], ids=["decode", "prefill"])
def test_a_batch_that_fills_the_gpu_is_not_split(requests):
    assert not any(queue.split_tiles for queue in plan(requests))
