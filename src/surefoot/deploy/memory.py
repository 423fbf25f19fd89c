"""The GPU memory that Surefoot takes to serve a model, and what each part is for."""

from typing import NamedTuple

from surefoot.attention.spec import AttentionSpec, Limits
from surefoot.attention.workspace import ceiling_of, lay_out
from surefoot.deploy.deployment import Deployment
from surefoot.sampling.variants import scratch_bytes

_SEED_BYTES = 8


class Workspace(NamedTuple):
    """That of one `PagedAttention`, which serves all the layers of its spec."""

    spec: AttentionSpec
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


class Memory(NamedTuple):
    workspaces: list[Workspace]
    sampler_bytes: int  # of a `Sampler` with a row for each request

    @property
    def attention_bytes(self) -> int:
        return sum(workspace.bytes for workspace in self.workspaces)


def memory_for(deployment: Deployment, limits: Limits) -> Memory:
    workspaces = []
    for spec in deployment.specs:
        regions = lay_out(spec, limits, deployment.gpu, ceiling_of(limits)).regions()
        partial = regions.pop("partial_out") + regions.pop("partial_sums")
        workspaces.append(Workspace(spec, {"partial_results": partial, "plan": sum(regions.values())}))
    rows = limits.max_requests
    return Memory(workspaces, scratch_bytes(deployment.vocab, rows) + _SEED_BYTES * rows)
