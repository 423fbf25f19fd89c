"""`@sf.autotune` on a Triton kernel of one's own, a fused SwiGLU. Without a GPU it runs under Triton's interpreter.

python examples/autotune.py                        # times nothing, and launches the default
SUREFOOT_AUTOTUNE=on python examples/autotune.py   # times each config, and stores the winner
python examples/autotune.py                        # times nothing, and launches the winner
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import triton
import triton.language as tl

import surefoot as sf


@sf.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((512, 2), (2048, 8))],
    key=["width"],  # not the number of rows, which changes at every step of a server
    default=triton.Config({"BLOCK": 1024}, num_warps=4),
)
@triton.jit
def swiglu_kernel(gate: tl.tensor, up: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """out = silu(gate) * up. The grid is (rows, blocks of columns)."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(gate + offsets, mask=inside)
    tl.store(out + offsets, x * tl.sigmoid(x) * tl.load(up + offsets, mask=inside), mask=inside)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Both are contiguous float32 ``[rows, width]``."""
    rows, width = gate.shape
    out = torch.empty_like(gate)
    swiglu_kernel[lambda config: (rows, triton.cdiv(width, config["BLOCK"]))](gate, up, out, width)
    return out


torch.manual_seed(0)
device, rows = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 2)  # the interpreter is slow
gate, up = torch.randn(2, rows, 3000, device=device)
torch.testing.assert_close(swiglu(gate, up), torch.nn.functional.silu(gate) * up, atol=1e-5, rtol=1e-5)
print(swiglu_kernel.explain())
print(f"SwiGLU of {rows} rows: matches PyTorch")
