"""With `batch_invariant`, a row has the same bits in any batch."""

import random

import pytest
import torch

from tests.linear.case import HALVES, MAIN_FORMATS, Case, same_bits, skip_unless_served
from tests.support import DEVICE, HALF, HAS_GPU

MOST_TOKENS = 5000 if HAS_GPU else 70
#: Each side of every height that a tile may have.
EDGES = [2**power + more for power in range(13) for more in (0, 1)]


def batch_sizes(backend, dice):
    if not HAS_GPU:
        return [2, 17, 70]
    if backend == "torch":  # which launches a product for each token
        return [round(300 ** dice.random()) for _ in range(20)]
    return EDGES + [round(MOST_TOKENS ** dice.random()) for _ in range(500 - len(EDGES))]


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(form, dtype) for form in MAIN_FORMATS for dtype in HALVES] + [("tensor-static", HALF)],
    ids=str,
)
def test_a_row_has_the_same_bits_in_random_batches(backend, form, dtype):
    """The default mode would split this k. Each batch is drawn from a few rows, and all of it is compared."""
    skip_unless_served(backend, dtype, form=form)
    case, dice = Case(form, *((776, 2064) if HAS_GPU else (16, 1024)), dtype=dtype), random.Random(0)
    linear, rows = case.layer(backend, batch_invariant=True, max_tokens=MOST_TOKENS), case.inputs(64 if HAS_GPU else 2)
    alone = torch.cat([linear(row) for row in rows.split(1)])
    case.assert_matches(rows, alone)
    differing = []
    for tokens in batch_sizes(backend, dice):
        chosen = torch.randint(len(rows), (tokens,), device=DEVICE)
        if not same_bits(linear(rows[chosen]), alone[chosen]):
            differing.append(tokens)
    assert not differing, f"at these numbers of tokens: {sorted(set(differing))}"


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_neither_a_far_larger_neighbour_nor_alignment_changes_a_row(backend, form):
    case = Case(form, *((520, 1040) if HAS_GPU else (16, 144)))
    linear, x = case.layer(backend, batch_invariant=True), case.inputs(300 if HAS_GPU else 3)
    alone = linear(x[-1:])
    x[:-1] *= 1000
    shifted_x, shifted_out = (x.new_empty(len(x), width + 1)[:, 1:] for width in (case.k, case.n))
    for y in (linear(x), linear(shifted_x.copy_(x)), linear(x, out=shifted_out)):
        assert same_bits(y[-1:], alone)
