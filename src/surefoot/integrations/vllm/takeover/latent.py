"""An MLA layer's products into the latent's space and out of it. vLLM's, and its `cat`, break the chain of PDL."""

from typing import Any

from torch import Tensor

from surefoot.ops.attention.exports import LatentProjections


class Absorbed:
    """Stands in for two methods of vLLM's ``MLAAttention``, and calls them for what it does not take."""

    def __init__(self, layer: Any, ours: LatentProjections) -> None:
        self._layer, self._ours = layer, ours
        self._their_query, self._their_output = layer._prepare_mqa_query, layer._v_up_proj
        layer._prepare_mqa_query, layer._v_up_proj = self._query, self._output

    def _query(self, q: Tensor, *others: Any, **options: Any) -> Any:
        layer = self._layer
        out = q.new_empty(*q.shape[:2], layer.impl.head_size)
        return out if self._ours.into(q, layer.W_UK_T, out) else self._their_query(q, *others, **options)

    def _output(self, x: Tensor, out: Tensor) -> None:
        layer = self._layer
        if not self._ours.out_of(x, layer.W_UV.mT, out.view(len(x), layer.num_heads, layer.v_head_dim)):
            self._their_output(x, out=out)


def take_over(layer: Any, vllm_config: Any) -> bool:
    """vLLM adds LoRA's adapters inside those methods. Before 0.36 it has only the second."""
    if vllm_config.lora_config is not None or not hasattr(layer, "_prepare_mqa_query"):
        return False
    if ours := LatentProjections.around(layer.impl.planner.attention):
        Absorbed(layer, ours)
    return ours is not None
