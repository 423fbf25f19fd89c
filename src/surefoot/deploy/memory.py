"""The GPU memory that Surefoot takes to serve a model, and what each part is for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot.deploy.deployment import Deployment
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.limits import Limits


class Workspace(NamedTuple):
    """That of one server's object, which serves all the layers of its spec."""

    operator: Operator[Any, Any]
    spec: Any
    buffers: Sequence[Buffer]

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.buffers)


def memory_for(deployment: Deployment, limits: Limits) -> list[Workspace]:
    """Of the specs that take any."""
    found = (Workspace(operator, spec, operator.memory(spec, limits, deployment.gpu)) for operator, spec in deployment)
    return [each for each in found if each.buffers]


def allocated(workspaces: Sequence[Workspace]) -> list[Workspace]:
    """Of those that share their memory, only the largest."""
    largest = {each.operator: each for each in sorted(workspaces, key=lambda each: each.bytes)}
    return [each for each in workspaces if not each.operator.shares_workspace or each is largest[each.operator]]
