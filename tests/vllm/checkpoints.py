"""A real model, and quantised checkpoints of it that each format's own tool writes."""

import importlib.metadata

import pytest
import safetensors.torch
import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_FP8 = pytest.mark.skipif(importlib.metadata.version("vllm") < "0.36", reason="fp8 is tested on vLLM 0.36")
NEEDS_4_BITS = pytest.mark.skipif(importlib.metadata.version("vllm") < "0.36", reason="before 0.36 vLLM keeps them")
_HIDDEN, _HEADS, _KV_HEADS = 768, 12, 4


def widened():
    """SmolLM2, computing the same, in sizes that two ranks can cut into blocks of 128.

    The hidden state gains zeros, for which the norms make up. The first KV head and its queries are there twice, and
    each copy counts half.
    """
    small = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    config, share = small.config, small.config.hidden_size / _HIDDEN
    zeros, head_dim = _HIDDEN - config.hidden_size, config.head_dim
    group, weights = config.num_attention_heads // config.num_key_value_heads * head_dim, {}
    for name, weight in small.state_dict().items():
        if "o_proj" in name:
            weight = torch.cat((weight[:, :group] / 2, weight[:, group:], weight[:, :group] / 2), 1)
        elif "self_attn" in name:
            weight = torch.cat((weight, weight[: group if "q_proj" in name else head_dim]))
        elif "norm" in name:
            weight = weight * share**0.5
        writes_hidden = "o_proj" in name or "down_proj" in name
        weights[name] = torch.nn.functional.pad(weight, (0, 0, 0, zeros) if writes_hidden else (0, zeros))
    sizes = {"hidden_size": _HIDDEN, "num_attention_heads": _HEADS, "num_key_value_heads": _KV_HEADS}
    config.update(sizes | {"rms_norm_eps": config.rms_norm_eps * share})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(weights)
    return model.eval()


def plain(source, folder, calibration):
    _load(source).save_pretrained(folder)


def transformers_blocks(source, folder, calibration):
    """What vLLM calls "fp8". Transformers quantises as it loads only on a GPU, so its operation is called."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, settings = _load(source), transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    quantizer = type("Quantizer", (), {"quantization_config": settings})
    weights = {name: weight for name, weight in model.state_dict().items() if "lm_head" not in name}
    for name in [name for name in weights if "_proj" in name]:
        weights |= Fp8Quantize(quantizer).convert({name: [weights[name]]})
    model.config.quantization_config = settings.to_dict()
    model.config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def compressed_tensors(scheme, rounds_inputs=True):
    """The library defines the scheme, turns ranges into scales, and packs. Finding the ranges is its caller's job."""

    def write(source, folder, calibration):
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.utils import calculate_qparams

        model = _load(source)
        layers, ranges = [module for name, module in model.named_modules() if name.endswith("_proj")], {}
        hooks = [
            each.register_forward_pre_hook(lambda layer, x: ranges.update({layer: x[0].aminmax()})) for each in layers
        ]
        with torch.no_grad():
            model(calibration)
        for hook in hooks:
            hook.remove()
        config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
        if not rounds_inputs:
            config.config_groups[scheme].input_activations = None
        quantization.apply_quantization_config(model, config)
        for layer in layers:
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            parts = layer.weight.detach().unflatten(0, (rows, -1)).unflatten(2, (columns, -1))
            scales, _ = calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.copy_(
                    calculate_qparams(*ranges[layer], layer.quantization_scheme.input_activations)[0]
                )
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)

    return write


def compressed_tensors_4_bit(model, folder, preset):
    """Returns the model, as the library unpacks it again. 64 is the longest group that divides SmolLM2's rows."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    arguments = config.config_groups[preset].weights
    arguments.group_size = min(arguments.group_size, 64)
    quantization.apply_quantization_config(model, config)
    for layer in (module for name, module in model.named_modules() if name.endswith("_proj")):
        weight, overall = layer.weight.detach(), getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.copy_(generate_gparam(*weight.aminmax()))
        scales, zeros = calculate_qparams(
            *weight.unflatten(1, (-1, arguments.group_size)).aminmax(dim=2), arguments, overall
        )
        layer.weight_scale.data.copy_(scales)
        if not arguments.symmetric:
            layer.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def modelopt(source, folder, calibration):
    pytest.importorskip("modelopt")
    from modelopt.torch import export, quantization

    model = quantization.quantize(_load(source), quantization.FP8_DEFAULT_CFG, lambda model: model(calibration))
    export.export_hf_checkpoint(model, export_dir=folder)


def modelopt_nvfp4(source, folder, calibration):
    """Only the weights, since it rounds inputs only on a GPU."""
    from modelopt.torch import export, quantization

    export.export_hf_checkpoint(quantization.quantize(_load(source), quantization.W4A16_NVFP4_CFG), export_dir=folder)


def _load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


WRITERS = {
    "bfloat16": plain,
    "fp8 blocks": transformers_blocks,
    "compressed-tensors channels": compressed_tensors("FP8_DYNAMIC"),
    "compressed-tensors static": compressed_tensors("FP8"),
    "compressed-tensors blocks": compressed_tensors("FP8_BLOCK"),
    "ModelOpt static": modelopt,
}
