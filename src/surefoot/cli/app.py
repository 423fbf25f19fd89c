"""The entry point: gathers the subcommands, and prints errors and warnings as plain messages."""

import sys
import warnings
from typing import Annotated

import typer

import surefoot
from surefoot import settings
from surefoot.cli import bundle
from surefoot.cli.bench import bench
from surefoot.cli.doctor import doctor
from surefoot.cli.generate import generate
from surefoot.cli.terminal import drop_unwritten, log, write
from surefoot.cli.tune import tune
from surefoot.cli.workspace import workspace
from surefoot.errors import SettingsError, SurefootError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate)
app.command()(workspace)
app.add_typer(bundle.app, name="bundle")
app.command()(tune)
app.command()(doctor)
app.command()(bench)


def _show_version(wanted: bool) -> None:
    if wanted:
        write(f"{surefoot.__version__}\n")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """GPU kernels for LLM serving: paged attention and token sampling."""
    try:
        settings.validate()
    except SettingsError:
        if context.invoked_subcommand != "doctor":  # which reports it beside the other settings
            raise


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
        except (SurefootError, OSError) as error:  # such as a full disk under what Typer or Rich prints
            log(str(error))
            sys.exit(1)
        finally:
            drop_unwritten()
