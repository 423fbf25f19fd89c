"""The public sampling calls."""

import torch
from torch import Tensor

from surefoot import checks, settings
from surefoot.devices import DeviceLike, resolve
from surefoot.errors import InputError
from surefoot.sampling import operators
from surefoot.sampling.backends import backend_for, choose_backend
from surefoot.sampling.parameters import filters_for, stream_for


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seeds: int | Tensor | None = None,
    positions: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Tensor:
    """Draw a token from each row of ``logits``: ``[rows, vocab]`` -> int64 ``[rows]``, -1 where there is none to draw.

    Each parameter is a number or a tensor with one value per row. They apply in the order temperature, min-p, top-k,
    top-p, and a temperature below 1e-5 is greedy. With ``seeds``, a row's token depends only on its logits, parameters,
    seed and position; without, it follows ``generator`` or `torch.manual_seed`.
    """
    logits = _checked(logits)
    filters = filters_for(logits, temperature, top_k, top_p, min_p)
    return operators.sample(logits, filters, stream_for(logits, seeds, positions, generator), backend)


def filter_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    backend: str = "auto",
) -> Tensor:
    """The float32 logits that `sample` draws from: divided by the temperature, with dropped tokens at -inf.

    A greedy row keeps its best token, unscaled.
    """
    logits = _checked(logits)
    return operators.filter_logits(logits, filters_for(logits, temperature, top_k, top_p, min_p), backend)


class Sampler:
    """`sample` for servers: its kernels are loaded and its scratch is taken here. It serves one stream at a time."""

    def __init__(
        self,
        vocab: int,
        max_rows: int = 256,
        *,
        dtype: torch.dtype = torch.float32,
        device: DeviceLike = "cuda",
        backend: str = "auto",
    ) -> None:
        self.vocab = checks.integer("vocab", vocab, 1, 2**31 - 1)
        self.max_rows = checks.integer("max_rows", max_rows, 1, 2**24)
        checks.dtype("dtype", dtype, checks.FLOATS)
        settings.validate()
        self.dtype, self.device = dtype, resolve(device)
        self._choice = choose_backend(backend, self.vocab, self.device)
        self.backend = self._choice.name
        self._implementation = backend_for(self.backend, self.vocab, dtype, self.device)
        scratch_bytes = self._implementation.scratch_bytes(self.max_rows)
        with torch.inference_mode(False):  # or a call outside that mode could not write to them
            self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=self.device)
            self._fresh_seeds = torch.empty(self.max_rows, dtype=torch.int64, device=self.device)
        self.workspace_bytes = self._scratch.nbytes + self._fresh_seeds.nbytes

    def __call__(
        self,
        logits: Tensor,
        *,
        out: Tensor | None = None,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor = 0,
        top_p: float | Tensor = 1.0,
        min_p: float | Tensor = 0.0,
        seeds: int | Tensor | None = None,
        positions: int | Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """As `sample`. ``out`` is int64 ``[rows]``."""
        logits = _checked(logits, self.vocab, (self.dtype,), self.device)
        rows = logits.shape[0]
        if rows > self.max_rows:
            raise InputError(f"logits has {rows} rows, and max_rows is {self.max_rows}. Split the batch or raise it.")
        if out is None:
            out = torch.empty(rows, dtype=torch.int64, device=self.device)
        else:
            checks.tensor("out", out, (rows,), (torch.int64,), self.device)
        filters = filters_for(logits, temperature, top_k, top_p, min_p)
        stream = stream_for(logits, seeds, positions, generator, self._fresh_seeds)
        if torch.compiler.is_compiling():
            out.copy_(operators.sample(logits, filters, stream, self.backend))
        elif rows:
            self._implementation.sample(logits, filters, stream, self._scratch, out)
        return out

    def explain(self) -> str:
        """The backend that was chosen, and why the other was not."""
        return self._choice.explain([*self._implementation.describe(), f"workspace: {self.workspace_bytes:,} bytes"])


def _checked(
    logits: Tensor,
    vocab: int | str = "vocab",
    dtypes: tuple[torch.dtype, ...] = checks.FLOATS,
    device: torch.device | None = None,
) -> Tensor:
    checks.tensor("logits", logits, ("rows", vocab), dtypes, device)
    if not logits.shape[1]:
        raise InputError(f"logits has shape {list(logits.shape)}; the vocabulary must have at least one token.")
    logits = logits.detach() if logits.requires_grad else logits
    return logits if logits.stride(1) == 1 else logits.contiguous()
