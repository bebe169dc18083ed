"""Advice as commands that work when they are pasted into a shell."""

import os
import shlex
from collections.abc import Mapping
from datetime import date

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.entries import plain
from spanledger.ledger.store import Location, default_location, default_prices, url_of

RATE_KINDS = ("input", "output", "cache_read", "cache_write")
ASK = "USD"
"""In place of a rate, it makes `prices set` ask for that rate."""


class Commands:
    def __init__(self, database: Location) -> None:
        self._url, self._db = url_of(database), _db_argument(database)

    def set_rates(
        self,
        model: str,
        rates: Mapping[str, float],
        *,
        provider: str | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> str:
        """`rates` has dollars per million tokens, for some of `RATE_KINDS`. Others go by their keys in a price file."""
        options: dict[str, object] = {
            kind.replace("_", "-"): plain(rates[kind]) for kind in RATE_KINDS if kind in rates
        }
        options["rate"] = [f"{name}={plain(usd)}" for name, usd in rates.items() if name not in RATE_KINDS]
        return self._command("prices set", model, {**options, "provider": provider, "from": since, "until": until})

    def ask_for_rates(self, model: str) -> str:
        return self._command("prices set", model, {kind.replace("_", "-"): ASK for kind in RATE_KINDS})

    def set_discount(
        self,
        provider: str,
        percent: float,
        *,
        model: str | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> str:
        options = {"provider": provider, "discount": f"{plain(percent)}%", "from": since, "until": until}
        return self._command("prices set", model, options)

    def rebuild(self, since: date | None = None) -> str:
        # The file in $SPANLEDGER_PRICES could overwrite the very entries that are to be applied.
        return self._command("rebuild", None, {"since": since, "prices": "" if default_prices() else None})

    def report(self, run_id: str) -> str:
        return self._command("report", run_id, {})

    def failures(self, run_id: str) -> str:
        return self._command("failures", run_id, {})

    def serve(self) -> str:
        # The copy in $SPANLEDGER_ANALYTICS belongs to the default ledger, and must not be filled from another.
        is_anothers = os.environ.get("SPANLEDGER_ANALYTICS") and not _names(default_location(), self._url)
        return self._command("serve", None, {"analytics": "" if is_anothers else None})

    def _command(self, name: str, argument: str | None, options: Mapping[str, object]) -> str:
        words = [
            f"--{option} {shlex.quote(str(value))}"
            for option, values in options.items()
            for value in (values if isinstance(values, list) else [values])
            if value is not None
        ]
        words.append(f"--db {self._db}")
        if argument is not None:
            quoted = shlex.quote(argument)
            words = [*words, "--", quoted] if argument.startswith("-") else [quoted, *words]
        return " ".join(["spanledger", name, *words])


def _db_argument(database: Location) -> str:
    """Never a password. Without one, PostgreSQL's client looks in PGPASSWORD and ~/.pgpass."""
    url = url_of(database)
    if url.get_backend_name() == "sqlite":
        return shlex.quote(str(url.database))
    secret = [key for key in url.query if "password" in key.lower()]
    if (url.password or secret) and _names(os.environ.get("SPANLEDGER_DATABASE", ""), url):
        return '"$SPANLEDGER_DATABASE"'
    public = url._replace(drivername="postgresql", password=None).difference_update_query(secret)
    return shlex.quote(public.render_as_string())


def _names(setting: str, url: Location) -> bool:
    try:
        return url_of(setting) == url
    except BadInput:
        return False
