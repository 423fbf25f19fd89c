"""Every tile of every backend, on plans that are forced. The planner may only choose among those."""

import itertools
import math

import pytest
import torch

from surefoot.devices import GPUS, gpu_of, resolve
from surefoot.ops.linear.backends import BACKENDS
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.kernels.arguments import MAX_SPLITS
from surefoot.ops.linear.spec import LinearSpec
from tests.linear import forcing, four_bit
from tests.linear.case import HALVES, MAIN_FORMATS, Case, described, same_bits
from tests.linear.reference import E4M3
from tests.support import DEVICE, HALF, HAS_GPU, HAS_HOPPER, Guarded, capture

GPU = gpu_of(resolve(DEVICE))


def spec_of(form, dtype=HALF, n=128, k=128, **fields):
    formats = {"weight_dtype": dtype if form == "dense" else E4M3, "block_scales": form.startswith("block")}
    if form in four_bit.KINDS:
        formats |= {"weight_dtype": torch.uint8, "packing": four_bit.packing_of(form)}
    return LinearSpec(n=n, k=k, dtype=dtype, fp8_inputs="-" in form, **formats, **fields)


def every_tile(forms, dtypes):
    return [
        pytest.param(backend, form, dtype, tile, id=f"{backend}-{form}-{dtype}-{tile.block_m}x{tile.block_n}")
        for backend, form, dtype in itertools.product(["hopper"] * HAS_HOPPER + ["triton"], forms, dtypes)
        if not BACKENDS[backend].fit(spec_of(form, dtype), GPU).unsupported_reason
        for tile in BACKENDS[backend].tiles(spec_of(form, dtype), GPU)
    ]


def failures(case, backend, tile, tokens):
    """Of all the tile's plans, so that one run shows a fault's pattern."""
    linear, x = case.layer(backend, max_tokens=tokens), case.inputs(tokens)
    for plan in forcing.plans_of(backend, linear._spec, tile, tokens, GPU.sms):
        linear._layer.workspace.fill_(0xFF)
        out = Guarded((tokens, case.n), case.dtype)
        wrong = described(case.wrong(x, forcing.run(linear, plan, x, out.tensor)))
        if wrong or not out.intact():
            how = f"rows={plan.rows} splits={plan.splits} programs={plan.programs}"
            yield f"k={case.k} {how}: {wrong or 'it wrote outside out'}"


@pytest.mark.parametrize(
    ("name", "form", "dtype", "tile"),
    every_tile(MAIN_FORMATS, HALVES) + every_tile(["channel", "tensor-static", "block-static"] * HAS_GPU, [HALF]),
)
def test_every_plan_of_a_tile(name, form, dtype, tile):
    """The last tile is partial every way. The long k goes round any pipeline, and the short one does not fill it."""
    most = tile.block_m if tile.quantizes else 2 * tile.block_m + 3
    shapes = [(most, 2 * tile.block_n + 24, 4240, True), (1, tile.block_n + 8, 16, True), (most - 1, 136, 400, False)]
    if forcing.is_flexible(name, tile):
        shapes.append((most, tile.block_n + 3, 1168, True))
    if not HAS_GPU:
        shapes = [(2 if "-" in form else tile.block_m + 1, 9, 144, True)]  # `quantize` has a program for each token
    found = []
    for tokens, n, k, exact in shapes:
        found += failures(Case(form, n, k, dtype=dtype, bias=exact, exact=exact), name, tile, tokens)
    assert not found, "\n".join([str(tile), *found])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form", "dtype", "tile"), every_tile(["dense", "block-dynamic", "nvfp4", "int4g64"], [HALF])
)
def test_a_tile_over_several_bands_of_tokens_and_waves_of_programs(name, form, dtype, tile):
    tokens, n = (tile.block_m, 40_000) if tile.quantizes else (4500, 1032)
    found = list(failures(Case(form, n, 272, dtype=dtype, exact=True), name, tile, tokens))
    assert not found, "\n".join([str(tile), *found])


@pytest.mark.parametrize("forced", [False, True], ids=["planned", "forced"])
@pytest.mark.parametrize("tokens", [1, 8, 40, 300])
def test_a_chain_of_layers_in_a_graph_equals_one_with_waits_between(gpu_backend, tokens, forced):
    """A kernel that starts early must neither read what the last has yet to write, nor overwrite what it still reads.

    Each layer reads one of two buffers and writes the other, and all have one workspace.
    """
    cases = [Case(form, 2048, 2048, bias=False) for form in (*MAIN_FORMATS, "tensor-static")]
    cases[-1].scales.fill_(1 / 64 / 2048**0.5)  # so that values neither grow nor fade along the chain
    size = max(case.layer(gpu_backend).workspace_bytes for case in cases)
    workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    steps = []
    for linear in [case.layer(gpu_backend, workspace=workspace) for case in cases]:
        tiles = [tile for tile in BACKENDS[gpu_backend].tiles(linear._spec, GPU) if forcing.takes(tile, tokens)]
        plans = [
            plan
            for tile in tiles
            for plan in forcing.plans_of(gpu_backend, linear._spec, tile, tokens, GPU.sms)
            if plan.rows == tile.block_n and plan.programs != 3
        ]
        steps += [(linear, plan) for plan in (plans if forced else [None] * 5)]
    steps = [steps[place] for place in torch.randperm(len(steps))]
    buffers = torch.empty(2, tokens, 2048, dtype=HALF, device=DEVICE)

    def chain(after_each=lambda: None):
        for place, (linear, plan) in enumerate(steps):
            x, out = buffers[place % 2], buffers[1 - place % 2]
            forcing.run(linear, plan, x, out) if plan else linear(x, out=out)
            after_each()

    def result_of(run, x):
        workspace.fill_(0xFF)
        buffers.fill_(math.nan)[0] = x
        run()
        return buffers.clone()

    inputs = [cases[0].inputs(tokens) for _ in range(2)]
    expected = [result_of(lambda: chain(torch.cuda.synchronize), x) for x in inputs]
    assert all(each.isfinite().all() for each in expected)
    assert not same_bits(*expected)
    graph = capture(chain)
    for turn in range(20):
        assert same_bits(result_of(graph.replay if turn > 1 else chain, inputs[turn % 2]), expected[turn % 2]), turn


@pytest.mark.parametrize("form", MAIN_FORMATS)
@pytest.mark.parametrize(
    ("name", "gpu"), [("hopper", "h100"), ("hopper", "h20"), ("triton", "a100"), ("triton", "mi300x")]
)
def test_the_planner_chooses_only_plans_that_the_kernels_serve(name, gpu, form):
    backend, gpu = BACKENDS[name], GPUS[gpu]
    shapes = [(1, 16), (24, 65536), (768, 4096), (4096, 14336), (5120, 400), (151936, 896)]
    counts = [1, 2, 8, 9, 16, 17, 33, 64, 65, 129, 257, 1000, 8192]
    for (n, k), tokens, aligned, invariant in itertools.product(shapes, counts, (True, False), (True, False)):
        spec = spec_of(form, torch.bfloat16, n, k, batch_invariant=invariant)
        plan = backend.plans(spec, gpu, tokens, aligned)[0]
        splits, layout = plan.schedule(spec, tokens).splits, lay_out(spec, tokens)
        assert plan.tile in backend.tiles(spec_of(form, torch.bfloat16, batch_invariant=invariant), gpu)
        assert forcing.takes(plan.tile, tokens)
        assert plan.rows in forcing.heights(name, spec, plan.tile)
        assert forcing.is_flexible(name, plan.tile) or (aligned and splits == 1)
        assert splits == 1 or (splits <= MAX_SPLITS and 4 * splits * tokens * n <= layout.staging - layout.partials)
        assert splits == 1 or not invariant
