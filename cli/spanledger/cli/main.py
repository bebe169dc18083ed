"""The entry point. The exit status is 0 for success, 1 if a gate or a check failed, and 2 for any other error."""

import gc
import io
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated

import typer

from spanledger.cli import commands
from spanledger.cli.commands import app
from spanledger.cli.terminal import complain
from spanledger.ledger import LedgerError

for _module in iter_modules(commands.__path__, f"{commands.__name__}."):
    import_module(_module.name)  # which registers its commands


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("spanledger"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """A usage and cost ledger for LLM agents, built from their OpenTelemetry spans.

    Examples:
        spanledger demo
        spanledger report --db spanledger-demo.db
        spanledger import traces.jsonl
        spanledger usage --by model --since 7d
        spanledger report --help
    """


def main() -> None:
    # Imports and batches make many objects and next to no cycles, so frequent collections only cost time.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="spanledger")
    except LedgerError as error:
        complain(f"Error: {error}")
        sys.exit(2)
