"""The backends of a layer of experts, with the tiles, the kernel variants and the workspace that they use."""

from surefoot import settings
from surefoot.ops.moe.backends.base import ExpertsBackend
from surefoot.ops.moe.backends.hopper_backend import HopperBackend
from surefoot.ops.moe.backends.torch_backend import TorchBackend
from surefoot.ops.moe.backends.triton_backend import TritonBackend
from surefoot.runtime.backends import Backends

BACKENDS: Backends[ExpertsBackend] = Backends(HopperBackend, TritonBackend, TorchBackend, setting=settings.EXPERTS)
