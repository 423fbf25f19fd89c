"""The linear workloads, as workloads.json declares them. Those of one weight are neighbours, and so can share it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import cycle
from typing import Any, NamedTuple

from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.packing import PACKINGS, Packing
from surefoot.runtime.variant import ceil_div


class Format(NamedTuple):
    name: str
    is_fp8: bool = False
    block_scales: bool = False
    fp8_inputs: bool = False
    packed: Packing | None = None


BF16 = Format("bf16")
BLOCK = Format("block", is_fp8=True, block_scales=True, fp8_inputs=True)
CHANNEL = Format("channel", is_fp8=True, fp8_inputs=True)
EXACT = Format("exact", is_fp8=True, block_scales=True)
NVFP4 = Format("nvfp4", packed=PACKINGS["nvfp4"])
MXFP4 = Format("mxfp4", packed=PACKINGS["mxfp4"])
INT4 = Format("int4", packed=PACKINGS["int4-g128"])  # with bfloat16 scales and no zero points
FORMATS = (BF16, BLOCK, CHANNEL, EXACT, NVFP4, MXFP4, INT4)


class Matrix(NamedTuple):
    """What decides a workload's weights."""

    format: Format
    n: int
    k: int

    @property
    def scales_shape(self) -> tuple[int, ...]:
        if self.format.block_scales:
            return ceil_div(self.n, SCALE_BLOCK), ceil_div(self.k, SCALE_BLOCK)
        return (self.n,)

    @property
    def nbytes(self) -> int:
        """In a checkpoint. Scales count only beside 4-bit codes, where they are up to a ninth."""
        if packing := self.format.packed:
            return self.n * (self.k // 2 + self.k // packing.group * (2 if self.format == INT4 else 1))
        return self.n * self.k * (1 if self.format.is_fp8 else 2)


@dataclass(frozen=True)
class LinearWorkload:
    name: str
    group: str
    matrix: Matrix
    tokens: int

    @property
    def bytes_moved(self) -> int:
        """The weight and x read once, and the result written."""
        return self.matrix.nbytes + 2 * self.tokens * (self.matrix.n + self.matrix.k)

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.matrix.n * self.matrix.k


class _Shape(NamedTuple):
    name: str
    n: int
    k: int
    token_counts: Sequence[int]


@dataclass(frozen=True)
class _Model:
    hidden: int
    heads: Sequence[int]  # query heads, KV heads, head dim
    vocab: int
    width: int = 0  # of a dense MLP, or of the shared expert
    gated: bool = True
    latent: Sequence[int] = ()  # the ranks of q and kv, and the columns of a head that RoPE adds

    def layers(self, ways: int) -> Iterator[tuple[str, int, int]]:
        """Each one's name, n and k on one of that many GPUs. With too few KV heads, each GPU has a copy of one."""
        q_heads, kv_heads, head_dim = self.heads[0] // ways, max(1, self.heads[1] // ways), self.heads[2]
        if self.latent:
            q_rank, kv_rank, rope_dim = self.latent
            if ways == 1:
                yield "qkv", q_rank + kv_rank + rope_dim, self.hidden
            yield "q_up", q_heads * (head_dim + rope_dim), q_rank
        else:
            yield "qkv", (q_heads + 2 * kv_heads) * head_dim, self.hidden
        yield "out", self.hidden, q_heads * head_dim
        if self.width:
            yield "up", (1 + self.gated) * self.width // ways, self.hidden
            yield "down", self.hidden, self.width // ways
        yield "head", self.vocab // ways, self.hidden


def standard() -> list[LinearWorkload]:
    return _in_every_format("linear", _listed_shapes("linear"))


def on_cpu() -> list[LinearWorkload]:
    return _in_every_format("cpu-linear", _listed_shapes("cpu-linear"), one_group=True)


def cliffs() -> list[LinearWorkload]:
    """Real models' shapes, at token counts that fill no tile. Their linear layers do not come in MXFP4."""
    declared = _declared("cliffs")
    token_counts = cycle(declared["tokens"])
    shapes = [
        _Shape(f"{model}-tp{ways}-{layer}", n, k, next(token_counts))
        for model, sizes in declared["models"].items()
        for ways in declared["ways"]
        for layer, n, k in _Model(**sizes).layers(ways)
    ]
    return [each for each in _in_every_format("cliffs", shapes) if each.matrix.format != MXFP4]


def _declared(name: str) -> Any:
    return json.loads(resources.files(__package__).joinpath("workloads.json").read_text(encoding="utf-8"))[name]


def _listed_shapes(name: str) -> list[_Shape]:
    declared = _declared(name)
    return [_Shape(shape, n, k, declared["tokens"]) for shape, (n, k) in declared["shapes"].items()]


def _in_every_format(prefix: str, shapes: Sequence[_Shape], one_group: bool = False) -> list[LinearWorkload]:
    return [
        LinearWorkload(
            f"{prefix}-{format.name}-{name}-{tokens}",
            prefix if one_group else f"{prefix}-{format.name}",
            Matrix(format, n, k),
            tokens,
        )
        for format in FORMATS
        for name, n, k, token_counts in shapes
        if not (format.packed and k % format.packed.group)
        for tokens in token_counts
    ]
