"""The attention of a vision tower on one GPU.

Text is served without it, so what a config does not settle is left out with its reason, and is never an error.
"""

from dataclasses import replace

from surefoot.deploy.deployment import layers_of
from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.families import MULTIMODAL
from surefoot.deploy.fields import Fields
from surefoot.deploy.projections import LARGEST
from surefoot.deploy.weight_format import reason_of
from surefoot.errors import InputError
from surefoot.ops.model import AttentionLayer, Model

#: The names that towers give each number. The first that a config has counts.
_HEADS = "num_attention_heads", "num_heads", "vt_num_attention_heads"
_WIDTHS = "hidden_size", "vt_hidden_size"


def with_tower(model: Model, whole: Fields, tp: int) -> Model:
    try:
        seeing = replace(model, tower=_layer(whole, tp))
        layers_of(seeing)
    except InputError as error:
        reason = reason_of(error).partition(". ")[0]
        note = f"This leaves out the vision tower ({reason}). A recorded run gives its kernels."
        return replace(model, notes=(*model.notes, note))
    return seeing


def _layer(whole: Fields, tp: int) -> AttentionLayer:
    """A tower's defaults depend on its type, so only what is stated counts."""
    config = whole.section("vision_config")
    if config is None:
        raise CannotTellError(whole.describe("vision_config"))
    heads = config.integer(config.first_given(_HEADS), 1, LARGEST)
    head_dim = config.optional_integer("head_dim", 1, LARGEST)
    if head_dim is None:
        wrapper = MULTIMODAL.get(whole.text("model_type"))
        name = (wrapper and wrapper.tower_width) or config.first_given(_WIDTHS)
        head_dim, left = divmod(config.integer(name, 1, LARGEST), heads)
        if left:
            raise CannotTellError(f"{config.describe(name)}, which {heads} heads cannot share")
    own = heads if heads % tp else heads // tp  # heads that cannot be shared out are copied
    return AttentionLayer(own, own, head_dim)
