"""The public sampling calls."""

import torch
from torch import Tensor

from surefoot import checks, settings
from surefoot.devices import DeviceLike, gpu_of, resolve
from surefoot.errors import InputError
from surefoot.runtime.finder import check_start_up
from surefoot.sampling import operators
from surefoot.sampling.backends import backend_for, choose_backend
from surefoot.sampling.parameters import drafts_for, logits_for, parameters_for
from surefoot.sampling.results import Logprobs, Verified
from surefoot.sampling.seeds import fresh_seeds
from surefoot.sampling.tuning import SamplerBackends
from surefoot.sampling.variants import scratch_bytes
from surefoot.tuning.search import is_tuning, tune_missing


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
    logits = logits_for("logits", logits)
    seeds = fresh_seeds(logits, generator) if seeds is None else seeds
    return operators.sample(logits, parameters_for(logits, temperature, top_k, top_p, min_p, seeds, positions), backend)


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
    logits = logits_for("logits", logits)
    return operators.filter_logits(logits, parameters_for(logits, temperature, top_k, top_p, min_p), backend)


def logprobs(logits: Tensor, tokens: Tensor, *, top: int = 0, backend: str = "auto") -> Logprobs:
    """Of ``log_softmax(logits)``: each row's ``chosen`` value and ``rank`` at ``tokens``, and its ``top`` best entries.

    logits: ``[rows, vocab]``
    tokens: integers ``[rows]``. An id outside the vocabulary, such as `sample`'s -1, gives -inf and rank 0.
    """
    logits = logits_for("logits", logits)
    checks.tensor("tokens", tokens, logits.shape[:1], checks.INTEGERS, logits.device)
    return operators.logprobs(logits, tokens.long(), checks.integer("top", top, 0, logits.shape[1]), backend)


def verify_draft(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_probs: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seeds: int | Tensor | None = None,
    positions: int | Tensor | None = None,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Verified:
    """Speculative sampling: ``(tokens, accepted)``, in which the tokens are distributed as `sample` would draw them.

    target_logits: ``[rows, n + 1, vocab]``
    draft_tokens:  integers ``[rows, n]``; -1 ends a shorter chain
    draft_probs:   ``[rows, n, vocab]``, the distributions that the drafts were drawn from, if they are known
    tokens:        int64 ``[rows, n + 1]``: the accepted drafts, one more token, then -1
    accepted:      int64 ``[rows]``

    The other parameters are `sample`'s, for all the slots of a row. ``positions`` are those of the first slot.
    """
    logits = logits_for("target_logits", target_logits, ("rows", "n + 1", "vocab"))
    drafts = drafts_for(logits, draft_tokens, draft_probs)
    seeds = fresh_seeds(logits, generator) if seeds is None else seeds
    parameters = parameters_for(logits, temperature, top_k, top_p, min_p, seeds, positions)
    return operators.verify(logits, drafts, parameters, backend)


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
        check_start_up()
        self.dtype, self.device = dtype, resolve(device)
        self._choice = choose_backend(backend, self.vocab, self.device)
        if is_tuning(self.device) and backend == settings.SAMPLER.get() == "auto" and self._choice.name == "triton":
            tune_missing([SamplerBackends(self.vocab, gpu_of(self.device))], self.device)
            self._choice = choose_backend(backend, self.vocab, self.device)
        self.backend = self._choice.name
        self._implementation = backend_for(self.backend, self.vocab, dtype, self.device)
        # What tuning found never changes a server's memory.
        size = (
            scratch_bytes(self.vocab, self.max_rows)
            if self._choice.is_measured
            else self._implementation.scratch_bytes(self.max_rows)
        )
        with torch.inference_mode(False):  # or a call outside that mode could not write to them
            self._scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._fresh_seeds = torch.empty(self.max_rows, dtype=torch.int64, device=self.device)
        self._wanted_logits, self._wanted_out = (self.vocab, 1, dtype, self.device, False), (torch.int64, self.device)
        self._shortcut = getattr(self._implementation, "sample_if_ready", None)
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
        # This runs at every step, so quick comparisons guard the checks that word the errors.
        shape = logits.shape if isinstance(logits, Tensor) else ()
        if (
            len(shape) != 2
            or (shape[1], logits.stride()[1], logits.dtype, logits.device, logits.requires_grad) != self._wanted_logits
        ):
            logits = logits_for("logits", logits, ("rows", self.vocab), (self.dtype,), self.device)
        rows = shape[0]
        if rows > self.max_rows:
            raise InputError(f"logits has {rows} rows, and max_rows is {self.max_rows}. Split the batch or raise it.")
        if out is None:
            out = torch.empty(rows, dtype=torch.int64, device=self.device)
        elif not isinstance(out, Tensor) or out.shape != (rows,) or (out.dtype, out.device) != self._wanted_out:
            checks.tensor("out", out, (rows,), (torch.int64,), self.device)
        seeds = fresh_seeds(logits, generator, self._fresh_seeds) if seeds is None else seeds
        given = temperature, top_k, top_p, min_p, seeds, 0 if positions is None else positions
        if torch.compiler.is_compiling():
            out.copy_(operators.sample(logits, parameters_for(logits, *given), self.backend))
        elif not (rows and self._shortcut and self._shortcut(logits, rows, given, self._scratch.data_ptr(), out)):
            parameters = parameters_for(logits, *given)
            if rows:
                self._implementation.sample(logits, parameters, self._scratch, out)
        return out

    def explain(self) -> str:
        """The backend that was chosen, and why the other was not."""
        return self._choice.explain([*self._implementation.describe(), f"workspace: {self.workspace_bytes:,} bytes"])
