"""The package as a whole, and its settings."""

import os
import subprocess
import sys

import pytest

import surefoot as sf
from surefoot import settings
from surefoot.errors import failure


def test_importing_and_using_the_torch_backend_needs_neither_triton_nor_transformers():
    program = """
import sys, torch, surefoot as sf
names = [getattr(sf, name) for name in sf.__all__]
assert sf.sample(torch.tensor([[0.0, 1.0]]), temperature=0).item() == 1
sf.workspace_bytes(sf.AttentionSpec(q_heads=8, kv_heads=8, head_dim=64), sf.Limits(), device="h100")
print(sorted({"triton", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_every_error_is_a_surefoot_error():
    errors = (sf.InputError, sf.WorkspaceError, sf.BundleError, sf.SettingsError)
    assert all(issubclass(error, sf.SurefootError) for error in errors)
    assert issubclass(sf.InputError, ValueError)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("412090368", 412090368),
        ("384MiB", 384 << 20),
        (" 384 M ", 384 << 20),
        ("1.5GiB", 3 << 29),
        ("2mb", 2_000_000),
        ("0", 0),
        ("", None),
    ],
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("SUREFOOT_WORKSPACE_BYTES", text)
    assert settings.WORKSPACE_BYTES.get() == size


@pytest.mark.parametrize(("on", "off"), [("1", "0"), ("ON", "Off"), ("True", "FALSE"), ("yes", "no")])
def test_switches(monkeypatch, on, off):
    monkeypatch.setenv("SUREFOOT_CHECK", on)
    monkeypatch.setenv("SUREFOOT_COMPILE", off)
    assert (settings.CHECK.get(), settings.COMPILE.get()) == (True, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("SUREFOOT_WORKSPACE_BYTES", "-5"),
        ("SUREFOOT_WORKSPACE_BYTES", "1.5"),
        ("SUREFOOT_WORKSPACE_BYTES", "1,5GiB"),
        ("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "lots"),
        ("SUREFOOT_AUTOTUNE", "maybe"),
        ("SUREFOOT_SAMPLER", "hopper"),
    ],
)
def test_a_bad_value_stops_start_up_and_names_its_variable(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(sf.SettingsError, match=f"{name} is '{text}'; set it to"):
        sf.Sampler(vocab=10, device="cpu")


def test_our_variable_comes_before_another_library_s_unless_it_is_empty(monkeypatch):
    monkeypatch.setenv("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "7")
    for ours, size in (("5", 5), ("", 7)):
        monkeypatch.setenv("SUREFOOT_WORKSPACE_BYTES", ours)
        assert settings.WORKSPACE_BYTES.get() == size


def test_bundles_are_separated_as_in_path(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_BUNDLE", os.pathsep.join([str(tmp_path / "a"), "", str(tmp_path / "b c")]))
    assert settings.BUNDLE.get() == (tmp_path / "a", tmp_path / "b c")


def test_a_misspelt_name_gets_a_warning_with_the_nearest(monkeypatch):
    monkeypatch.setenv("SUREFOOT_WORKSPACE_SIZE", "1")
    with pytest.warns(UserWarning, match="SUREFOOT_WORKSPACE_SIZE.*SUREFOOT_WORKSPACE_BYTES"):
        sf.Sampler(vocab=10, device="cpu")


def test_a_relative_path_with_no_current_folder_is_a_settings_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", "cache")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(sf.SettingsError, match="set it to an absolute path"):
        settings.validate()


def test_another_library_s_long_error_keeps_both_its_ends():
    line = failure(RuntimeError(f"CUDA error: out of memory\n{'advice ' * 500}\nno such type"))
    assert line.startswith("RuntimeError: CUDA error: out of memory advice")
    assert line.endswith("advice no such type")
    assert len(line) < 330
