"""Masks that show a query later keys: images, prefixes and bidirectional windows, against Transformers' attention."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

import surefoot as sf
from surefoot.integrations.transformers import attention, visibility
from surefoot.integrations.transformers.attention import attention_forward, recording_backends
from surefoot.integrations.transformers.masks import describe_mask
from tests.integrations.models import left_padded, miniature_config, miniature_pair, pair_of
from tests.support import DEVICE

IMAGE = [199] * 4
#: Two images in the longer prompt. The shorter is padded, and ends in its image.
PROMPTS = [[5, *IMAGE, 9, 44, *IMAGE, 3, 17], [7, 150, 21, *IMAGE]]
#: The window is shorter than an image, so it cuts an image's earlier tokens and not its later ones.
TEXT = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
SIGLIP = TOWER | {"image_size": 4, "vision_use_head": False}
PER_LAYER = {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8, "global_head_dim": 32}


def with_images(config):
    stock, ours = pair_of(config, transformers.AutoModelForImageTextToText)
    for name, weight in stock.named_parameters():
        if not weight.any():  # Gemma 3's projector starts at zero, which would hide the tower
            ours.get_parameter(name).data.copy_(weight.data.normal_(std=0.2))
    return stock, ours


def gemma3():
    text = miniature_config("gemma3_text", query_pre_attn_scalar=64, **TEXT)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=SIGLIP, mm_tokens_per_image=4, image_token_index=IMAGE[0]
    )
    inputs = left_padded(PROMPTS)
    inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE[0]).long()
    return *with_images(config), inputs | {"pixel_values": torch.randn(3, 3, 4, 4, device=DEVICE)}


def gemma4(**options):
    text = miniature_config("gemma4_text", use_bidirectional_attention="vision", **TEXT | PER_LAYER | options)
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 8}
    config = transformers.Gemma4Config(text_config=text, vision_config=tower, image_token_id=IMAGE[0])
    inputs = left_padded(PROMPTS)
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE[0]).long()
    patches = [[x, y] for y in range(4) for x in range(4)] + [[-1, -1]] * 4  # the last are padding
    inputs["image_position_ids"] = torch.tensor([patches] * 3, device=DEVICE)
    return *with_images(config), inputs | {"pixel_values": torch.rand(3, 20, 12, device=DEVICE)}


def paligemma():
    config = transformers.PaliGemmaConfig(
        text_config=miniature_config("gemma"), vision_config=SIGLIP, projection_dim=64, image_token_index=IMAGE[0]
    )
    inputs = left_padded([[*IMAGE, 5, 9, 44, 3, 17], [*IMAGE, 7, 150, 21]])
    inputs["token_type_ids"] = torch.tensor([[0] * 7 + [1] * 2, [0] * 9], device=DEVICE)  # the prefix is 0
    return *with_images(config), inputs | {"pixel_values": torch.randn(2, 3, 4, 4, device=DEVICE)}


def assert_same_where_real(found, expected, inputs):
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "build", [gemma3, *(pytest.param(each, marks=pytest.mark.slow("triton")) for each in (gemma4, paligemma))]
)
@torch.no_grad()
def test_the_tower_and_the_text_give_the_stock_logits(backend, monkeypatch, build):
    monkeypatch.setenv("SUREFOOT_ATTENTION", backend)
    stock, ours, inputs = build()
    causal, planned = [], attention._planned
    monkeypatch.setattr(attention, "_planned", lambda mask, *rest: causal.append(mask.causal) or planned(mask, *rest))
    with recording_backends() as backends:
        assert_same_where_real(ours(**inputs).logits, stock(**inputs).logits, inputs)
    assert (backends, causal) == ({backend}, [False, True, True])  # the tower's layer, then the text's two


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("build", [gemma3, gemma4, paligemma])
def test_decoding_goes_on_from_a_prompt_with_images(build, cache):
    *models, inputs = build()
    options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (
        model.generate(**inputs, max_new_tokens=4, do_sample=False, disable_compile=True, **options) for model in models
    )
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("images", [False, True])
@torch.no_grad()
def test_gemma_4_s_layers_that_share_k_and_v_run_on_the_last_tokens(images):
    stock, ours, inputs = gemma4(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=TEXT["layer_types"] * 2)
    inputs = inputs if images else left_padded([list(range(3, 16)), list(range(20, 27))])
    for kept in (0, 1, 5, 50):
        found, expected = (model(**inputs, logits_to_keep=kept).logits[:, -7:] for model in (ours, stock))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "index", [np.s_[:, :, :-1, :], np.s_[:, :, 1:, :], np.s_[:, :, -2::2, :], np.s_[:, :, -1:, 1:], np.s_[:, 0]]
)
def test_any_other_part_of_a_mask_is_refused(index):
    with pytest.raises(sf.InputError, match="computes with its attention mask itself"):
        describe_mask(batch_size=1, q_length=4, kv_length=4, device=DEVICE)[index]


@torch.no_grad()
def test_an_image_s_mask_compiles_whole():
    torch.compiler.reset()
    stock, ours, inputs = gemma3()
    del inputs["pixel_values"]  # the token types alone make the mask
    found = torch.compile(ours, fullgraph=True, backend="eager")(**inputs, use_cache=False).logits
    assert_same_where_real(found, stock(**inputs).logits, inputs)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
        ("gemma3_text", TEXT | {"use_bidirectional_attention": True}),  # EmbeddingGemma
    ],
)
@torch.no_grad()
def test_a_window_in_both_directions(family, options, side):
    inputs = left_padded([list(range(3, 16)), list(range(20, 27))])
    inputs = {name: tensor.flip(1) if side == "right" else tensor for name, tensor in inputs.items()}
    stock, ours = miniature_pair(family, transformers.AutoModel, **options)
    assert_same_where_real(ours(**inputs).last_hidden_state, stock(**inputs).last_hidden_state, inputs)


def attend_under(visible, real, window, q, k, v):
    """As a layer does. ``visible`` is [keys, keys], and the queries are the last of the keys."""
    sizes = {"batch_size": 1, "q_length": q.shape[2], "kv_length": len(real), "q_offset": len(real) - q.shape[2]}
    mask = describe_mask(
        **sizes, mask_function=lambda _, __, row, key: visible[row, key], attention_mask=real[None], device=DEVICE
    )
    return attention_forward(torch.nn.Module(), q, k, v, mask, sliding_window=window)[0].transpose(1, 2)


@settings(max_examples=80)
@given(keys=st.integers(1, 7), window=st.none() | st.integers(1, 4), data=st.data())
def test_a_mask_is_served_exactly_or_refused(keys, window, data):
    slots, slot = torch.arange(keys, device=DEVICE), st.integers(0, keys - 1)
    stops = slots.new_tensor(data.draw(st.lists(st.integers(0, keys), min_size=keys, max_size=keys)))
    visible = (slots < stops.maximum(slots + 1)[:, None]) & (slots > slots[:, None] - (window or keys))
    flips = data.draw(st.lists(st.tuples(slot, slot), max_size=2))
    for pair in flips:
        visible[pair] = ~visible[pair]
    first_real, last_real = sorted(data.draw(st.tuples(slot, slot)))
    real, cached = (slots >= first_real) & (slots <= last_real), data.draw(slot)
    q, k, v = torch.randn(3, 1, 2, keys, 16, device=DEVICE)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(visibility, "_PAIRS_AT_ONCE", 2 * keys)
        try:
            found = attend_under(visible, real, window, q[:, :, cached:], k, v)
        except sf.InputError:
            assert flips
            return
    expected = (q @ k.mT / 4).masked_fill(~(visible & real), -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(found[:, :, real[cached:]], expected[:, :, real & (slots >= cached)])


def test_a_prefix_that_reaches_back_past_the_window_is_refused():
    """PaliGemma 2 adds its prefix after the window, where Gemma 3 and 4 apply the window last."""
    prefix = masking_utils.blockwise_overlay(torch.tensor([[0] * 5 + [-1]], device=DEVICE))
    function = masking_utils.or_masks(masking_utils.sliding_window_causal_mask_function(3), prefix)
    mask = describe_mask(batch_size=1, q_length=6, kv_length=6, mask_function=function, local_size=3, device=DEVICE)
    with pytest.raises(sf.InputError, match="prefix that reaches back past the window"):
        attention_forward(torch.nn.Module(), *torch.randn(3, 1, 2, 6, 16, device=DEVICE), mask)


@pytest.mark.parametrize(("queries", "keys"), [(3, 6), (6, 3)])
def test_an_overlay_on_cross_attention_is_refused(queries, keys):
    function = masking_utils.and_masks(masking_utils.bidirectional_mask_function)
    mask = describe_mask(batch_size=1, q_length=queries, kv_length=keys, mask_function=function, device=DEVICE)
    q, k, v = (torch.randn(1, 2, length, 16, device=DEVICE) for length in (queries, keys, keys))
    with pytest.raises(sf.InputError, match="not one run that includes its own"):
        attention_forward(torch.nn.Module(), q, k, v, mask)
