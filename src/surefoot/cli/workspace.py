"""`surefoot workspace`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli import options
from surefoot.cli.terminal import log, write, write_json

if TYPE_CHECKING:
    from surefoot.deploy.memory import Workspace

_OPTIONAL_UNDER_VLLM = (
    "With --attention-backend SUREFOOT, a call also takes up to this from PyTorch's allocator, and vLLM counts it as "
    "activations"
)
_OPTIONAL_ELSEWHERE = (
    "And if they are called, this workspace, or with max_tokens=None up to this from PyTorch's allocator at each call"
)


def workspace(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    target: Annotated[
        str | None, typer.Option(help="A GPU or an architecture. Default: this host's, else h100.")
    ] = None,
    max_requests: options.MaxRequests = 256,
    max_tokens: options.MaxTokens = 8192,
    max_context: options.MaxContext = 131072,
    tp: options.Tp = 1,
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = "auto",
    page_size: options.PageSize = 16,
    batch_invariant: options.BatchInvariant = False,
    server: options.ServerName = None,
    as_json: options.Json = False,
) -> None:
    """Print the exact bytes that Surefoot takes on each GPU to serve a model, and what they are for."""
    from surefoot.deploy.deployment import Deployment, layers_of
    from surefoot.deploy.memory import allocated, memory_for
    from surefoot.deploy.servers import VLLM_PAGE_SIZE, Server, limits_under
    from surefoot.devices import products_of
    from surefoot.ops import operators
    from surefoot.ops.limits import Limits

    gpu = options.parse_target(target) if target is not None else options.local_gpu() or options.parse_target("h100")
    limits = Limits(max_requests=max_requests, max_tokens=max_tokens, max_context=max_context)
    usual = Server.VLLM if page_size == VLLM_PAGE_SIZE else Server.LIBRARY
    runner = usual if server is None else options.parse_server(server)
    if server is None and runner is Server.LIBRARY:
        log(f"warning: vLLM has pages of {VLLM_PAGE_SIZE}, whatever --block-size is; for it, give --server vllm.")
    served = options.model_from(model, tp, dtype, kv_dtype, page_size, batch_invariant, [runner])
    if served.tower:
        log("warning: The size leaves out the vision tower, since the limits do not count the patches of images.")
    served = replace(served, tower=None, also=())  # a server runs it in one way, and a softcap takes no memory
    layers, memory = layers_of(served), memory_for(Deployment.of(served, gpu), limits_under(runner, served, limits))
    taken = allocated(memory)
    required = [each for each in taken if not each.operator.is_optional]
    total = sum(each.bytes for each in required)
    if gpu.is_architecture:
        log(
            f"warning: The size grows with a GPU's SMs, so this is an upper bound, for the {gpu.sms} that {gpu.arch} "
            f"can have. For the exact size, give --target one of {', '.join(products_of(gpu.arch))}."
        )
    for operator in operators():
        if parts := operator.left_out(served):
            log(f"warning: The size for {operator.server_name} leaves out {'; '.join(parts)}.")
    if as_json:
        facts = {"target": gpu.name, "exact": not gpu.is_architecture, "kv_dtype_source": served.kv_dtype_source}
        write_json({"bytes": total, **facts, **_by_operator(memory, taken, layers)})
    else:
        write(f"{model} on each {gpu.name}, for {max_requests:,} requests and {max_tokens:,} new tokens in a step:\n")
        in_all = f"bytes {'at most' if gpu.is_architecture else 'in all'} ({total / 2**20:.1f} MiB)"
        write(_rows([*_lines(required, memory, layers), (total, in_all)]))
        if optional := [each for each in taken if each.operator.is_optional]:
            heading = _OPTIONAL_UNDER_VLLM if runner is Server.VLLM else _OPTIONAL_ELSEWHERE
            write(f"{heading}:\n{_rows(_lines(optional, memory, layers))}")


def _by_operator(
    memory: "Sequence[Workspace]", taken: "Sequence[Workspace]", layers: Mapping[Hashable, int]
) -> dict[str, Any]:
    report: dict[str, Any] = {}
    for each in memory:
        name, parts = each.operator.server_name, {buffer.key: buffer.bytes for buffer in each.buffers}
        sizes = {"bytes": each.bytes, "parts": parts, "layers": layers[each.spec]}
        report[f"{name}_bytes"] = sum(other.bytes for other in taken if other.operator is each.operator)
        report.setdefault(name, []).append(sizes | each.operator.record(each.spec))
    return report


def _rows(lines: Iterable[tuple[int, str]]) -> str:
    return "".join(f"{size:>15,}  {purpose}\n" for size, purpose in lines)


def _lines(
    shown: "Sequence[Workspace]", memory: "Sequence[Workspace]", layers: Mapping[Hashable, int]
) -> Iterator[tuple[int, str]]:
    for each in shown:
        users = (
            [other for other in memory if other.operator is each.operator] if each.operator.shares_workspace else [each]
        )
        count = sum(layers[user.spec] for user in users)
        relation = "the largest of" if each.operator.shares_workspace else "shared by"
        sharing = f", {relation} {count} layers" if count > 1 else ""
        yield each.bytes, f"{each.operator.server_name}{sharing}: {each.operator.describe(each.spec)}"
        yield from ((buffer.bytes, f"  of which {buffer.purpose}") for buffer in each.buffers)
