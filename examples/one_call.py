"""Attention for a mixed batch in one call: a new prompt, the next chunk of a long one, and a decode.

Run it with `python examples/one_call.py`.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

import surefoot as sf

PAGES, PAGE_SIZE, Q_HEADS, KV_HEADS, HEAD_DIM = 12, 16, 8, 2, 64

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# A request's queries are its last tokens, and its pages may lie anywhere in the cache.
query_lens = [20, 8, 1]
seq_lens = [20, 40, 33]
block_table = [[3, 7, -1], [0, 9, 4], [11, 5, 2]]

k, v = torch.randn(2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device)
q = torch.randn(sum(query_lens), Q_HEADS, HEAD_DIM, dtype=torch.float16, device=device)
batch = sf.Batch(
    cu_seqlens_q=torch.tensor([0, *query_lens], device=device).cumsum(0),
    seq_lens=torch.tensor(seq_lens, device=device),
    block_table=torch.tensor(block_table, device=device),
)
out = sf.paged_attention(q, sf.KVCache(k, v), batch)

# The check: plain PyTorch, one request at a time, on copies of its pages.
for queries, found, pages, length in zip(
    q.split(query_lens), out.split(query_lens), block_table, seq_lens, strict=True
):
    keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (k, v))
    by_head = (rows.transpose(0, 1).float() for rows in (queries, keys, values))
    visible = torch.ones(len(queries), length, dtype=torch.bool, device=device).tril(length - len(queries))
    expected = scaled_dot_product_attention(*by_head, attn_mask=visible, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(found.float(), expected, atol=2e-3, rtol=2e-3)
    print(f"{len(queries):2} of {length} tokens, in pages {pages}: matches PyTorch")
