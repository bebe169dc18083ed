"""Which trace holds each claimed key first. Any number of traces can claim one key without being settled together."""

import json
from collections import Counter
from collections.abc import Collection, Iterable

from sqlalchemy import Connection, bindparam, select

from spanledger.ledger.accounting.calls.claims import LAST_RESORT, Claims
from spanledger.ledger.store.db.schema import claims
from spanledger.ledger.store.db.statements import delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.settle.locks import Locks

_Row = row_type(claims)
_DELETE_ONE = claims.delete().where(claims.c.key == bindparam("held"), claims.c.trace == bindparam("holder"))
# One step down the index for each key, however many traces claim it.
_FIRST_HOLDERS = f"""
    SELECT wanted.value, (
        SELECT trace FROM {claims.name} AS c WHERE c.key = wanted.value ORDER BY c.rank, c.tie_break LIMIT 1
    ) FROM {{}} WHERE EXISTS (SELECT 1 FROM {claims.name} AS c WHERE c.key = wanted.value)
"""


def first_holders(connection: Connection, keys: Collection[int]) -> dict[int, int]:
    """Of the keys that any trace claims."""
    if not keys:
        return {}
    if connection.dialect.name == "sqlite":
        rows = connection.exec_driver_sql(_FIRST_HOLDERS.format("json_each(?) AS wanted"), (json.dumps(list(keys)),))
    else:
        rows = connection.exec_driver_sql(
            _FIRST_HOLDERS.format("unnest(%b::bigint[]) AS wanted (value)"), (list(keys),)
        )
    return {key: trace for key, trace in rows}  # noqa: C416


def keys_claimed_by(connection: Connection, traces: Iterable[int]) -> set[int]:
    return {row.key for row in select_in(connection, select(claims.c.key), claims.c.trace, traces)}


def replays(connection: Connection, traces: set[int], their_keys: set[int]) -> set[tuple[int, int]]:
    """Each of these traces, with every other that has a clone of a call of its own.

    Those are all that claim its metric keys, and those that fetch its responses. A repeated response counts anyway.
    """
    claimants = select(claims.c.key, claims.c.trace)
    fetchers = claimants.where(claims.c.rank >= LAST_RESORT)
    found = select_in(connection, fetchers, claims.c.key, [key for key in their_keys if key < 0])
    holders = first_holders(connection, {key for key in their_keys if key >= 0} | {key for key, _ in found})
    first = {key: holder for key, holder in holders.items() if holder in traces}
    found += select_in(connection, claimants, claims.c.key, [key for key in first if key >= 0])
    return {(first[key], trace) for key, trace in found if first.get(key, trace) != trace}


class ClaimChanges:
    """The claims of one transaction, and the first holders of the keys that they contest."""

    def __init__(self, connection: Connection, locks: Locks) -> None:
        self._connection, self._locks = connection, locks
        self.first_before: dict[int, int] = {}
        self.first_now: dict[int, int] = {}

    def replace(self, whole: list[int], withdrawn: Claims, new: Claims, trace_keys: dict[bytes, int]) -> set[int]:
        """The `whole` traces lose all their earlier claims. Returns those that gained or lost a first place."""
        connection = self._connection
        earlier = keys_claimed_by(connection, whole)
        keys = {key for key, _ in new}
        concerned = keys | earlier | {key for key, _ in withdrawn}
        self._locks.hold_keys(concerned)
        before = first_holders(connection, concerned)
        if earlier:
            delete_in(connection, claims.c.trace, whole)
        if withdrawn:
            connection.execute(
                _DELETE_ONE, [{"held": key, "holder": trace_keys[trace_id]} for key, trace_id in withdrawn]
            )
        rows = [
            _Row(key=key, rank=claim.rank, tie_break=claim.tie_break, trace=trace_keys[trace_id])
            for (key, trace_id), claim in sorted(new.items())
        ]
        insert_rows(connection, claims, rows)
        contested = set(before)
        if len(keys) < len(new):
            contested |= {key for key, count in Counter(key for key, _ in new).items() if count > 1}
        now = first_holders(connection, contested)
        self.first_before = before | self.first_before
        self.first_now = {key: trace for key, trace in self.first_now.items() if key not in contested} | now
        moved = [key for key, trace in before.items() if now.get(key) != trace]
        return {trace for key in moved for trace in (before[key], now.get(key)) if trace is not None}
