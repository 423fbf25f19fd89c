"""Every operator's kernels compile for every kind of GPU, with none present, and fit it."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
import triton

from surefoot.devices import GPUS
from surefoot.ops import operators
from surefoot.ops.elementwise.operator import OPERATOR as ELEMENTWISE
from surefoot.ops.linear.backends import BACKENDS as LINEAR_BACKENDS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.model import AttentionLayer, Model
from surefoot.ops.moe.backends import BACKENDS as EXPERTS_BACKENDS
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime import finder
from surefoot.runtime.compiler import spilled_bytes
from tests.runtime.targets import SLOW_TARGETS, TARGETS, compiled_shared_bytes

QWEN = Model("qwen3", {AttentionLayer(32, 8, 128): 36}, 151_936)
# Between them, they have every default tile that the standard cases run on.
POPULAR = {
    "qwen3": QWEN,
    "gpt-oss": replace(QWEN, attention={AttentionLayer(64, 8, 64, sinks=True): 24}),
    "gemma3": replace(QWEN, attention={AttentionLayer(16, 8, 256): 48}),
    "fp8 cache": replace(QWEN, kv_dtype=torch.float8_e4m3fn),
    "batch-invariant": replace(QWEN, batch_invariant=True),
}
# In bytes, by kernel, for those that fill their registers.
KNOWN_SPILLS = {
    r"attend.*HEAD_DIM=256.*BLOCK_M=128": 16,
    r"find_thresholds|gather_logprobs": 8,
    r"verify_slot": 40,
}
W8A8 = LinearSpec(n=4096, k=4096, weight_dtype=torch.float8_e4m3fn, block_scales=True, fp8_inputs=True)
REQUIRED, OPTIONAL = ([each for each in operators() if each.is_optional == wanted] for wanted in (False, True))
each_operator = pytest.mark.parametrize("operator", REQUIRED, ids=lambda operator: operator.name)
each_target = pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(gpu, id=arch, marks=pytest.mark.slow if arch in SLOW_TARGETS else ())
        for arch, gpu in TARGETS.items()
    ],
)


def chosen_variants(operator, model, gpu):
    """Those of the backend that "auto" takes there."""
    variants = []
    for spec in operator.specs_for(model):
        name = operator.backends.choose("auto", operator.backends.fits(spec, gpu)).name
        variants += operator.backends[name].variants(spec, gpu)
    assert variants
    return variants


@each_operator
@each_target
def test_what_a_usual_model_runs_compiles_and_fits(operator, gpu):
    for variant in chosen_variants(operator, QWEN, gpu):
        compiled_shared_bytes(variant, gpu)


@each_target
def test_a_decode_s_fp8_product_compiles_and_fits(gpu):
    """It has the most code that differs between GPUs. The other linear kernels are left to the slow test."""
    backend = LINEAR_BACKENDS.supporting(W8A8, gpu)[0]
    compiled_shared_bytes(backend.gemm_variant(W8A8, backend.plans(W8A8, gpu, tokens=1)[0].tile, gpu), gpu)


@each_target
def test_a_decode_s_fp8_experts_compile_and_fit(gpu):
    spec = ExpertsSpec(experts=8, top_k=2, hidden=256, width=256, weight_dtype=W8A8.weight_dtype, fp8_inputs=True)
    backend = EXPERTS_BACKENDS.supporting(spec, gpu)[0]
    compiled_shared_bytes(backend.gemm_variant(spec, backend.tiles(spec, gpu)[0], gpu), gpu)


@each_target
@pytest.mark.parametrize("packing", ["nvfp4", "int4-g32"])
def test_a_decode_s_4_bit_product_compiles_and_fits(gpu, packing):
    spec = LinearSpec(n=4096, k=4096, weight_dtype=torch.uint8, packing=packing)
    backend = LINEAR_BACKENDS.supporting(spec, gpu)[0]
    compiled_shared_bytes(backend.gemm_variant(spec, backend.plans(spec, gpu, tokens=1)[0].tile, gpu), gpu)


def test_the_largest_4_bit_tile_fits_in_tensor_memory():
    spec, gpu = LinearSpec(n=4096, k=4096, weight_dtype=torch.uint8, packing="int4-g32"), GPUS["b200"]
    backend = LINEAR_BACKENDS.supporting(spec, gpu)[0]
    compiled_shared_bytes(backend.gemm_variant(spec, backend.tiles(spec, gpu)[-1], gpu), gpu)


@each_target
def test_a_small_operator_of_each_kind_compiles_and_fits(gpu):
    """The other sizes and styles are left to the slow test."""
    variants = chosen_variants(ELEMENTWISE, POPULAR["fp8 cache"], gpu)
    assert {variant.function for variant in variants} == {"rms_norm", "combine_pairs", "rope"}
    for variant in variants:
        compiled_shared_bytes(variant, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("operator", OPTIONAL, ids=lambda operator: operator.name)
@each_target
def test_an_optional_operator_s_catalogue_compiles_and_fits(operator, gpu):
    variants = list({each for spec in operator.catalogue(gpu) for each in operator.variants(spec, gpu)})
    assert finder.find(variants, gpu)  # in parallel
    for variant in variants:
        compiled_shared_bytes(variant, gpu)


@each_operator
def test_an_e4m3_cache_has_kernels_on_a_gpu_that_lacks_the_type(operator):
    for variant in chosen_variants(operator, POPULAR["fp8 cache"], GPUS["a100"]):
        compiled_shared_bytes(variant, GPUS["a100"])


@each_operator
@pytest.mark.parametrize("model", POPULAR)
def test_what_popular_models_run_on_an_h100_has_not_begun_to_spill(operator, model, tmp_path):
    variants = chosen_variants(operator, POPULAR[model], GPUS["h100"])
    found = zip(variants, finder.find(variants, GPUS["h100"]), strict=True)
    spills = {variant.describe(): spilled_bytes(each.binary, tmp_path) for variant, each in found}
    for kernel, size in spills.items():
        assert size <= sum(known for pattern, known in KNOWN_SPILLS.items() if re.match(pattern, kernel)), kernel


def test_attention_s_kernels_find_their_own_first_instruction_on_an_h100(tmp_path):
    variants = [
        each for each in chosen_variants(REQUIRED[0], QWEN, GPUS["h100"]) if each.function in ("attend", "combine")
    ]
    assert len(variants) == 3
    for variant, found in zip(variants, finder.find(variants, GPUS["h100"]), strict=True):
        (tmp_path / "cubin").write_bytes(found.binary.image)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, tmp_path / "cubin"], text=True)
        (label,) = re.findall(r"LEPC R\d+, `\((\S+)\)", code)
        assert re.search(rf"^{re.escape(label)}:\n(\S+:\n)*\s+/\*0000\*/", code, re.MULTILINE), variant.describe()
        assert "GLOBALTIMER" not in code
