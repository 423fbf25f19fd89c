"""Which layers attend, and which have a window: the rules that families use when a config lists no ``layer_types``."""

from collections.abc import Callable
from enum import Enum, auto

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.fields import Fields

MAX_LAYERS = 4096


class Layer(Enum):
    FULL = auto()
    SLIDING = auto()  # sees everything too, if the config has no window
    OTHER = auto()  # Mamba, linear attention, a convolution or a lone MLP: it has no keys


Layout = Callable[[Fields], list[Layer]]


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", 1, MAX_LAYERS)


def all_full(config: Fields) -> list[Layer]:
    return [Layer.FULL] * layer_count(config)


def all_sliding(config: Fields) -> list[Layer]:
    return [Layer.SLIDING] * layer_count(config)


def full_every(period: int, rest: Layer, field: str | None = None) -> Layout:
    """The last layer of each ``period`` is full. A config may give another period in ``field``."""

    def layout(config: Fields) -> list[Layer]:
        stated = config.optional_integer(field, 1, MAX_LAYERS) if field else None
        return [rest if (index + 1) % (stated or period) else Layer.FULL for index in range(layer_count(config))]

    return layout


def qwen(config: Fields) -> list[Layer]:
    """Despite its name, ``max_window_layers`` counts the first layers, which have no window."""
    if not config.switch("use_sliding_window"):
        return all_full(config)
    first = config.integer("max_window_layers", 0, MAX_LAYERS)
    return [Layer.FULL if index < first else Layer.SLIDING for index in range(layer_count(config))]


def qwen2_moe(config: Fields) -> list[Layer]:
    """Here every other one of the first ``max_window_layers`` has a window."""
    if not config.switch("use_sliding_window"):
        return all_full(config)
    end = config.integer("max_window_layers", 0, MAX_LAYERS)
    return [Layer.SLIDING if index in range(0, end, 2) else Layer.FULL for index in range(layer_count(config))]


def smollm3(config: Fields) -> list[Layer]:
    """Its window falls on the layers without rotary positions, which only ``layer_types`` is trusted to name."""
    return listed_only(config) if config.switch("use_sliding_window") else all_full(config)


def mimo(config: Fields) -> list[Layer]:
    return [Layer.FULL, *full_every(6, Layer.SLIDING)(config)[1:]]


def jamba(config: Fields) -> list[Layer]:
    period = config.integer("attn_layer_period", 1, MAX_LAYERS)
    offset = config.integer("attn_layer_offset", 0, period - 1)
    return [Layer.FULL if index % period == offset else Layer.OTHER for index in range(layer_count(config))]


def lfm2(config: Fields) -> list[Layer]:
    if config.get("full_attn_idxs") is None:
        return all_full(config)
    count = layer_count(config)
    attending = config.indices("full_attn_idxs", count)
    return [Layer.FULL if index in attending else Layer.OTHER for index in range(count)]


def nemotron_h(config: Fields) -> list[Layer]:
    pattern = config.text("hybrid_override_pattern")
    if not 1 <= len(pattern) <= MAX_LAYERS or set(pattern) - set("*ME-"):
        raise config.wrong("hybrid_override_pattern", f"1 to {MAX_LAYERS:,} of the characters *, M, E and -")
    return [Layer.FULL if character == "*" else Layer.OTHER for character in pattern]


def listed_only(config: Fields) -> list[Layer]:
    raise CannotTellError(f"{config.describe('layer_types')}, and nothing else gives the type of each layer.")
