"""The random weights of one shape and format, which all contenders and token counts share."""

import functools

import torch
from torch import Tensor

from surefoot.ops.linear.bench import four_bit
from surefoot.ops.linear.bench.weights import Loadable
from surefoot.ops.linear.tuning.probe import random_weight
from surefoot.ops.linear.weight import Weight
from surefoot.ops.moe.spec import ExpertsSpec


class Weights(Loadable):
    """Each list has the two projections."""

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        super().__init__()
        self._packing = spec.projections[0].packed
        self.checkpoint: list[tuple[Tensor, Tensor]] = []  # the codes and scales of 4-bit weights
        if packing := self._packing:
            generator = torch.Generator(device).manual_seed(1)
            self.checkpoint = [four_bit.random(packing, (spec.experts, s.n, s.k), generator) for s in spec.projections]
            self.ours = [four_bit.ours(packing, *projection) for projection in self.checkpoint]
        else:
            self.ours = [Weight(random_weight(projection, device, spec.experts)) for projection in spec.projections]

    def matrices(self, expert: int) -> list[Tensor]:
        if packing := self._packing:
            return [four_bit.dequantize(packing, c[expert], s[expert], torch.float32) for c, s in self.checkpoint]
        return [projection._stored.of_expert(expert).dequantize() for projection in self.ours]


@functools.lru_cache(maxsize=1)
def weights_of(spec: ExpertsSpec, device: torch.device) -> Weights:
    weights_of.cache_clear()  # frees the last shape's first
    return Weights(spec, device)
