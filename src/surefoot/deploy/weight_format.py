"""The formats of a checkpoint's layers, as vLLM reads them from the config. Nothing here is an error.

Which linear layers a checkpoint keeps in 16 bits is not read. The LM head has their kernels, and a quantised layer's
workspace is no smaller than theirs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.deploy import schemes
from surefoot.deploy.fields import Fields
from surefoot.deploy.module_names import EVERY_LAYER, HEAD, Part, layers_with_quantised_experts, parts_named
from surefoot.deploy.quantization import QuantFile, declared_elsewhere, method_of
from surefoot.errors import InputError
from surefoot.ops.model import Format

_IGNORED = "ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert"
_GPTQ_IGNORES = "-:"


class Unserved(NamedTuple):
    """A format with no kernel, or one that cannot be read."""

    reason: str


#: Some modules, and their format.
_Rule = tuple[Sequence[str], Format | Unserved]


@dataclass(frozen=True)
class Formats:
    """Each part of the model has one or more, since they may differ by layer."""

    by_part: Mapping[Part, Sequence[Format | Unserved]]
    quantised_experts: float  # in at least so many layers

    def of(self, *parts: Part) -> list[Format | Unserved]:
        return list(dict.fromkeys(format for part in parts for format in self.by_part[part]))

    def served(self, *parts: Part) -> list[Format]:
        return [each for each in self.of(*parts) if not isinstance(each, Unserved)]

    def why_unserved(self, *parts: Part) -> str | None:
        return next((each.reason for each in self.of(*parts) if isinstance(each, Unserved)), None)


def formats_of(config: Fields, quant_file: QuantFile) -> Formats:
    try:
        quant = config.section("quantization_config") or declared_elsewhere(config) or _of_file(quant_file)
        rules, ignored = (list(_rules(quant, quant_file)), _ignored(quant)) if quant else ([], [])
    except InputError as error:
        rules, ignored = [([EVERY_LAYER], Unserved(reason_of(error)))], []
    found: dict[Part, dict[Format | Unserved, None]] = {part: {} for part in Part}
    for names, format in rules:
        for part in {part for name in names for part in parts_named(name)}:
            found[part][format] = None
    count = layers_with_quantised_experts({name for names, _ in rules for name in names}, ignored)
    return Formats({part: list(formats) or [None] for part, formats in found.items()}, count)


def reason_of(error: InputError) -> str:
    """Without the advice to correct the config, which serving does not need."""
    return str(error).partition("; it must")[0].rstrip(".")


def _of_file(quant_file: QuantFile) -> Fields | None:
    file, values = quant_file()
    return None if values is None else Fields(values, f"{file}: ")


def _rules(quant: Fields, quant_file: QuantFile) -> Iterator[_Rule]:
    everything = [EVERY_LAYER, *[HEAD] * (quant.get(HEAD) is True)]
    match method_of(quant):
        case "fp8":
            yield everything, schemes.fp8(quant)
        case "fbgemm_fp8":
            yield everything, schemes.PER_ROW
        case "mxfp4" | "gpt_oss_mxfp4":
            yield ["mlp.experts"], schemes.MXFP4
        case "awq" | "awq_marlin" | "auto_awq":
            yield everything, schemes.awq(quant)
        case "gptq" | "gptq_marlin" | "auto_gptq":
            yield everything, _read(schemes.gptq, quant)
            for pattern, changes in _sections(quant, "dynamic"):
                if not pattern.startswith(_GPTQ_IGNORES):
                    yield [EVERY_LAYER], _read(schemes.gptq, Fields(changes.values, changes.prefix, quant.values))
        case "compressed-tensors":
            for _, group in _sections(quant, "config_groups"):
                if format := _read(schemes.compressed_tensors, group, quant):
                    yield _names(group, "targets") or [EVERY_LAYER], format
        case method if not method or method.startswith("modelopt"):
            yield from _modelopt(quant.section("quantization") or quant, quant_file)
        case _:
            raise schemes.other_format(quant, "quant_method")


def _modelopt(quant: Fields, quant_file: QuantFile) -> Iterator[_Rule]:
    if str(quant.get("quant_algo")).lower() != "mixed_precision":
        yield [EVERY_LAYER], schemes.modelopt(quant)
        return
    if not quant.get("quantized_layers") and (file := _of_file(quant_file)):
        quant = file.section("quantization") or file
    if not quant.get("quantized_layers"):
        raise schemes.other_format(quant, "quantized_layers")
    for name, layer in _sections(quant, "quantized_layers"):
        yield [name], _read(schemes.modelopt, layer)


def _ignored(quant: Fields) -> list[str]:
    quant, rules = quant.section("quantization") or quant, quant.values.get("dynamic")
    patterns = [each for each in rules if each.startswith(_GPTQ_IGNORES)] if isinstance(rules, dict) else []
    return patterns + [name for field in _IGNORED for name in _names(quant, field)]


def _read(scheme: Callable[..., Format], *fields: Fields) -> Format | Unserved:
    try:
        return scheme(*fields)
    except InputError as error:
        return Unserved(reason_of(error))


def _sections(fields: Fields, name: str) -> Iterator[tuple[str, Fields]]:
    """Those of its entries that are objects."""
    entries = fields.section(name) or Fields({})
    for key, values in entries.values.items():
        if isinstance(values, dict):
            yield key, Fields(values, f"{entries.label(key)}.")


def _names(fields: Fields, name: str) -> list[str]:
    values = fields.values.get(name)
    return [each for each in values if isinstance(each, str)] if isinstance(values, list) else []
