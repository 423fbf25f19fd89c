"""A tile's slots are the second operand, in *chunks*. Those past its count are neither loaded nor multiplied.

So one kernel suits an expert with 100 slots and one with 250, and a capacity need not be a power of two.
"""

from triton.experimental import gluon


@gluon.constexpr_function
def chunk_count(chunks: str) -> int:
    return chunks.count("+") + 1


@gluon.constexpr_function
def chunk_size(chunks: str, index: int) -> int:
    return int(chunks.split("+")[index])


@gluon.constexpr_function
def chunk_start(chunks: str, index: int) -> int:
    return sum(map(int, chunks.split("+")[:index]))
