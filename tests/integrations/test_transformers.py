"""``attn_implementation="surefoot"`` against Transformers' own attention."""

import pytest
import torch
import transformers

import surefoot as sf
from surefoot.integrations.transformers.attention import attention_forward, recording_backends
from tests.integrations.models import FAMILIES, greedy, left_padded, miniature_pair
from tests.support import DEVICE, HAS_GPU

PROMPTS = [[5, 9, 44, 3, 17, 101, 8, 60, 2], [7, 150, 21]]


def assert_same_states(found, expected, mask):
    torch.testing.assert_close(found[mask.bool()], expected[mask.bool()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_generates_the_stock_logits(backend, monkeypatch, family, cache):
    monkeypatch.setenv("SUREFOOT_ATTENTION", backend)
    options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    with recording_backends() as backends:
        expected, found = (
            model.generate(**left_padded(PROMPTS), max_new_tokens=4, do_sample=False, disable_compile=True, **options)
            for model in miniature_pair(family)
        )
    assert backends == {backend}
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_lone_prompt_grows_past_the_window(cache):
    stock, ours = miniature_pair("gemma2")
    assert greedy(ours, [[4, 5]], 12, cache_implementation=cache, disable_compile=True) == greedy(stock, [[4, 5]], 12)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_a_model_compiles_whole(family):
    torch.compiler.reset()
    stock, ours = miniature_pair(family)
    inputs = left_padded(PROMPTS)
    with torch.no_grad():
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs, use_cache=False).logits
        assert_same_states(found, stock(**inputs).logits, inputs["attention_mask"])


def test_generate_s_own_compiled_decoding():
    torch.compiler.reset()
    stock, ours = miniature_pair("llama")
    config = transformers.CompileConfig(fullgraph=True, **({} if HAS_GPU else {"backend": "aot_eager", "mode": None}))
    config._compile_all_devices = True
    assert greedy(ours, PROMPTS, 6, cache_implementation="static", compile_config=config) == greedy(stock, PROMPTS, 6)
    assert hasattr(ours, "_compiled_call")


@pytest.mark.parametrize(("family", "auto"), [("mistral", transformers.AutoModel), ("bert", transformers.AutoModel)])
def test_padding_on_the_right_leaves_the_real_tokens_right(family, auto):
    inputs = {name: tensor.flip(1) for name, tensor in left_padded(PROMPTS).items()}
    expected, found = (model(**inputs).last_hidden_state for model in miniature_pair(family, auto))
    assert_same_states(found, expected, inputs["attention_mask"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": [[1, 1, 0, 1]]}, "gap between real tokens"),
        ({"attention_mask": [[[[True] * 4] * 4]]}, "custom masks"),
        ({"position_ids": [[0, 1, 0, 1]]}, "packed sequences"),
    ],
)
def test_a_mask_that_cannot_be_served_is_refused(inputs, message):
    tensors = {
        name: torch.tensor(value, device=DEVICE) for name, value in ({"input_ids": [[1, 2, 3, 4]]} | inputs).items()
    }
    with pytest.raises(sf.InputError, match=message):
        miniature_pair("llama")[1](**tensors, use_cache=False)


def test_chunked_attention_is_served_until_it_differs_from_a_window():
    stock, ours = miniature_pair("llama4_text", attention_chunk_size=6, intermediate_size_mlp=64, num_local_experts=2)
    short = left_padded([[3, 4, 5, 6]])
    assert_same_states(ours(**short).logits, stock(**short).logits, short["attention_mask"])
    with pytest.raises(sf.InputError, match="chunked attention"):
        ours(**left_padded(PROMPTS[:1]))


def test_sparse_mla_is_refused():
    latent = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    indexer = {"index_topk": 4, "index_head_dim": 32, "index_n_heads": 2}
    _, ours = miniature_pair("deepseek_v32", num_key_value_heads=4, **latent, **indexer)
    # In some releases the indexer reads the mask before any attention is called.
    with pytest.raises(sf.InputError, match=r"sparse attention|computes with its attention mask itself"):
        ours(**left_padded(PROMPTS))
    q, k, v = torch.randn(3, 1, 2, 5, 16, device=DEVICE)
    with pytest.raises(sf.InputError, match="sparse attention"):
        attention_forward(torch.nn.Module(), q, k, v, None, indices=torch.zeros(1, 5, 2))


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(16, 12), (12, 16), (576, 520)])
def test_head_sizes_that_no_kernel_takes_are_named(head_dim, v_head_dim):
    q, k, v = (torch.randn(1, 2, 5, size, device=DEVICE) for size in (head_dim, head_dim, v_head_dim))
    with pytest.raises(sf.InputError, match=rf"head dim is {head_dim} \({v_head_dim} in V\)"):
        attention_forward(torch.nn.Module(), q, k, v, None)


@pytest.mark.parametrize("family", ["bloom", "mpt", "xglm"])
def test_a_model_with_attention_of_its_own_is_refused(family):
    with pytest.raises(sf.InputError, match="computes with its attention mask itself"):
        miniature_pair(family)[1](**left_padded(PROMPTS), use_cache=False)


def test_a_compiled_forward_pass_runs_with_gradients_on_but_its_backward_pass_is_refused():
    stock, ours = miniature_pair("llama")
    inputs = left_padded(PROMPTS[:1])
    logits = torch.compile(ours, backend="aot_eager")(**inputs).logits
    assert_same_states(logits, stock(**inputs).logits, inputs["attention_mask"])
    with pytest.raises(sf.InputError, match="no backward pass"):
        logits.sum().backward()


def test_a_model_may_change_the_output_in_place_with_gradients_on():
    q, k, v = torch.randn(3, 1, 2, 5, 16, device=DEVICE, requires_grad=True)
    out, _ = attention_forward(torch.nn.Module(), q, k, v, None)
    doubled = out * 2
    assert torch.equal(out.mul_(2), doubled)


def test_training_is_refused():
    _, ours = miniature_pair("llama", attention_dropout=0.1)
    with pytest.raises(sf.InputError, match="no backward pass"):
        ours(**left_padded(PROMPTS)).logits.sum().backward()
    with pytest.raises(sf.InputError, match=r"dropout is 0\.1"):
        ours.train()(**left_padded(PROMPTS))
