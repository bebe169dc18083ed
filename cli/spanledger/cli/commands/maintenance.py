"""`rebuild` and `analytics`, which compute again what follows from the stored spans."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command, group
from spanledger.cli.terminal import complain, facts, one_line, progress_of, say, table
from spanledger.ledger import BadInput
from spanledger.ledger.reports.wording import count, money, percent, plural, when

if TYPE_CHECKING:
    from spanledger.ledger.store import Analytics, RebuildResult
    from spanledger.ledger.sums import Sums

MODELS_SHOWN = 20

_COUNTS = {"llm_step_count": "Model calls", "total_tokens": "Tokens", "unpriced_calls": "Unpriced calls"}


analytics_group = group(
    "analytics",
    """Fill or check the ledger's copy in ClickHouse.

    The copy is optional. It makes `usage` quicker on a large ledger.

    Examples:
        spanledger analytics fill --analytics chdb:spend
    """,
)


@command()
def rebuild(
    since: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Only traces with a model call since this date (UTC), or age such as 7d."),
    ] = None,
    prices: opt.Prices = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Count and price the stored traces again.

    Run it after you change prices or upgrade. It says how the totals moved, and is safe to interrupt.

    Examples:
        spanledger rebuild
        spanledger rebuild --since 2026-12-01
    """
    from spanledger.ledger.reports.parameters import moment, to_ns
    from spanledger.ledger.store import Store

    start = moment(since, "--since")
    store = Store(db, prices=prices).open(create=False)
    with progress_of("Rebuilding") as progress:
        rebuilt = store.rebuild(progress, since_ns=to_ns(start) if start else None)
    store.close()
    _show_rebuilt(rebuilt, start)


def _show_rebuilt(rebuilt: "RebuildResult", since: datetime | None) -> None:
    which = f" with model calls from {when(since).removesuffix(' 00:00:00')} on" if since else ""
    say(f"Rebuilt {plural(rebuilt.traces, 'trace')}{which}.")
    moves = []
    for key in rebuilt.before | rebuilt.after:
        old, new = (_total([side[key]] if key in side else []) for side in (rebuilt.before, rebuilt.after))
        if old.cost_nanos != new.cost_nanos or _changed_counts(old, new):
            moves.append((key, old, new))
    if not moves:
        complain("No total moved.")
        return
    old, new = _total(rebuilt.before.values()), _total(rebuilt.after.values())
    facts(("Cost", f"{_cost(old)} before, {_cost(new)} now: {_change(old, new)}"), *_changed_counts(old, new))
    moves.sort(key=lambda move: -abs(_rise_nanos(*move[1:])))
    rows = [
        (one_line(model) or "-", one_line(provider) or "-", _cost(old), _cost(new), _change(old, new))
        for (provider, model), old, new in moves[:MODELS_SHOWN]
    ]
    table("Models that moved", ("Model", "Provider", ">Before", ">Now", ">Change"), rows)
    if len(moves) > MODELS_SHOWN:
        say(f"{plural(len(moves) - MODELS_SHOWN, 'other model')} moved less.")


def _total(parts: "Iterable[Sums]") -> "Sums":
    from spanledger.ledger.sums import Sums, add_up

    return add_up([Sums(cost_nanos=0), *parts]).stated()


def _cost(sums: "Sums") -> str:
    from spanledger.ledger.reports.totals import usd

    return money(usd(sums.cost_nanos))


def _changed_counts(old: "Sums", new: "Sums") -> list[tuple[str, str]]:
    counts = ((title, old[name] or 0, new[name] or 0) for name, title in _COUNTS.items())
    return [(title, f"{count(before)} before, {count(now)} now") for title, before, now in counts if before != now]


def _rise_nanos(old: "Sums", new: "Sums") -> int:
    return (new.cost_nanos or 0) - (old.cost_nanos or 0)


def _change(old: "Sums", new: "Sums") -> str:
    from spanledger.ledger.reports.totals import usd

    rise = _rise_nanos(old, new)
    sign = "+" if rise > 0 else ""
    share = f" ({sign}{percent(100 * rise / old.cost_nanos)})" if old.cost_nanos else ""
    return f"{sign}{money(usd(rise))}{share}"


@command(of=analytics_group)
def fill(
    fresh: Annotated[bool, typer.Option("--fresh", help="Drop the copy, and fill it from the start.")] = False,
    analytics: opt.AnalyticsUrl = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Bring the copy up to date with the ledger.

    Examples:
        spanledger analytics fill --analytics chdb:spend
        spanledger analytics fill --fresh --analytics chdb:spend
    """
    with _opened_copy(db, analytics) as copy, progress_of("Filling") as progress:
        copy.fill(fresh=fresh, progress=progress)
    say(f"{copy.name} is up to date.")


@command(of=analytics_group)
def check(analytics: opt.AnalyticsUrl = None, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Compare the copy with the ledger, task by task.

    It exits with status 1 if they differ.

    Examples:
        spanledger analytics check --analytics chdb:spend
    """
    with _opened_copy(db, analytics) as copy, progress_of("Checking") as progress:
        found = copy.check(progress)
    if found.agrees:
        say(f"The copy agrees with the ledger on {plural(found.equal, 'task')}.", "green")
    if found.waiting:
        say(f"The copy is behind on {plural(found.waiting, 'task')}. Run `analytics fill` with the same options.")
    if found.wrong:
        remedy = "Run `analytics fill --fresh` with the same options."
        say(f"The copy is wrong on {plural(found.wrong, 'task')}. {remedy}", "bold red")
    raise typer.Exit(0 if found.agrees else 1)


@contextmanager
def _opened_copy(db: str, url: str | None) -> "Iterator[Analytics]":
    from spanledger.ledger.store import Analytics, Store

    if not url:
        raise BadInput("Name the copy with --analytics or SPANLEDGER_ANALYTICS.")
    with closing(Store(db).open(create=False)) as store, closing(Analytics(store, url)) as copy:
        yield copy
