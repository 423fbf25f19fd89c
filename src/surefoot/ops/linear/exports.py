"""All that adapters may use of linear layers."""

from surefoot.ops.linear.api.layer import Linear, Rounded
from surefoot.ops.linear.packing import PACKINGS
from surefoot.ops.linear.spec import K_MULTIPLE
from surefoot.ops.linear.weight import Stored, Weight, packed_alike

__all__ = ["K_MULTIPLE", "PACKINGS", "Linear", "Rounded", "Stored", "Weight", "packed_alike"]
