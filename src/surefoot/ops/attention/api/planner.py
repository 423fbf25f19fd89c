"""For an engine that calls layer by layer: one plan a step, and one workspace, for all the layers of a spec."""

from dataclasses import dataclass

import torch

from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.ops.limits import Limits


@dataclass(eq=False)
class Step:
    """A step of one group of layers. Groups have their own block tables, and mostly the same lengths."""

    batch: Batch
    revision: int = 0  # counts the times that a drafter has changed the lengths in place
    mask: object = None  # steps with the same lengths and equal masks have equal key stops


class StepPlanner:
    """Plans at the first layer of each forward pass, and again only for a layer with other lengths.

    That puts the plan inside the engine's CUDA graph, so a graph captured for one batch is right for any other.
    """

    def __init__(self, spec: AttentionSpec, limits: Limits, device: torch.device) -> None:
        self.attention = PagedAttention(spec, limits, device=device)
        self._pass: object = None
        self._step: Step | None = None
        self._lengths: tuple[object, ...] = ()
        self._sinks: list[torch.Tensor] = []
        self._float_sinks: list[torch.Tensor] = []

    def as_float32(self, sinks: torch.Tensor) -> torch.Tensor:
        """A copy that each plan refreshes, since weights are loaded later and can be replaced while serving."""
        self._sinks.append(sinks)
        self._float_sinks.append(torch.zeros(sinks.shape, dtype=torch.float32, device=self.attention.device))
        return self._float_sinks[-1]

    def ready_for(self, step: Step, forward_pass: object) -> PagedAttention:
        """``forward_pass`` is any object that is new for each pass."""
        batch = step.batch
        lengths = (
            batch.cu_seqlens_q.data_ptr(),
            batch.seq_lens.data_ptr(),
            len(batch.seq_lens),
            step.revision,
            step.mask,
        )
        if forward_pass is not self._pass or lengths != self._lengths:
            if self._sinks:
                torch._foreach_copy_(self._float_sinks, [sinks.detach() for sinks in self._sinks])
            self.attention.plan(batch)
        elif step is not self._step:
            self.attention._use_pages_of(batch)
        self._pass, self._step, self._lengths = forward_pass, step, lengths
        return self.attention
