"""This process's copy of the prices that the ledger keeps, so that all its processes price alike."""

import logging
import threading
from contextlib import suppress

from sqlalchemy import Connection

from spanledger.ledger.errors import BadInput, StoreUnavailable
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.catalogue import bundled_table
from spanledger.ledger.pricing.price_file import parse_price_file
from spanledger.ledger.pricing.published import FetchedTable
from spanledger.ledger.pricing.table_changes import compare_tables
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.price_state import PriceState, get_price_state, put_price_state
from spanledger.ledger.store.db.settings import (
    PRICE_FILE,
    PRICE_TABLE,
    ChangeMarks,
    change_marks,
    get_setting,
)

logger = logging.getLogger("spanledger")


class LoadedPrices:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.book = PriceBook()
        self._loaded_marks: dict[str, str] | None = None
        self._ready: tuple[dict[str, str], PriceBook] | None = None
        """The book with the marks of the settings that it was made from, once the ledger knows of this package."""
        self._parsed: tuple[str, FetchedTable] | None = None
        self._warned_of: str | None = None
        self.reset_in_child()

    def reset_in_child(self) -> None:
        self._loading = threading.Lock()

    def if_current(self, connection: Connection) -> PriceBook | None:
        """The book, or None if `load` is due. It takes one small query."""
        ready = self._ready
        return ready[1] if ready and ready[0] == change_marks(connection).prices else None

    def refresh(self, marks: ChangeMarks) -> None:
        """Takes up changed prices, and writes nothing."""
        if marks.prices != self._loaded_marks:
            self.load(to_price=False)

    def load(self, *, to_price: bool) -> PriceBook:
        """Reads the prices. Call it outside any transaction, since a table takes a while to parse.

        With `to_price` the ledger notes the first use of this package, which a mere reader must not claim.
        """
        with self._loading:
            while (state := self._read()) and to_price:
                self._note(state)
            return self.book

    def open_to_read(self) -> None:
        """Parses no table. A ledger of an earlier release gets a date for its prices, if it can be written to."""
        with self._database.reading() as connection:
            state = get_price_state(connection)
        self._warn_of_fault(state)
        if not state.packages:
            state.note_package()
            with suppress(StoreUnavailable):
                self._note(state)

    def _read(self) -> PriceState | None:
        """Makes the book. Returns the state if it says something of this package that the ledger has yet to note."""
        with self._database.reading() as connection:
            if self.if_current(connection):
                return None
            marks, state = change_marks(connection).prices, get_price_state(connection)
            own_text, fetch = get_setting(connection, PRICE_FILE), state.fetch_in_use
            is_new = fetch and not (self._parsed and self._parsed[0] == fetch.table_id)
            table_text = get_setting(connection, PRICE_TABLE) if is_new else None
        noted = state.own_package
        table = self._choose_table(state, table_text)
        own = self.book.own if own_text == self.book.own.text else parse_price_file(own_text)
        self.book, self._loaded_marks = PriceBook(own, table, state.as_of()), marks
        is_noted = state.own_package == noted
        self._ready = (marks, self.book) if is_noted else None
        self._warn_of_fault(state)
        return None if is_noted else state

    def _choose_table(self, state: PriceState, text: str | None) -> FetchedTable | None:
        """Returns the fetched table, or None for the package's own. What it finds out goes into `state`."""
        table = None
        if fetch := state.fetch_in_use:
            try:
                if text is not None:
                    self._parsed = fetch.table_id, FetchedTable(text)
                table = self._parsed and self._parsed[1]
            except BadInput as error:
                state.note_package(passes_over=fetch.table_id, fault=str(error))
            if table and state.is_upgrade:
                changes = compare_tables(table, bundled_table())
                if not (changes.is_empty or changes.why_older(fetch.replaced_digests)):
                    state.note_package(passes_over=fetch.table_id)
                    table = None
        if not state.own_package:
            state.note_package()
        return table

    def _note(self, found: PriceState) -> None:
        with self._database.changing_prices() as connection:
            state = get_price_state(connection)
            # After an update by another process, what was found is about a table that is gone.
            if state.fetch == found.fetch and (own := found.own_package):
                state.note_package(passes_over=own.passes_over, fault=own.fault)
                put_price_state(connection, state)

    def _warn_of_fault(self, state: PriceState) -> None:
        if (warning := state.warning) and warning != self._warned_of:
            logger.warning("%s: %s", self._database.name, warning)
        self._warned_of = warning
