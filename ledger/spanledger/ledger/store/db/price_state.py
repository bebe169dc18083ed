"""Which price table each process on a ledger uses, and that table's date. The record is one small setting."""

import json
from datetime import UTC, date, datetime

import genai_prices
import msgspec
from msgspec import Struct
from sqlalchemy import Connection

from spanledger.ledger.store.db.settings import PRICE_STATE, get_setting, put_setting
from spanledger.ledger.text import version_numbers

PACKAGE_VERSION = genai_prices.__version__


class Fetch(Struct):
    table_id: str
    """Changes whenever the stored table's text does, so that no process need read that to find out."""
    day: date
    replaced_digests: list[int]
    """The tables that were in use before it, the latest last."""


class PackageUse(Struct):
    """What the ledger knows of one version of genai-prices."""

    first_day: date
    passes_over: str | None = None
    """The id of a fetched table in place of which this version uses its own."""
    fault: str | None = None
    """Why it cannot read that table. None if its own is simply the newer."""


class PriceState(Struct):
    fetch: Fetch | None = None
    packages: dict[str, PackageUse] = {}

    @property
    def own_package(self) -> PackageUse | None:
        return self.packages.get(PACKAGE_VERSION)

    @property
    def fetch_in_use(self) -> Fetch | None:
        """None if this process prices by the table of its package."""
        own = self.own_package
        return None if own and self.fetch and own.passes_over == self.fetch.table_id else self.fetch

    @property
    def is_upgrade(self) -> bool:
        """Whether this process has a later package than any that has priced for the ledger."""
        return all(version_numbers(version) < version_numbers(PACKAGE_VERSION) for version in self.packages)

    @property
    def warning(self) -> str | None:
        if self.fetch and not self.fetch_in_use and self.own_package and (fault := self.own_package.fault):
            return (
                f"The price table that was fetched on {self.fetch.day} cannot be used: {fault}. The one in"
                f" genai-prices {PACKAGE_VERSION} applies instead, until you run `spanledger prices update`."
            )
        return None

    def as_of(self) -> date | None:
        """The date of this process's table. If its package has never priced for the ledger, that of the latest one."""
        if not self.packages:
            return None
        version = PACKAGE_VERSION if self.own_package else max(self.packages, key=version_numbers)
        if self.fetch and self.fetch.table_id != self.packages[version].passes_over:
            return self.fetch.day
        # A package that comes to the ledger after a later one has no fresher prices than that.
        return min(
            use.first_day for other, use in self.packages.items() if version_numbers(other) >= version_numbers(version)
        )

    def note_package(self, *, passes_over: str | None = None, fault: str | None = None) -> None:
        first_day = self.own_package.first_day if self.own_package else today()
        self.packages[PACKAGE_VERSION] = PackageUse(first_day, passes_over, fault)


def get_price_state(connection: Connection) -> PriceState:
    return msgspec.json.decode(get_setting(connection, PRICE_STATE) or "{}", type=PriceState)


def put_price_state(connection: Connection, state: PriceState) -> None:
    put_setting(connection, PRICE_STATE, json.dumps(msgspec.to_builtins(state)))  # in ASCII, for any encoding


def today() -> date:
    return datetime.now(UTC).date()
