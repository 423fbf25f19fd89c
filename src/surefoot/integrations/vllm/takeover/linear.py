"""vLLM's linear layers on `Linear`.

A dense layer's method gets our `apply`. Every fp8 format (vLLM's own, compressed-tensors', ModelOpt's) prepares its
tensors and then hands them to a kernel object, so there we replace only that object, and it repacks nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from surefoot.ops.linear.exports import K_MULTIPLE, Linear, Rounded, Weight
from surefoot.runtime.opaque import opaque

BLOCK = 128, 128
_KERNEL_NAMES = "fp8_linear", "linear_kernel", "kernel"
E4M3 = torch.float8_e4m3fn


class Format(NamedTuple):
    is_fp8: bool = False
    has_blocks: bool = False
    rounds: bool = False  # its inputs, to e4m3


class Product:
    """Stands where vLLM expects a kernel object."""

    def __init__(self, format: Format, config: Any = None) -> None:
        self.format, self.config = format, config

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def input_quant_key(self) -> None:
        """It takes no x that vLLM has rounded."""

    def apply_weights(self, layer: Any, x: Tensor | Rounded, bias: Tensor | None = None) -> Tensor:
        if isinstance(x, Rounded):
            return x.layer(x)
        return _multiply(x, *self.tensors(layer), bias, self.format.has_blocks, self.format.rounds)

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self.format.is_fp8:
            return layer.weight, None, None
        scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        return layer.weight, scales, getattr(layer, "input_scale", None) if self.format.rounds else None


def take_over(layer: Any, vllm_config: Any) -> str | None:
    """Returns why it cannot."""
    method = layer.quant_method
    if reason := why_not(layer, vllm_config):
        return reason
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        product = Product(Format())
        method.apply, method.process_weights_after_loading = (
            product.apply_weights,
            product.process_weights_after_loading,
        )
    elif found := _fp8_product(layer):
        holder, name, product = found
        setattr(holder, name, product)
        # Under batch invariance these methods pass over a kernel that they do not know.
        if holder is method and name == "fp8_linear":
            method.apply, method.use_marlin = product.apply_weights, False
        vars(layer).pop("_input_quant_key", None)
    else:
        return f"it has no kernel for this layer's {type(getattr(layer, 'scheme', None) or method).__name__}"
    layer.surefoot = product
    return None


def columns_of(layer: Any) -> int:
    """On this rank."""
    names = "embedding_dim", "input_size_per_partition", "input_size"
    return int(next(getattr(layer, name) for name in names if hasattr(layer, name)))


def why_not(layer: Any, vllm_config: Any) -> str | None:
    """In any format."""
    if (k := columns_of(layer)) % K_MULTIPLE:
        return f"its rows have {k} elements, which is no multiple of {K_MULTIPLE}"
    dtype = getattr(layer, "params_dtype", torch.get_default_dtype())  # an LM head that is being built has none yet
    if dtype == torch.float32 and vllm_config.device_config.device.type != "cpu":
        return "cuBLAS is faster in float32"
    return why_offloaded(vllm_config)


def why_offloaded(vllm_config: Any) -> str | None:
    offload = vllm_config.offload_config
    return (
        "weights are offloaded to the CPU"
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        else None
    )


def is_fp8(layer: Any) -> bool:
    return hasattr(layer, "surefoot") and layer.surefoot.format.is_fp8


def rounds(layer: Any) -> bool:
    """Whether a norm or an activation may round for it. The layer's own forward pass must not touch x."""
    if not is_fp8(layer) or not layer.surefoot.format.rounds or layer._forward_pre_hooks:
        return False
    is_split_here = not getattr(layer, "input_is_parallel", True)
    return not is_split_here and layer.bias is None


def linear_of(layer: Any, dtype: torch.dtype) -> Linear:
    """Of a layer that `rounds`."""
    weight, scales, input_scale = layer.surefoot.tensors(layer)
    return _bound(weight, scales, input_scale, None, layer.surefoot.format.has_blocks, True, dtype)


def _fp8_product(layer: Any) -> tuple[Any, str, Product] | None:
    """The object that holds vLLM's kernel, the attribute, and ours for its place."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    name = next((name for name in _KERNEL_NAMES if hasattr(holder, name)), "")
    config = getattr(getattr(holder, name, None), "config", None)
    weights, inputs = (getattr(config, f"{side}_quant_key", None) for side in ("weight", "activation"))
    if weights is None or weights.dtype != E4M3 or current_platform.fp8_dtype() != E4M3:
        return None
    # A kernel's config names a rounding of the inputs even where there is none. Each format says that in its own way.
    asked = getattr(getattr(holder, "spec", None), "activation", getattr(holder, "activation_quant_key", inputs))
    is_weight_only = name == "linear_kernel" or asked is None
    group, used = tuple(weights.scale.group_shape), "weight_scale" if is_weight_only else "scale"
    scales = [tensor for label, tensor in layer.named_parameters() if used in label]
    is_plain = not getattr(layer, "is_bmm", False) and getattr(layer, "input_scale_ub", None) is None
    if not is_plain or (group != BLOCK and -1 not in group) or any(each.dtype != torch.float32 for each in scales):
        return None
    return holder, name, Product(Format(True, group == BLOCK, not is_weight_only), config)


def _results(x: Tensor, weight: Tensor, scales: Tensor | None, _: Any, __: Any, has_blocks: bool, ___: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[scales is not None and not has_blocks])


@opaque("vllm_linear", fake=_results)
def _multiply(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    has_blocks: bool,
    rounds: bool,
) -> Tensor:
    return of_rows(_bound(weight, scales, input_scale, bias, has_blocks, rounds, x.dtype), x)


def of_rows(linear: Linear, x: Tensor) -> Tensor:
    return linear(x) if x.ndim == 2 else linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


def _bound(
    weight: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    has_blocks: bool,
    rounds: bool,
    dtype: torch.dtype,
) -> Linear:
    def ours() -> Weight:
        if scales is None:
            return Weight.dense(weight)
        # Without blocks, vLLM keeps a view of [k, n].
        return Weight.fp8(weight, scales, BLOCK) if has_blocks else Weight.fp8(weight.detach().T, scales.flatten())

    return bound((weight, scales), ours, bias, dtype, rounds, input_scale)


_linears = WeakTensorKeyDictionary()


def bound(
    tensors: Sequence[Tensor | None],
    weight: Callable[[], Weight],
    bias: Tensor | None,
    dtype: torch.dtype,
    rounds: bool = False,
    input_scale: Tensor | None = None,
) -> Linear:
    """Built at the first call, and again if a tensor has moved. vLLM makes that call before it measures free memory.

    It has no workspace of its own, since vLLM runs some layers side by side on other streams.
    """
    identity = dtype, *[None if each is None else each.data_ptr() for each in (*tensors, input_scale, bias)]
    known: tuple[object, Linear] | None = _linears.get(tensors[0])
    if known is not None and known[0] == identity:
        return known[1]
    linear = Linear(
        weight(),
        bias=bias,
        dtype=dtype,
        max_tokens=None,
        fp8_inputs=rounds,
        input_scale=input_scale,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )
    _linears[tensors[0]] = identity, linear
    return linear
