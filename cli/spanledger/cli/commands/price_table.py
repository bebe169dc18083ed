"""`spanledger prices update`, which fetches the list prices."""

from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.commands.prices import prices_group
from spanledger.cli.terminal import complain, facts, one_line, say

NAMES_SHOWN = 12


@command(of=prices_group)
def update(
    url: Annotated[
        str | None,
        typer.Option(
            "--url", envvar=opt.PRICES_URL, metavar="URL", help="Fetch it from this address, such as a mirror's."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Use it even if it seems older than the one in use.")] = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Fetch the latest list prices.

    It stores the table that genai-prices publishes in the ledger, and every process then prices new calls by it. A
    broken or older table changes nothing. Stored calls keep their cost until you run `spanledger rebuild`.

    Examples:
        spanledger prices update
        spanledger prices update --url https://example.com/prices.json
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.pricing.published import fetch_table
    from spanledger.ledger.reports.advice import ShellCommands
    from spanledger.ledger.store import Store

    with closing(Store(db)) as store:
        table = fetch_table(url)
        is_new = store.database.path is not None and not store.database.path.exists()
        store.open(create=True)
        changes = store.stored_prices.replace_table(table, even_if_older=force)
        as_of = Ledger(store).price_book().as_of
    say(f"List prices are now as of {as_of}.{' No price changed.' if changes.is_empty else ''}")
    if not changes.is_empty:
        facts(*((title, _some_of(names)) for title, names in changes.by_kind().items()))
    if table.unread:
        parts = sorted({part for parts in table.unread.values() for part in parts})
        models = [f"{model} at {provider}" for provider, model in table.unread]
        complain(
            f"Warning: the table has rates or fields that this installation cannot apply: {_some_of(parts)}."
            " Until you upgrade genai-prices and spanledger, calls to these models count as calls_at_assumed_rate:"
            f" {_some_of(models)}."
        )
    if is_new:
        say(f"There was no ledger at {store.name}, so one was made.")
    else:
        say(f"Stored calls keep their cost and caveats until you run:\n{ShellCommands(db).rebuild()}")


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(map(one_line, names[:NAMES_SHOWN])) + more
