"""Keeping the copy up to date with the record, checking that it is, and deciding when it may answer."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from sqlalchemy import BigInteger, Connection, Select, cast, func, or_, select

from spanledger.ledger.errors import LedgerError, NotFound, StoreUnavailable
from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.analytics import clickhouse
from spanledger.ledger.store.analytics.clickhouse import (
    COLUMNS,
    FILL_AFRESH,
    ClickHouse,
    Copy,
    CopyUnavailable,
    Position,
    address_of,
)
from spanledger.ledger.store.db.database import outlasting
from spanledger.ledger.store.db.schema import BLOCK_SIZE, WHOLE_TASK, blocks, flags, settings, subtotals, tags, tasks
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.db.statements import select_in
from spanledger.ledger.store.queries.questions import KIND, OF_CALL, OF_TASK, Question, Spend
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.store.queries.snapshot import Snapshot
from spanledger.ledger.store.store import Store

Versions = Mapping[int, int]

# JOINED Keeping the copy up to date with the record, checking that it is, and deciding when it may answer.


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
            return clickhouse.groups(self._clickhouse, self._copy.tasks_table, question, task_keys)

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
            at_start = versions_of(connection)
        version = self._version_shipped(max(at_start.values(), default=0))
        portions = sorted({block // BLOCKS_AT_ONCE for block in at_start.keys() | self._copy.blocks(BLOCK_SIZE)})
        found = Agreement()
        for done, portion in enumerate(portions, 1):
            blocks = range(portion * BLOCKS_AT_ONCE, (portion + 1) * BLOCKS_AT_ONCE)
            copied = _by_task(self._copy.tasks_among(range(blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)))
            with self._store.database.reading() as connection:
                recorded = _by_task(rows_of(connection, dict.fromkeys(blocks, 0)))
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
            if position.version > version_offered(connection, position.copy_id):
                problem = "was filled from another ledger, or from this one before it was restored"
                raise CopyUnavailable(f"{self.name} {problem}. {FILL_AFRESH}")
        return position

    def _position_to_fill_from(self) -> Position:
        """A copy from before a removal is dropped, since replaced rows stay in its old parts for an unknown time."""
        position = self._trusted_position()
        with self._store.database.reading() as connection:
            current = generation(connection)
        if position and position.copy_id.startswith(current):
            return position
        if position:
            self._copy.drop()
        return self._copy.create(current)

    def _ship_portion(self, position: Position) -> bool:
        """One portion of what has changed. True if that was all."""
        now_ns = time.time_ns()
        with self._store.database.reading() as connection:
            changed = changed_after(connection, position.version, BLOCKS_AT_ONCE)
            rows = rows_of(connection, changed)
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
                note_offer(connection, position.copy_id, reached.version)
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

    def _still_as_at_start(self, at_start: Versions, blocks: list[int]) -> list[int]:
        if not blocks:
            return []
        self._store.catch_up()  # a block gets its new version a little after its new rows
        with self._store.database.reading() as connection:
            now = versions_of(connection, set(blocks))
        return [block for block in blocks if now.get(block) == at_start.get(block)]

    def _count_waiting(self, position: Position | None) -> int:
        with self._store.database.reading() as connection:
            return count_changed_after(connection, position.version if position else 0)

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


# JOINED The record's side: which blocks of tasks have changed, and their rows as the copy holds them.


"""By block."""

_OFFERED, _GENERATION = "offered_to_copy_", "copy_generation"

_TASKS = select(tasks.c.id, *(func.coalesce(column, "") for column in OF_TASK.values()))
_SPEND = Spend(Question())
_SUBTOTALS = (
    select(
        *subtotals.c["task", "position", "tag_set", "started_ns"],
        *(func.coalesce(_SPEND.key(name), "") for name in (KIND, *OF_CALL, "user")),
        *subtotals.c[FIGURES],
    )
    .select_from(_SPEND.source)
    .order_by(*subtotals.primary_key)
)
_TAGS, _FLAGS = select(tags), select(*flags.c["task", "position", "flag", "count"])
_VERSIONS = select(blocks.c.block, blocks.c.version)
_TOMBSTONE = (1, *[None] * (len(COLUMNS) - 3))  # ClickHouse puts each column's default in the place of None


def changed_after(connection: Connection, version: int, limit: int) -> Versions:
    """The earliest."""
    query = _VERSIONS.where(blocks.c.version > version).order_by(blocks.c.version).limit(limit)
    return {row.block: row.version for row in connection.execute(query)}


def count_changed_after(connection: Connection, version: int) -> int:
    return connection.scalar(select(func.count()).where(blocks.c.version > version)) or 0


def versions_of(connection: Connection, chosen: Iterable[int] | None = None) -> Versions:
    rows = connection.execute(_VERSIONS) if chosen is None else select_in(connection, _VERSIONS, blocks.c.block, chosen)
    return {row.block: row.version for row in rows}


def keys_in(block: int) -> range:
    return range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)


def rows_of(connection: Connection, versions: Versions) -> list[Sequence[Any]]:
    """One for every number in these blocks, with the values of `copy.COLUMNS`."""
    if not versions:
        return []
    tag_sets, raised = (_by_part_of_task(_rows_in(connection, query, versions)) for query in (_TAGS, _FLAGS))
    spent: dict[int, list[Sequence[Any]]] = defaultdict(list)
    for key, position, tag_set, *values in _rows_in(connection, _SUBTOTALS, versions):
        spent[key].append((*values, tag_sets.get((key, tag_set), {}), raised.get((key, position), {})))
    found = {
        key: (0, *values, raised.get((key, WHOLE_TASK), {}), *map(list, zip(*spent[key], strict=True)))
        for key, *values in _rows_in(connection, _TASKS, versions)
    }
    return [
        (key, version, *found.get(key, _TOMBSTONE)) for block, version in versions.items() for key in keys_in(block)
    ]


def _rows_in(connection: Connection, query: Select[Any], chosen: Iterable[int]) -> Sequence[Any]:
    task = query.selected_columns[0]
    in_blocks = or_(*(task.between(keys[0], keys[-1]) for keys in map(keys_in, chosen)))
    return connection.execute(query.where(in_blocks)).all()


def _by_part_of_task(rows: Sequence[Any]) -> dict[tuple[int, int], dict[str, Any]]:
    found: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    for key, part, name, value in rows:
        found[key, part][name] = value
    return found


def version_offered(connection: Connection, copy_id: str) -> int:
    """A copy that has come further than this was filled from another ledger, or from this one before a restore."""
    return int(get_setting(connection, _OFFERED + copy_id) or 0)


def note_offer(connection: Connection, copy_id: str, version: int) -> None:
    name = _OFFERED + copy_id
    put_setting(connection, name, 0, if_new=True)
    is_earlier = cast(settings.c.body, BigInteger) < version
    connection.execute(settings.update().where(settings.c.name == name, is_earlier).values(body=str(version)))


def generation(connection: Connection) -> str:
    """The id of a copy begins with it. A copy of another generation may hold removed data, and must be replaced."""
    return get_setting(connection, _GENERATION)


def outdate_copies(connection: Connection) -> None:
    put_setting(connection, _GENERATION, f"{uuid4().hex}-")


def copies_filled(connection: Connection) -> tuple[bool, bool]:
    """Whether any copy was ever sent tasks, and whether one of this generation was."""
    names = connection.scalars(select(settings.c.name).where(settings.c.name.startswith(_OFFERED))).all()
    current = _OFFERED + generation(connection)
    return bool(names), any(name.startswith(current) for name in names)
