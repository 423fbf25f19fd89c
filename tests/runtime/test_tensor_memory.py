"""Triton compiles a kernel that needs more tensor memory than any GPU has."""

import time
from types import SimpleNamespace

import pytest
import torch
import triton

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.runtime import finder
from surefoot.runtime.variant import Variant, parameters, pointer
from surefoot.tuning.screening import build_all, screen
from surefoot.tuning.subject import Candidate
from tests.runtime import products

B200 = GPUS["b200"]
POINTERS = parameters(p=products.Pointers(*[pointer(torch.float16, 16)] * 3))
#: Tensor memory has 128 rows, so 256 rows of float32 take twice their columns.
FITS, TOO_WIDE = (Variant(products.__name__, "product", POINTERS, products.Constants(256, n), 8) for n in (256, 512))
REASON = "the kernel needs 1,024 columns of tensor memory, and sm100 has 512"
if triton.__version__.startswith("3.6."):  # which fails on that kernel by itself
    REASON = "RuntimeError: PassManager::run failed"


def test_a_kernel_that_needs_too_much_tensor_memory_is_refused():
    with pytest.raises(sf.BundleError, match=rf"(?s)product.*BLOCK_N=512.*\n{REASON}$"):
        finder.find([TOO_WIDE], B200)


def test_tuning_drops_it_and_keeps_one_that_just_fits():
    candidates = [Candidate("too wide", (TOO_WIDE,)), Candidate("fits", (FITS,))]
    builds = build_all([SimpleNamespace(gpu=B200, candidates=lambda: candidates)], time.monotonic() + 600, print)
    kept, dropped, _ = screen(candidates, B200, builds)
    assert kept == ["fits"]
    assert dropped == {"too wide": f"hard limit: it could not be compiled ({REASON})"}
