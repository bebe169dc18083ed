"""What a rebuild did."""

from collections.abc import Iterable
from datetime import datetime

from spanledger.cli.output.terminal import (
    complain,
    facts,
    one_line,
    say,
    table,
)
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.reports.wording import (
    count,
    money,
    percent,
    plural,
    when,
)
from spanledger.ledger.store import Rebuilt
from spanledger.ledger.sums import Sums, add_up

MODELS_SHOWN = 20

_COUNTS = {"llm_step_count": "Model calls", "total_tokens": "Tokens", "unpriced_calls": "Unpriced calls"}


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
