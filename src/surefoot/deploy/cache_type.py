"""The type of KV cache that vLLM picks for a checkpoint, and what made it so."""

from typing import NamedTuple

import torch

from surefoot.deploy.errors import NotServedError
from surefoot.deploy.fields import Fields
from surefoot.deploy.quantization import QuantFile, declared_elsewhere, is_float, method_of


class CacheType(NamedTuple):
    dtype: torch.dtype | None  # None is the model's
    source: str
    passed_over: str | None = None  # a setting that names a type, and that vLLM does not act on


_FP8 = torch.float8_e4m3fn


def cache_type(config: Fields, quant_file: QuantFile, given: torch.dtype | None) -> CacheType:
    """A type that is ``given`` wins, as --kv-cache-dtype does."""
    declared = config.section("quantization_config")
    compressed = _compressed_tensors(declared or declared_elsewhere(config))
    if given is not None:
        return CacheType(given, "--kv-dtype")
    if compressed:
        return compressed
    if declared is None:  # only then does vLLM open the other file
        file, values = quant_file()
        if values is None:
            return CacheType(None, f"the model's dtype, as there is no {file}")
        declared, origin = Fields(values, f"{file}: "), file
    else:
        origin = "quantization_config"
    setting = _cache_setting(declared)
    if setting and _is_modelopt(declared) and (picked := _modelopt(*setting)):
        return picked
    passed_over = setting[0].describe(setting[1]) if setting else None
    return CacheType(None, f"the model's dtype, as vLLM takes no cache type from {origin}", passed_over)


def _compressed_tensors(quant: Fields | None) -> CacheType | None:
    """Its scheme also describes the stored scales, so one that is not served is refused for any type of cache."""
    if quant is None or method_of(quant) != "compressed-tensors":
        return None
    if (scheme := quant.section("kv_cache_scheme")) is None:
        return None
    if not is_float(scheme, bits=8):
        raise NotServedError(f"{quant.describe('kv_cache_scheme')}, and vLLM takes only 8-bit floats there.")
    if scheme.get("strategy") == "attn_head":
        raise NotServedError(
            f"{scheme.describe('strategy')}, so its cache has a scale for each head, which is not supported. "
            "Serve it with another attention backend."
        )
    return CacheType(_FP8, quant.label("kv_cache_scheme"))


def _cache_setting(quant: Fields) -> tuple[Fields, str] | None:
    """The first that is set, in the order in which vLLM looks."""
    sections = quant.section("quantization"), quant
    places = ((each, key) for key in ("kv_cache_scheme", "kv_cache_quant_algo") for each in sections if each)
    return next(((fields, key) for fields, key in places if fields.get(key)), None)


def _modelopt(fields: Fields, key: str) -> CacheType | None:
    """vLLM passes over a setting that it does not know, so this does too."""
    value = fields.get(key)
    if isinstance(value, dict):
        scheme = Fields(value, f"{fields.label(key)}.")
        is_fp8, is_fp4 = is_float(scheme, bits=8) and scheme.get("dynamic") is False, is_float(scheme, bits=4)
    else:
        is_fp8, is_fp4 = (str(value).lower() == algorithm for algorithm in ("fp8", "nvfp4"))
    if is_fp4:
        raise NotServedError(
            f"{fields.describe(key)}, so vLLM picks an NVFP4 cache, which is not supported. "
            "Start vLLM with --kv-cache-dtype fp8, and give --kv-dtype fp8 here."
        )
    return CacheType(_FP8, fields.label(key)) if is_fp8 else None


def _is_modelopt(quant: Fields) -> bool:
    """Its older files have no ``quant_method``, and are known by their producer."""
    if method_of(quant).startswith("modelopt"):
        return True
    inner = quant.section("quantization")
    if inner is None or inner.get("quant_algo") is None:
        return False
    producer = quant.section("producer")
    return (producer is not None and producer.get("name") == "modelopt") or "modelopt_quant_config" in inner.values
