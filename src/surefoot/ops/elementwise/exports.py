"""All that adapters may use of the small operators."""

from surefoot.ops.elementwise.api.activation import Add, GatedActivation
from surefoot.ops.elementwise.api.norm import RMSNorm
from surefoot.ops.elementwise.api.rope import Rope

__all__ = ["Add", "GatedActivation", "RMSNorm", "Rope"]
