"""What a server relies on: reloading, a shared workspace, no waiting or allocation, CUDA graphs, torch.compile."""

import copy
import io

import pytest
import torch

import surefoot as sf
from tests.linear.case import MAIN_FORMATS, READ_IN_PLACE, Case, same_bits
from tests.support import DEVICE, HALF, HAS_GPU, HAS_HOPPER, capture, no_waiting_or_allocating

TOKENS = (1, 12, 50, 300) if HAS_GPU else (2,)


def tensors_of(case):
    return [each for each in (case.scales, case.input_scale, case.bias, case.values) if each is not None]


@pytest.mark.parametrize("form", [*READ_IN_PLACE, "tensor-static"])
def test_what_is_loaded_into_the_tensors_is_what_the_next_call_uses(backend, form):
    case, reloaded = Case(form), Case(form)
    linear = case.layer(backend)
    inputs = [case.inputs(tokens) for tokens in TOKENS]
    for x in inputs:
        case.assert_matches(x, linear(x))
    if reloaded.input_scale is not None:
        reloaded.input_scale *= 3
    for old, new in zip(tensors_of(case), tensors_of(reloaded), strict=True):
        old.copy_(new)
    for x in inputs:
        case.assert_matches(x, linear(x))


@pytest.mark.parametrize("form", READ_IN_PLACE)
@pytest.mark.parametrize("writer", ["copy", "kernel"])
def test_a_weight_written_just_before_a_call_is_not_read_too_early(gpu_backend, form, writer):
    """A kernel may fetch its weight before it waits for the last one. In a graph nothing comes between the two."""
    case, *versions = (Case(form, 2048, 2048, exact=True) for _ in range(3))
    linear, x = case.layer(gpu_backend), case.inputs(1)
    outs = x.new_empty(10, 1, case.n)

    def step():
        for turn, out in enumerate(outs):
            for old, new in zip(tensors_of(case), tensors_of(versions[turn % 2]), strict=True):
                old, new = old.view(torch.uint8), new.view(torch.uint8)
                old.copy_(new) if writer == "copy" else torch.bitwise_and(new, new, out=old)
            linear(x, out=out)

    step()
    for run in (step, capture(step).replay):
        outs.zero_()
        torch.cuda._sleep(5_000_000)  # so that eager launches queue up too
        run()
        for turn, out in enumerate(outs):
            versions[turn % 2].assert_matches(x, out)


def test_layers_share_a_workspace(backend):
    cases = [Case(form, 24 + 8 * place, 1024, exact=True) for place, form in enumerate(MAIN_FORMATS)]
    size = max(case.layer(backend).workspace_bytes for case in cases)
    workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    layers = [case.layer(backend, workspace=workspace) for case in cases]
    for tokens in TOKENS:
        inputs = [case.inputs(tokens) for case in cases]
        results = [linear(x) for linear, x in zip(layers, inputs, strict=True)]
        for case, x, y in zip(cases, inputs, results, strict=True):
            case.assert_matches(x, y)


@pytest.mark.parametrize("form", READ_IN_PLACE)
def test_the_workspace_is_known_from_a_weight_with_no_values(backend, form):
    case = Case(form)
    sizes = {case.layer(backend, max_tokens=300, batch_invariant=each).workspace_bytes for each in (False, True)}
    case.values, case.scales = case.values.to("meta"), None if case.scales is None else case.scales.to("meta")
    assert sizes == {sf.Linear.workspace_needed(case.weight(), dtype=HALF, max_tokens=300, fp8_inputs="-" in form)}


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_no_token_count_or_shape_loads_compiles_or_tries_anything(kernel_backend, form):
    Case(form, 8, 16).layer(kernel_backend)
    before = sf.stats()
    case = Case(form, *((520, 1040) if HAS_GPU else (9, 32)), exact=True)
    linear, x = case.layer(kernel_backend), case.inputs(512)
    whole = linear(x if HAS_GPU else x[:17])
    case.assert_matches(x[: len(whole)], whole)
    assert [
        tokens for tokens in range(1, 513 if HAS_GPU else 2) if not torch.equal(linear(x[:tokens]), whole[:tokens])
    ] == []
    for tokens in range(1, 513):  # which are too many to interpret
        linear._engine.backend.launch_for(tokens, True)
    assert sf.stats() == before


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_every_run_gives_the_same_bits(backend, form):
    case = Case(form, *((520, 4112) if HAS_GPU else (8, 144)))
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        first = case.layer(backend)(x)
        assert all(same_bits(linear(x), first) for _ in range(20 if HAS_GPU else 1))


def test_autograd_autocast_and_inference_mode_change_nothing(backend):
    case = Case(exact=True)
    case.values, case.bias = torch.nn.Parameter(case.values), torch.nn.Parameter(case.bias)
    linear = case.layer(backend)
    for x in map(case.inputs, TOKENS):
        with torch.inference_mode():
            out = x.new_empty(len(x), case.n)
        with torch.autocast(DEVICE, torch.float16 if HAS_GPU else torch.bfloat16):
            results = linear(x.requires_grad_()), linear(x, out=out)
        for y in results:
            assert not y.requires_grad
            case.assert_matches(x, y)


def test_explain_gives_the_choice_the_plans_and_why_the_others_lost():
    case = Case("block-dynamic")
    linear = case.layer("triton")
    text = linear.explain()
    assert text.startswith("backend: triton\n  at 1 ")
    for part in ("1,024 tokens: tiles of", "not torch: backend='triton' was asked for", "not hopper: "):
        assert part in text
    assert f"workspace: {linear.workspace_bytes:,} bytes" in text
    assert "one token at a time" in case.layer("torch", batch_invariant=True).explain()
    assert case.layer().backend == ("hopper" if HAS_HOPPER else "triton" if HAS_GPU else "torch")


def test_the_setting_replaces_auto_but_not_a_named_backend(monkeypatch):
    monkeypatch.setenv("SUREFOOT_LINEAR", "torch")
    assert "SUREFOOT_LINEAR=torch was asked for" in Case().layer().explain()
    assert Case().layer("triton").backend == "triton"


@pytest.mark.parametrize(
    ("name", "compiler"), [pytest.param("auto", "inductor", marks=pytest.mark.slow), ("triton", "aot_eager")]
)
def test_layers_compile_into_opaque_operators_for_any_number_of_tokens(name, compiler):
    torch.compiler.reset()
    cases = Case("block-static", 48, 144), Case("dense", 32, 48), Case("tensor-dynamic", 24, 32)
    with torch.inference_mode():  # as a server builds them
        first, second, third = (case.layer(name) for case in cases)
    operators = []

    def recording(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes if "surefoot" in str(node.target))
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    def step(x, out):
        third(second(first(x)), out=out)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=recording)
    for x in map(cases[0].inputs, (3, 5, 300) if HAS_GPU else (3, 5)):
        out, expected = x.new_zeros(len(x), 24), x.new_ones(len(x), 24)
        compiled(x, out)
        step(x, expected)
        assert same_bits(out, expected)
    assert [operator.split(".")[1] for operator in operators] == ["linear"] * 3


@pytest.mark.parametrize("form", [*MAIN_FORMATS, "tensor-static"])
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_a_call_with_out_neither_waits_nor_allocates(gpu_backend, form, start):
    case = Case(form, 520, 1040, exact=True)
    linear = case.layer(gpu_backend)
    for tokens in (*TOKENS, 1024):
        x = case.inputs(tokens)
        x, out = x.new_empty(start + x.numel())[start:].view_as(x).copy_(x), x.new_empty(tokens, case.n)
        with no_waiting_or_allocating():
            linear(x, out=out)
        case.assert_matches(x, out)


@pytest.mark.gpu
@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_graphs_replay_with_new_inputs_after_other_calls(backend, form):
    case = Case(form, 520, 1040, exact=True)
    linear, inputs, results = case.layer(backend), [case.inputs(tokens) for tokens in TOKENS], []
    if backend == "torch":
        linear(inputs[-1])  # cuBLAS cannot start inside a graph
    graphs = [capture(lambda x=x: results.append(linear(x))) for x in inputs]
    for graph, x, y in zip(graphs, inputs, results, strict=True):
        x.copy_(case.inputs(len(x)))
        linear(case.inputs(1024))
        graph.replay()
        case.assert_matches(x, y)


@pytest.mark.parametrize("form", ["dense", "tensor-static", "block-dynamic"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda linear: torch.load(saved(linear), weights_only=False)])
def test_a_copy_of_a_layer_has_tensors_of_its_own(backend, form, duplicate):
    case = Case(form)
    linear, x = case.layer(backend, max_tokens=2), case.inputs(2)
    expected, twin = linear(x), duplicate(linear)
    for tensor in (case.values.view(torch.uint8), case.bias, linear._layer.workspace):
        tensor.zero_()
    assert same_bits(twin(x), expected)
    assert (twin.backend, twin.max_tokens) == (backend, 2)
    assert not linear._layer.workspace.any()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())
