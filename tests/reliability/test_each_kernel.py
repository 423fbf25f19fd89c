"""One short run of every kernel, and of each way through Hopper's attention. It is the sample for racecheck."""

from unittest import mock

import pytest
import torch

import surefoot as sf
from surefoot.deploy.deployment import Deployment
from surefoot.devices import GPUS
from surefoot.ops.moe.exports import few_logits
from surefoot.runtime.cuda_launch import CudaLauncher
from tests.attention.scenario import Scenario
from tests.elementwise.cases import E4M3, randn
from tests.linear.case import Case
from tests.moe.case import Case as ExpertsCase
from tests.reliability.links import LINKS, WIDTH
from tests.support import HAS_HOPPER

pytestmark = pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")

HEADS = [{"kv_dtype": E4M3}, {"page_size": 1}, {"batch_invariant": True}, {"dim": 192, "v_dim": 128, "page_size": None}]


def run_the_links():
    for build, kind in LINKS:
        for tokens in (1, 80):
            x, out = randn(2, tokens, WIDTH)
            build(kind, tokens)(x, out)
            assert out.isfinite().all()


def run_the_rest():
    for options in HEADS:
        case = Scenario([(1, 900), (150, 300)], **{"dim": 128} | options)
        out, lse = case.run("hopper", return_lse=True)
        case.assert_matches(out, lse)
    sf.merge_attention(out, lse, out, lse)

    linear, experts = Case("block-dynamic"), ExpertsCase("nvfp4")
    linear.assert_matches(x := linear.inputs(20), linear.layer("triton")(x))
    experts.assert_matches(*(inputs := experts.inputs(20)), experts.layer("triton")(*inputs))
    few_logits(randn(1, WIDTH), randn(8, WIDTH))

    logits = randn(4, 2, 32_000, dtype=torch.float32)
    tokens = sf.sample(logits[:, 0], top_k=200, top_p=0.9)
    sf.filter_logits(logits[:, 0], top_k=20, top_p=0.9)
    sf.logprobs(logits[:, 0], tokens, top=5)
    sf.verify_draft(logits, tokens[:, None], logits[:, :1].softmax(-1), top_p=0.9)


def test_every_kernel_of_the_catalogue_runs():
    launched, real = set(), CudaLauncher.__call__

    def launch(launcher, *arguments):
        launched.update(launcher.variants)
        real(launcher, *arguments)

    with mock.patch.object(CudaLauncher, "__call__", launch):
        run_the_links()
        run_the_rest()
    torch.cuda.synchronize()
    catalogue = Deployment.catalogue(GPUS["h100"]).variants()
    ran, declared = ({(each.module, each.function) for each in variants} for variants in (launched, catalogue))
    print(f"{len(launched)} variants of {len(ran)} kernels")
    assert declared - ran == set()
