"""`prune` and `erase`, which show what they will remove, ask, remove it, and sweep up after it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli.commands import options as opt

if TYPE_CHECKING:
    from spanledger.ledger.store import Analytics, Filter, PruneSelection, Store

RUNS_NAMED = 20

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")]


def prune(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run to delete.", show_default=False)] = None,
    before: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Tasks with no call since this ISO date (UTC), or age such as 90d."),
    ] = None,
    where: opt.Where = None,
    content_only: Annotated[
        bool, typer.Option("--content-only", help="Delete message text and error messages, and keep the figures.")
    ] = False,
    yes: Yes = False,
    dry_run: DryRun = False,
    analytics: opt.Analytics = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Delete a run, old or matching tasks, or only their text. For good."""
    from spanledger.cli.output.maintenance import show_prune_plan
    from spanledger.ledger import BadInput
    from spanledger.ledger.reports.parameters import cut_off, to_ns
    from spanledger.ledger.reports.runs import resolve_run
    from spanledger.ledger.store import PruneSelection, is_sweep_due
    from spanledger.ledger.text import label

    when = cut_off(before, "--before")
    if run is None and when is None and not where and not content_only:
        raise BadInput("Say what to delete: a run, --before DATE, --where NAME=VALUE or --content-only.")
    with _opened(db, analytics) as (store, copy):
        run_id = None if run is None else label(run) or ""
        selection = PruneSelection(run_id, to_ns(when) if when else None, _filters(store, where))
        extent = store.prune_extent(selection, RUNS_NAMED)
        is_unfinished = is_sweep_due(store)
        if extent.is_empty and run is not None and not is_unfinished:
            with store.reading(settle_first=False) as snapshot:
                resolve_run(snapshot, run_id)
        show_prune_plan(extent, content_only=content_only)
        if not dry_run and (not extent.is_empty or is_unfinished):
            _remove(store, copy, selection, content_only=content_only, yes=yes, is_empty=extent.is_empty)


def erase(
    where: opt.Where = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    analytics: opt.Analytics = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Erase a person's text and names, and keep the figures. For good."""
    from spanledger.cli.output.maintenance import show_erase_plan
    from spanledger.ledger import BadInput
    from spanledger.ledger.store import PruneSelection, is_sweep_due

    if not where:
        raise BadInput("Say whose data to erase, as in --where user=ann or --where tag:customer=acme.")
    with _opened(db, analytics) as (store, copy):
        selection = PruneSelection(where=_filters(store, where), erases=True)
        if set().union(*(one.allowed for one in selection.where)) == {None}:  # as from `user=$ID` if that is not set
            raise BadInput("A filter with no value names nobody. It would match every task that lacks such a value.")
        extent = store.prune_extent(selection, 0)
        show_erase_plan(extent)
        # Spans that came after an earlier erasure match nothing, and may yet have left traces in freed space.
        if not dry_run and (not extent.is_empty or yes or is_sweep_due(store)):
            _remove(store, copy, selection, content_only=True, yes=yes, is_empty=extent.is_empty)


@contextmanager
def _opened(db: str, analytics: str | None) -> Iterator[tuple["Store", "Analytics | None"]]:
    from spanledger.ledger.store import Analytics, Store

    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(db)))
        copy = stack.enter_context(closing(Analytics(store, analytics))) if analytics else None
        yield store.open_to_prune(), copy


def _filters(store: "Store", where: list[str] | None) -> tuple["Filter", ...]:
    from spanledger.cli.output.terminal import complain
    from spanledger.ledger.reports.questions import hints_for, question_of

    with store.reading(settle_first=False) as snapshot:
        question = question_of(snapshot, where=where)
        for hint in hints_for(snapshot, question, suggest=False):  # the nearest value may be about to be erased
            complain(hint)
    return question.filters


def _remove(
    store: "Store",
    copy: "Analytics | None",
    selection: "PruneSelection",
    *,
    content_only: bool,
    yes: bool,
    is_empty: bool,
) -> None:
    from spanledger.cli.output.maintenance import show_what_remains
    from spanledger.cli.output.terminal import say
    from spanledger.ledger import StoreUnavailable
    from spanledger.ledger.store import note_sweep_due, sweep

    verb, done = ("Erase", "erased") if selection.erases else ("Delete", "deleted")
    if not yes and not _confirmed("Finish the last removal?" if is_empty else f"{verb} for good?", done):
        say(f"Nothing was {done}.")
        return
    note_sweep_due(store)
    if not is_empty or selection.erases:  # an erasure that was interrupted at its very end has left its key
        store.prune(selection, content_only=content_only)
    if not is_empty:
        say(f"{done.capitalize()}.")
    swept = sweep(store, copy)
    show_what_remains(swept, is_sqlite=store.database.path is not None)
    # To delete old tasks is the way to make room, and so has done its job.
    if (swept.lacks_room and (content_only or selection.where)) or (swept.failures and not swept.lacks_room):
        causes = " ".join(swept.failures) or "The disk lacks room."
        raise StoreUnavailable(f"Removed data may still be on disk. {causes} Run this command again to finish.")


def _confirmed(question: str, done: str) -> bool:
    from spanledger.ledger import BadInput

    print(f"{question} [y/N] ", end="", flush=True)
    if not (answer := sys.stdin.readline()):
        raise BadInput(f"There was no answer, so nothing was {done}. Pass --yes to go ahead without being asked.")
    return answer.strip().lower() in ("y", "yes")
