"""`spanledger budgets`, which caps spend by day or month for every process of a ledger."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command, group
from spanledger.cli.terminal import complain, one_line, part_shown, say, show, table
from spanledger.ledger.reports.wording import count, money, percent, plural

if TYPE_CHECKING:
    from spanledger.ledger.models import BudgetReport

ROWS_SHOWN = 50

Each = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Each value of user, service, environment, model or tag:NAME by itself."),
]
Where = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="One value, as in tag:customer=acme.")]
Per = Annotated[str | None, typer.Option(metavar="day|month", help="The period, in UTC.")]

budgets_group = group(
    "budgets",
    """Cap spend by day or month, and see what is left.

    Every process that calls `instrument()` obeys the ledger's budgets, and stops requests once one is spent.

    Examples:
        spanledger budgets set --each tag:customer --max-cost 50 --per month
        spanledger budgets show
    """,
)


@command("set", of=budgets_group)
def set_budget(
    each: Each = None,
    where: Where = None,
    max_cost: Annotated[str | None, typer.Option(metavar="USD", help="The limit, in dollars.")] = None,
    per: Per = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Add or change a budget.

    Without --each or --where it covers all spend. A budget for one value takes the place of the one for each value in
    the same period. What the current day or month has spent so far counts.

    Examples:
        spanledger budgets set --each tag:customer --max-cost 50 --per month
        spanledger budgets set --where tag:customer=acme --max-cost 500 --per month
        spanledger budgets set --max-cost 1000 --per day
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.budgets import parse_account, parse_limit
    from spanledger.ledger.store import Store

    limit = parse_limit(max_cost)
    with closing(Store(db)) as store:
        if is_new := store.database.lacks_its_file:
            parse_account(None, each=each, where=where, per=per)  # so that a refusal leaves no file
        ledger = Ledger(store.open(create=True))
        account, hints = ledger.budget_account(each=each, where=where, per=per)
        before = store.change_budget(account, limit)
        balances = ledger.budgets(f"{account.dimension}={account.value}" if account.value else None).items
    was = "" if before in (None, limit) else f" It was {money((before or 0) / 1e9)}."
    say(f"The budget for {one_line(str(account))} is {money(limit / 1e9)} a {account.period}.{was}")
    kind = account.dimension or None, account.period
    if spent := sum((one.dimension, one.per) == kind and not one.remaining_usd for one in balances):
        say(f"It is already spent for {plural(spent, 'balance')}, whose requests are now stopped.", "yellow")
    if is_new:
        say(f"There was no ledger at {store.name}, so one was made.")
    for hint in hints:
        complain(hint)


@command("remove", of=budgets_group)
def remove_budget(each: Each = None, where: Where = None, per: Per = None, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Remove a budget.

    Name it with the options that set it. --per is needed only if it has a limit for both periods.

    Examples:
        spanledger budgets remove --where tag:customer=acme
        spanledger budgets remove --each tag:customer --per month
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.store import Store

    with closing(Store(db)) as store:
        account = Ledger(store.open(create=False)).stored_budget(each=each, where=where, per=per)
        before = store.change_budget(account, None)
    say(f"Removed the budget of {money((before or 0) / 1e9)} a {account.period} for {one_line(str(account))}.")


@command("show", of=budgets_group)
def show_budgets(
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only the balances that apply to this value. Can be repeated."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help=f"List at most this many. Tables have {ROWS_SHOWN}, and JSON all.")
    ] = None,
    offset: opt.PageStart = 0,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show what is spent and left, and when it resets.

    The fullest balances come first.

    Examples:
        spanledger budgets show
        spanledger budgets show --where tag:customer=acme --json
    """
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.budgets(where, limit=ROWS_SHOWN if limit is None and not as_json else limit, offset=offset)
    show(found, _show_report, as_json=as_json)
    for hint in found.hints:
        complain(hint)


def _show_report(report: "BudgetReport") -> None:
    if not report.budgets:
        say("No budget applies. `spanledger budgets set` makes one.")
    for one in report.budgets:
        if one.dimension and one.value is None:
            say(f"The budget for {one_line(one.name)} is {money(one.max_cost_usd)} a {one.per}.")
    rows = (
        (
            *(one_line(one.name), one.per, money(one.max_cost_usd), money(one.spent_usd), money(one.remaining_usd)),
            *("-" if one.used_pct is None else percent(one.used_pct), count(one.stopped_requests)),
            f"{one.resets_at:%Y-%m-%d}",
        )
        for one in report.items
    )
    headers = ("For", "Per", ">Limit", ">Spent", ">Remaining", ">Used", ">Stopped", ">Resets (UTC)")
    table(f"Balances{part_shown(report.offset, len(report.items), report.total)}", headers, rows)
    if report.budgets and not report.total:
        say("Nothing has been spent under it in the current period.")
