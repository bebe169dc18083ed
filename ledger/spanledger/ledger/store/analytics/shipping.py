"""Bringing the copy up to date with the record."""

import time
from dataclasses import replace

from spanledger.ledger.store.analytics import record
from spanledger.ledger.store.analytics.connection import CopyUnavailable
from spanledger.ledger.store.analytics.copy import FILL_AFRESH, Copy, Position
from spanledger.ledger.store.db.database import Database

BLOCKS_AT_ONCE = 32
HEARTBEAT_NS = 10 * 10**9  # so that the first change after a quiet time does not look like a long lag


def trusted_position(database: Database, copy: Copy) -> Position | None:
    if (position := copy.position()) is None:
        return None
    with database.reading() as connection:
        if position.version > record.version_offered(connection, position.copy_id):
            raise CopyUnavailable(
                f"{copy.name} was filled from another ledger, or from this one before it was restored. {FILL_AFRESH}"
            )
    return position


def position_to_fill_from(database: Database, copy: Copy) -> Position:
    """A copy from before a removal is dropped, since replaced rows stay in its old parts for an unknown time."""
    position = trusted_position(database, copy)
    with database.reading() as connection:
        generation = record.generation(connection)
    if position and position.copy_id.startswith(generation):
        return position
    if position:
        copy.drop()
    return copy.create(generation)


def ship_some(database: Database, copy: Copy, position: Position) -> tuple[Position, bool]:
    """One portion of what has changed. Also returns whether that was all."""
    now_ns = time.time_ns()
    with database.reading() as connection:
        changed = record.changed_after(connection, position.version, BLOCKS_AT_ONCE)
        rows = record.rows_of(connection, changed)
    is_all = len(changed) < BLOCKS_AT_ONCE
    if not changed and now_ns - position.whole_at_ns < HEARTBEAT_NS:
        return position, True
    reached = replace(
        position,
        version=max(changed.values(), default=position.version),
        whole_at_ns=now_ns if is_all else position.whole_at_ns,
    )
    if changed:
        with database.writing() as connection:
            record.note_offer(connection, position.copy_id, reached.version)
    copy.write(rows, reached)
    return reached, is_all
