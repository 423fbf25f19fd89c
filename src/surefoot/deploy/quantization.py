"""Where a checkpoint declares its quantisation, for the readers of its cache's type and of its weights' format."""

from collections.abc import Callable

from surefoot.deploy.fields import Fields

#: Gives the name of ModelOpt's own file, and its fields if it is there. That may take a download.
QuantFile = Callable[[], tuple[str, dict[str, object] | None]]


def declared_elsewhere(config: Fields) -> Fields | None:
    """vLLM looks here if there is no ``quantization_config``, but not for ModelOpt's cache."""
    text = config.section("text_config")
    return (text and text.section("quantization_config")) or config.section("compression_config")


def method_of(quant: Fields) -> str:
    method = "" if quant.get("quant_method") is None else quant.text("quant_method").lower()
    return "compressed-tensors" if method == "compressed_tensors" else method


def is_float(scheme: Fields, bits: int) -> bool:
    return (scheme.get("type"), scheme.get("num_bits")) == ("float", bits)
