"""What the user can do about a gap, a caveat or an empty ledger, with commands that can be pasted into a shell."""

import json
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import Any

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import UNREAD_RESULTS
from spanledger.ledger.figures import FLAGS, REMEDIES
from spanledger.ledger.models import Advice
from spanledger.ledger.pricing.own_prices import LISTED
from spanledger.ledger.pricing.rates import MAIN_RATES, RATE_NAMES
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.store import Location, Snapshot, default_location, default_prices, url_of

MODELS_NAMED = 5
DETAILS_NAMED = 8
REMEDIES_READ = 200
_AWAITING_PARENT = "Calls are waiting for the span above them, which is sent when their task ends."
_FETCH_BATCHES = (
    "A batch's results are not all in, so their cost is in no total. Once the batch has ended, fetch them in a process"
    " that has called `instrument()`, or run `spanledger import FILE --batch ID`."
)

_SECRET_OPTION = re.compile(r"password|pwd|secret|token|_key$", re.IGNORECASE)

CHUNKS_SAMPLED = 50
ORIGINS_NAMED = 5

ASK = "USD"
"""The word that makes `prices set` ask for a rate, when it is given in place of one."""


def advice_for(
    snapshot: Snapshot,
    totals: Mapping[str, Any],
    unpriced_models: Iterable[str | None],
    details_of: Callable[[str, int], list[str]],
) -> list[Advice]:
    """One item for each gap and caveat of `totals`. `details_of` looks up what lies behind one, up to a limit."""
    messages = {name: flag.advice for name, flag in FLAGS.items()}
    if totals["gaps"]["unpriced_calls"]:
        messages["unpriced_calls"] += _pricing_steps(snapshot, unpriced_models)
    for name, flag in FLAGS.items():
        if (
            flag.details_intro
            and (totals["gaps"] | totals["caveats"])[name]
            and (found := details_of(name, DETAILS_NAMED))
        ):
            others = [one for one in found if not one.endswith(UNREAD_RESULTS)]
            parts = [f"{messages[name]} {flag.details_intro} {'; '.join(others)}."] if others else []
            messages[name] = " ".join(parts if others == found else [_FETCH_BATCHES, *parts])
    if totals["caveats"]["calls_at_assumed_rate"] and (remedies := details_of(REMEDIES, REMEDIES_READ)):
        messages["calls_at_assumed_rate"] += _remedy_steps(snapshot, remedies)
    if totals["caveats"]["calls_at_old_prices"]:
        messages["calls_at_old_prices"] += _update_steps(snapshot)
    in_progress = {"open_tasks", "open_runs"}
    if totals.get("calls_awaiting_parent") == totals["gaps"]["calls_without_parent"]:
        in_progress.add("calls_without_parent")
        messages["calls_without_parent"] = _AWAITING_PARENT
    return [
        Advice.model_validate(
            {"kind": kind, "name": name, "count": count, "message": messages[name], "in_progress": name in in_progress}
        )
        for kind in ("gap", "caveat")
        for name, count in totals[f"{kind}s"].items()
        if count
    ]


def _pricing_steps(snapshot: Snapshot, models: Iterable[str | None]) -> str:
    names = sorted({model for model in models if model})
    if not names:
        return " Set `gen_ai.request.model` on their spans."
    entries = [({"model": name}, MAIN_RATES) for name in names]
    instead = "`--same-as MODEL` or `--free` can stand for the rates. For a new model, `prices update` may find them."
    return _steps(snapshot, "unpriced_calls", entries, instead)


def _remedy_steps(snapshot: Snapshot, remedies: list[str]) -> str:
    rates_by_entry: dict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for fields, rates in map(json.loads, remedies):
        rates_by_entry[tuple(fields.items())] += rates
    entries = [(dict(fields), rates) for fields, rates in rates_by_entry.items()]
    instead = "`--listed` says that you pay the assumed rates. It or `--free` can stand for the token rates."
    is_whole = any(MAIN_RATES[0] in rates or LISTED in rates for _, rates in entries)
    return _steps(snapshot, "calls_at_assumed_rate", entries, instead if is_whole else "")


def _update_steps(snapshot: Snapshot) -> str:
    prose = " These commands fetch the latest table, and price the stored calls by it."
    return "\n".join(
        [prose, ShellCommands(snapshot.location).update_prices(), _rebuild(snapshot, "calls_at_old_prices")]
    )


def _rebuild(snapshot: Snapshot, flag: str) -> str:
    first_day = from_ns(snapshot.advice.first_day_ns(flag))
    return ShellCommands(snapshot.location).rebuild(first_day and first_day.date())


def _steps(snapshot: Snapshot, flag: str, entries: Sequence[tuple[dict[str, str], Sequence[str]]], instead: str) -> str:
    """The commands that end a flag: one that asks for the rates of each entry, and one that prices the calls again."""
    commands = ShellCommands(snapshot.location)
    lines = [commands.ask_for_rates(covers.pop("model"), rates, covers) for covers, rates in entries[:MODELS_NAMED]]
    which = f" of the first {MODELS_NAMED} of {len(entries):,} models" if len(entries) > MODELS_NAMED else ""
    prose = (
        f" These commands set the rates{which}, and price the stored calls. In place of each {ASK}, write dollars per"
        f" million tokens, or per thousand for a `kcount`, or leave it and be asked. {instead}"
    )
    return "\n".join([prose.rstrip(), *lines, _rebuild(snapshot, flag)])


def arrivals_hint(snapshot: Snapshot) -> str | None:
    """Why a ledger that has received spans still has no runs. None if nothing has arrived."""
    if not (count := snapshot.advice.span_count()):
        return None
    origins = snapshot.advice.latest_origins(CHUNKS_SAMPLED)
    services, scopes = _commonest(one.service for one in origins), _commonest(one.scope for one in origins)
    return (
        f"{count:,} {'span has' if count == 1 else 'spans have'} arrived, but no GenAI span: no model call, tool call"
        f" or task. The latest are from the services: {services}; and the instrumentation scopes: {scopes}."
        " So the connection works. Now instrument the model client, with `instrument()` or a GenAI instrumentation"
        " that sets `gen_ai.operation.name`, and check that no sampler or filter drops its spans."
    )


def _commonest(names: Iterable[str | None]) -> str:
    return ", ".join(repr(name) for name, _ in Counter(filter(None, names)).most_common(ORIGINS_NAMED)) or "unnamed"


def option_of(key: str) -> str:
    """How `prices set` spells a key of the price file."""
    if key in RATE_NAMES and key not in MAIN_RATES:
        return f"--rate {key}"
    return "MODEL" if key == "model" else f"--{key.removesuffix('_mtok').replace('_', '-')}"


class ShellCommands:
    """Builds `spanledger` command lines for one database, quoted for a shell."""

    def __init__(self, database: Location) -> None:
        self._url, self._db = url_of(database), _db_argument(database)

    def set_price(self, model: str | None, fields: Mapping[str, object]) -> str:
        """The `prices set` command for `fields`, which has the keys of a price file."""
        return self._command("prices set", model, fields)

    def ask_for_rates(
        self, model: str, rates: Iterable[str] = MAIN_RATES, covers: Mapping[str, str] | None = None
    ) -> str:
        return self.set_price(model, {**(covers or {}), **{name: name == LISTED or ASK for name in rates}})

    def update_prices(self) -> str:
        return self._command("prices update", None, {})

    def rebuild(self, since: date | None = None) -> str:
        # The file in $SPANLEDGER_PRICES could overwrite the very entries that are to be applied.
        return self._command("rebuild", None, {"since": since, "prices": "" if default_prices() else None})

    def report(self, run_id: str) -> str:
        return self._command("report", run_id, {})

    def failures(self, run_id: str | None, reason_id: str | None = None) -> str:
        return self._command("failures", run_id, {"reason": reason_id})

    def remove_budget(self, where: str, period: str) -> str:
        return self._command("budgets remove", None, {"where": where, "per": period})

    def find(self, options: Mapping[str, object], where: Iterable[str]) -> str:
        return " ".join([self._command("find", None, options), *(f"--where {shlex.quote(term)}" for term in where)])

    def serve(self) -> str:
        # The copy in $SPANLEDGER_ANALYTICS belongs to the default ledger, and must not be filled from another.
        is_other_ledgers = os.environ.get("SPANLEDGER_ANALYTICS") and not _is_same_database(
            default_location(), self._url
        )
        return self._command("serve", None, {"analytics": "" if is_other_ledgers else None})

    def _command(self, name: str, argument: str | None, options: Mapping[str, object]) -> str:
        words = [
            option
            if value is True
            else f"{option}{'=' if option.startswith('--rate ') else ' '}{shlex.quote(str(value))}"
            for option, value in zip(map(option_of, options), options.values(), strict=True)
            if value is not None
        ]
        words.append(f"--db {self._db}")
        if argument is not None:
            quoted = shlex.quote(argument)
            words = [*words, "--", quoted] if argument.startswith("-") else [quoted, *words]
        return " ".join(["spanledger", name, *words])


def _db_argument(database: Location) -> str:
    """The value for `--db`, never with a password. PostgreSQL's client then looks in PGPASSWORD and ~/.pgpass."""
    public, lacks_secret = public_location(database)
    if lacks_secret and _is_same_database(os.environ.get("SPANLEDGER_DATABASE", ""), url_of(database)):
        return '"$SPANLEDGER_DATABASE"'
    return shlex.quote(public)


def public_location(database: Location) -> tuple[str, bool]:
    """The database's path or URL without its secrets, and whether it had any."""
    url = url_of(database)
    if url.get_backend_name() == "sqlite":
        return str(url.database), False
    secret = list(filter(_SECRET_OPTION.search, url.query))
    public = url._replace(drivername="postgresql", password=None).difference_update_query(secret)
    return public.render_as_string(), bool(url.password or secret)


def _is_same_database(setting: str, url: Location) -> bool:
    try:
        return url_of(setting) == url
    except BadInput:
        return False
