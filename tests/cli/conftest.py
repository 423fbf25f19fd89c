import sys

import pytest

from surefoot.cli.app import main


@pytest.fixture
def surefoot(capsys, monkeypatch):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["surefoot", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
