"""What a prune or an erasure would remove, and what remains after it."""

from spanledger.cli.output.terminal import one_line, say
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.reports.wording import money, plural
from spanledger.ledger.store import PruneExtent, Swept

_CONTENT = "the message text and error messages of "


def show_prune_plan(extent: PruneExtent, *, content_only: bool) -> None:
    opening = f"To delete: {_CONTENT if content_only else ''}"
    if extent.run_count:
        say(f"{opening}{_tasks(extent)}, in {plural(extent.run_count, 'run')}:")
        for run_id in extent.first_run_ids:
            say(f"  {one_line(run_id)}")
        if extent.run_count > len(extent.first_run_ids):
            say(f"  and {extent.run_count - len(extent.first_run_ids):,} more")
    _show_the_rest(opening, extent, "delete")


def show_erase_plan(extent: PruneExtent) -> None:
    """Only numbers, since the id of a run or a session may name the person."""
    opening = "To erase: the message text, error messages and names of "
    if extent.task_count:
        say(f"{opening}{_tasks(extent)}, in {plural(extent.run_count, 'run')}. Their figures stay.")
    for count, kind in ((extent.shared_sessions, "session"), (extent.shared_runs, "run")):
        if count:
            say(f"The id of {plural(count, kind)} stays, because other tasks have it too.")
    _show_the_rest(opening, extent, "erase")


def _tasks(extent: PruneExtent) -> str:
    cost = money(usd(extent.cost_nanos))
    return f"{plural(extent.task_count, 'task')} with {plural(extent.call_count, 'call')} ({cost})"


def _show_the_rest(opening: str, extent: PruneExtent, verb: str) -> None:
    if extent.traces_without_rows:
        say(f"{opening}{plural(extent.traces_without_rows, 'trace')} with no task, such as web requests.")
    if extent.is_empty:
        say(f"Nothing matches, so there is nothing to {verb}.")
    if extent.unreadable_traces:
        traces = plural(extent.unreadable_traces, "damaged trace")
        say(f"{traces} could not be searched. `spanledger prune RUN` deletes such a trace with its run.", "yellow")


def show_what_remains(swept: Swept, *, is_sqlite: bool) -> None:
    if swept.lacks_room:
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
