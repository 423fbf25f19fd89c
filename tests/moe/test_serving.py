"""What a server relies on: known memory, nothing loaded late, graphs and `torch.compile`."""

import copy

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.ops.moe.backends import BACKENDS
from surefoot.ops.moe.backends.plans import Load
from surefoot.ops.moe.backends.workspace import lay_out
from surefoot.ops.moe.catalogue import catalogue
from surefoot.ops.moe.kernels.arguments import RECORD_HEADER
from tests.linear.case import MAIN_FORMATS, randn, same_bits
from tests.moe.case import Case
from tests.support import DEVICE, HAS_GPU, HAS_HOPPER, Guarded, capture, no_waiting_or_allocating

TOKENS = (1, 7, 100, 700) if HAS_GPU else (1, 7)


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_the_workspace_serves_any_routing_whatever_it_holds(kernel_backend, form):
    most = 4096 if HAS_GPU else 20
    case = Case(form, 6, 2)
    size = sf.Experts.workspace_needed(
        case.w_in, case.w_out, top_k=2, dtype=case.dtype, max_tokens=most, fp8_inputs=bool(case.rounding)
    )
    workspace = Guarded((size,), torch.uint8)
    experts = case.layer(kernel_backend, max_tokens=most, workspace=workspace.tensor)
    assert experts.workspace_bytes == size
    x, ids, weights = case.inputs(most)
    for inputs in (case.inputs(1), (x, torch.full_like(ids, 5), weights), (x, ids, weights)):
        results = []
        for junk in (0, 0x7F, 0xFF) if HAS_GPU or len(inputs[0]) == 1 else (0xFF,):
            workspace.tensor.fill_(junk)
            results.append(experts(*inputs))
        case.assert_matches(*inputs, results[0])
        assert all(same_bits(each, results[0]) for each in results)
    assert workspace.intact()


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_every_plan_s_records_fit_and_no_region_shrinks(backend):
    for spec in list(catalogue())[:5]:
        for tokens in (*range(1, 40), 255, 256, 257, 4095):
            layout, load = lay_out(spec, tokens), Load(tokens, spec.top_k, spec.experts, spec.experts)
            assert all(now <= later for now, later in zip(layout, lay_out(spec, tokens + 1), strict=True))
            for plan in BACKENDS[backend].plans(spec, GPUS["h100"], load):
                assert 4 * plan.most_tiles(load) * (plan.tile.capacity + RECORD_HEADER) <= layout.ids - layout.records


def test_the_workspace_can_be_sized_before_any_weight_exists():
    w_in, w_out = (
        sf.Weight.dense(torch.empty(128, n, k, dtype=torch.bfloat16, device="meta"))
        for n, k in ((1536, 2048), (2048, 768))
    )
    sizes = [sf.Experts.workspace_needed(w_in, w_out, top_k=8, max_tokens=tokens) for tokens in (8192, 81920)]
    assert 1 < sizes[0] / (8192 * 8 * (2048 + 768) * 2) < 1.01
    assert sizes[1] <= 10 * sizes[0]


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_nothing_is_loaded_after_construction(kernel_backend, form, nothing_loaded):
    case = Case(form, 4, 2, 32, 16)
    experts, loaded = case.layer(kernel_backend), sf.stats()
    for tokens in range(1, 513) if HAS_GPU else (1, 2, 20):
        x, logits = case.inputs(tokens)[0], randn(tokens, 4)
        experts(x, *sf.route(logits, top_k=2, backend=kernel_backend))
        experts.from_logits(x, logits)
    sf.route(randn(1, 1000), top_k=2, backend=kernel_backend)
    assert sf.stats() == loaded


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_graphs_replay_with_new_routings_and_a_call_neither_waits_nor_allocates(gpu_backend, form):
    case = Case(form, 9, 3, 528, 272)
    experts = case.layer(gpu_backend)
    for tokens in TOKENS:
        inputs = case.inputs(tokens)
        out, logits = torch.empty_like(inputs[0]), randn(tokens, 9)
        with no_waiting_or_allocating():
            experts(*inputs, out=out)
            experts.from_logits(inputs[0], logits, out=out)
        graph = capture(lambda inputs=inputs, out=out: experts(*inputs, out=out))
        for tensor, new in zip(inputs, case.inputs(tokens), strict=True):
            tensor.copy_(new)
        experts(*case.inputs(1024))
        graph.replay()
        case.assert_matches(*inputs, out)


@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_layers_that_share_a_workspace_follow_each_other_without_a_pause(gpu_backend, form, tokens):
    """Each kernel starts before the last has ended."""
    case = Case(form, 32, 4, 1024, 256)
    experts, x, logits = case.layer(gpu_backend), case.inputs(tokens)[0], randn(12, tokens, 32)

    def step(pause):
        y = x
        for each in logits:
            y = experts.from_logits(y, each)
            pause()
        return y

    expected, results = step(torch.cuda.synchronize), []
    graph = capture(lambda: results.append(step(lambda: None)))
    for _ in range(30):
        graph.replay()
        assert same_bits(results[0], expected)


def test_with_no_limit_each_call_brings_its_own_workspace(backend):
    case = Case("block-dynamic")
    experts, inputs = case.layer(backend, max_tokens=None), case.inputs(3)
    assert (experts.workspace_bytes, experts.max_tokens) == (0, None)
    case.assert_matches(*inputs, experts(*inputs))


def test_weights_are_read_in_place_and_a_copy_has_its_own(backend):
    case = Case("channel", bias=False)
    experts, inputs = case.layer(backend), case.inputs(2)
    before, twin = experts(*inputs), copy.deepcopy(experts)
    case.w_out._stored.channel_scales.mul_(2)
    torch.testing.assert_close(experts(*inputs), 2 * before, rtol=0, atol=1e-6)
    assert same_bits(twin(*inputs), before)


def test_autograd_autocast_and_inference_mode_change_nothing(backend):
    case = Case()
    experts, (x, ids, weights) = case.layer(backend), case.inputs(3)
    with torch.inference_mode():
        out = torch.empty_like(x)
    with torch.autocast(DEVICE, torch.float16 if HAS_GPU else torch.bfloat16):
        results = experts(x.requires_grad_(), ids, weights.requires_grad_()), experts(x, ids, weights, out=out)
    for y in results:
        assert not y.requires_grad
        case.assert_matches(x.detach(), ids, weights.detach(), y)


def test_explain_gives_the_choice_the_plans_and_why_the_others_lost(monkeypatch):
    case = Case(experts=40)
    experts = case.layer("triton")
    text = experts.explain()
    assert text.startswith("backend: triton\n  at 1 to 2 tokens: tiles of 16 slots by 64 rows, one for each slot\n")
    for part in (
        "1,024 tokens: tiles of",
        "not torch: backend='triton' was asked for",
        f"{experts.workspace_bytes:,} bytes",
    ):
        assert part in text
    assert case.layer().backend == ("hopper" if HAS_HOPPER else "triton" if HAS_GPU else "torch")
    monkeypatch.setenv("SUREFOOT_EXPERTS", "torch")
    assert "SUREFOOT_EXPERTS=torch was asked for" in case.layer().explain()


@pytest.mark.parametrize(
    ("name", "compiler"), [pytest.param("auto", "inductor", marks=pytest.mark.slow), ("triton", "aot_eager")]
)
def test_it_compiles_into_opaque_operators_for_any_number_of_tokens(name, compiler):
    torch.compiler.reset()
    with torch.inference_mode():  # as a server builds them
        first, second = (Case(form, 4, 2, 32, 16).layer(name) for form in ("block-static", "dense"))
    operators, bias = [], randn(4)

    def recording(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes if "surefoot" in str(node.target))
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    def step(x, logits):
        y = first(x, *sf.route(logits, top_k=2, backend=name))
        return second.from_logits(y, logits, scoring="sigmoid", bias=bias, scale=2.5)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=recording)
    for tokens in (3, 5, 300) if HAS_GPU else (3, 5):
        x, logits = randn(tokens, 32).to(first.dtype), randn(tokens, 4)
        with torch.compiler.set_stance("fail_on_recompile" if operators else "default"):
            assert same_bits(compiled(x, logits), step(x, logits))
    assert [operator.split(".")[1] for operator in operators[-3:]] == ["route", "experts", "experts"]
