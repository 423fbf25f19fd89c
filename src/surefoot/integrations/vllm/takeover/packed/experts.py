"""vLLM's 4-bit experts on `Experts`, between its own dispatch and combine."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel

from surefoot.integrations.vllm.takeover import experts
from surefoot.integrations.vllm.takeover.packed.layouts import MXFP4, Layout
from surefoot.integrations.vllm.takeover.packed.storage import Matrix, weight_of
from surefoot.ops.linear.exports import PACKINGS, Weight, packed_alike
from surefoot.runtime.variant import round_up


def width_of(layer: Any, layout: Layout) -> int:
    """On this rank. gpt-oss's loader cuts between groups, and leaves zeros where the last rank has fewer."""
    width: int = layer.moe_config.intermediate_size_per_partition
    is_cut_by_groups = layout.format == MXFP4 and type(layer).__name__ == "GptOssRoutedExperts"
    return round_up(width, PACKINGS["mxfp4"].group) if is_cut_by_groups else width


def why_not(layer: Any, layout: Layout) -> str | None:
    config = layer.moe_config
    parallel, hidden = config.moe_parallel_config, config.hidden_dim
    if parallel.enable_eplb:
        return "its 4-bit experts are moved between GPUs"
    if maybe_roundup_layer_hidden_size(hidden, config.in_dtype, parallel) != hidden:
        return "this all-to-all backend pads its 4-bit experts"
    return experts.why_not_its_setting(config, width_of(layer, layout))


def take_over(method: Any, layout: Layout, layer: Any) -> None:
    """Of a method whose layer has no weights yet."""
    matrices, sizes = (Matrix(layout, "w13_"), Matrix(layout, "w2_")), (layer.hidden_size, width_of(layer, layout))

    def repack(layer: Any) -> None:
        _repack(layer, *matrices)
        if method.moe_kernel is None:
            tables = layer._expert_routing_tables()
            options = {"layer": layer, "matrices": matrices}
            method.moe_kernel = make_moe_kernel(
                FUSED_MOE_UNQUANTIZED_CONFIG, method.moe, Surefoot4BitExperts, tables, experts_kwargs=options
            )

    def apply(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
        names = "activation", "global_num_experts", "expert_map", "apply_router_weight_on_input"
        stacks = (each.tensors(layer)[0][:, 0] for each in matrices)  # vLLM wants three axes, and counts the experts
        options = {name: getattr(layer, name) for name in names}
        return method.moe_kernel.apply(x, *stacks, topk_weights, topk_ids, **options, **shared)

    method.experts_cls, method.process_weights_after_loading, method.apply = Surefoot4BitExperts, repack, apply
    method.maybe_roundup_sizes = lambda *_: sizes
    method.get_fused_moe_quant_config = lambda layer: FUSED_MOE_UNQUANTIZED_CONFIG  # so x is dispatched as it is


def _repack(layer: Any, w_in: Matrix, w_out: Matrix) -> None:
    config = layer.moe_config
    hidden, width = config.hidden_dim, config.intermediate_size_per_partition
    is_one_matrix = config.activation.value == "swigluoai"  # whose gate's and up projection's rows alternate
    heights = [2 * width] if is_one_matrix else [width] * config.w13_num_shards
    first, second = packed_alike(w_in.read(layer, heights), w_out.read(layer, [hidden]))
    w_in.keep(layer, first)
    w_out.keep(layer, second)


class Surefoot4BitExperts(experts.SurefootExperts):
    """It finds its tensors on the layer, where a reload leaves them."""

    def __init__(self, *, layer: Any, matrices: tuple[Matrix, Matrix], **options: Any) -> None:
        super().__init__(**options)
        self._layer, self._matrices = layer, matrices

    def stacks(self, layer: Any) -> tuple[Tensor, Tensor]:
        w_in, w_out = (each.tensors(layer)[0] for each in self._matrices)
        return w_in, w_out

    def _scales(self) -> tuple[Tensor | None, ...]:
        return tuple(scales for each in self._matrices for scales in each.tensors(self._layer)[1:])

    def _biases(self) -> tuple[Tensor | None, ...]:
        """GPTQ's method makes them for any model."""
        layer, has_bias = self._layer, self.moe_config.has_bias
        names = "w13_bias", "w2_bias"
        return tuple(getattr(layer, n, None) if has_bias or n in layer._loaded_expert_biases else None for n in names)

    def _weights(self, w_in: Tensor, w_out: Tensor) -> tuple[Weight, ...]:
        return tuple(weight_of(*each.tensors(self._layer), each.packing, each.k) for each in self._matrices)
