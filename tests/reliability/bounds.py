"""A memcheck for Triton's interpreter: each access must lie in a tensor whose address was taken."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from surefoot.ops.linear.weight import Stored

#: The interpreter's operations on memory, each with the place of its addresses and of its mask among the arguments.
ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


class Extents(TorchFunctionMode):
    """A kernel can reach a tensor only through `data_ptr`."""

    def __init__(self):
        super().__init__()
        self.tensors = {}  # kept alive, so that no extent is reused

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.Tensor.data_ptr and (tensor := arguments[0]).numel():
            last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self.tensors[result, result + last * tensor.itemsize] = tensor
        return result

    def require(self, addresses, mask):
        used = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)][:, None]
        firsts, lasts = np.array(list(self.tensors), dtype=np.uint64).T
        inside = ((used >= firsts) & (used <= lasts)).any(1)
        assert inside.all(), f"{int(used[~inside][0, 0]):#x} is out of bounds"


def _with_whole_steps(stored, as_kernels_read=Stored.as_kernels_read):
    """A kernel gets a 4-bit weight as views of each step's first word, and may read the rest of the step too."""
    if stored.packing:
        stored.values.data_ptr()
        stored.block_scales.data_ptr()
    return as_kernels_read(stored)


@contextmanager
def checked_accesses():
    from triton.runtime.interpreter import interpreter_builder

    def checked(name, addresses, mask):
        access = getattr(interpreter_builder, name)

        def check_first(*arguments):
            extents.require(arguments[addresses].data, arguments[mask].data)
            return access(*arguments)

        return check_first

    replacements = {name: checked(name, *places) for name, places in ACCESSES.items()}
    whole_steps = mock.patch.object(Stored, "as_kernels_read", _with_whole_steps)
    with Extents() as extents, whole_steps, mock.patch.multiple(interpreter_builder, **replacements):
        yield
