"""When the copy is filled, and when it may answer."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from spanledger.ledger.errors import LedgerError, NotFound, StoreUnavailable
from spanledger.ledger.store.analytics import checking, groups, record, shipping
from spanledger.ledger.store.analytics.address import address_of
from spanledger.ledger.store.analytics.connection import ClickHouse, CopyUnavailable
from spanledger.ledger.store.analytics.copy import Copy, Position
from spanledger.ledger.store.db.patience import outlasting
from spanledger.ledger.store.queries.questions import Question
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.store.queries.snapshot import Snapshot
from spanledger.ledger.store.store import Store

logger = logging.getLogger("spanledger")

SHIP_EVERY_S = 1.0
RETRY_AFTER_S = 10.0
MAX_LAG_S = 300.0
GRACE_S = 3.0  # for a running server to ship what a check has just seen

Progress = Callable[[int, int], None]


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
            self._position = shipping.trusted_position(self._store.database, self._copy)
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
            done += shipping.BLOCKS_AT_ONCE
            progress(done, done + self._count_waiting(self._position))

    def check(self, progress: Progress = lambda done, total: None) -> checking.Agreement:
        def shipped(wanted: int) -> int:
            deadline = time.monotonic() + GRACE_S
            while position := shipping.trusted_position(self._store.database, self._copy):
                if position.version >= wanted or time.monotonic() > deadline:
                    return position.version
                time.sleep(GRACE_S / 10)
            raise NotFound(f"{self.name} holds no copy. Run `spanledger analytics fill` to make one.")

        return checking.compare(self._store, self._copy, shipped, progress)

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
            self._position = shipping.position_to_fill_from(self._store.database, self._copy)
            self._position, is_all = shipping.ship_some(self._store.database, self._copy, self._position)
            return is_all
        finally:
            self._shipping.release()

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
