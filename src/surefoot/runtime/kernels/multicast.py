"""A cluster of two programs that read the same tiles: each loads half, and TMA writes every load into both."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from surefoot.runtime.kernels.amendments import emit
from surefoot.runtime.kernels.gluon_compat import tma_load

_TO_BOTH = gl.constexpr(
    r"// amend (cp.async.bulk.tensor.\dd).shared::\w+(\S+) (.*); to \1.shared::cluster\2.multicast::cluster \3, 3;"
)
_IN_BOTH = gl.constexpr(
    r"// amend (@\S+ )?mbarrier.arrive.shared\S+ _, \[(\S+)\]; to \g<0> { .reg .b32 rank, there; "
    r"mov.u32 rank, %cluster_ctarank; xor.b32 rank, rank, 1; mapa.shared::cluster.u32 there, \2, rank; "
    r"\1mbarrier.arrive.shared::cluster.b64 _, [there]; }"
)
_SYNC = gl.constexpr(
    "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
)


@gluon.jit
def tma_load_to_pair(
    descriptor: tma.tensor_descriptor,
    place: gl.tuple,
    full: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    pred: gl.tensor,
) -> None:
    """Into the same place in both programs, where it counts towards the same barrier."""
    emit(_TO_BOTH)
    tma_load(descriptor, place, full, target, pred=pred)


@gluon.jit
def arrive_in_pair(barrier: gl.shared_memory_descriptor) -> None:
    emit(_IN_BOTH)
    mbarrier.arrive(barrier)


@gluon.jit
def sync_pair() -> None:
    """Waits until both programs' barriers exist. Every warp must call it, even one that only fills up a warpgroup."""
    emit(_SYNC)
