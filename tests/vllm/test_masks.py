"""Images, encoders and other masks that are not causal, under real vLLM and against Transformers."""

import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from PIL import Image

import surefoot as sf
from tests.attention import reference
from tests.attention.scenario import Scenario
from tests.integrations.models import miniature_config, save_with_tokenizer
from tests.support import DEVICE, HAS_HOPPER, ints
from tests.vllm import engine
from tests.vllm.test_generation import KERNELS, PROMPTS, TEXTS
from tests.vllm.test_takeover import TOLERANCES

_SPECIAL = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}
_WORDS = [*map(str, range(180)), *("\n" * count for count in range(1, 5)), *_SPECIAL.values()]
BREAK, START, END, SOFT = (_WORDS.index(word) for word in ("\n\n", "<boi>", "<eoi>", "<image>"))
IMAGE = -1  # in a prompt
_TEXT = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


class WithImages:
    """A miniature, saved with its processor."""

    def __init__(self, folder):
        config = self.config()
        self.model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, 0.03 if "embed_tokens" in name else 0.15)
        self.model.save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
        special = {"extra_special_tokens": _SPECIAL, "pad_token": "0"}
        self.processor = self.processor_with(transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special))
        self.processor.save_pretrained(folder)

    def request(self, prompt, paths):
        options = {"temperature": 0, "max_tokens": 3, "logprobs": 3, "images": paths}
        return [self.placeholder if token == IMAGE else token for token in prompt], options

    def error(self, prompt, paths, result, sees_ahead=True):
        expanded = [each for token in prompt for each in (self.image if token == IMAGE else [token])]
        ids, images = torch.tensor([expanded + result["tokens"]]), [Image.open(path) for path in paths]
        pixels = self.processor.image_processor(images, return_tensors="pt") if images else {}
        inputs = {name: pixels[name] for name in ("pixel_values", "image_position_ids") if name in pixels}
        with torch.no_grad():
            logits = self.model(ids, **inputs, **{self.types: (ids == SOFT).long() * sees_ahead}).logits
        steps = zip(result["logprobs"], logits[0, len(expanded) - 1 :].log_softmax(-1), strict=False)
        return max(abs(value - row[int(token)].item()) for step, row in steps for token, value in step.items())


class Gemma3(WithImages):
    placeholder, image, types, side = START, (BREAK, START, *[SOFT] * 16, END, BREAK), "token_type_ids", 32

    def __init__(self, folder):
        super().__init__(folder)
        weights = safetensors.torch.load_file(path := folder / "model.safetensors")  # vLLM wants Google's names
        names = {name: re.sub(r"^(vision_tower\.)(?!vision_model)", r"\1vision_model.", name) for name in weights}
        safetensors.torch.save_file({names[name]: weight for name, weight in weights.items()}, path)

    def config(self):
        return transformers.Gemma3Config(
            text_config=miniature_config("gemma3_text", **_TEXT),
            vision_config=_TOWER | {"image_size": self.side, "vision_use_head": False},
            mm_tokens_per_image=16,
            boi_token_index=START,
            eoi_token_index=END,
            image_token_index=SOFT,
        )

    def processor_with(self, tokenizer):
        pixels = transformers.Gemma3ImageProcessor(size={"height": self.side, "width": self.side})
        return transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=16)


class Gemma4(WithImages):
    """An image is longer than the window, and the layers without a window stay causal."""

    placeholder, image, types, side = SOFT, (START, *[SOFT] * 64, END), "mm_token_type_ids", 64

    def config(self):
        per_layer = {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
        tower = {"num_key_value_heads": 2, "head_dim": 24, "pooling_kernel_size": 2, "default_output_length": 70}
        return transformers.Gemma4Config(
            text_config=miniature_config("gemma4_text", use_bidirectional_attention="vision", **_TEXT | per_layer),
            vision_config=_TOWER | tower | {"position_embedding_size": 32},
            boi_token_id=START,
            eoi_token_id=END,
            image_token_id=SOFT,
        )

    def processor_with(self, tokenizer):
        sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        pixels, frames = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
        sounds = transformers.Gemma4AudioFeatureExtractor()
        return transformers.Gemma4Processor(sounds, pixels, tokenizer, frames, image_seq_length=70)


@pytest.mark.parametrize(("family", "backend"), [(Gemma3, "SUREFOOT"), (Gemma4, "CUSTOM")])
def test_images(tmp_path, family, backend):
    """Two images, a request with none, and one whose image comes in its second chunk."""
    gemma, paths = family(tmp_path), [str(tmp_path / f"{seed}.png") for seed in range(3)]
    for seed, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (gemma.side, gemma.side, 3), np.uint8)).save(path)
    prompts = [([5, IMAGE, 7, 8, IMAGE, 9], paths[:2]), ([7, 150, 9], []), ([*range(3, 90), IMAGE, 4], paths[2:])]
    options = {"max_num_batched_tokens": 80, "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0}}
    options |= {"attention_backend": backend, "skip_tokenizer_init": False}
    options["disable_chunked_mm_input"] = True  # as on a GPU: an image's later keys must be there to be seen
    is_whole, requests = backend == "SUREFOOT", [gemma.request(*prompt) for prompt in prompts]
    (results,), log = engine.run(tmp_path, [requests], KERNELS if is_whole else None, **options)

    for prompt, result in zip(prompts, results, strict=True):
        assert gemma.error(*prompt, result) < TOLERANCES["float32"]
    assert gemma.error(*prompts[0], results[0], sees_ahead=False) > 0.01
    assert ("attention layers (2)" in log) == is_whole
    assert ("attention layers of towers (1)" in log) == (is_whole and not HAS_HOPPER)


@pytest.mark.hub
def test_a_real_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    prompts = transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    assert_embeds_like(transformers.AutoModel.from_pretrained(name), name, prompts, None, "SUREFOOT")


def assert_embeds_like(model, source, prompts, env, backend):
    """On Hopper, SUREFOOT would leave these to vLLM."""
    options = {"runner": "pooling", "pooler_config": {"task": "token_embed"}, "skip_tokenizer_init": False}
    options |= {
        "max_num_batched_tokens": 128,
        "max_model_len": 128,
        "attention_backend": "CUSTOM" if HAS_HOPPER else backend,
    }
    (results,), log = engine.run(source, [[(ids, {}) for ids in prompts]], env, **options)
    for ids, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([ids])).last_hidden_state[0], dim=-1)
        torch.testing.assert_close(torch.tensor(result["hidden"]), expected, atol=TOLERANCES["float32"], rtol=0)
    assert re.search("Surefoot: attention (triton|torch),", log)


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
    assert_embeds_like(model, tmp_path, PROMPTS, KERNELS, backend)


def test_an_encoder_s_step_that_vllm_calls_causal():
    """It does unless the model uses its class for encoders, and the block table is a dummy."""
    from surefoot.integrations.vllm.masks import GroupStep
    from surefoot.ops.attention.exports import StepPlanner

    q, k, v = torch.randn(3, 12, 2, 16, device=DEVICE)
    spec = sf.AttentionSpec(q_heads=2, kv_heads=2, head_dim=16, page_size=None, dtype=q.dtype, causal=False)
    step = GroupStep(sf.Batch(ints([0, 5, 12]), ints([5, 7]), ints([[0], [0]]))).for_layer(spec, 12, True, "pass")
    out = StepPlanner(spec, sf.Limits(), q.device).ready_for(step, "pass")(q, sf.KVCache(k[None], v[None]))
    for rows in (slice(5), slice(5, 12)):
        reference.assert_close(out[rows], reference.attention(q[rows], k[rows], v[rows], causal=False)[0])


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
