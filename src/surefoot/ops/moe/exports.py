"""All that adapters may use of experts."""

from surefoot.ops.moe.api.layer import Experts
from surefoot.ops.moe.api.logits import few_logits
from surefoot.ops.moe.api.routing import route
from surefoot.ops.moe.kernels.arguments import MAX_EXPERTS, MAX_TOP_K

__all__ = ["MAX_EXPERTS", "MAX_TOP_K", "Experts", "few_logits", "route"]
