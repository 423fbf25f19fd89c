"""The backends of a linear layer, with the tiles, the kernel variants and the workspace that they use."""

from surefoot import settings
from surefoot.ops.linear.backends.base import LinearBackend
from surefoot.ops.linear.backends.hopper_backend import HopperBackend
from surefoot.ops.linear.backends.torch_backend import TorchBackend
from surefoot.ops.linear.backends.triton_backend import TritonBackend
from surefoot.runtime.backends import Backends

BACKENDS: Backends[LinearBackend] = Backends(HopperBackend, TritonBackend, TorchBackend, setting=settings.LINEAR)
