"""A layer of experts in fp8, from the router's logits to the sum. Run it with `python examples/experts.py`."""

import torch
from torch.nn.functional import silu

import surefoot as sf

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 16, 4, 512, 256, 6

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


def random_fp8(n: int, k: int) -> sf.Weight:
    """A matrix for each expert, with a scale for each block of 128 by 128."""
    codes = torch.randn(EXPERTS, n, k, device=device).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(EXPERTS, n // 128, k // 128, device=device)) / k**0.5
    return sf.Weight.fp8(codes, scales, block=(128, 128))


w_in, w_out = random_fp8(2 * WIDTH, HIDDEN), random_fp8(HIDDEN, WIDTH)  # w_in has the gate's rows first
experts = sf.Experts(w_in, w_out, top_k=TOP_K, max_tokens=256)  # loads its kernels and takes its workspace

x = torch.randn(TOKENS, HIDDEN, device=device, dtype=torch.bfloat16)
logits = torch.randn(TOKENS, EXPERTS, device=device)
y = experts.from_logits(x, logits)

# The check: the same in plain PyTorch.
best, ids = logits.topk(TOP_K)
gate, up = torch.einsum("tenk,tk->ten", w_in.dequantize()[ids], x.float()).chunk(2, -1)
expected = torch.einsum("tenk,tek,te->tn", w_out.dequantize()[ids], silu(gate) * up, best.softmax(-1))
torch.testing.assert_close(y.float(), expected, atol=0.02, rtol=0)
print(f"{TOKENS} tokens through {TOP_K} of {EXPERTS} experts, on the {experts.backend} backend: matches PyTorch")
