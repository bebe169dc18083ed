"""Advice as commands that work when they are pasted into a shell."""

import os
import shlex
from collections.abc import Mapping
from datetime import date

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.units import MAIN_RATES, RATE_NAMES
from spanledger.ledger.store import Location, default_location, default_prices, url_of

ASK = "USD"
"""In place of a rate, it makes `prices set` ask for that rate."""


def option_of(key: str) -> str:
    """How `prices set` spells a key of the price file."""
    if key in RATE_NAMES and key not in MAIN_RATES:
        return f"--rate {key}"
    return "MODEL" if key == "model" else f"--{key.removesuffix('_mtok').replace('_', '-')}"


class Commands:
    def __init__(self, database: Location) -> None:
        self._url, self._db = url_of(database), _db_argument(database)

    def set_price(self, model: str | None, fields: Mapping[str, object]) -> str:
        """`fields` has the keys of a price file."""
        return self._command("prices set", model, fields)

    def ask_for_rates(self, model: str) -> str:
        return self.set_price(model, dict.fromkeys(MAIN_RATES, ASK))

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
            f"{option}{'=' if option.startswith('--rate ') else ' '}{shlex.quote(str(value))}"
            for option, value in zip(map(option_of, options), options.values(), strict=True)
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
