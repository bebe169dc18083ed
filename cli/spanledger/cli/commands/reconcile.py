"""`spanledger reconcile`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from spanledger.cli.commands import options as opt


def reconcile(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Usage and cost exports, as CSV or JSON.", show_default=False),
    ] = None,
    fetch: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help="Ask openai, anthropic or openrouter, with an admin key. Needs --since."),
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The address of that provider's API.")] = None,
    since: opt.Since = None,
    until: opt.Until = None,
    where: opt.Where = None,
    project: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this OpenAI project.")] = None,
    workspace: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this workspace.")] = None,
    key: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this API key's usage.")] = None,
    tolerance: Annotated[str, typer.Option(metavar="PERCENT", help="How far a row may be off.")] = "1%",
    every_row: Annotated[bool, typer.Option("--all", help="List the rows that agree too.")] = False,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Hold the ledger against the provider's bill. Exit with status 1 if they differ."""
    from spanledger.cli.output import terminal
    from spanledger.cli.output.reconciliation import show_reconciliation
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.reconcile(
            files or [],
            fetch=fetch,
            base_url=base_url,
            since=since,
            until=until,
            where=where,
            project=project,
            workspace=workspace,
            key=key,
            tolerance=tolerance,
        )
    terminal.show(found, partial(show_reconciliation, every_row=every_row), as_json=as_json)
    if not found.agrees:
        raise typer.Exit(1)
