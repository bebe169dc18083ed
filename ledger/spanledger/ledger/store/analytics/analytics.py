"""Keeping the copy up to date with the record, checking that it is, and deciding when it may answer."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from spanledger.ledger.errors import LedgerError, NotFound, StoreUnavailable
from spanledger.ledger.store.analytics import groups, record
from spanledger.ledger.store.analytics.connection import ClickHouse, CopyUnavailable, address_of
from spanledger.ledger.store.analytics.copy import FILL_AFRESH, Copy, Position
from spanledger.ledger.store.db.patience import outlasting
from spanledger.ledger.store.db.schema import BLOCK_SIZE
from spanledger.ledger.store.queries.questions import Question
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.store.queries.snapshot import Snapshot
from spanledger.ledger.store.store import Store

logger = logging.getLogger("spanledger")

BLOCKS_AT_ONCE = 32
HEARTBEAT_NS = 10 * 10**9  # so that the first change after a quiet time does not look like a long lag
SHIP_EVERY_S = 1.0
RETRY_AFTER_S = 10.0
MAX_LAG_S = 300.0
GRACE_S = 3.0  # for a running server to ship what a check has just seen

Progress = Callable[[int, int], None]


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


class Analytics:
    """Checks the setting. ClickHouse is first touched when it is needed, and intake never waits for it."""

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._clickhouse = store, ClickHouse(address_of(url))
        self._copy = Copy(self._clickhouse)
        self.name = self._copy.name
        self._shipping = threading.Lock()  # only saves work, since writers side by side do no harm
        self._position: Position | None = None
        self._failed_at: float | None = None

    @property
    def is_up(self) -> bool:
        return self._position is not None and self._failed_at is None

    def lag_s(self) -> float | None:
        """From the record and the copy's last known position, so that it goes on growing in an outage."""
        if (position := self._position) is None or not position.whole_at_ns:
            return None
        if not self._count_waiting(position):
            return 0.0
        return max(time.time_ns() - position.whole_at_ns, 0) / 1e9

    def ready_to_answer(self) -> float | None:
        """Ships the latest changes, and returns the lag that is left. None if the record must answer."""
        if self._failed_at is not None and time.monotonic() < self._failed_at + RETRY_AFTER_S:
            return None
        self._store.catch_up()
        with suppress(CopyUnavailable), self._noting_failure():
            with suppress(StoreUnavailable):  # shipping writes a note in the record
                if self._ship_some(patience_s=SHIP_EVERY_S):
                    return 0.0
            self._position = self._trusted_position()
            if (lag_s := self.lag_s()) is not None and lag_s <= MAX_LAG_S:
                return lag_s
            logger.warning("%s is too far behind, so the ledger answers. `analytics fill` fills it.", self.name)
        return None

    def groups(self, snapshot: Snapshot, question: Question) -> list[GroupSums]:
        """Raises CopyUnavailable."""
        task_keys = snapshot.usage.task_keys_near(question.window)
        with self._noting_failure():
            return groups.groups(self._clickhouse, self._copy.tasks_table, question, task_keys)

    def fill(self, *, fresh: bool = False, progress: Progress = lambda done, total: None) -> None:
        """It goes on from where the copy stands, unless that is to be `fresh`."""
        outlasting(self._store.catch_up)
        if fresh:
            self._copy.drop()
        done = 0
        while not outlasting(self._ship_some):
            done += BLOCKS_AT_ONCE
            progress(done, done + self._count_waiting(self._position))

    def check(self, progress: Progress = lambda done, total: None) -> Agreement:
        """Holds the copy against the record, task by task. Changes after it began are passed over."""
        self._store.catch_up()
        with self._store.database.reading() as connection:
            at_start = record.versions_of(connection)
        version = self._version_shipped(max(at_start.values(), default=0))
        portions = sorted({block // BLOCKS_AT_ONCE for block in at_start.keys() | self._copy.blocks(BLOCK_SIZE)})
        found = Agreement()
        for done, portion in enumerate(portions, 1):
            blocks = range(portion * BLOCKS_AT_ONCE, (portion + 1) * BLOCKS_AT_ONCE)
            copied = _by_task(self._copy.tasks_among(range(blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)))
            with self._store.database.reading() as connection:
                recorded = _by_task(record.rows_of(connection, dict.fromkeys(blocks, 0)))
            unequal = [key for key in copied.keys() | recorded.keys() if copied.get(key) != recorded.get(key)]
            found.equal += len(copied.keys() | recorded.keys()) - len(unequal)
            for block in self._still_as_at_start(at_start, [key // BLOCK_SIZE for key in unequal]):
                is_waiting = at_start.get(block, 0) > version
                found.waiting += is_waiting
                found.wrong += not is_waiting
            progress(done, len(portions))
        return found

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keeps the copy up to date meanwhile. What is left at the end waits in the record."""
        stopping = threading.Event()
        thread = threading.Thread(target=self._follow, args=[stopping], name="spanledger-analytics", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join(None if self._clickhouse.address.is_in_process else GRACE_S)
            self.close()

    def close(self) -> None:
        self._clickhouse.close()

    def _follow(self, stopping: threading.Event) -> None:
        pause_s = 0.0
        while not stopping.wait(pause_s):
            try:
                with self._noting_failure():
                    pause_s = SHIP_EVERY_S if self._ship_some() else 0.0
            except Exception as error:
                pause_s = SHIP_EVERY_S
                if not isinstance(error, LedgerError):
                    logger.exception("%s could not be filled.", self.name)
                    pause_s = RETRY_AFTER_S

    def _ship_some(self, *, patience_s: float = -1) -> bool:
        """True if the copy now holds all that was settled."""
        if not self._shipping.acquire(timeout=patience_s):
            return False
        try:
            self._position = self._position_to_fill_from()
            return self._ship_portion(self._position)
        finally:
            self._shipping.release()

    def _trusted_position(self) -> Position | None:
        if (position := self._copy.position()) is None:
            return None
        with self._store.database.reading() as connection:
            if position.version > record.version_offered(connection, position.copy_id):
                problem = "was filled from another ledger, or from this one before it was restored"
                raise CopyUnavailable(f"{self.name} {problem}. {FILL_AFRESH}")
        return position

    def _position_to_fill_from(self) -> Position:
        """A copy from before a removal is dropped, since replaced rows stay in its old parts for an unknown time."""
        position = self._trusted_position()
        with self._store.database.reading() as connection:
            generation = record.generation(connection)
        if position and position.copy_id.startswith(generation):
            return position
        if position:
            self._copy.drop()
        return self._copy.create(generation)

    def _ship_portion(self, position: Position) -> bool:
        """One portion of what has changed. True if that was all."""
        now_ns = time.time_ns()
        with self._store.database.reading() as connection:
            changed = record.changed_after(connection, position.version, BLOCKS_AT_ONCE)
            rows = record.rows_of(connection, changed)
        is_all = len(changed) < BLOCKS_AT_ONCE
        if not changed and now_ns - position.whole_at_ns < HEARTBEAT_NS:
            return True
        reached = replace(
            position,
            version=max(changed.values(), default=position.version),
            whole_at_ns=now_ns if is_all else position.whole_at_ns,
        )
        if changed:
            with self._store.database.writing() as connection:
                record.note_offer(connection, position.copy_id, reached.version)
        self._copy.write(rows, reached)
        self._position = reached
        return is_all

    def _version_shipped(self, wanted: int) -> int:
        """The copy's, after a short wait for it to reach the record's."""
        deadline = time.monotonic() + GRACE_S
        while position := self._trusted_position():
            if position.version >= wanted or time.monotonic() > deadline:
                return position.version
            time.sleep(GRACE_S / 10)
        raise NotFound(f"{self.name} holds no copy. Run `spanledger analytics fill` to make one.")

    def _still_as_at_start(self, at_start: record.Versions, blocks: list[int]) -> list[int]:
        if not blocks:
            return []
        self._store.catch_up()  # a block gets its new version a little after its new rows
        with self._store.database.reading() as connection:
            now = record.versions_of(connection, set(blocks))
        return [block for block in blocks if now.get(block) == at_start.get(block)]

    def _count_waiting(self, position: Position | None) -> int:
        with self._store.database.reading() as connection:
            return record.count_changed_after(connection, position.version if position else 0)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """An outage is logged once, and questions go straight to the record while it lasts."""
        try:
            yield
        except CopyUnavailable as error:
            if self._failed_at is None:
                logger.warning("The ledger answers in place of its copy. %s", error)
            self._failed_at = time.monotonic()
            raise
        self._failed_at = None


def _by_task(rows: Iterable[Sequence[Any]]) -> dict[int, list[Any]]:
    return {key: values for key, _, is_deleted, *values in rows if not is_deleted}
