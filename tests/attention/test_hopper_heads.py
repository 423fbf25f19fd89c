"""Every way in which the Hopper kernel holds a head, and both ways in which it loads one."""

from dataclasses import replace

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.spec import head_sizes
from tests.attention.scenario import Scenario
from tests.support import HAS_HOPPER, floats

E4M3 = torch.float8_e4m3fn
#: K's head size, V's, and whether V is a view of K.
HEADS = [
    *((dim, dim, False) for dim in (64, 72, 80, 96, 112, 128, 136, 160, 192, 240, 256, 464, 512)),
    *((dim, v_dim, False) for dim, v_dim in ((128, 96), (192, 128), (576, 512))),
    *((dim, v_dim, True) for dim, v_dim in ((128, 96), (512, 512), (528, 480), (576, 512))),
]
#: More items than workers, so that each worker's pipelines wrap round, with splits and with empty requests.
DECODES = [(1, 5000), (2, 65), (1, 0), *((1, 1 + 37 * index % 300) for index in range(150))]
MIXED = [(300, 700), (1, 3000), (3, 0), (70, 70), *((1 + index % 5, 9 + 53 * index % 200) for index in range(70))]


def why_not(dim, v_dim, **options):
    spec = sf.AttentionSpec(q_heads=8, kv_heads=8, **head_sizes(dim, v_dim), **options)
    return BACKENDS["hopper"].fit(spec, GPUS["h100"]).unsupported_reason


@pytest.mark.parametrize(("dim", "v_dim"), [head[:2] for head in HEADS])
def test_it_takes_these_heads_in_pages_of_any_size(dim, v_dim):
    assert [why_not(dim, v_dim, page_size=size) for size in (1, 24, 16, None)] == [None] * 4


@pytest.mark.parametrize(
    ("dim", "v_dim", "options", "reason"),
    [
        (32, 32, {}, "no tiles for 8/8 heads of 32"),
        (320, 256, {}, "no tiles for 8/8 heads of 320 (256 in V)"),
        (96, 128, {}, "no tiles"),
        (576, 512, {"batch_invariant": True}, "with batch invariance"),
        (72, 72, {"kv_dtype": E4M3}, "multiple of 16"),
    ],
)
def test_it_says_why_it_leaves_others_to_the_portable_kernels(dim, v_dim, options, reason):
    assert reason in why_not(dim, v_dim, **options)


@pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")
@pytest.mark.parametrize("page_size", [16, 1, 64])
@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=["16 bits", "fp8"])
@pytest.mark.parametrize(("dim", "v_dim", "latent"), HEADS)
def test_results(dim, v_dim, latent, kv_dtype, page_size):
    kind = {"dim": dim, "v_dim": v_dim, "latent": latent, "kv_dtype": kv_dtype, "page_size": page_size}
    for requests, options in ((DECODES, {}), (MIXED, {"window": 500, "sinks": floats([0, 1, 2, 3, -1, 0])})):
        starts = [index % 23 for index in range(len(requests))]
        case = Scenario(requests, heads=(6, 2), scales=(0.5, 0.5), kv_starts=starts, **kind, **options)
        case.batch = replace(case.batch, max_query_len=max(queries for queries, _ in requests))
        case.check("hopper")


@pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")
@pytest.mark.parametrize("page_size", [None, 128, 192])
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e5m2], ids=["16 bits", "e5m2"])
@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (128, 128), (192, 128), (512, 512)])
def test_tall_boxes_stay_inside_their_pages_and_requests(dim, v_dim, kv_dtype, page_size):
    """A window, and a start inside a page, put the blocks' edges anywhere."""
    starts = [21 * index % 80 for index in range(len(MIXED))]
    kind = {"dim": dim, "v_dim": v_dim, "kv_dtype": kv_dtype, "page_size": page_size, "kv_starts": starts}
    for window in (None, 333):
        Scenario(MIXED, heads=(6, 2), scales=(0.5, 0.5), window=window, **kind).check("hopper")
