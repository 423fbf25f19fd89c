"""`surefoot generate`."""

import importlib.util
import logging
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli.options import MODEL_HELP, parse_dtype
from surefoot.cli.prompts import Prompt, gather_prompts
from surefoot.cli.terminal import log, write, write_json
from surefoot.errors import InputError, SurefootError, failure, warn

if TYPE_CHECKING:
    from surefoot.integrations.transformers.generation import Generation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(
    prompt: Annotated[list[str] | None, typer.Argument(metavar="PROMPT...", help="Several run in batches.")] = None,
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = DEFAULT_MODEL,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="One prompt to a line; - is stdin.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, max=1 << 20)] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=-1, max=2**31 - 1, help="0 is off.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="1 is off.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="0 is off.")] = None,
    seed: Annotated[int | None, typer.Option(min=-(2**63), max=2**64 - 1, help="Makes sampling repeat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16; auto is float32 on a CPU.")] = "auto",
    graphs: Annotated[bool, typer.Option(help="Decode by replaying a CUDA graph, on a GPU.")] = True,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Batch-invariant attention and, on a GPU, linear layers.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help='One line per prompt, with "text" and "token_ids".')] = False,
) -> None:
    """Generate text through Surefoot's kernels. Sampling options default to the model's own."""
    asked = gather_prompts(prompt or [], prompts)
    asked_dtype = parse_dtype("--dtype", dtype)
    if importlib.util.find_spec("transformers") is None:
        raise SurefootError("surefoot generate needs Transformers: pip install 'transformers>=5.17'.")

    import torch
    import transformers

    from surefoot.integrations.transformers import generation, loading
    from surefoot.integrations.transformers.answering import answer_in_order
    from surefoot.integrations.transformers.capacity import Capacity
    from surefoot.integrations.transformers.layers import layer_backends

    transformers.logging.set_verbosity(logging.CRITICAL)  # its errors quote the config raw, and are raised as well
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network, tokenizer = loading.load(model, device, asked_dtype, batch_invariant=batch_invariant)
    sampling = generation.Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    capacity = Capacity.of(network)
    encoded = []
    for each in asked:
        encoded.append(_encode(tokenizer, each, raw))
        capacity.check(each.name, encoded[-1])
    stream = _Stream(tokenizer) if len(asked) == 1 and not as_json else None
    runs = []

    def run(batch: Sequence[Sequence[int]]) -> "Generation":
        options: dict[str, Any] = {"graphs": graphs, "tokenizer": tokenizer, "on_token": stream}
        runs.append(generation.generate(network, batch, sampling, max_new_tokens=max_new_tokens, **options))
        return runs[-1]

    unanswered = 0
    for index, token_ids, problem in answer_in_order(encoded, run, capacity.longest_padded(max_new_tokens)):
        if problem:
            unanswered += 1
            if stream and stream.shown:
                write("\n")
            log(f"{asked[index].name} has no answer. {problem}")
            continue
        _print_answer(asked[index], _decode(tokenizer, token_ids), token_ids, stream, as_json)
        if len(token_ids) == capacity.room(len(encoded[index]), max_new_tokens) < max_new_tokens:
            warn(
                f"{asked[index].name} leaves room for only {len(token_ids):,} new tokens in the model's context of "
                f"{capacity.context:,}, so its answer ends there."
            )
    if unanswered < len(asked):
        place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
        log(_closing_line(runs, layer_backends(network), place))
    if unanswered:
        raise typer.Exit(1)


class _Stream:
    """Prints one answer as its tokens arrive."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self.shown = 0  # characters

    def __call__(self, row: int, token: int) -> None:
        self._token_ids.append(token)
        text = _decode(self._tokenizer, self._token_ids).rstrip("\ufffd")  # a character may span tokens
        write(text[self.shown :])
        self.shown = max(self.shown, len(text))


def _print_answer(prompt: Prompt, text: str, token_ids: list[int], stream: _Stream | None, as_json: bool) -> None:
    if as_json:
        write_json({"prompt": prompt.text, "text": text, "token_ids": token_ids})
    elif stream:
        write(text[stream.shown :] + "\n")
    else:
        write(f"> {prompt.text}\n{text}\n\n")


def _encode(tokenizer: Any, prompt: Prompt, raw: bool) -> Sequence[int]:
    """Packed, since every prompt of a large file is held at once."""
    if raw or not tokenizer.chat_template:
        return array("i", tokenizer.encode(prompt.text))
    chat = [{"role": "user", "content": prompt.text}]
    try:
        return array("i", tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(
            f"{prompt.name}: the model's chat template failed ({failure(error)}). --raw skips it."
        ) from error


def _decode(tokenizer: Any, token_ids: list[int]) -> str:
    return str(tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _closing_line(runs: "list[Generation]", layers: dict[str, str], place: str) -> str:
    tokens = sum(len(token_ids) for run in runs for token_ids in run.token_ids)
    others = "".join(f", {kind}: {backend}" for kind, backend in layers.items())
    graphs = ", CUDA graphs" if any(run.graphed for run in runs) else ""
    return (
        f"[attention: {runs[0].attention_backend}, sampler: {runs[0].sampler_backend}{others}{graphs}; "
        f"{tokens} tokens at {tokens / sum(run.seconds for run in runs):.1f} tokens/s on {place}]"
    )
