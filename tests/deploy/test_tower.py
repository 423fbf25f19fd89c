"""A vision tower's attention, from its config."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

import surefoot as sf
from surefoot.deploy.deployment import towers_of
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from tests.deploy.configs import GEMMA3_4B, attention_of, save
from tests.deploy.test_model import BUILT_WRAPPERS, NEEDED
from tests.support import JUNK

NOT_AUTO = {"qwen2_vl": Qwen2VisionTransformerPretrainedModel, "qwen2_5_vl": Qwen2_5_VisionTransformerPretrainedModel}


@pytest.mark.parametrize("family", BUILT_WRAPPERS)
def test_its_heads_are_those_of_the_tower_that_transformers_builds(tmp_path, family):
    config = transformers.AutoConfig.from_pretrained(save(tmp_path, {"model_type": family, **NEEDED.get(family, {})}))
    vision = config.vision_config
    setattr(vision, "depth" if hasattr(vision, "depth") else "num_hidden_layers", 1)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    with torch.device("meta"):
        built = NOT_AUTO.get(family, transformers.AutoModel.from_config)(vision)
    layer = next(each for each in built.modules() if type(each).__name__.endswith("Attention"))
    (spec,) = towers_of(read_model(str(tmp_path)))
    assert (spec.q_heads, spec.head_dim) == (layer.num_heads, layer.head_dim)


@pytest.mark.parametrize(("tp", "heads", "own"), [(1, 16, 16), (4, 16, 4), (8, 12, 12)])
def test_it_is_ragged_unmasked_and_has_no_cache(tmp_path, tp, heads, own):
    config = GEMMA3_4B | {"vision_config": {"hidden_size": 72 * heads, "num_attention_heads": heads}}
    model = read_model(save(tmp_path, config), tp=tp, kv_dtype=torch.float8_e5m2, servers=list(Server))
    assert towers_of(model) == (sf.AttentionSpec(q_heads=own, kv_heads=own, head_dim=72, page_size=None, causal=False),)
    assert model.notes == ()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"vision_config": None}, "vision_config is null"),
        ({"vision_config": {"hidden_size": 1152}}, "vision_config.num_attention_heads is missing"),
        ({"vision_config": {"hidden_size": 1000, "num_heads": 16}}, "1000, which 16 heads cannot share"),
        ({"vision_config": {"hidden_size": 1600, "num_heads": 16}}, "head_dim is 100, and the kernels take"),
        ({"model_type": "qwen2_vl", "text_config": {}}, "vision_config.embed_dim is missing"),
    ],
)
def test_one_that_cannot_be_read_or_served_is_left_out_with_its_reason(tmp_path, fields, reason):
    model = read_model(save(tmp_path, GEMMA3_4B | fields))
    (note,) = model.notes
    assert (towers_of(model), "leaves out the vision tower" in note, reason in note) == ((), True, True)


def test_no_tower_stops_the_text_from_being_served(tmp_path):
    text = attention_of(read_model(save(tmp_path, GEMMA3_4B)).without_tower())
    names = st.sampled_from(["num_attention_heads", "num_heads", "hidden_size", "head_dim", "headDim"])

    @settings(max_examples=40)
    @given(st.dictionaries(names, JUNK | st.sampled_from([16, 72, 1152, 8192]), max_size=3) | JUNK)
    def check(vision):
        model = read_model(save(tmp_path, GEMMA3_4B | {"vision_config": vision}), dtype=torch.bfloat16)
        assert attention_of(model.without_tower()) == text
        assert len(towers_of(model)) + len(model.notes) == 1

    check()
