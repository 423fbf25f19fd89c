"""vLLM's 4-bit linear layers on `Linear`."""

from typing import Any

from torch import Tensor

from surefoot.errors import InputError, printable
from surefoot.integrations.vllm.takeover import linear
from surefoot.integrations.vllm.takeover.packed.layouts import MODELOPT_NVFP4, Layout
from surefoot.integrations.vllm.takeover.packed.storage import Matrix, weight_of
from surefoot.integrations.vllm.takeover.packed.unbound import without_kernels
from surefoot.runtime.opaque import opaque


def take_over(method: Any, layout: Layout) -> None:
    """Of a method whose layer has no weights yet."""
    matrix, create = Matrix(layout), method.create_weights

    def create_weights(layer: Any, *arguments: Any, **options: Any) -> None:
        with without_kernels():
            create(layer, *arguments, **options)
        getattr(layer, "scheme", method).kernel = None  # or vLLM's log would name its placeholder
        vars(layer).pop("_input_quant_key", None)  # so nothing rounds x for it

    def repack(layer: Any) -> None:
        if layout is MODELOPT_NVFP4 and layer.weight_scale.half().isnan().any():  # as vLLM first fills them
            raise InputError(
                f"The NVFP4 scales of {printable(layer.prefix)} were not loaded. If the checkpoint keeps this layer "
                "in 16 bits, add it to the quantisation config's ignore list."
            )
        matrix.keep(layer, matrix.read(layer, getattr(layer, "logical_widths", ())))

    def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _multiply(x, *matrix.tensors(layer), bias, matrix.packing, matrix.k)

    method.create_weights, method.process_weights_after_loading, method.apply = create_weights, repack, apply


def _results(x: Tensor, codes: Tensor, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[-2])


@opaque("vllm_packed_linear", fake=_results)
def _multiply(
    x: Tensor, codes: Tensor, row_scales: Tensor | None, words: Tensor, bias: Tensor | None, packing: str, k: int
) -> Tensor:
    tensors = codes, row_scales, words
    return linear.of_rows(linear.bound(tensors, lambda: weight_of(*tensors, packing, k), bias, x.dtype), x)
