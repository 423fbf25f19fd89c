"""All that adapters may use of linear layers."""

from surefoot.ops.linear.api.layer import Linear, Rounded
from surefoot.ops.linear.spec import K_MULTIPLE
from surefoot.ops.linear.weight import Weight

__all__ = ["K_MULTIPLE", "Linear", "Rounded", "Weight"]
