"""The program that `cold_start` runs. It prints the seconds from ``import surefoot`` to checked results."""

import sys
import time


def main(device: str, q_heads: int, kv_heads: int, head_dim: int, vocab: int) -> None:
    sys.modules["triton"] = None  # type: ignore[assignment]  # importing it now fails
    import torch

    q = torch.randn(1, q_heads, head_dim, device=device, dtype=torch.bfloat16)
    k = torch.randn(8, 16, kv_heads, head_dim, device=device, dtype=torch.bfloat16)
    v, logits = torch.ones_like(k), torch.randn(1, vocab, device=device)
    tensors = [torch.tensor(values, dtype=torch.int32, device=device) for values in ([0, 1], [128], [[*range(8)]])]
    best = logits.topk(20).indices[0].tolist()  # which also waits for the GPU

    start = time.perf_counter()
    import surefoot as sf

    spec = sf.AttentionSpec(q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim)
    attention, sampler = sf.PagedAttention(spec, sf.Limits(), device=device), sf.Sampler(vocab, device=device)
    attention.plan(sf.Batch(*tensors))
    out, token = attention(q, sf.KVCache(k, v)), sampler(logits, temperature=0.6, top_k=20, top_p=0.95).item()
    seconds = time.perf_counter() - start

    if token not in best or not ((out - 1).abs() < 0.01).all():
        sys.exit("its results are wrong")
    print(seconds)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
