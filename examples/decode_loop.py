"""A server's loop in miniature: prefill three prompts, then decode by replaying one CUDA graph.

Run it with `python examples/decode_loop.py`. Without a GPU, the same step runs eagerly.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import surefoot as sf

VOCAB, Q_HEADS, KV_HEADS, HEAD_DIM = 1024, 8, 2, 64
REQUESTS, PAGE_SIZE, MAX_CONTEXT = 3, 16, 64
NEW_TOKENS, TOP_K = 16, 20

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
prompts = [torch.randint(VOCAB, (length,), device=device) for length in (5, 12, 40)]

# The model is one random layer: a table of each token's q, k and v, and a projection to logits.
qkv_table = torch.randn(VOCAB, Q_HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device)
to_logits = torch.randn(Q_HEADS * HEAD_DIM, VOCAB, device=device) / (Q_HEADS * HEAD_DIM) ** 0.5

# Start-up loads the kernels and takes the memory. Each request gets its pages now, in no particular order.
spec = sf.AttentionSpec(q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE_SIZE, dtype=torch.float16)
limits = sf.Limits(max_requests=REQUESTS, max_tokens=REQUESTS * MAX_CONTEXT, max_context=MAX_CONTEXT)
attention = sf.PagedAttention(spec, limits, device=device)
sampler = sf.Sampler(VOCAB, REQUESTS, device=device)
pages = REQUESTS * MAX_CONTEXT // PAGE_SIZE
cache = sf.KVCache(*torch.empty(2, pages, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device))
block_table = torch.randperm(pages).view(REQUESTS, -1).to(device, torch.int32)
slot_table = (block_table[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten(1)

# A graph replays fixed addresses, so all that changes between steps is in these tensors, and is updated in place.
seq_lens = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32, device=device)
logits = torch.empty(REQUESTS, VOCAB, device=device)
tokens = torch.empty(REQUESTS, dtype=torch.int64, device=device)

seeds = torch.arange(REQUESTS, device=device)
one_each = torch.arange(REQUESTS + 1, dtype=torch.int32, device=device)


def qkv(token_ids: Tensor) -> tuple[Tensor, ...]:
    return qkv_table[token_ids].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)


def forward(token_ids: Tensor, slots: Tensor, batch: sf.Batch) -> None:
    """Fills `logits` and `tokens`. A deeper model would plan once, then append and attend in each layer."""
    attention.plan(batch)
    q, k, v = qkv(token_ids)
    cache.append(k, v, slots)
    last_rows = attention(q, cache)[batch.cu_seqlens_q[1:].long() - 1]
    torch.matmul(last_rows.flatten(1).float(), to_logits, out=logits)
    sampler(logits, out=tokens, temperature=0.8, top_k=TOP_K, seeds=seeds, positions=seq_lens.long())


def prefill() -> None:
    slots = torch.cat([row[: len(prompt)] for row, prompt in zip(slot_table, prompts, strict=True)])
    cu_seqlens_q = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0)).int()
    forward(torch.cat(prompts), slots, sf.Batch(cu_seqlens_q, seq_lens, block_table))


def decode() -> None:
    """Nothing here reads a tensor on the host, so it can be captured."""
    slots = slot_table.gather(1, seq_lens.long()[:, None]).flatten()
    seq_lens.add_(1)
    forward(tokens, slots, sf.Batch(one_each, seq_lens, block_table, max_query_len=1))


prefill()  # also the warm-up that PyTorch's matmul needs before a capture
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # records the step, and does not run it
        decode()
    step = graph.replay
    print(f"Decoding in a CUDA graph, on the {attention.backend} backend.")
else:
    step = decode
    print("There is no GPU, so the step runs eagerly and not in a CUDA graph.")

all_tokens, all_logits = [tokens.clone()], [logits.clone()]
for _ in range(NEW_TOKENS - 1):
    step()
    all_tokens.append(tokens.clone())
    all_logits.append(logits.clone())

# The check: plain PyTorch reads each finished text whole, with no cache. It must find the logits of every step.
for prompt, answer, found in zip(prompts, torch.stack(all_tokens, 1), torch.stack(all_logits, 1), strict=True):
    by_head = (rows.transpose(0, 1).float() for rows in qkv(torch.cat([prompt, answer[:-1]])))
    out = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(found, out[-NEW_TOKENS:].flatten(1) @ to_logits, atol=5e-3, rtol=0)
    assert (found.gather(1, answer[:, None]) >= found.topk(TOP_K).values[:, -1:]).all(), "a token is not in the top k"
    print(f"After {len(prompt):2} tokens, {answer.tolist()}: matches PyTorch")
