"""A workspace: memory that an operator is lent or takes for itself, and whose contents it never assumes."""

import torch

from surefoot import checks
from surefoot.errors import InputError, WorkspaceError

ALIGNMENT = 16
REGION_ALIGNMENT = 128  # a cache line


def take_workspace(given: torch.Tensor | None, size: int, device: torch.device, need: str) -> torch.Tensor:
    """The caller's, checked, or a new one. ``need`` completes the message that the caller's is too small."""
    if given is None:
        with torch.inference_mode(False):  # or a compiled call outside that mode could not write to it
            return torch.empty(size, dtype=torch.uint8, device=device)
    try:
        checks.tensor("workspace", given, ("bytes",), (torch.uint8,), device)
        checks.unit_stride("workspace", given)
    except InputError as error:
        raise WorkspaceError(*error.args) from None
    if given.numel() < size:
        raise WorkspaceError(f"workspace has {given.numel()} bytes, and {need}")
    if given.data_ptr() % ALIGNMENT:
        raise WorkspaceError(f"workspace starts at {given.data_ptr():#x}; it must be aligned to {ALIGNMENT} bytes.")
    return given


def layer_workspace(
    given: torch.Tensor | None, size: int | None, device: torch.device, kind: str
) -> torch.Tensor | None:
    """For a `Linear` or `Experts`. One with no limit on its tokens has no ``size``, and no workspace."""
    if size is not None:
        need = f"this layer needs {size}. Allocate {kind}.workspace_needed(...), or lower max_tokens."
        return take_workspace(given, size, device, need)
    if given is not None:
        raise InputError("workspace is given, and max_tokens is None; give the most tokens that it must serve.")
    return None
