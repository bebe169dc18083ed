"""`spanledger analytics`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli.commands import options as opt

if TYPE_CHECKING:
    from spanledger.ledger.store import Analytics

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Fill or check the copy of the spend in ClickHouse."
)


@app.command()
def fill(
    fresh: Annotated[bool, typer.Option("--fresh", help="Drop the copy first.")] = False,
    analytics: opt.Analytics = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Bring the copy up to date with the ledger."""
    from spanledger.cli.output.terminal import progress_of, say

    with _opened(db, analytics) as copy, progress_of("Filling") as progress:
        copy.fill(fresh=fresh, progress=progress)
    say(f"{copy.name} is up to date.")


@app.command()
def check(analytics: opt.Analytics = None, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Compare the copy with the ledger, task by task. Exits with status 1 if they differ."""
    from spanledger.cli.output.terminal import progress_of, say
    from spanledger.ledger.reports.wording import plural

    with _opened(db, analytics) as copy, progress_of("Checking") as progress:
        found = copy.check(progress)
    if found.agrees:
        say(f"The copy agrees with the ledger on {plural(found.equal, 'task')}.", "green")
    if found.waiting:
        say(f"The copy is behind on {plural(found.waiting, 'task')}. Run `spanledger analytics fill`.")
    if found.wrong:
        say(f"The copy is wrong on {plural(found.wrong, 'task')}. Run `spanledger analytics fill --fresh`.", "bold red")
    raise typer.Exit(0 if found.agrees else 1)


@contextmanager
def _opened(db: str, url: str | None) -> Iterator["Analytics"]:
    from spanledger.ledger import BadInput
    from spanledger.ledger.store import Analytics, Store

    if not url:
        raise BadInput("Name the copy with --analytics or SPANLEDGER_ANALYTICS.")
    with closing(Store(db).open(create=False)) as store, closing(Analytics(store, url)) as copy:
        yield copy
