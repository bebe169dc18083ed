"""The analytics copy of the spend in ClickHouse, which answers questions over all runs (docs/operate/database.md).

This module ships changed blocks of tasks to the copy, checks it against the ledger, and decides when it may answer.
"""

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
from spanledger.ledger.store import clickhouse
from spanledger.ledger.store.clickhouse import (
    COLUMNS,
    FILL_AFRESH,
    OF_TASK,
    ClickHouse,
    CopyTables,
    CopyUnavailable,
    Watermark,
    address_of,
)
from spanledger.ledger.store.db.database import retry_while_busy
from spanledger.ledger.store.db.schema import BLOCK_SIZE, WHOLE_TASK, blocks, flags, settings, subtotals, tags, tasks
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.db.statements import select_in
from spanledger.ledger.store.queries.questions import (
    CALL_DIMENSIONS,
    KIND,
    TASK_DIMENSIONS,
    Question,
    SpendSource,
    with_gaps_of_aliases,
)
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.store.store import Snapshot, Store

logger = logging.getLogger("spanledger")

BLOCKS_AT_ONCE = 32
HEARTBEAT_NS = 10 * 10**9  # so that the first change after a quiet time does not look like a long lag
SHIP_EVERY_S = 1.0
RETRY_AFTER_S = 10.0
MAX_LAG_S = 300.0
GRACE_S = 3.0  # for a running server to ship what a check has just seen

Progress = Callable[[int, int], None]
_BlockVersions = Mapping[int, int]
"""Maps blocks of tasks to their versions."""

_OFFERED, _GENERATION = "offered_to_copy_", "copy_generation"

_TASKS = select(tasks.c.id, *(func.coalesce(TASK_DIMENSIONS[name], "") for name in OF_TASK))
_SPEND = SpendSource(Question())
_SUBTOTALS = (
    select(
        *subtotals.c["task", "position", "tag_set", "started_ns"],
        *(func.coalesce(_SPEND.key(name), "") for name in (KIND, *CALL_DIMENSIONS, "user")),
        *subtotals.c[FIGURES],
    )
    .select_from(_SPEND.source)
    .order_by(*subtotals.primary_key)
)
_TAGS, _FLAGS = select(tags), select(*flags.c["task", "position", "flag", "count"])
_VERSIONS = select(blocks.c.block, blocks.c.version)
_TOMBSTONE = (1, *[None] * (len(COLUMNS) - 3))  # ClickHouse puts each column's default in the place of None


@dataclass
class CopyCheck:
    """The result of comparing the copy with the ledger, in numbers of tasks."""

    equal: int = 0
    waiting: int = 0
    """Tasks that changed before the check began, and whose change has not reached the copy yet."""
    wrong: int = 0
    """Tasks that the copy lacks, has in excess or has other figures for, with no change on its way."""

    @property
    def agrees(self) -> bool:
        return not (self.waiting or self.wrong)


class Analytics:
    """The ledger's copy in ClickHouse. It connects when it is first needed, and intake never waits for it."""

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._clickhouse = store, ClickHouse(address_of(url))
        self._copy = CopyTables(self._clickhouse)
        self.name = self._copy.name
        self._shipping = threading.Lock()  # only saves work, since writers side by side do no harm
        self._watermark: Watermark | None = None
        self._failed_at: float | None = None

    @property
    def is_up(self) -> bool:
        return self._watermark is not None and self._failed_at is None

    def lag_s(self) -> float | None:
        """How far the copy is behind. It goes by the last known watermark, so that it keeps growing in an outage."""
        if (watermark := self._watermark) is None or not watermark.whole_at_ns:
            return None
        if not self._count_waiting(watermark):
            return 0.0
        return max(time.time_ns() - watermark.whole_at_ns, 0) / 1e9

    def ready_to_answer(self) -> float | None:
        """Ships the latest changes, and returns the lag that is left. None if the ledger must answer."""
        if self._failed_at is not None and time.monotonic() < self._failed_at + RETRY_AFTER_S:
            return None
        self._store.catch_up()
        with suppress(CopyUnavailable), self._noting_failure():
            with suppress(StoreUnavailable):  # shipping writes a note in the ledger
                if self._ship_some(patience_s=SHIP_EVERY_S):
                    return 0.0
            self._watermark = self._trusted_watermark()
            if (lag_s := self.lag_s()) is not None and lag_s <= MAX_LAG_S:
                return lag_s
            logger.warning("%s is too far behind, so the ledger answers. `analytics fill` fills it.", self.name)
        return None

    def groups(self, snapshot: Snapshot, question: Question) -> list[GroupSums]:
        """Answers the question from the copy, or raises CopyUnavailable."""
        if lacking := question.names.intersection(TASK_DIMENSIONS).difference(OF_TASK):
            raise CopyUnavailable(f"The copy has no {', '.join(lacking)}.")
        task_keys = snapshot.usage.task_keys_near(question.window)
        with self._noting_failure():
            return with_gaps_of_aliases(
                question, lambda one: clickhouse.groups(self._clickhouse, self._copy.tasks_table, one, task_keys)
            )

    def fill(self, *, fresh: bool = False, progress: Progress = lambda done, total: None) -> None:
        """Ships all that the copy lacks. With `fresh`, it drops the copy first."""
        retry_while_busy(self._store.catch_up)
        if fresh:
            self._copy.drop()
        done = 0
        while not retry_while_busy(self._ship_some):
            done += BLOCKS_AT_ONCE
            progress(done, done + self._count_waiting(self._watermark))

    def check(self, progress: Progress = lambda done, total: None) -> CopyCheck:
        """Compares the copy with the ledger, task by task. Tasks that change during the check are passed over."""
        self._store.catch_up()
        with self._store.database.reading() as connection:
            at_start = _versions_of(connection)
        version = self._version_shipped(max(at_start.values(), default=0))
        portions = sorted({block // BLOCKS_AT_ONCE for block in at_start.keys() | self._copy.blocks(BLOCK_SIZE)})
        found = CopyCheck()
        for done, portion in enumerate(portions, 1):
            blocks = range(portion * BLOCKS_AT_ONCE, (portion + 1) * BLOCKS_AT_ONCE)
            copied = _by_task(self._copy.tasks_among(range(blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)))
            with self._store.database.reading() as connection:
                in_ledger = _by_task(_rows_of(connection, dict.fromkeys(blocks, 0)))
            unequal = [key for key in copied.keys() | in_ledger.keys() if copied.get(key) != in_ledger.get(key)]
            found.equal += len(copied.keys() | in_ledger.keys()) - len(unequal)
            for block in self._unchanged_since(at_start, [key // BLOCK_SIZE for key in unequal]):
                is_waiting = at_start.get(block, 0) > version
                found.waiting += is_waiting
                found.wrong += not is_waiting
            progress(done, len(portions))
        return found

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keeps the copy up to date from a thread, within the block. What is left at the end waits in the ledger."""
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
        """Ships one portion. True if the copy now holds all that was settled."""
        if not self._shipping.acquire(timeout=patience_s):
            return False
        try:
            self._watermark = self._watermark_to_fill_from()
            return self._ship_portion(self._watermark)
        finally:
            self._shipping.release()

    def _trusted_watermark(self) -> Watermark | None:
        if (watermark := self._copy.watermark()) is None:
            return None
        with self._store.database.reading() as connection:
            if watermark.version > _version_offered(connection, watermark.copy_id):
                problem = "was filled from another ledger, or from this one before it was restored"
                raise CopyUnavailable(f"{self.name} {problem}. {FILL_AFRESH}")
        return watermark

    def _watermark_to_fill_from(self) -> Watermark:
        """Returns where filling resumes. A copy from before a removal is made anew, since ClickHouse keeps old rows."""
        watermark = self._trusted_watermark()
        with self._store.database.reading() as connection:
            current = _generation(connection)
        if watermark and watermark.copy_id.startswith(current):
            return watermark
        if watermark:
            self._copy.drop()
        return self._copy.create(current)

    def _ship_portion(self, watermark: Watermark) -> bool:
        """Ships the earliest blocks that changed after the watermark. True if no more are waiting."""
        now_ns = time.time_ns()
        with self._store.database.reading() as connection:
            changed = _changed_after(connection, watermark.version, BLOCKS_AT_ONCE)
            rows = _rows_of(connection, changed)
        is_all = len(changed) < BLOCKS_AT_ONCE
        if not changed and now_ns - watermark.whole_at_ns < HEARTBEAT_NS:
            return True
        reached = replace(
            watermark,
            version=max(changed.values(), default=watermark.version),
            whole_at_ns=now_ns if is_all else watermark.whole_at_ns,
        )
        if changed:
            with self._store.database.writing() as connection:
                _note_offer(connection, watermark.copy_id, reached.version)
        self._copy.write(rows, reached)
        self._watermark = reached
        return is_all

    def _version_shipped(self, wanted: int) -> int:
        """Returns the copy's version, after a short wait for it to reach `wanted`."""
        deadline = time.monotonic() + GRACE_S
        while watermark := self._trusted_watermark():
            if watermark.version >= wanted or time.monotonic() > deadline:
                return watermark.version
            time.sleep(GRACE_S / 10)
        raise NotFound(f"{self.name} holds no copy. Run `spanledger analytics fill` to make one.")

    def _unchanged_since(self, at_start: _BlockVersions, blocks: list[int]) -> list[int]:
        if not blocks:
            return []
        self._store.catch_up()  # a block gets its new version a little after its new rows
        with self._store.database.reading() as connection:
            now = _versions_of(connection, set(blocks))
        return [block for block in blocks if now.get(block) == at_start.get(block)]

    def _count_waiting(self, watermark: Watermark | None) -> int:
        with self._store.database.reading() as connection:
            return _count_changed_after(connection, watermark.version if watermark else 0)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """An outage is logged once, and questions go straight to the ledger while it lasts."""
        try:
            yield
        except CopyUnavailable as error:
            if self._failed_at is None:
                logger.warning("The ledger answers in place of its copy. %s", error)
            self._failed_at = time.monotonic()
            raise
        self._failed_at = None


def outdate_copies(connection: Connection) -> None:
    put_setting(connection, _GENERATION, f"{uuid4().hex}-")


def copies_filled(connection: Connection) -> tuple[bool, bool]:
    """Whether any copy was ever sent tasks, and whether one of this generation was."""
    names = connection.scalars(select(settings.c.name).where(settings.c.name.startswith(_OFFERED))).all()
    current = _OFFERED + _generation(connection)
    return bool(names), any(name.startswith(current) for name in names)


def _generation(connection: Connection) -> str:
    """The prefix of a current copy's id. A copy with another prefix may hold removed data, and must be replaced."""
    return get_setting(connection, _GENERATION)


def _version_offered(connection: Connection, copy_id: str) -> int:
    """The last version sent to this copy. A copy beyond it was filled from another ledger, or before a restore."""
    return int(get_setting(connection, _OFFERED + copy_id) or 0)


def _note_offer(connection: Connection, copy_id: str, version: int) -> None:
    name = _OFFERED + copy_id
    put_setting(connection, name, 0, if_new=True)
    is_earlier = cast(settings.c.body, BigInteger) < version
    connection.execute(settings.update().where(settings.c.name == name, is_earlier).values(body=str(version)))


def _changed_after(connection: Connection, version: int, limit: int) -> _BlockVersions:
    """Returns the first `limit` blocks that changed after this version."""
    query = _VERSIONS.where(blocks.c.version > version).order_by(blocks.c.version).limit(limit)
    return {row.block: row.version for row in connection.execute(query)}


def _count_changed_after(connection: Connection, version: int) -> int:
    return connection.scalar(select(func.count()).where(blocks.c.version > version)) or 0


def _versions_of(connection: Connection, chosen: Iterable[int] | None = None) -> _BlockVersions:
    rows = connection.execute(_VERSIONS) if chosen is None else select_in(connection, _VERSIONS, blocks.c.block, chosen)
    return {row.block: row.version for row in rows}


def _keys_in(block: int) -> range:
    return range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)


def _rows_of(connection: Connection, versions: _BlockVersions) -> list[Sequence[Any]]:
    """Returns a row of the copy's `COLUMNS` for every key in these blocks. A key without a task gets a tombstone."""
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
        (key, version, *found.get(key, _TOMBSTONE)) for block, version in versions.items() for key in _keys_in(block)
    ]


def _rows_in(connection: Connection, query: Select[Any], chosen: Iterable[int]) -> Sequence[Any]:
    task = query.selected_columns[0]
    in_blocks = or_(*(task.between(keys[0], keys[-1]) for keys in map(_keys_in, chosen)))
    return connection.execute(query.where(in_blocks)).all()


def _by_task(rows: Iterable[Sequence[Any]]) -> dict[int, list[Any]]:
    return {key: values for key, _, is_deleted, *values in rows if not is_deleted}


def _by_part_of_task(rows: Sequence[Any]) -> dict[tuple[int, int], dict[str, Any]]:
    found: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    for key, part, name, value in rows:
        found[key, part][name] = value
    return found
