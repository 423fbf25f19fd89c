"""The backends of the small operators, and the kernel variants that they use."""

from surefoot import settings
from surefoot.ops.elementwise.backends.base import ElementwiseBackend
from surefoot.ops.elementwise.backends.torch_backend import TorchBackend
from surefoot.ops.elementwise.backends.triton_backend import TritonBackend
from surefoot.runtime.backends import Backends

BACKENDS: Backends[ElementwiseBackend] = Backends(TritonBackend, TorchBackend, setting=settings.ELEMENTWISE)
