"""What a server relies on: copies, reloading, torch.compile, CUDA graphs, and kernels that overlap."""

import copy
import pickle

import pytest
import torch

import surefoot as sf
from surefoot.ops.elementwise.api import engine
from tests.elementwise import reference
from tests.elementwise.cases import RopeCase, randn
from tests.linear.case import Case, same_bits
from tests.support import DEVICE, HALF, capture, no_waiting_or_allocating


class Block:
    """norm -> linear -> activation -> linear -> RoPE and the cache write, on tensors that it owns."""

    def __init__(self, backend, tokens, form="dense", hidden=272, width=48, dim=16, fuses=False, **options):
        self.case, self.fuses = RopeCase(dim, tokens=tokens, heads=(2, 1), norms="qk"), fuses
        self.norm, self.rope = sf.RMSNorm(randn(hidden), backend=backend), self.case.rope(backend)
        self.activation = sf.GatedActivation(dtype=HALF, device=DEVICE, backend=backend)
        self.up, self.down = (Case(form, *shape).layer(**options) for shape in ((2 * width, hidden), (4 * dim, width)))
        self.x, self.residual, self.normed, self.sums = (randn(tokens, hidden) for _ in range(4))
        self.gate_up, self.activated = randn(tokens, 2 * width), randn(tokens, width)
        self.qkv, self.cache = randn(tokens, 4 * dim), self.case.cache()

    def __call__(self, pause=lambda: None):
        to = {"round_for": self.up} if self.fuses else {"out": self.normed}
        normed, _ = self.norm.with_residual(self.x, self.residual, residual_out=self.sums, **to)
        pause()
        self.up(normed, self.gate_up)
        pause()
        to = {"round_for": self.down} if self.fuses else {"out": self.activated}
        activated = self.activation(*self.gate_up.chunk(2, 1), **to)
        pause()
        self.down(activated, self.qkv)
        pause()
        case, (q, k, v) = self.case, self.qkv.unflatten(1, (4, -1)).split([2, 1, 1], 1)
        self.rope(q, k, case.cos, case.sin, case.positions, v=v, cache=self.cache, slots=case.slots)

    def results_of(self, step):
        """Every buffer is spoilt first, so that a kernel which reads too early shows."""
        for tensor in (self.normed, self.sums, self.gate_up, self.activated, self.qkv, self.cache.k, self.cache.v):
            tensor.fill_(torch.nan)
        step()
        assert self.qkv.isfinite().all()
        return torch.cat([each.flatten() for each in (self.sums, self.qkv, self.cache.k, self.cache.v)])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_its_own_weights_and_loads_its_kernel(backend, duplicate, monkeypatch):
    block = Block(backend, 2)
    expected, originals = block.results_of(block), (block.norm, block.activation, block.rope)
    monkeypatch.setattr(engine, "ENGINES", {})  # as in another process
    monkeypatch.setattr(engine, "engine_for", engine.engine_for.__wrapped__)
    block.norm, block.activation, block.rope = duplicate(originals)
    originals[0].weight.zero_()
    block.case.gains["q"][0].zero_()
    assert same_bits(block.results_of(block), expected)
    block.norm.weight.zero_()
    assert not block.norm(block.x).any()


def test_a_weight_is_read_in_place(backend):
    weight, x = torch.nn.Parameter(randn(64)), randn(2, 64).requires_grad_()
    norm = sf.RMSNorm(weight, backend=backend)
    weight.data.copy_(randn(64))
    reference.assert_rounded_once(norm(x), reference.norm(x, weight))


def test_tensors_made_in_inference_mode_are_written_outside_it(backend):
    with torch.inference_mode():
        block = Block(backend, 2)
        expected = block.results_of(block)
        block.qkv.zero_()
    block()
    assert same_bits(block.qkv.flatten(), expected[block.sums.numel() :][: block.qkv.numel()])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_they_compile_into_opaque_operators_for_any_number_of_tokens(backend, compiler):
    """k's offset in the product is dynamic here, and Inductor would lose it if the operator wrote to that view."""
    torch.compiler.reset()
    block, operators = Block(backend, 5, "block-dynamic", batch_invariant=True, max_tokens=None), []

    def recording(graph, inputs):
        """One compilation may trace twice, to turn the floats into constants."""
        operators[:] = [str(node.target) for node in graph.graph.nodes if "surefoot" in str(node.target)]
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    def step(x, residual, positions, slots):
        normed, sums = block.norm.with_residual(x, residual, residual_out=residual, round_for=block.up)
        qkv = block.down(block.activation(*block.up(normed).chunk(2, 1), round_for=block.down))
        q, k, v = qkv.unflatten(1, (4, -1)).split([2, 1, 1], 1)
        block.rope(q, k, block.case.cos, block.case.sin, positions, v=v, cache=block.cache, slots=slots)
        return qkv, sums, block.norm(x, x)

    def results(call, tokens):
        inputs = [each[:tokens].clone() for each in (block.x, block.residual, block.case.positions, block.case.slots)]
        block.cache.k.zero_()
        return *call(*inputs), *inputs, block.cache.k.clone()

    block.cache = sf.KVCache(block.cache.k.clone(), block.cache.v.clone())
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=recording)
    for tokens in (4, 5):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert all(map(same_bits, results(compiled, tokens), results(step, tokens)))
    names = ["rms_norm", "linear", "pairwise", "linear", "rope", "rms_norm"]
    assert [operator.split(".")[1] for operator in operators] == names


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["dense", "block-dynamic"])
def test_calls_with_outs_neither_wait_nor_allocate(form):
    block = Block("triton", 7, form, fuses=form != "dense", batch_invariant=True)
    with no_waiting_or_allocating():
        block()
    assert block.qkv.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 40], ids=["the kernel", "20 pairs, which go to the twin"])
def test_a_graph_follows_its_inputs_positions_and_slots(dim):
    block = Block("triton", 7, dim=dim)
    block()
    graph = capture(block)
    for _ in range(3):
        for tensor in (block.x, block.norm.weight):
            tensor.normal_()
        block.case.positions.random_(RopeCase.ROWS)
        block.case.slots.copy_(torch.randperm(RopeCase.SLOTS)[:7])
        assert same_bits(block.results_of(graph.replay), block.results_of(block))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 15, 300])
@pytest.mark.parametrize("max_tokens", [300, None])
@pytest.mark.parametrize("form", ["dense", "block-dynamic", "channel-dynamic"])
def test_a_chain_of_early_starts_equals_one_with_waits_between(form, max_tokens, tokens):
    block = Block("triton", tokens, form, hidden=2048, width=2048, dim=128, fuses=True, max_tokens=max_tokens)
    block()
    graph = capture(block)
    for _ in range(20):
        block.x.normal_()  # or a stale workspace would hold the right values
        found = block.results_of(graph.replay)
        assert same_bits(found, block.results_of(lambda: block(torch.cuda.synchronize)))
