"""What the benchmark checks and times."""

from collections.abc import Callable

from torch import Tensor

#: One library's call, given the number of a layer: one of a case's sets of inputs.
#: For attention it returns ``[tokens, q_heads, head_dim]``, and for sampling a token for each row.
Contender = Callable[[int], Tensor]
