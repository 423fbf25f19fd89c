"""Images, encoders and other masks that are not causal, under real vLLM and against Transformers."""

import os
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from PIL import Image

from tests.attention import reference
from tests.attention.scenario import Scenario
from tests.integrations.models import miniature_config, save_with_tokenizer
from tests.support import DEVICE, HAS_HOPPER
from tests.vllm import engine
from tests.vllm.test_generation import KERNELS, PROMPTS
from tests.vllm.test_takeover import TOLERANCES

_SPECIAL = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_WORDS = [*map(str, range(190)), *("\n" * count for count in range(1, 5)), *_SPECIAL.values()]
BREAK, START, END, SOFT = (_WORDS.index(word) for word in ("\n\n", *_SPECIAL.values()))
PER_IMAGE = 16
#: From where `make test-vllm` puts it.
WITH_TORCHVISION = {
    "PYTHONPATH": os.pathsep.join([engine.environment().get("PYTHONPATH", "."), f"{sys.prefix}/vision"])
}


def gemma3_with_a_tower(folder):
    text = miniature_config("gemma3_text", sliding_window=20, layer_types=["sliding_attention", "full_attention"])
    vision = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=PER_IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
        image_token_index=SOFT,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.03 if "embed_tokens" in name else 0.15)
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(path := folder / "model.safetensors")  # named as in Google's checkpoints
    names = {name: re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name) for name in weights}
    safetensors.torch.save_file({names[name]: weight for name, weight in weights.items()}, path)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=_SPECIAL)
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=PER_IMAGE).save_pretrained(folder)
    return model, pixels


def error_with_images(model, pixels, prompt, paths, result, sees_ahead=True):
    image = [BREAK, START, *[SOFT] * PER_IMAGE, END, BREAK]
    expanded = [each for token in prompt for each in (image if token == START else [token])]
    ids = torch.tensor([expanded + result["tokens"]])
    inputs = pixels([Image.open(path) for path in paths], return_tensors="pt") if paths else {}
    with torch.no_grad():
        logits = model(ids, pixel_values=inputs.get("pixel_values"), token_type_ids=(ids == SOFT) * sees_ahead).logits
    rows = logits[0, len(expanded) - 1 :].log_softmax(-1)
    steps = zip(result["logprobs"], rows, strict=False)
    return max(abs(value - row[int(token)].item()) for step, row in steps for token, value in step.items())


@pytest.mark.parametrize("backend", ["SUREFOOT", "CUSTOM"])
def test_gemma3_with_images(tmp_path, backend):
    """Two images, a request with none, and one whose image comes in its second chunk."""
    model, pixels = gemma3_with_a_tower(tmp_path)
    paths = [str(tmp_path / f"{seed}.png") for seed in range(3)]
    for seed, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    prompts = [([5, START, 7, 8, START, 9], paths[:2]), ([7, 150, 9], []), ([*range(3, 60), START, 4], paths[2:])]
    requests = [(ids, {"temperature": 0, "max_tokens": 3, "logprobs": 3, "images": own}) for ids, own in prompts]
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 48, "limit_mm_per_prompt": {"image": 2}}
    env = WITH_TORCHVISION | (KERNELS if backend == "SUREFOOT" else {})
    (results,), log = engine.run(tmp_path, [requests], env, attention_backend=backend, **options)

    for (prompt, own), result in zip(prompts, results, strict=True):
        assert error_with_images(model, pixels, prompt, own, result) < TOLERANCES["float32"]
    assert error_with_images(model, pixels, *prompts[0], results[0], sees_ahead=False) > 0.01
    assert ("attention layers (2)" in log) == (backend == "SUREFOOT")
    assert ("attention layers of towers (1)" in log) == (backend == "SUREFOOT" and not HAS_HOPPER)


@pytest.mark.parametrize(
    ("family", "overrides", "backend"),
    [
        ("modernbert", {"local_attention": 12, "cls_token_id": 1, "sep_token_id": 2}, "CUSTOM"),
        ("qwen3", {"is_causal": False}, "SUREFOOT"),
    ],
    ids=["windows in both directions", "a decoder made an encoder"],
)
def test_an_encoder(tmp_path, family, overrides, backend):
    config = miniature_config(family, **overrides)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    save_with_tokenizer(model, tmp_path)
    options = {
        "skip_tokenizer_init": False,
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
        "max_num_batched_tokens": 128,
        "max_model_len": 128,
    }
    (results,), log = engine.run(
        tmp_path, [[(ids, {}) for ids in PROMPTS]], KERNELS, attention_backend=backend, **options
    )
    for ids, result in zip(PROMPTS, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([ids])).last_hidden_state[0], dim=-1)
        torch.testing.assert_close(torch.tensor(result["hidden"]), expected, atol=TOLERANCES["float32"], rtol=0)
    assert "Surefoot: attention triton," in log


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("causal", [False, [False, True, False]], ids=["none is causal", "one is causal"])
def test_queries_that_see_ahead_in_a_cache(window, causal):
    """As DFlash's drafts do. With a window, one sees as far ahead as back."""
    from surefoot.integrations.vllm.masks import GroupStep
    from surefoot.ops.attention.exports import StepPlanner

    case = Scenario([(9, 30), (9, 12), (20, 20)], dtype=torch.float32, padding=2)
    spec = replace(case.spec(), window=window)
    planner, forward_pass = StepPlanner(spec, case.limits(), case.q.device), object()
    planner.ready_for(GroupStep(case.batch), forward_pass)  # a causal group's plan must not serve this one
    group = GroupStep(case.batch, causal=causal and torch.tensor(causal, device=DEVICE))
    out = planner.ready_for(group.for_layer(spec, len(case.q), False, forward_pass), forward_pass)(case.q, case.cache)

    for request, (queries, keys) in enumerate(case.requests):
        k, v = case.keys_and_values(request)
        for row, position in enumerate(range(keys - queries, keys), case.edges[request]):
            reach = window or keys
            seen = slice(max(0, position + 1 - reach), position + (1 if causal and causal[request] else reach))
            expected, _ = reference.attention(case.q[row, None], k[seen], v[seen], causal=False)
            reference.assert_close(out[row, None], expected)
