"""Changing the prices that the ledger keeps: the user's own, and the fetched table."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.pricing.changes import PriceChange, changes_between
from spanledger.ledger.pricing.own_prices import OwnPrice
from spanledger.ledger.pricing.price_file import PriceFile, parse_price_file, price_file_of
from spanledger.ledger.pricing.published import FetchedTable
from spanledger.ledger.pricing.table_changes import TableChanges, compare_tables
from spanledger.ledger.store.db import price_state
from spanledger.ledger.store.db.database import PATIENCE_S, Database, retry_while_busy
from spanledger.ledger.store.db.price_state import Fetch, PriceState, get_price_state, put_price_state
from spanledger.ledger.store.db.settings import PRICE_FILE, PRICE_TABLE, get_setting, put_setting
from spanledger.ledger.store.settle.prices import LoadedPrices

PriceEdit = Callable[[Sequence[OwnPrice]], Iterable[OwnPrice]]

TABLES_REMEMBERED = 30


class StoredPrices:
    def __init__(self, database: Database, loaded: LoadedPrices) -> None:
        self._database, self._loaded = database, loaded

    def book(self) -> PriceBook:
        """The prices by which this process would price a call now."""
        return self._loaded.load(to_price=False)

    def current(self) -> PriceFile:
        with self._database.reading() as connection:
            return parse_price_file(get_setting(connection, PRICE_FILE))

    def check_before_creating(self, edit: PriceEdit) -> bool:
        """Tries the edit if there is no SQLite file yet, so that a mistake creates none. True if there is none."""
        if is_new := self._database.lacks_its_file:
            _edited(PriceFile(), edit, None)
        return is_new

    def change(self, edit: PriceEdit, patience_s: float = PATIENCE_S) -> list[PriceChange]:
        """Applies the edit. It takes no lock if nothing changes, as when a process restarts with the same file."""
        book = self.book()
        if not _edited(book.own, edit, book.table)[1]:
            return []
        return retry_while_busy(partial(self._write, edit, book.table), patience_s)

    def _write(self, edit: PriceEdit, table: PriceTable) -> list[PriceChange]:
        """Reads and writes in one transaction, so that two changes at once both take effect."""
        with self._database.changing_prices() as connection:
            after, changes = _edited(parse_price_file(get_setting(connection, PRICE_FILE)), edit, table)
            if changes:
                put_setting(connection, PRICE_FILE, after.text)
        return changes

    def is_update_due(self) -> bool:
        """True unless the table in use was fetched today, by any process."""
        fetch = self._state().fetch_in_use
        return fetch is None or fetch.day < price_state.today()

    def replace_table(self, table: FetchedTable, *, even_if_older: bool = False) -> TableChanges:
        """Makes this the table of every process, dated today. Raises BadInput if it is older than the one in use."""
        while True:
            fetch = self._state().fetch
            changes = compare_tables(self.book().table, table)
            if (why := changes.why_older(fetch.replaced_digests if fetch else ())) and not even_if_older:
                raise BadInput(
                    f"The fetched price table seems older than the one in use, so nothing changed. {why}"
                    " To use it anyway, run `spanledger prices update` with --force."
                )
            if retry_while_busy(partial(self._write_table, table, changes, fetch)):
                return changes

    def _write_table(self, table: FetchedTable, changes: TableChanges, last: Fetch | None) -> bool:
        """False if another process has stored a table since `last`, so that the comparison no longer holds."""
        with self._database.changing_prices() as connection:
            if (state := get_price_state(connection)).fetch != last:
                return False
            is_same = last and get_setting(connection, PRICE_TABLE) == table.text
            if not is_same:
                put_setting(connection, PRICE_TABLE, table.text)
            digests = dict.fromkeys([*(last.replaced_digests if last else ()), changes.old_digest])
            replaced = [one for one in digests if one != changes.new_digest][-TABLES_REMEMBERED:]
            state.fetch = Fetch(
                last.table_id if last and is_same else os.urandom(8).hex(), price_state.today(), replaced
            )
            state.note_package()
            put_price_state(connection, state)
        return True

    def _state(self) -> PriceState:
        with self._database.reading() as connection:
            return get_price_state(connection)


def _edited(before: PriceFile, edit: PriceEdit, table: PriceTable | None) -> tuple[PriceFile, list[PriceChange]]:
    after = price_file_of(edit(before.entries))
    # An alias whose model an update has dropped must not block other changes.
    PriceBook(after, table).check_aliases(PriceBook(before, table).broken_aliases())
    return after, changes_between(before.entries, after.entries)
