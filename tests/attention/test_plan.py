"""The work list that the plan kernel writes, for more workers than the interpreter could attend with."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.attention.triton_backend import TritonBackend
from surefoot.attention.workspace import lay_out
from surefoot.devices import gpu_of, resolve
from tests.support import DEVICE, HALF, ints

SPEC = sf.AttentionSpec(q_heads=4, kv_heads=2, head_dim=64, dtype=HALF)


def plan_decodes(lengths, workers, split_every=1):
    """Returns the decode lane's layout, cuts and splits."""
    limits, device = sf.Limits(max_requests=len(lengths)), resolve(DEVICE)
    layout = lay_out(SPEC, limits, gpu_of(device))
    layout = layout._replace(decode=replace(layout.decode, workers=workers, split_every=split_every))
    workspace = torch.full((layout.size,), 0xFF, dtype=torch.uint8, device=device)
    batch = sf.Batch(ints(range(len(lengths) + 1)), ints(lengths), ints([[0]] * len(lengths)))
    TritonBackend(SPEC, limits, layout, device).plan(workspace, batch)

    sizes = layout.decode.regions()
    regions = dict(
        zip(
            sizes,
            workspace.view(torch.int32).tensor_split([end // 4 for end in accumulate(sizes.values())]),
            strict=False,
        )
    )
    tiles, splits, _, _ = regions["counts"][:4].tolist()
    assert tiles == len(lengths)
    cuts = regions["cuts"][: 2 * (workers + 1)].view(-1, 2).tolist()
    return layout.decode, list(map(tuple, cuts)), regions["splits"][: 5 * splits].view(-1, 5).tolist()


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 500) | st.integers(0, 200_000), min_size=1, max_size=12),
    repeat=st.sampled_from([1, 1, 50]),
    workers=st.integers(1, 600),
    split_every=st.just(1) | st.integers(1, 40),
)
def test_the_cuts_share_out_every_key_once_and_the_splits_describe_them(lengths, repeat, workers, split_every):
    lengths = lengths * repeat
    lane, cuts, splits = plan_decodes(lengths, workers, split_every)
    assert cuts[0] == (0, 0)
    assert cuts[-1] == (len(lengths), 0)
    assert cuts == sorted(cuts)
    inside = sorted({cut for cut in cuts if cut[1]})
    assert all(offset < lengths[tile] for tile, offset in inside)

    assert {token: pieces - 1 for _, pieces, token, _, _ in splits} == Counter(tile for tile, _ in inside)
    assert len(splits) == len({tile for tile, _ in inside})
    slots = [first + max(2 * piece - 1, 0) for first, pieces, *_ in splits for piece in range(pieces)]
    assert len(set(slots)) == len(slots)
    assert all(0 <= slot < 2 * lane.splitting_cuts for slot in slots)


def test_a_long_request_among_short_ones_is_not_the_tail():
    lengths = [300] * 30 + [60_000] + [1100] * 25
    _, cuts, _ = plan_decodes(lengths, workers=49)
    starts = [0, *accumulate(lengths)]
    shares = [stop - start for start, stop in pairwise(starts[tile] + offset for tile, offset in cuts)]
    assert max(shares) < 1.2 * sum(lengths) / 49
