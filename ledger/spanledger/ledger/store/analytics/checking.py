"""Holding the copy against the record, task by task."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from spanledger.ledger.store.analytics import record
from spanledger.ledger.store.analytics.copy import Copy
from spanledger.ledger.store.analytics.shipping import BLOCKS_AT_ONCE
from spanledger.ledger.store.db.schema import BLOCK_SIZE
from spanledger.ledger.store.store import Store


@dataclass
class Agreement:
    """In numbers of tasks."""

    equal: int = 0
    waiting: int = 0
    """They changed before the check began, and the copy does not have that change yet."""
    wrong: int = 0
    """The copy lacks them, has them in excess or has other figures, and no change is on its way."""

    @property
    def agrees(self) -> bool:
        return not (self.waiting or self.wrong)


def compare(store: Store, copy: Copy, shipped: Callable[[int], int], progress: Callable[[int, int], None]) -> Agreement:
    """`shipped` is given the record's version, and returns the copy's. Changes after that are passed over."""
    store.catch_up()
    with store.database.reading() as connection:
        at_start = record.versions_of(connection)
    version = shipped(max(at_start.values(), default=0))
    portions = sorted({block // BLOCKS_AT_ONCE for block in at_start.keys() | copy.blocks(BLOCK_SIZE)})
    found = Agreement()
    for done, portion in enumerate(portions, 1):
        blocks = range(portion * BLOCKS_AT_ONCE, (portion + 1) * BLOCKS_AT_ONCE)
        copied = _by_task(copy.tasks_among(range(blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)))
        with store.database.reading() as connection:
            recorded = _by_task(record.rows_of(connection, dict.fromkeys(blocks, 0)))
        unequal = [key for key in copied.keys() | recorded.keys() if copied.get(key) != recorded.get(key)]
        found.equal += len(copied.keys() | recorded.keys()) - len(unequal)
        for block in _still_as_at_start(store, at_start, [key // BLOCK_SIZE for key in unequal]):
            is_waiting = at_start.get(block, 0) > version
            found.waiting += is_waiting
            found.wrong += not is_waiting
        progress(done, len(portions))
    return found


def _still_as_at_start(store: Store, at_start: record.Versions, blocks: list[int]) -> list[int]:
    if not blocks:
        return []
    store.catch_up()  # a block gets its new version a little after its new rows
    with store.database.reading() as connection:
        now = record.versions_of(connection, set(blocks))
    return [block for block in blocks if now.get(block) == at_start.get(block)]


def _by_task(rows: Iterable[Sequence[Any]]) -> dict[int, list[Any]]:
    return {key: values for key, _, is_deleted, *values in rows if not is_deleted}
