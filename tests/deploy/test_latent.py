"""MLA, and V of another size, as each server runs them. test_model.py holds the library's reading to Transformers."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.deploy.errors import NotServedError
from surefoot.deploy.model import read_model
from surefoot.deploy.servers import Server
from surefoot.ops.linear.operator import OPERATOR as LINEAR
from surefoot.ops.moe.operator import OPERATOR as EXPERTS
from tests.deploy.configs import DEEPSEEK_V3, FP8_BLOCKS, PLAIN, attention_of, save
from tests.deploy.test_projections import shapes
from tests.support import JUNK

FIELDS = "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
LATENT = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
DECOMPRESSED = {"q_heads": 16, "kv_heads": 16, "head_dim": 192, "v_head_dim": 128}
E4M3 = torch.float8_e4m3fn


def test_vllm_caches_the_latent_and_prefills_decompressed_in_16_bits(tmp_path):
    model = read_model(save(tmp_path, DEEPSEEK_V3), tp=8, kv_dtype=E4M3, page_size=64, servers=[Server.VLLM])
    assert attention_of(model) == {
        sf.AttentionSpec(**LATENT, kv_dtype=E4M3): 61,
        sf.AttentionSpec(**DECOMPRESSED, page_size=None): 61,
        sf.AttentionSpec(**DECOMPRESSED, page_size=None, causal=False): 61,
    }


def test_under_batch_invariance_vllm_has_only_the_latent_and_the_library_never_has_it(tmp_path):
    model = read_model(save(tmp_path, DEEPSEEK_V3), tp=8, batch_invariant=True, servers=list(Server))
    assert list(attention_of(model)) == [
        sf.AttentionSpec(**each, batch_invariant=True) for each in (LATENT, DECOMPRESSED)
    ]


@pytest.mark.parametrize(
    ("config", "read_as"),
    [
        ({"model_type": "kimi_k2"}, "deepseek_v3"),
        ({"model_type": "kimi_vl", "text_config": {"kv_lora_rank": 512}}, "deepseek_v2"),
        ({"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2", "kv_lora_rank": 512}}, "deepseek_v3"),
    ],
)
def test_kimi_is_read_as_the_deepseek_that_vllm_takes_it_for(tmp_path, config, read_as):
    kimi, deepseek = (
        read_model(save(tmp_path, each), servers=[Server.VLLM]) for each in (config, {"model_type": read_as})
    )
    assert (attention_of(kimi), kimi.linear, kimi.experts) == (
        attention_of(deepseek),
        deepseek.linear,
        deepseek.experts,
    )


@pytest.mark.parametrize(
    ("q_rank", "down_and_q"),
    [(1536, {(2112, 7168): 61, (3072, 1536): 61}), (None, {(576, 7168): 61, (3072, 7168): 61})],
)
def test_the_layers_are_fused_and_divided_as_in_vllm(tmp_path, q_rank, down_and_q):
    config = DEEPSEEK_V3 | {"q_lora_rank": q_rank, "quantization_config": FP8_BLOCKS}
    model = read_model(save(tmp_path, config), tp=8, servers=[Server.VLLM])
    kv_b_and_o = {(4096, 512): 61, (7168, 2048): 61}
    dense, shared = {(4608, 7168): 3, (7168, 2304): 3}, {(512, 7168): 58, (7168, 256): 58}
    assert shapes(model) == down_and_q | kv_b_and_o | dense | shared | {(16160, 7168): 1}
    assert LINEAR.left_out(model) == ("the routers",)
    assert [(each[:4], count) for each, count in model.experts.items()] == [((256, 8, 7168, 256), 58)]
    assert (len(EXPERTS.specs_for(model)), EXPERTS.left_out(model)) == (1, ())


def test_mlps_that_cannot_be_read_are_named(tmp_path):
    model = read_model(save(tmp_path, DEEPSEEK_V3 | {"n_shared_experts": "one"}))
    assert LINEAR.left_out(model) == ("the dense MLPs, the routers and any shared experts (n_shared_experts is 'one')",)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mimo_v2_flash"}, "v_head_dim is 128 and its head_dim is 192.* backend of its own"),
        (PLAIN | {"v_head_dim": 32}, "v_head_dim is 32 and its head_dim is 64"),
        (DEEPSEEK_V3 | {"kv_lora_rank": 1024}, "kv_lora_rank.* 1088 columns in K and 1024 in V"),
    ],
)
def test_what_only_the_library_serves_is_refused_for_vllm_alone(tmp_path, config, reason):
    name = save(tmp_path, config)
    with pytest.raises(NotServedError, match=f"{reason}.*--server library"):
        read_model(name, servers=[Server.VLLM])
    for_any = read_model(name, servers=list(Server))
    assert attention_of(for_any) == attention_of(read_model(name))
    assert re.search(f"not for vLLM: .*{reason}", for_any.notes[-1])


def test_a_field_that_is_no_size_is_named(tmp_path):
    no_sizes = JUNK.filter(lambda value: isinstance(value, bool) or not isinstance(value, int | float))

    @settings(max_examples=40)
    @given(st.sampled_from(FIELDS), no_sizes | st.sampled_from([0, -64, 1.5, 2**31]))
    def check(field, value):
        if (field, value) != ("q_lora_rank", None):
            with pytest.raises(sf.InputError, match=f"{field} is .*it must be an integer"):
                read_model(save(tmp_path, DEEPSEEK_V3 | {field: value}), servers=list(Server))

    check()


def test_any_sizes_give_the_specs_of_their_sums(tmp_path):
    @settings(max_examples=25)
    @given(st.tuples(*[st.integers(1, 8).map(lambda eighths: 8 * eighths)] * 5), st.sampled_from([1, 2, 32, 128]))
    def check(sizes, tp):
        rank, _, nope, rope, v = sizes
        config = DEEPSEEK_V3 | dict(zip(FIELDS, sizes, strict=True))
        specs = attention_of(read_model(save(tmp_path, config), tp=tp, servers=[Server.VLLM]))
        heads = 128 // tp
        expected = [(heads, 1, rank + rope, rank), *[(heads, heads, nope + rope, v)] * 2]
        assert [(spec.q_heads, spec.kv_heads, spec.head_dim, spec.value_dim) for spec in specs] == expected

    check()
