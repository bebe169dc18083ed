"""What a prune, an erasure or a rebuild does to the ledger."""

from collections.abc import Iterable
from datetime import datetime

from spanledger.cli.output.terminal import complain, facts, one_line, say, table
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.reports.wording import count, money, percent, plural, when
from spanledger.ledger.store import PruneExtent, Rebuilt, Swept
from spanledger.ledger.sums import Sums, add_up

_CONTENT = "the message text and error messages of "

MODELS_SHOWN = 20

_COUNTS = {"llm_step_count": "Model calls", "total_tokens": "Tokens", "unpriced_calls": "Unpriced calls"}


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
    for shared, kind in ((extent.shared_sessions, "session"), (extent.shared_runs, "run")):
        if shared:
            say(f"The id of {plural(shared, kind)} stays, because other tasks have it too.")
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


def show_rebuilt(rebuilt: Rebuilt, since: datetime | None) -> None:
    which = f" with model calls from {when(since).removesuffix(' 00:00:00')} on" if since else ""
    say(f"Rebuilt {plural(rebuilt.traces, 'trace')}{which}.")
    moves = []
    for key in rebuilt.before | rebuilt.after:
        old, new = (_spend([side[key]] if key in side else []) for side in (rebuilt.before, rebuilt.after))
        if old.cost_nanos != new.cost_nanos or _changed_counts(old, new):
            moves.append((key, old, new))
    if not moves:
        complain("No total moved.")
        return
    old, new = _spend(rebuilt.before.values()), _spend(rebuilt.after.values())
    facts(("Cost", f"{_cost(old)} before, {_cost(new)} now: {_change(old, new)}"), *_changed_counts(old, new))
    moves.sort(key=lambda move: -abs(_rise_nanos(*move[1:])))
    rows = [
        (one_line(model) or "-", one_line(provider) or "-", _cost(old), _cost(new), _change(old, new))
        for (provider, model), old, new in moves[:MODELS_SHOWN]
    ]
    table("Models that moved", ("Model", "Provider", ">Before", ">Now", ">Change"), rows)
    if len(moves) > MODELS_SHOWN:
        say(f"{plural(len(moves) - MODELS_SHOWN, 'other model')} moved less.")


def _spend(parts: Iterable[Sums]) -> Sums:
    return add_up([Sums(cost_nanos=0), *parts]).stated()


def _cost(sums: Sums) -> str:
    return money(usd(sums.cost_nanos))


def _changed_counts(old: Sums, new: Sums) -> list[tuple[str, str]]:
    counts = ((title, old[name] or 0, new[name] or 0) for name, title in _COUNTS.items())
    return [(title, f"{count(before)} before, {count(now)} now") for title, before, now in counts if before != now]


def _rise_nanos(old: Sums, new: Sums) -> int:
    return (new.cost_nanos or 0) - (old.cost_nanos or 0)


def _change(old: Sums, new: Sums) -> str:
    rise = _rise_nanos(old, new)
    sign = "+" if rise > 0 else ""
    share = f" ({sign}{percent(100 * rise / old.cost_nanos)})" if old.cost_nanos else ""
    return f"{sign}{money(usd(rise))}{share}"
