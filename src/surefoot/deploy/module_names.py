"""Which layers a checkpoint means by a module's name, a class or a pattern.

A pattern is anyone's text and is never run. In doubt it may mean any layer, which only adds kernels and workspace.
"""

import math
import re
from collections.abc import Collection
from enum import Enum, auto


class Part(Enum):
    ATTENTION = auto()  # with the layers that stand in its place, such as Mamba's
    MLPS = auto()  # with routers and shared experts
    EXPERTS = auto()
    HEAD = auto()


EVERY_LAYER = "Linear"  # but the LM head, as in compressed-tensors
HEAD = "lm_head"
_BODY = Part.ATTENTION, Part.MLPS, Part.EXPERTS
_PATTERN = "re:"
_EXPERTS = re.compile(r"(?<!shared_)experts|\.moe\.(gate_up|gate|up|down)_proj")
_MLP = re.compile(r"mlp|feed_forward|moe|shared_expert")
_LAYER = re.compile(r"layers\.(\d{1,9})\.")
_WHOLE_BLOCK = re.compile(r"layers\W{1,3}\d{1,9}(\W{1,3}(mlp|block_sparse_moe|mixer))?\W*$")
_NOT_THE_DECODER = re.compile(r"mtp|visual|vision")


def parts_named(name: str) -> tuple[Part, ...]:
    if name.startswith(_PATTERN):
        return *_BODY, *[Part.HEAD] * (HEAD in name)
    if name.endswith(HEAD):
        return (Part.HEAD,)
    if "embed" in name.lower():
        return ()
    if "." not in name:
        return _BODY
    return (Part.EXPERTS if _EXPERTS.search(name) else Part.MLPS if _MLP.search(name) else Part.ATTENTION,)


def layers_with_quantised_experts(named: Collection[str], ignored: Collection[str]) -> float:
    """At least so many. Infinity is all of them."""
    in_decoder = (name for name in ignored if not _NOT_THE_DECODER.search(name))
    if any(_EXPERTS.search(name) or _WHOLE_BLOCK.search(name) for name in in_decoder):
        return 0
    experts = [name for name in named if _EXPERTS.search(name) and not _NOT_THE_DECODER.search(name)]
    if EVERY_LAYER in named or any(not re.search(r"\d", name) for name in experts):
        return math.inf
    return len({layer[1] for layer in map(_LAYER.search, experts) if layer})
