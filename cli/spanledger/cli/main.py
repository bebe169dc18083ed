"""The entry point. Exit status: 0 fine, 1 a gate failed, 2 bad usage or input."""

import gc
import io
import sys
from typing import Annotated

import typer

from spanledger.cli.commands import analytics, data, demo, prices, removing, reports

# Plain help text, because Rich's takes longer to import than all the rest.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

app.command()(demo.demo)
app.command()(data.serve)
app.command("import")(data.import_files)
for command in (reports.report, reports.failures, reports.tools, reports.compare):
    app.command()(command)
for question in (reports.usage, reports.find, reports.task, reports.dimensions, reports.reconcile):
    app.command()(question)
app.add_typer(prices.app, name="prices")
for chore in (data.export, removing.prune, removing.erase, data.rebuild):
    app.command()(chore)
app.add_typer(analytics.app, name="analytics")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("spanledger"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """A usage and cost ledger for LLM agents, built from their OpenTelemetry spans."""


def main() -> None:
    # Imports and batches make many objects and next to no cycles, so frequent collections only cost time.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="spanledger")
    except Exception as error:
        from spanledger.cli.output.terminal import complain
        from spanledger.ledger import LedgerError

        if not isinstance(error, LedgerError):
            raise
        complain(f"Error: {error}")
        sys.exit(2)
