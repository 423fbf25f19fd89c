"""A forward pass with gradients on is harmless, but a backward pass that skipped attention would be wrong."""

from typing import Any

import torch
from torch import Tensor

from surefoot.errors import InputError
from surefoot.integrations.transformers.masks import ADVICE


def refusing_backward(out: Tensor, *inputs: Tensor) -> Tensor:
    """``out``, tied to ``inputs`` so that a backward pass through it fails."""
    tied: Tensor = _NoBackward.apply(out, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return tied


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return out.clone()  # autograd would forbid the model to change a view in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refuse_gradient(gradient, source) for source in context.saved_tensors)


@torch.library.custom_op("surefoot::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, source: Tensor) -> Tensor:
    """An operator, so that torch.compile can trace the backward pass, and only running it fails."""
    raise InputError(f"Surefoot's attention has no backward pass. {ADVICE}")


_refuse_gradient.register_fake(lambda gradient, source: torch.empty_like(source))
