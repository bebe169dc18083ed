"""When dirty traces are settled and sums refreshed: before every read, and between reads as time allows."""

import math
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct
from sqlalchemy import func, literal_column, select, text

from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import IS_DIRTY, IS_UNNOTED, traces
from spanledger.ledger.store.db.statements import select_in
from spanledger.ledger.store.settle.settler import REST_PER_WORK, Settler, Versions
from spanledger.ledger.store.sums.refresh import advance_round_feed, refresh_sums, what_is_stale

SPANS_PER_TRANSACTION = 8_500
ROOT_WAIT_S = 5.0  # unless a reader asks, a trace waits this long for its root, so that most are settled only once
STUCK_AFTER_S = 30.0
UNNOTED_AT_ONCE = 5_000

_COLUMNS = (traces.c.id, traces.c.received, traces.c.settled, traces.c.awaits_root, traces.c.is_set_aside)
_DIRTY = select(*_COLUMNS).where(text(IS_DIRTY)).order_by(traces.c.id)
# The order and the limit keep the planner on the index, which is nearly always empty.
_UNNOTED = select(*_COLUMNS).where(text(IS_UNNOTED)).order_by(traces.c.noted_ns, traces.c.id).limit(UNNOTED_AT_ONCE)
# With no condition on dirt, which would lead the planner through every other process's backlog.
_STATE: Any = select(
    *_COLUMNS,
    traces.c.trace_id,
    literal_column(f"({IS_DIRTY})").label("is_dirty"),
    literal_column(f"({IS_UNNOTED})").label("is_unnoted"),
)
_BACKLOG = select(func.sum(traces.c.received - traces.c.settled)).where(text(IS_DIRTY))


class _State(Struct, gc=False):
    """A trace's row. Its fields are far quicker to reach than those of SQLAlchemy's."""

    id: int
    received: int
    settled: int
    awaits_root: int | None
    is_set_aside: int | None
    trace_id: bytes = b""
    is_dirty: bool = False
    is_unnoted: bool = False


class SettleScheduler:
    def __init__(self, database: Database, settler: Settler, *, own_traces_only: bool = False) -> None:
        self._database, self._settler, self._own_traces_only = database, settler, own_traces_only
        self.forget_traces()

    def forget_traces(self) -> None:
        self._settler.forget_traces()
        self._own: dict[bytes, object] = {}
        """The traces that this process has stored to and may not have settled, each with a token of that commit."""
        self._own_lock = threading.Lock()
        self._awaited_until: dict[int, float] = {}
        self._awaiting: dict[int, int | None] = {}
        """Traces that are whole, each with a related one that is still arriving."""
        self._sums_rest_until = 0.0
        self._trying_since: float | None = None
        self._failing_since: float | None = None
        self._summing_since: float | None = None
        self._held_since: dict[tuple[int, int], float] = {}
        """The traces that were left to another settler, by key and settled version."""

    def note_stored(self, trace_ids: Iterable[bytes]) -> None:
        if self._own_traces_only:
            with self._own_lock:
                self._own.update(dict.fromkeys(trace_ids, object()))

    def backlog(self) -> int:
        with self._database.reading() as connection:
            return int(connection.scalar(_BACKLOG) or 0)

    def is_stuck(self) -> bool:
        """Whether this process has long been failing to catch up, or waiting for what does not get done."""
        idle_since = self._trying_since and max(self._trying_since, self._settler.committed_at)
        waits = (idle_since, self._failing_since, self._summing_since, *self._held_since.values())
        return any(since and time.monotonic() - since > STUCK_AFTER_S for since in waits)

    def catch_up(self, *, unhurried: bool = False) -> bool:
        """Settle all that was stored before this call. False if it was `unhurried` and left what is cheaper later."""
        self._trying_since = self._trying_since or time.monotonic()
        try:
            finished = self._catch_up(unhurried)
        except Exception as error:
            if not isinstance(error, StoreBusy):
                self._failing_since = self._failing_since or time.monotonic()
            raise
        self._trying_since = self._failing_since = None
        return finished

    def _catch_up(self, unhurried: bool) -> bool:
        own = self._own.copy()
        unnoted, dirty, stale = self._what_waits(own)
        if unnoted:
            self._note_late(unnoted)
            _, dirty, stale = self._what_waits(own)
        due = self._due_now(dirty) if unhurried else dirty
        held = self._settle(due, unhurried)
        self._note_held(dirty, held)
        left = held | {row.id for row in dirty} - {row.id for row in due}
        if own:
            self._cross_off(own, but={row.trace_id for row in dirty if row.id in left})
        self._summing_since = self._summing_since or time.monotonic()
        has_sums = self._refresh(unhurried) if due or stale else True
        self._summing_since = None
        return has_sums and not left

    def _note_late(self, unnoted: list[_State]) -> None:
        while unnoted:
            for versions in in_transactions(unnoted):
                self._settler.note_late(versions)
            if self._own_traces_only or len(unnoted) < UNNOTED_AT_ONCE:
                return
            with self._database.reading() as connection:
                unnoted = _states(connection.execute(_UNNOTED).all())

    def _note_held(self, dirty: list[_State], held: set[int]) -> None:
        now, before = time.monotonic(), self._held_since
        states = ((row.id, row.settled) for row in dirty if row.id in held and row.id not in self._awaiting)
        self._held_since = {state: before.get(state, now) for state in states}

    def _what_waits(self, own: Collection[bytes]) -> tuple[list[_State], list[_State], bool]:
        """Unnoted traces, dirty ones and stale sums. In one snapshot, since other settlers turn each into the next."""
        with self._database.reading() as connection:
            if self._own_traces_only:
                rows = _states(sorted(select_in(connection, _STATE, traces.c.trace_id, own)))
                unnoted, dirty = [row for row in rows if row.is_unnoted], [row for row in rows if row.is_dirty]
            else:
                unnoted, dirty = _states(connection.execute(_UNNOTED).all()), _states(connection.execute(_DIRTY).all())
            return unnoted, dirty, any(what_is_stale(connection))

    def _due_now(self, dirty: list[_State]) -> list[_State]:
        now, settler = time.monotonic(), self._settler
        resting = settler.resting_until = {key: at for key, at in list(settler.resting_until.items()) if at > now}
        awaited = {row.id: self._awaited_until.get(row.id, now + ROOT_WAIT_S) for row in dirty if row.awaits_root}
        self._awaited_until = {key: at for key, at in awaited.items() if at > now}
        self._awaiting = {
            row.id: other for row in dirty if (other := self._awaiting.get(row.id)) in self._awaited_until
        }
        waiting = {*resting, *self._awaited_until, *self._awaiting}
        return [row for row in dirty if row.id not in waiting]

    def _settle(self, due: list[_State], unhurried: bool) -> set[int]:
        """First all that no other settler holds. Returns those that are left to the others."""
        held: set[int] = set()
        arriving = set(self._awaited_until if unhurried else ())
        must_wait = {row.id for row in due if row.is_set_aside}
        for versions in in_transactions(row for row in due if not row.is_set_aside):
            held_now, put_off = self._settler.settle_unless_held(versions, arriving)
            held |= held_now
            for group in put_off:
                if awaited := group & arriving:
                    self._awaiting.update(dict.fromkeys(group, min(awaited)))
                    held |= group
                else:
                    must_wait |= group
        for versions in in_transactions(
            row for row in due if row.id in must_wait or (row.id in held and not unhurried)
        ):
            self._settler.settle(versions)
        return held if unhurried else set()

    def _refresh(self, unhurried: bool) -> bool:
        """One process refreshes the sums at a time, so they rest too, and each refresh covers more."""
        with self._database.reading() as connection:
            last_mark, rounds_wait = what_is_stale(connection)
        if rounds_wait:
            advance_round_feed(self._database)
        if last_mark is None:
            return True
        if unhurried and time.monotonic() < self._sums_rest_until:
            return False
        took_s = refresh_sums(self._database, up_to_mark=last_mark)
        self._sums_rest_until = time.monotonic() + min(took_s * REST_PER_WORK, ROOT_WAIT_S)
        return True

    def _cross_off(self, settled: dict[bytes, object], *, but: set[bytes]) -> None:
        with self._own_lock:
            for trace_id, commit in settled.items():
                if trace_id not in but and self._own.get(trace_id) is commit:
                    del self._own[trace_id]


def _states(rows: Iterable[Any]) -> list[_State]:
    return [_State(*row) for row in rows]


def in_transactions(rows: Iterable[Any]) -> Iterator[Versions]:
    """In portions that hold their locks briefly. A trace that was set aside goes alone, since it may fail again."""
    rows = list(rows)
    total = sum(row.received for row in rows if not row.is_set_aside)
    portion = total / max(math.ceil(total / SPANS_PER_TRANSACTION), 1)  # a small rest would cost a search of its own
    versions: Versions = {}
    spans = 0
    for row in rows:
        if row.is_set_aside:
            yield {row.id: row.received}
            continue
        versions[row.id] = row.received
        spans += row.received
        if spans >= portion:
            yield versions
            versions, spans = {}, 0
    if versions:
        yield versions
