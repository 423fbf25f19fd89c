"""The programs in examples/ run. Each checks its own result against plain PyTorch."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import HAS_GPU

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_one_call(capsys):
    runpy.run_path(str(EXAMPLES / "one_call.py"))
    assert capsys.readouterr().out.count("matches PyTorch") == 3


def test_the_decode_loop_replays_a_graph_or_says_that_it_cannot(capsys):
    runpy.run_path(str(EXAMPLES / "decode_loop.py"))
    output = capsys.readouterr().out
    assert output.startswith("Decoding in a CUDA graph" if HAS_GPU else "There is no GPU")
    assert output.count("matches PyTorch") == 3


@pytest.mark.parametrize(("name", "layers"), [("quantized_linear.py", 2), ("experts.py", 1)])
def test_the_layers(name, layers, capsys):
    runpy.run_path(str(EXAMPLES / name))
    assert capsys.readouterr().out.count("matches PyTorch") == layers


def test_autotune_tunes_when_asked(tmp_path):
    """In a process of its own, since it must turn the interpreter on by itself, before Triton is imported."""
    environment = os.environ | {"SUREFOOT_AUTOTUNE": "on", "SUREFOOT_CACHE_DIR": str(tmp_path)}
    del environment["TRITON_INTERPRET"]
    output = subprocess.check_output([sys.executable, EXAMPLES / "autotune.py"], env=environment, text=True)
    assert "(tuned: " in output
    assert "matches PyTorch" in output
