"""A new operator is one folder and one line. A copy of the library gets them, and every command must find it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import surefoot as sf
from tests.deploy.configs import QWEN3_32B, save

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 300, "dtype": "float16"}
# Only the toy's kernels are really compiled, and the other operators run on PyTorch.
PROGRAM = """
import contextlib, io, json, sys
from surefoot.cli.app import app
from surefoot.runtime import cache, compiler, store

def compile_variant(variant, arch, scratch):
    if variant.function == "double":
        return compiler.compile_variant(variant, arch, scratch)
    return store.Binary(variant.digest().encode(), variant.function, 4, 0, {"triton": compiler.triton_version()})

cache.compile_variant, reports = compile_variant, {}
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        app([*arguments.split(), "--json"], standalone_mode=False)
    reports[name] = json.loads(out.getvalue())
print(json.dumps(reports))
"""
COMMANDS = {
    "build": "bundle build . --target h100 --out bundle",
    "verify": "bundle verify bundle",
    "doctor": "doctor .",
    "workspace": "workspace . --target h100",
    "tune": "tune . --explain --target h100",
    "bench": "bench --case toy --rival none --repeats 1",
}


def test_every_command_finds_it(tmp_path):
    library = shutil.copytree(Path(sf.__file__).parent, tmp_path / "surefoot")
    shutil.copytree(Path(__file__).with_name("toy"), library / "ops" / "toy")
    listing = library / "ops" / "__init__.py"
    listing.write_text(listing.read_text().replace("NAMES = (\n", 'NAMES = (\n    "toy",\n'))

    save(tmp_path, QWEN3_32B | SMALL)
    settings = dict.fromkeys(("ATTENTION", "SAMPLER", "LINEAR", "ELEMENTWISE"), "torch")
    settings["CACHE_DIR"] = str(tmp_path / "cache")
    environment = os.environ | {f"SUREFOOT_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-c", PROGRAM, json.dumps(COMMANDS)]
    reports = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    (cubin,) = (tmp_path / "bundle").glob("double-*.cubin")
    (deployment,) = reports["verify"]["deployments"]
    assert (reports["verify"]["ok"], cubin.read_bytes()[:4]) == (True, b"\x7fELF")
    assert deployment["operators"]["toy"] == [{"width": 300, "dtype": "float16"}]

    tried = reports["doctor"]["operations"][0]
    assert (tried["name"], tried["backend"], tried["problem"]) == ("toy, 300 wide", "kernel", None)

    sizes = reports["workspace"]
    assert (sizes["doubler_bytes"], sizes["doubler"][0]["layers"]) == (2100, 3)
    assert sizes["bytes"] == sizes["attention_bytes"] + sizes["sampler_bytes"] + 2100

    subject = reports["tune"]["subjects"][0]
    assert (subject["subject"], subject["candidates"]) == ("toy block", {"block=128": "kept", "block=512": "kept"})
    assert reports["bench"]["timings"]["surefoot"]["us"] > 0
