"""Pruning in short transactions, beside intake and on a disk that may be full."""

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import chain

from sqlalchemy import ColumnElement, Connection, select, text

from spanledger.ledger.accounting.redaction import KEY_BYTES
from spanledger.ledger.errors import StoreBusy, StoreUnavailable
from spanledger.ledger.store.db.bulk import batches, delete_in, select_in
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.patience import outlasting
from spanledger.ledger.store.db.schema import HAS_NO_GENAI, settings, traces
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.facts.chunks import DamagedFacts
from spanledger.ledger.store.maintenance.paging import Pages, pages_where
from spanledger.ledger.store.maintenance.pruning.deletion import delete, delete_traces
from spanledger.ledger.store.maintenance.pruning.redacting import redact
from spanledger.ledger.store.maintenance.pruning.selection import PruneSelection, Survey, candidates
from spanledger.ledger.store.settle.scheduler import in_transactions
from spanledger.ledger.store.settle.settler import Settler
from spanledger.ledger.store.settle.transaction import SettleTransaction

WITHOUT_GENAI_LIFETIME_S = 24 * 3600
ATTEMPTS = 14  # enough to halve any portion down to one trace
_ERASURE_KEY = "erasure_key"

_Job = Callable[[list[int], SettleTransaction], None]


def prune(
    database: Database, settler: Settler, selection: PruneSelection, content_only: bool, goes_on: Callable[[], bool]
) -> None:
    with database.reading() as connection:
        survey = Survey(connection, selection)
    pages = candidates(database, survey)
    job: _Job = partial(delete, selection)
    if content_only:
        job = partial(redact, survey, _erasure_key(database) if selection.erases else os.urandom(KEY_BYTES))
        pages = chain(pages, _without_genai(database, selection.traces))
    for versions in chain.from_iterable(map(in_transactions, pages)):
        if not goes_on():
            return
        _work_through(database, list(versions), partial(_attempt, settler, job))
    if not content_only:
        _delete_without_genai(database, selection.traces)
    if selection.erases:
        with database.writing() as connection:
            delete_in(connection, settings.c.name, [_ERASURE_KEY])
    database.checkpoint("TRUNCATE")  # the log still holds the deleted text


def expire_traces_without_genai(database: Database, *, lifetime_s: float = WITHOUT_GENAI_LIFETIME_S) -> None:
    """Delete the traces that have shown no GenAI span in all that time."""
    _delete_without_genai(database, traces.c.touched_ns < time.time_ns() - int(lifetime_s * 1e9))


def _erasure_key(database: Database) -> bytes:
    """It is stored until the erasure ends, so that one which is interrupted goes on with the same pseudonyms."""
    with database.writing() as connection:
        put_setting(connection, _ERASURE_KEY, fresh := os.urandom(KEY_BYTES).hex(), if_new=True)
        return bytes.fromhex(get_setting(connection, _ERASURE_KEY) or fresh)


def _attempt(settler: Settler, job: _Job, keys: list[int]) -> None:
    def run(work: SettleTransaction) -> None:
        _overwrite_freed_space(work.connection)
        job(keys, work)

    while True:
        try:
            return settler.holding(keys, run)
        except DamagedFacts as error:
            settler.set_aside(error.trace, error)


def _delete_without_genai(database: Database, condition: ColumnElement[bool]) -> None:
    query = select(traces.c.id).where(text(HAS_NO_GENAI), condition).with_for_update(skip_locked=True)

    def delete_if_still_so(keys: list[int]) -> None:
        with database.writing() as connection:
            _overwrite_freed_space(connection)
            delete_traces(connection, [row.id for row in select_in(connection, query, traces.c.id, keys)])

    for keys in batches(row.id for page in _without_genai(database, condition) for row in page):
        _work_through(database, keys, delete_if_still_so)


def _without_genai(database: Database, condition: ColumnElement[bool]) -> Pages:
    return pages_where(database.reading, text(HAS_NO_GENAI), condition, by="touched_ns")


def _work_through(database: Database, keys: list[int], remove: Callable[[list[int]], None]) -> None:
    """Removing takes room in SQLite's log. Where there is little, it goes in smaller portions."""
    size, failures = len(keys), 0
    while keys:
        try:
            outlasting(partial(remove, keys[:size]))
            keys, failures = keys[size:], 0
        except StoreUnavailable as error:
            failures += 1
            if failures == ATTEMPTS or isinstance(error, StoreBusy) or not database.path:
                raise
            database.checkpoint("RESTART")
            size = max(size // 2, 1)


def _overwrite_freed_space(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
