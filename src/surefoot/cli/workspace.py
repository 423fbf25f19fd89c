"""`surefoot workspace`."""

from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import options
from surefoot.cli.terminal import write, write_json

if TYPE_CHECKING:
    from surefoot.deploy.memory import Memory
    from surefoot.deploy.model import Model

_PURPOSES = {"partial_results": "partial results of split tiles", "plan": "the plan"}


def workspace(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    target: Annotated[str | None, typer.Option(help="A GPU's name. Default: this host's, else h100.")] = None,
    max_requests: options.MaxRequests = 256,
    max_tokens: options.MaxTokens = 8192,
    max_context: options.MaxContext = 131072,
    tp: options.Tp = 1,
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = "auto",
    page_size: options.PageSize = 16,
    batch_invariant: options.BatchInvariant = False,
    as_json: options.Json = False,
) -> None:
    """Print the exact bytes that Surefoot takes on each GPU to serve a model, and what they are for."""
    from surefoot.attention.spec import Limits
    from surefoot.deploy.deployment import Deployment, record_spec
    from surefoot.deploy.memory import memory_for

    gpu = options.parse_target(target) if target is not None else options.local_gpu() or options.parse_target("h100")
    limits = Limits(max_requests=max_requests, max_tokens=max_tokens, max_context=max_context)
    served = options.model_from(model, tp, dtype, kv_dtype, page_size, batch_invariant)
    memory = memory_for(Deployment.of(served, gpu), limits)
    total = memory.attention_bytes + memory.sampler_bytes
    if as_json:
        attention = [
            {"bytes": each.bytes, "parts": each.parts, "layers": served.layers[each.spec], **record_spec(each.spec)}
            for each in memory.workspaces
        ]
        sizes = {"bytes": total, "attention_bytes": memory.attention_bytes, "sampler_bytes": memory.sampler_bytes}
        write_json(sizes | {"target": gpu.name, "attention": attention})
    else:
        write(f"{model} on each {gpu.name}, for {max_requests:,} requests and {max_tokens:,} new tokens in a step:\n")
        for size, purpose in (*_lines(memory, served), (total, f"bytes in all ({total / 2**20:.1f} MiB)")):
            write(f"{size:>15,}  {purpose}\n")


def _lines(memory: "Memory", model: "Model") -> list[tuple[int, str]]:
    from surefoot.deploy.deployment import describe_spec

    lines = []
    for each in memory.workspaces:
        lines.append((each.bytes, f"attention, shared by {model.layers[each.spec]} layers: {describe_spec(each.spec)}"))
        lines += [(size, f"  of which {_PURPOSES[part]}") for part, size in each.parts.items()]
    return [*lines, (memory.sampler_bytes, f"the sampler, for a vocabulary of {model.vocab:,}")]
