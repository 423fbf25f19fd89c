"""The entry point: gathers the subcommands, and prints errors and warnings as plain messages."""

import sys
import warnings
from typing import Annotated

import typer

import surefoot
from surefoot import settings
from surefoot.cli.bench import bench
from surefoot.cli.generate import generate
from surefoot.cli.terminal import log
from surefoot.errors import SurefootError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate)
app.command()(bench)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(surefoot.__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """GPU kernels for LLM serving: paged attention and token sampling."""
    settings.validate()


def main() -> None:
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            log(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app(prog_name="surefoot")
        except SurefootError as error:
            log(str(error))
            sys.exit(1)
