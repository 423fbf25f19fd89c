"""What the portable product multiplies."""

from typing import NamedTuple

import triton.language as tl


class Operand(NamedTuple):
    """A tile's rows of the weight, or of x."""

    starts: tl.tensor
    valid: tl.tensor
    scales: tl.tensor  # optional, where the whole tile has one
    first_scales: tl.tensor  # the place among those of each row's first, or of the whole tile's
    scales_step: tl.tensor  # for each 128 columns
