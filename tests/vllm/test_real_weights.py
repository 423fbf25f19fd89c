"""SmolLM2 and its fp8 checkpoints: with SUREFOOT, logprobs are as close to a float32 run as with vLLM's own layers."""

import functools

import pytest
import torch
import transformers

from tests.vllm import checkpoints, engine
from tests.vllm.test_generation import STORY

pytestmark = [pytest.mark.hub, checkpoints.NEEDS_FP8]

TEXT = STORY + (
    " walked home along the river, counting the boats. One winter the clock stopped, and nobody in the village knew "
    "when to open the bakery, ring the school bell or light the lamps. The daughter climbed the tower with a lantern "
    "and a box of tools. Between two of the largest wheels she found a family of mice, asleep in a nest of wool. She "
    "carried them down to the barn, oiled the gears, and set the hands by the stars. In the morning the bell rang at "
    "seven, as it always had, and her father gave her the key to the workshop."
)
#: vLLM's own attention is interpreted on a CPU, and too slow. There its layers get ours, which only helps them.
STOCK = None if engine.HAS_GPU else "CUSTOM"
#: Both round at the same places, but not to the same values, so their mean errors differ by chance.
CHANCE = 1.25


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Gives the mean error of the text's logprobs, and the log."""
    source, model = tmp_path_factory.mktemp("float32"), checkpoints.widened()
    ids = transformers.AutoTokenizer.from_pretrained(checkpoints.SMOLLM)(TEXT, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        exact = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).flatten()
    assert exact.mean() > -3.5  # so the widened model still speaks English
    model.save_pretrained(source)

    @functools.cache
    def written(form):
        checkpoints.WRITERS[form](source, folder := tmp_path_factory.mktemp("checkpoint"), ids)
        return folder

    def measure(form, backend, ranks):
        request = ids[0].tolist(), {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        options = {"attention_backend": backend, "tensor_parallel_size": ranks, "max_num_batched_tokens": 256}
        ((result,),), log = engine.run(written(form), [[request]], dtype="bfloat16", **options)
        return (torch.tensor(result["prompt"]) - exact).abs().mean().item(), log

    return measure


TWO_RANKS = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.mark.parametrize(
    ("form", "ranks"),
    [*((form, 1) for form in checkpoints.WRITERS), pytest.param("fp8 blocks", 2, marks=TWO_RANKS)],
)
def test_smollm2_is_as_close_to_float32_as_with_vllm_s_own_layers(measured, form, ranks):
    (ours, log), (theirs, _) = (measured(form, backend, ranks) for backend in ("SUREFOOT", STOCK))
    print(f"{form} on {ranks}: the mean error is {ours:.4f}, and vLLM's {theirs:.4f}")
    assert ours < CHANCE * theirs < 0.3
    assert "Surefoot leaves" not in log
    assert "linear layers (121)" in log if form == "bfloat16" else "fp8 linear layers (120)" in log
    assert ("norms with the rounding to fp8 (60)" in log) == (form != "bfloat16")
