"""Standard streams that are full, closed or abandoned. Python flushes them as it exits, so these need a process."""

import os
import subprocess
import sys

import pytest

import surefoot as sf

needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run(line, **options):
    command, buffered = ["sh", "-c", f'"$0" -m surefoot {line}', sys.executable], os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=buffered, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param("--version >/dev/full", "output cannot be written: No space left", marks=needs_dev_full),
        pytest.param("--help >/dev/full", "No space left", marks=needs_dev_full),
        ("--version >&-", "output cannot be written: it is closed"),
        ("generate --prompts - <&-", "--prompts: - cannot be read"),
    ],
)
def test_a_stream_that_fails_gives_one_line(line, message):
    result = run(line)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr


def test_a_reader_that_has_left_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = run("--version", stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_warning_that_cannot_be_shown_stops_nothing(surefoot, monkeypatch):
    monkeypatch.setenv("SUREFOOT_MISSPELT", "1")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        status, out, _ = surefoot("bundle", "verify", "--help")
    assert (status, out.startswith("Usage")) == (0, True)


def test_the_version(surefoot):
    assert surefoot("--version") == (0, f"{sf.__version__}\n", "")
