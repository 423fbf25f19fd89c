"""With ``max_tokens=None`` a layer has no workspace, and each call allocates what it needs."""

import copy

import pytest
import torch

import surefoot as sf
from tests.linear.case import MAIN_FORMATS, Case, same_bits
from tests.support import DEVICE, HAS_GPU, GuardedAllocations, capture


@pytest.mark.parametrize("form", MAIN_FORMATS)
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_it_has_the_bits_of_a_layer_with_a_workspace(backend, form, start):
    case = Case(form, 16, 1040)  # k is long enough to be split
    limited, unlimited = case.layer(backend), case.layer(backend, max_tokens=None)
    for tokens in (0, 1, 70, 300) if HAS_GPU else (0, 2):
        x = torch.nn.functional.pad(case.inputs(tokens), (start, 0))[:, start:]
        assert torch.equal(unlimited(x), limited(x))
    with GuardedAllocations():
        case.assert_matches(x, unlimited(x))


def test_it_and_its_copy_hold_no_memory_and_take_more_than_the_default_limit():
    case = Case("block-dynamic", 8, 16, exact=True)
    layer, x = case.layer(max_tokens=None), case.inputs(8193)
    for each in (layer, copy.deepcopy(layer)):
        assert (each.max_tokens, each.workspace_bytes, "workspace: 0 bytes" in each.explain()) == (None, 0, True)
        case.assert_matches(x, each(x))


def test_a_workspace_needs_a_limit():
    with pytest.raises(sf.InputError, match="workspace is given, and max_tokens is None"):
        Case().layer(max_tokens=None, workspace=torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE))


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_a_graph_keeps_what_its_call_allocated(gpu_backend, form):
    case = Case(form, 136, 1040)
    layer, x = case.layer(gpu_backend, max_tokens=None), case.inputs(5)
    out = layer(x)
    graph = capture(lambda: layer(x, out))
    expected = layer(x.copy_(case.inputs(5)))
    graph.replay()
    assert same_bits(out, expected)
