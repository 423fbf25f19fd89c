"""Instructions that Gluon 3.6 lacks.

Inline assembly cannot supply them, since Gluon gives it no address in shared memory. So each is written as its nearest
relative, after a comment that tells `amending` how to amend that in the PTX.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

_WITH_COUNT = gl.constexpr(r"// amend (mbarrier.arrive.expect_tx\S+ _, \[\S+\]), \d+; to \1, $1;")
_WITH_POLICY = gl.constexpr(
    r"// amend (@\S+ )?(cp.async.bulk.tensor\S+) (.*); to { .reg .b64 policy; mov.b64 policy, {0, $1}; "
    r"\1\2.L2::cache_hint \3, policy; }"
)


@gluon.jit
def hint_next_load(policy: gl.tensor) -> None:
    """Gives the next TMA load a policy for the L2: the high word of what `createpolicy` makes."""
    emit(_WITH_POLICY, policy)


@gluon.jit
def expect_bytes(barrier: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    """`mbarrier.expect`, with a count that is not a constant."""
    emit(_WITH_COUNT, count)
    mbarrier.expect(barrier, 16)


@gluon.jit
def emit(LINE: gl.constexpr, operand: gl.tensor = 0) -> None:
    """A line of PTX, in which ``$1`` is the operand."""
    gl.inline_asm_elementwise(LINE + "\nmov.u32 $0, 0;", "=r,r,~{memory}", [operand], gl.int32, False, 1)
