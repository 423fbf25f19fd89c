"""Finding kernels: the cache, bundles, and compiling. None of it needs a GPU."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.runtime import finder, store, variant
from surefoot.sampling.variants import sampling_variants

H100 = GPUS["h100"]
KERNEL, OTHER = (sampling_variants(1000, dtype, H100).summarise for dtype in (torch.float32, torch.float16))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUREFOOT_CACHE_DIR", str(folder))
        return folder, finder.find(KERNEL, H100).binary


@pytest.fixture
def kernels(built, tmp_path, monkeypatch):
    """The kernel folder of a cache that holds KERNEL."""
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(shutil.copytree(built[0], tmp_path / "cache")))
    return tmp_path / "cache" / "kernels-v1"


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def only_entry(manifest):
    (entry,) = manifest["kernels"].values()
    return entry


def test_a_compiled_kernel_is_found_again(built, kernels):
    assert finder.find(KERNEL, H100) == (built[1], False)
    assert built[1].image.startswith(b"\x7fELF")
    assert set(built[1].toolchain) == {"triton", "ptxas"}


def test_callers_that_start_together_compile_once_write_nowhere_else_and_get_the_same_bytes(
    built, tmp_path, monkeypatch
):
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "cache"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(finder.find, [KERNEL] * 4, [H100] * 4))
    assert sum(result.compiled for result in results) == 1
    assert {result.binary.image for result in results} == {built[1].image}
    assert os.listdir(tmp_path) == ["cache"]
    assert sorted(os.listdir(tmp_path / "cache")) == ["kernels-v1", "locks"]


def test_a_cache_s_folder_is_a_bundle(built, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("SUREFOOT_BUNDLE", str(kernels))
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    assert finder.find(KERNEL, H100).binary == built[1]
    with pytest.raises(sf.BundleError, match=r"summarise\[fp16.*SUREFOOT_COMPILE is off.*does not hold it"):
        finder.find(OTHER, H100)
    with pytest.raises(sf.BundleError, match="for sm90 only"):
        finder.find(KERNEL, GPUS["b200"])
    assert not (tmp_path / "empty").exists()


def test_a_missing_bundle_is_an_error_unless_the_variable_was_flashinfer_s(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_CUBIN_DIR", str(tmp_path))
    assert not finder.find(KERNEL, H100).compiled
    monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path))
    with pytest.raises(sf.BundleError, match=r"SUREFOOT_BUNDLE: .*manifest\.json"):
        finder.find(KERNEL, H100)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("*.cubin")).write_bytes(b"junk"), "checksum"),
        (lambda folder: next(folder.glob("*.cubin")).unlink(), "damaged"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": "sure'), "no readable manifest"),
        (lambda folder: edit_manifest(folder, lambda m: m.update(version=2)), "version 2"),
        (lambda folder: edit_manifest(folder, lambda m: only_entry(m).update(file="../x.cubin")), "outside the folder"),
        (lambda folder: edit_manifest(folder, lambda m: only_entry(m).pop("warps")), "damaged"),
    ],
)
def test_a_damaged_kernel_is_never_used_and_is_replaced(built, kernels, monkeypatch, damage, message):
    damage(kernels)
    with pytest.raises(sf.BundleError, match=message):
        store.Store(kernels).get(KERNEL, "sm90")
    monkeypatch.setattr(finder, "compile_variant", lambda *_: built[1])
    assert [finder.find(KERNEL, H100).compiled for _ in range(2)] == [True, False]


def test_a_kernel_built_from_other_source_is_stale(kernels, monkeypatch):
    monkeypatch.setattr(variant, "_source_hash", lambda module: "edited")
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    with pytest.raises(sf.BundleError, match="stale"):
        finder.find(KERNEL, H100)


def test_the_source_hash_covers_the_helpers_that_a_kernel_imports(monkeypatch):
    read_text = variant.Path.read_text

    def hash_with_edit_to(name):
        variant._source_hash.cache_clear()
        monkeypatch.setattr(
            variant.Path, "read_text", lambda path, **k: read_text(path, **k) + "#" * (path.name == name)
        )
        return KERNEL.source_hash()

    hashes = [hash_with_edit_to(name) for name in ("common.py", "blocks.py", "draw.py", None)]
    assert len(set(hashes[:3])) == 3
    assert hashes[2] == hashes[3]


def test_a_failed_write_leaves_the_cache_whole_and_the_caller_served(built, kernels, monkeypatch):
    def rename(source, target):
        if target.name == "manifest.json":
            raise OSError("stale file handle")
        os.rename(source, target)

    monkeypatch.setattr(store.os, "replace", rename)
    monkeypatch.setattr(finder, "compile_variant", lambda *_: built[1])
    with pytest.warns(UserWarning, match="could not be saved"):
        assert finder.find(OTHER, H100).binary == built[1]
    assert not finder.find(KERNEL, H100).compiled
    assert not list(kernels.glob("*.tmp"))


def test_an_unwritable_cache_falls_back_to_a_temporary_one(built, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(finder, "compile_variant", lambda *_: built[1])
    with pytest.warns(UserWarning, match="not writable.*SUREFOOT_CACHE_DIR"):
        assert [finder.find(KERNEL, H100).compiled for _ in range(2)] == [True, False]


def test_a_compiler_error_names_the_kernel(kernels):
    with pytest.raises(sf.BundleError, match=r"(?s)Compiling summarise.*CHUNK=3.*power of 2"):
        finder.find(replace(KERNEL, constants=KERNEL.constants._replace(CHUNK=3)), H100)
