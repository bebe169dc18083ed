"""The user's own prices, which the ledger keeps so that all its processes price alike."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import PriceChange, changes_between
from spanledger.ledger.pricing.own_prices import OwnPrice
from spanledger.ledger.pricing.price_file import PriceFile, parse_price_file, price_file_of
from spanledger.ledger.store.db.database import PATIENCE_S, Database, retry_while_busy
from spanledger.ledger.store.db.settings import PRICE_FILE, get_setting, put_setting

PriceEdit = Callable[[Sequence[OwnPrice]], Iterable[OwnPrice]]


class StoredPrices:
    def __init__(self, database: Database) -> None:
        self._database = database

    def current(self) -> PriceFile:
        with self._database.reading() as connection:
            return parse_price_file(get_setting(connection, PRICE_FILE))

    def check_before_creating(self, edit: PriceEdit) -> bool:
        """Tries the edit if there is no SQLite file yet, so that a mistake creates none. True if there is none."""
        if is_new := self._database.path is not None and not self._database.path.exists():
            _edited(PriceFile(), edit)
        return is_new

    def change(self, edit: PriceEdit, patience_s: float = PATIENCE_S) -> list[PriceChange]:
        """Applies the edit. It takes no lock if nothing changes, as when a process restarts with the same file."""
        if not _edited(self.current(), edit)[1]:
            return []
        return retry_while_busy(partial(self._write, edit), patience_s)

    def _write(self, edit: PriceEdit) -> list[PriceChange]:
        """Reads and writes in one transaction, so that two changes at once both take effect."""
        with self._database.changing_prices() as connection:
            after, changes = _edited(parse_price_file(get_setting(connection, PRICE_FILE)), edit)
            if changes:
                put_setting(connection, PRICE_FILE, after.text)
        return changes


def _edited(before: PriceFile, edit: PriceEdit) -> tuple[PriceFile, list[PriceChange]]:
    after = price_file_of(edit(before.entries))
    PriceBook(after).check_aliases()
    return after, changes_between(before.entries, after.entries)
