"""Quantise one matrix to fp8 and to int4, and multiply by each. Run it with `python examples/quantized_linear.py`."""

import torch

import surefoot as sf

N, K, GROUP = 1024, 2048, 128

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
matrix = torch.randn(N, K, device=device) / K**0.5
x = torch.randn(4, K, device=device, dtype=torch.bfloat16)

# fp8, with a scale for each row. A checkpoint would have these two tensors.
scales = matrix.abs().amax(1, keepdim=True) / 448
fp8 = sf.Weight.fp8((matrix / scales).to(torch.float8_e4m3fn), scales)

# int4, with a scale for each 128 columns. A code of 8 is zero, and a byte has the even column in its low bits.
groups = matrix.view(N, -1, GROUP)
scales = (groups.abs().amax(2) / 7).bfloat16()
codes = ((groups / scales[..., None]).round() + 8).to(torch.uint8).view(N, K)
int4 = sf.Weight.int4(codes[:, 0::2] | codes[:, 1::2] << 4, scales)

for name, weight in (("fp8", fp8), ("int4", int4)):
    linear = sf.Linear(weight)  # loads its kernels, for any number of tokens
    y = linear(x).float()

    torch.testing.assert_close(y, x.float() @ weight.dequantize().T, atol=1e-3, rtol=2**-8)
    loss = (y - x.float() @ matrix.T).norm() / y.norm()
    print(f"{name} on the {linear.backend} backend matches PyTorch. Quantising changed the result by {loss:.0%}.")
