"""Records the benchmark's real logits: ``python -m surefoot.bench.record_logits OUT.npz``. Needs Transformers."""

import sys
from pathlib import Path

import numpy
import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = (
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that reverses a list.",
    "Why is the sky blue?",
)
_STEPS = 48  # for each prompt
_ROWS = 8  # as many as a graph has calls, so that a batch of one meets each once


def generated_logits() -> Tensor:
    """``[steps, vocab]``: the raw logits of each step of the model's sampled replies."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    steps = []
    for prompt in _PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        steps += model.generate(
            **inputs, max_new_tokens=_STEPS, do_sample=True, output_logits=True, return_dict_in_generate=True
        ).logits
    return torch.cat(steps)


def save(steps: Tensor, path: Path) -> None:
    """Keeps rows evenly spaced from the most confident step to the least. NumPy has no bfloat16, so it gets bits."""
    by_entropy = torch.special.entr(steps.softmax(-1)).sum(-1).argsort()
    rows = steps[by_entropy[torch.linspace(0, len(steps) - 1, _ROWS).round().long()]]
    numpy.savez_compressed(path, bits=rows.bfloat16().view(torch.int16).numpy())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    save(generated_logits(), Path(sys.argv[1]))
