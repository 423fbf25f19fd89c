"""Speculative sampling. Every slot of every chain finds its token at once, as if the drafts before it had stood.

`summarise_slots` reads the logits, `judge` gives each slot a token, and `cut_chains` ends each row at the first that
is not its draft.
"""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel, is_given
from surefoot.sampling.kernels.arguments import (
    BySlot,
    ChainConstants,
    Chains,
    Constants,
    Logits,
    PerRow,
    Scratch,
    Verdicts,
)
from surefoot.sampling.kernels.blocks import Chunk, load_logits
from surefoot.sampling.kernels.dice import VERIFYING, Dice, pick, roll
from surefoot.sampling.kernels.draw import draw_token
from surefoot.sampling.kernels.filters import last_kept, masses_left
from surefoot.sampling.kernels.order import Mark
from surefoot.sampling.kernels.parameters import load_filters, load_parameter, load_seed, load_temperature
from surefoot.sampling.kernels.row import (
    Row,
    best_token,
    collect_totals,
    list_blocks,
    load_block,
    load_chunk,
    open_row,
    store_totals,
    weigh_within,
)
from surefoot.sampling.kernels.summarise import find_share, load_share, store_summaries
from surefoot.sampling.kernels.team import alone


@triton.jit
def summarise_slots(logits: Logits, chains: Chains, temperature: PerRow, scratch: Scratch, C: Constants) -> None:
    """`summarise`, with each slot as a row of the scratch. Grid: every CHUNK blocks of every slot of every row."""
    follow_previous_kernel(C.PDL)
    share = find_share(logits.vocab, C)
    index, slot = share.row // chains.slots, share.row % chains.slots
    chunk = load_share(_logits_of(logits, chains, index, slot), share, C)
    store_summaries(scratch, share, chunk, load_temperature(temperature, index).value, C)


@triton.jit
def judge(
    logits: Logits,
    chains: Chains,
    drafts: BySlot,
    draft_probs: BySlot,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    seeds: PerRow,
    positions: PerRow,
    scratch: Scratch,
    out: Verdicts,
    C: Constants,
) -> None:
    """tokens = the draft d with probability min(1, p[d] / q[d]), else a draw from max(p - q, 0); so tokens ~ p.

    p is the filtered target and q the drafter's distribution. With no q the draft counts as certain, and the rule comes
    down to a plain draw from p. Grid: one program per slot of every row.
    """
    follow_previous_kernel(C.PDL)
    flat = tl.program_id(0).to(tl.int64)
    index, slot = flat // chains.slots, flat % chains.slots
    heat, filters = load_temperature(temperature, index), load_filters(top_k, top_p, min_p, index, logits.vocab)
    dice = Dice(load_seed(seeds, index), load_parameter(positions, index) + slot, VERIFYING)
    draft = tl.load(_at(drafts, index, slot), mask=slot < chains.slots - 1, other=-1)
    row = open_row(_logits_of(logits, chains, index, slot), scratch, flat, heat.value, alone(), C)
    if row.top == -INF:
        token = -1
    elif heat.is_greedy:
        token = best_token(row, C)
    elif is_given(draft_probs.base) & (draft >= 0) & (draft < row.vocab):
        mark = last_kept(row, filters, C)  # p[d] needs the mass that the filters leave, so here the cut must be found
        token = _accept_or_replace(row, mark, draft.to(tl.int32), _at(draft_probs, index, slot), dice, C)
    else:
        token = draw_token(row, filters, dice, C)
    tl.store(out.tokens + flat, token)


@triton.jit
def cut_chains(chains: Chains, drafts: BySlot, out: Verdicts, C: ChainConstants) -> None:
    """accepted = how many leading tokens equal their drafts; the tokens after the next one become -1.

    Grid: every ROWS rows.
    """
    follow_previous_kernel(C.PDL)
    rows = tl.program_id(0).to(tl.int64) * C.ROWS + tl.arange(0, C.ROWS)
    live, accepted = rows < chains.rows, tl.zeros([C.ROWS], tl.int32)
    for slot in range(chains.slots - 1):
        tokens, unbroken = out.tokens + rows * chains.slots + slot, live & (accepted == slot)
        token = tl.load(tokens, mask=unbroken, other=-1)
        stands = (token >= 0) & (token == tl.load(_at(drafts, rows, slot), mask=unbroken))
        tl.store(tokens + 1, -1, mask=live & ~stands)
        accepted += stands.to(tl.int32)
    tl.store(out.accepted + rows, accepted, mask=live)


@triton.jit
def _at(array: BySlot, index: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return array.base + index * array.row_stride + slot * array.slot_stride


@triton.jit
def _logits_of(logits: Logits, chains: Chains, index: tl.tensor, slot: tl.tensor) -> Logits:
    """One slot's logits, whichever row is asked for."""
    return Logits(_at(BySlot(logits.base, logits.row_stride, chains.slot_stride), index, slot), 0, logits.vocab)


@triton.jit
def _accept_or_replace(row: Row, mark: Mark, draft: tl.tensor, q: tl.tensor, dice: Dice, C: Constants) -> tl.tensor:
    """Both distributions are scaled by ``total``, the mass within ``mark``."""
    kept = masses_left(row, mark, C)
    total, target = tl.sum(kept), weigh_within(row, mark, Chunk(draft, 0, load_logits(row.logits, draft, True)))
    token = draft
    if (target == 0) | (target < roll(dice, 0)[0] * total * _load_probabilities(q, draft, True)):
        masses = _surplus_by_block(row, mark, total, q, C)
        if tl.max(masses) == 0:  # p equals q but for rounding, or q is no distribution: draw from p
            total, masses = tl.zeros([], tl.float32), kept
        uniforms = roll(dice, 1)
        block = pick(masses, uniforms[0])
        token = block * C.BLOCK + pick(_surplus(row, mark, total, q, load_block(row, block, C)), uniforms[1])
    return token


@triton.jit
def _surplus_by_block(row: Row, mark: Mark, total: tl.tensor, q: tl.tensor, C: Constants) -> tl.tensor:
    listed = list_blocks(row, mark.logit, C)
    for first in range(0, listed, C.CHUNK):
        chunk = load_chunk(row, first, listed, C)
        store_totals(row, chunk, _surplus(row, mark, total, q, chunk), C)
    return collect_totals(row, mark.logit, C)


@triton.jit
def _surplus(row: Row, mark: Mark, total: tl.tensor, q: tl.tensor, chunk: Chunk) -> tl.tensor:
    """max(p - q, 0). The fma is spelt out, so that a token rounds alike in its block's sum and in the draw."""
    drafted = _load_probabilities(q + chunk.starts, chunk.offsets, chunk.offsets < row.vocab - chunk.starts)
    return tl.maximum(tl.fma(drafted, -total, weigh_within(row, mark, chunk)), 0.0)


@triton.jit
def _load_probabilities(q: tl.tensor, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Clamped, with NaN as 0."""
    values = tl.load(q + tokens, mask=live, other=0.0)
    return tl.where(values > 0, tl.minimum(values, 1.0), 0.0)
