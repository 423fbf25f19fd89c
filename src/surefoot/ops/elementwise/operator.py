"""The small operators as the commands see them."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from surefoot.devices import Gpu
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.elementwise.api.engine import Elementwise
from surefoot.ops.elementwise.backends import BACKENDS
from surefoot.ops.elementwise.catalogue import catalogue
from surefoot.ops.elementwise.spec import ElementwiseSpec
from surefoot.ops.limits import Limits
from surefoot.ops.model import Model


class SmallOperators(Operator[ElementwiseSpec, Elementwise]):
    name = server_name = "elementwise"
    spec_type = ElementwiseSpec
    backends = BACKENDS
    is_optional = True

    def specs_for(self, model: Model) -> Mapping[ElementwiseSpec, int]:
        return {}

    def describe(self, spec: ElementwiseSpec) -> str:
        return spec.describe()

    def catalogue(self, gpu: Gpu) -> Iterable[ElementwiseSpec]:
        return catalogue()

    def memory(self, spec: ElementwiseSpec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        return ()

    def build(self, spec: ElementwiseSpec, limits: Limits, device: torch.device) -> Elementwise:
        raise NotImplementedError

    def self_test(self, server: Elementwise) -> str | None:
        raise NotImplementedError


OPERATOR = SmallOperators()
