"""The bundle of ``--all``, really compiled, serves random models, linear layers included, with nothing else.

It takes minutes on many cores, so the file's name keeps it out of `make test`. `make test-catalogue` runs it.
"""

import os
import subprocess
import sys

import pytest

from surefoot.bench import cold_start
from surefoot.deploy import bundle
from surefoot.deploy.deployment import Deployment
from surefoot.devices import find_gpu, target_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    bundle.build(folder, [Deployment.catalogue(target_of(find_gpu("cuda")))])
    return folder


def test_it_is_small_and_quick_to_start_from(folder):
    assert bundle.verify(folder).bytes <= 64 << 20
    assert min(cold_start.start_once(folder, "cuda") for _ in range(2)) <= 0.5


def test_random_models_give_right_results_with_no_triton(folder):
    settings = {"SUREFOOT_BUNDLE": str(folder), "SUREFOOT_COMPILE": "off", "SUREFOOT_CACHE_DIR": "/dev/null/cache"}
    subprocess.run([sys.executable, "-m", "tests.deploy.random_models"], env=os.environ | settings, check=True)
