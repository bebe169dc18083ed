"""The locks that let settlers work side by side on PostgreSQL. SQLite has one writer at a time, and needs none.

A settler locks the traces that it works on. It waits for traces only before it holds any other lock, and in one order,
so waiting for them cannot deadlock. Intake takes none of these locks.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection

from spanledger.ledger.store.db.schema import key_locks

_TRACES_PER_LOCK = 128  # traces that arrive together are settled together
_LOCKS = 1_024  # PostgreSQL has room for a few thousand
_LOCK_CLASS = 0x73706C74  # any number that other users of advisory locks are unlikely to pick
_TRY = f"SELECT one FROM unnest(%b::int[]) AS one WHERE pg_try_advisory_xact_lock({_LOCK_CLASS}, one)"
_WAIT = f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, one) FROM unnest(%b::int[]) AS one"
_HOLD_KEYS = f"INSERT INTO {key_locks.name} SELECT * FROM unnest(%b::bigint[])"
_CLEAR_KEYS = f"DELETE FROM {key_locks.name} WHERE key = ANY(%b::bigint[])"


class LockContended(Exception):
    """Another settler holds these traces. The caller must roll back, and wait for them before it tries again."""

    def __init__(self, keys: set[int]) -> None:
        self.keys = keys


class SettleLocks:
    """The locks of one transaction, which are released when it ends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._needed = connection.dialect.name != "sqlite"
        self._held: set[int] = set()

    def wait_for(self, traces: Iterable[int]) -> None:
        if self._needed and (wanted := set(map(_lock_of, traces))):
            self._connection.exec_driver_sql(_WAIT, (sorted(wanted),))
            self._held |= wanted

    def try_for(self, traces: Collection[int]) -> set[int]:
        """Locks the traces that are free, and returns the ones that another settler holds."""
        if not self._needed or not (wanted := set(map(_lock_of, traces)) - self._held):
            return set()
        self._held.update(self._connection.exec_driver_sql(_TRY, (sorted(wanted),)).scalars())
        return {key for key in traces if _lock_of(key) not in self._held}

    def require(self, traces: Collection[int]) -> None:
        if busy := self.try_for(traces):
            raise LockContended(busy)

    def hold_keys(self, keys: Collection[int]) -> None:
        """Two settlers that write links or claims under one key take turns, so the second sees the first's.

        An insert waits for any open transaction that inserted the same key, even if that one has deleted it again.
        """
        if self._needed and keys:
            in_order = (sorted(keys),)
            self._connection.exec_driver_sql(_HOLD_KEYS, in_order)
            self._connection.exec_driver_sql(_CLEAR_KEYS, in_order)


def _lock_of(trace: int) -> int:
    return trace // _TRACES_PER_LOCK % _LOCKS
