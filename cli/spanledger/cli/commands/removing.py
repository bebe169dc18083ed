"""`prune` and `erase`, which show what they will remove, ask, remove it, and sweep up after it."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import complain, one_line, say
from spanledger.ledger import BadInput, StoreUnavailable
from spanledger.ledger.reports.wording import money, plural

if TYPE_CHECKING:
    from spanledger.ledger import Ledger
    from spanledger.ledger.store import Analytics, Filter, PruneExtent, PruneSelection, Store, SweepResult

RUNS_NAMED = 20

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be removed, and stop.")]


@command()
def prune(
    run: opt.RunId = None,
    before: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Only tasks with no call since this date (UTC), or age such as 90d."),
    ] = None,
    where: opt.Where = None,
    content_only: Annotated[
        bool, typer.Option("--content-only", help="Delete message text and error messages, and keep the figures.")
    ] = False,
    yes: Yes = False,
    dry_run: DryRun = False,
    analytics: opt.AnalyticsUrl = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Delete a run, old or matching tasks, or only their text.

    RUN is the id of a run. A task is deleted if it meets all the conditions that you give. The command shows what will
    go and asks first, since this cannot be undone.

    Examples:
        spanledger prune nightly-41 --dry-run
        spanledger prune --where environment=staging --before 30d
        spanledger prune --before 90d --content-only
    """
    from spanledger.ledger.reports.parameters import cut_off, to_ns
    from spanledger.ledger.store import PruneSelection, is_sweep_due
    from spanledger.ledger.text import label

    oldest = cut_off(before, "--before")
    if run is None and oldest is None and not where and not content_only:
        raise BadInput("Say what to delete: a run, --before DATE, --where NAME=VALUE or --content-only.")
    with _opened(db, analytics) as (store, ledger, copy):
        run_id = None if run is None else label(run) or ""
        selection = PruneSelection(run_id, to_ns(oldest) if oldest else None, _filters(ledger, where))
        extent = ledger.removal_extent(selection, RUNS_NAMED)
        is_unfinished = is_sweep_due(store)
        if extent.is_empty and run is not None and not is_unfinished:
            ledger.require_run(run)
        _show_prune_plan(extent, content_only=content_only)
        if not dry_run and (not extent.is_empty or is_unfinished):
            _remove(store, copy, selection, content_only=content_only, yes=yes, is_empty=extent.is_empty)


@command()
def erase(
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Whose data to erase, as in user=ann or tag:customer=acme."),
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    analytics: opt.AnalyticsUrl = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Erase a person's text and names, and keep the figures.

    Name the person with --where. The command shows what will go and asks first, since this cannot be undone.

    Examples:
        spanledger erase --where user=ann --dry-run
        spanledger erase --where tag:customer=acme
    """
    from spanledger.ledger.store import PruneSelection, is_sweep_due

    if not where:
        raise BadInput("Say whose data to erase, as in --where user=ann or --where tag:customer=acme.")
    with _opened(db, analytics) as (store, ledger, copy):
        selection = PruneSelection(where=_filters(ledger, where), erases=True)
        if set().union(*(one.allowed for one in selection.where)) == {None}:  # as from `user=$ID` if that is not set
            raise BadInput("A filter with no value names nobody. It would match every task that lacks such a value.")
        extent = ledger.removal_extent(selection, 0)
        _show_erase_plan(extent, db)
        # Spans that came after an earlier erasure match nothing, and may yet have left traces in freed space.
        if not dry_run and (not extent.is_empty or yes or is_sweep_due(store)):
            _remove(store, copy, selection, content_only=True, yes=yes, is_empty=extent.is_empty)


@contextmanager
def _opened(db: str, analytics: str | None) -> "Iterator[tuple[Store, Ledger, Analytics | None]]":
    from spanledger.ledger import Ledger
    from spanledger.ledger.store import Analytics, Store

    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(db)))
        copy = stack.enter_context(closing(Analytics(store, analytics))) if analytics else None
        yield store.open_to_prune(), Ledger(store), copy


def _filters(ledger: "Ledger", where: list[str] | None) -> "tuple[Filter, ...]":

    filters, hints = ledger.removal_filters(where)
    for hint in hints:
        complain(hint)
    return filters


def _remove(
    store: "Store",
    copy: "Analytics | None",
    selection: "PruneSelection",
    *,
    content_only: bool,
    yes: bool,
    is_empty: bool,
) -> None:
    from spanledger.ledger.store import removing, sweep

    verb, done = ("Erase", "erased") if selection.erases else ("Delete", "deleted")
    if not yes and not _confirmed("Finish the last removal?" if is_empty else f"{verb} for good?", done):
        say(f"Nothing was {done}.")
        return
    with removing(store):
        if not is_empty or selection.erases:  # an erasure that was interrupted at its very end has left its key
            store.prune(selection, content_only=content_only)
        if not is_empty:
            say(f"{done.capitalize()}.")
        swept = sweep(store, copy)
    _show_what_remains(swept, is_sqlite=store.database.path is not None)
    # To delete old tasks is the way to make room, and so has done its job.
    if (swept.no_room_to_rewrite and (content_only or selection.where)) or (
        swept.failures and not swept.no_room_to_rewrite
    ):
        causes = " ".join(swept.failures) or "The disk lacks room."
        raise StoreUnavailable(f"Removed data may still be on disk. {causes} Run this command again to finish.")


def _confirmed(question: str, done: str) -> bool:

    print(f"{question} [y/N] ", end="", flush=True)
    if not (answer := sys.stdin.readline()):
        raise BadInput(f"There was no answer, so nothing was {done}. Pass --yes to go ahead without being asked.")
    return answer.strip().lower() in ("y", "yes")


def _show_prune_plan(extent: "PruneExtent", *, content_only: bool) -> None:
    opening = f"To delete: {'the message text and error messages of ' if content_only else ''}"
    if extent.run_count:
        say(f"{opening}{_tasks(extent)}, in {plural(extent.run_count, 'run')}:")
        for run_id in extent.first_run_ids:
            say(f"  {one_line(run_id)}")
        if extent.run_count > len(extent.first_run_ids):
            say(f"  and {extent.run_count - len(extent.first_run_ids):,} more")
    if not content_only:
        _show_lowered_balances(extent)
    _show_the_rest(opening, extent, "delete")


def _show_erase_plan(extent: "PruneExtent", db: str) -> None:
    """Prints only numbers, since the id of a run or a session may name the person."""
    from spanledger.ledger.reports.advice import ShellCommands

    opening = "To erase: the message text, error messages and names of "
    if extent.task_count:
        say(f"{opening}{_tasks(extent)}, in {plural(extent.run_count, 'run')}. Their figures stay.")
    for shared, kind in ((extent.shared_sessions, "session"), (extent.shared_runs, "run")):
        if shared:
            say(f"The id of {plural(shared, kind)} stays, because other tasks have it too.")
    _show_lowered_balances(extent)
    for dimension, period in sorted({(one.dimension, one.period) for one in extent.naming_budgets}):
        command = ShellCommands(db).remove_budget(f"{dimension}=NAME", period)
        say(f"A budget has one of these names, and keeps it until you run `{command}`.", "yellow")
    _show_the_rest(opening, extent, "erase")


def _show_lowered_balances(extent: "PruneExtent") -> None:
    for (dimension, period), number in Counter((one.dimension, one.period) for one in extent.lowered_balances).items():
        budgets = f"the budget per {period} on {one_line(dimension) or 'all spend'}"
        say(f"This resets {budgets}: {plural(number, 'balance')} will no longer count these tasks.", "yellow")


def _tasks(extent: "PruneExtent") -> str:
    from spanledger.ledger.reports.totals import usd

    cost = money(usd(extent.cost_nanos))
    return f"{plural(extent.task_count, 'task')} with {plural(extent.call_count, 'call')} ({cost})"


def _show_the_rest(opening: str, extent: "PruneExtent", verb: str) -> None:
    if extent.traces_without_rows:
        say(f"{opening}{plural(extent.traces_without_rows, 'trace')} with no task, such as web requests.")
    if extent.is_empty:
        say(f"Nothing matches, so there is nothing to {verb}.")
    if extent.unreadable_traces:
        traces = plural(extent.unreadable_traces, "damaged trace")
        say(f"{traces} could not be searched. `spanledger prune RUN` deletes such a trace with its run.", "yellow")


def _show_what_remains(swept: "SweepResult", *, is_sqlite: bool) -> None:
    if swept.no_room_to_rewrite:
        say("The disk lacks room to rewrite the ledger's file, whose free space may hold earlier forms of this data.")
    if not is_sqlite:
        say(
            "PostgreSQL keeps the old rows' bytes until it reuses their space or you run VACUUM FULL."
            " Its write-ahead log, its replicas and your backups hold them too."
        )
    if swept.awaits_copy:
        say(
            "If this ledger still has a copy in ClickHouse, that holds the old names until it is next used."
            " A server with --analytics replaces it at once, and so does `spanledger analytics fill`."
        )
    for copy in swept.upgrade_copies:
        say(f"{copy} is a copy from an upgrade, and still holds all that the ledger held then. Delete it.", "yellow")
