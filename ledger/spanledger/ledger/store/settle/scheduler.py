"""Deciding when to settle dirty traces and refresh the sums: before every read, and between reads as time allows."""

import math
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct
from sqlalchemy import func, literal_column, select, text

from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import IS_DIRTY, IS_UNNOTED, budgets, stale_sums, traces
from spanledger.ledger.store.db.statements import select_in
from spanledger.ledger.store.settle.settler import REST_PER_WORK, Settler, TraceVersions
from spanledger.ledger.store.sums import advance_round_feed, refresh_sums, what_is_stale

SPANS_PER_TRANSACTION = 8_500
ROOT_WAIT_S = 5.0  # unless a reader asks, a trace waits this long for its root, so that most are settled only once
REST_PER_WORK_UNDER_BUDGETS = 1
ADOPTED_AT_ONCE = 200
STUCK_AFTER_S = 30.0
UNNOTED_AT_ONCE = 5_000

_COLUMNS = (traces.c.id, traces.c.received, traces.c.settled, traces.c.awaits_root, traces.c.is_set_aside)
_DIRTY = select(*_COLUMNS).where(text(IS_DIRTY)).order_by(traces.c.id)
# The order and the limit keep the planner on the index, which is nearly always empty.
_UNNOTED = select(*_COLUMNS).where(text(IS_UNNOTED)).order_by(traces.c.noted_ns, traces.c.id).limit(UNNOTED_AT_ONCE)
# This has no WHERE on `IS_DIRTY`, which would lead the planner through every other process's backlog.
_STATES: Any = select(
    *_COLUMNS,
    traces.c.trace_id,
    literal_column(f"({IS_DIRTY})").label("is_dirty"),
    literal_column(f"({IS_UNNOTED})").label("is_unnoted"),
)
_BACKLOG = select(func.sum(traces.c.received - traces.c.settled)).where(text(IS_DIRTY))
_HAS_BUDGETS = select(select(budgets.c.period).exists())
_OLDEST_DIRTY = select(traces.c.trace_id, traces.c.touched_ns).where(text(IS_DIRTY)).order_by(traces.c.id)
_FIRST_MARK = select(func.min(stale_sums.c.id))


class _TraceState(Struct, gc=False):
    """A row of `traces`. A struct's fields are far quicker to read than those of SQLAlchemy's rows."""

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
        self.has_budgets = False
        """Whether the ledger had any at the last look. Other processes then await each call, so little is put off."""
        self.forget_traces()

    def forget_traces(self) -> None:
        self._settler.forget_traces()
        self._own_traces: dict[bytes, object] = {}
        """The traces that this process has stored to and may not have settled, each with a token of that commit."""
        self._own_lock = threading.Lock()
        self._awaited_until: dict[int, float] = {}
        self._blocked_by: dict[int, int | None] = {}
        """Maps each complete trace that was put off to a related trace that is still arriving."""
        self._sums_rest_until = 0.0
        self._mark_seen: int | None = None
        self._trying_since: float | None = None
        self._failing_since: float | None = None
        self._summing_since: float | None = None
        self._held_since: dict[tuple[int, int], float] = {}
        """The traces that were left to another settler, by key and settled version."""

    def note_stored(self, trace_ids: Iterable[bytes]) -> None:
        if self._own_traces_only:
            with self._own_lock:
                self._own_traces.update(dict.fromkeys(trace_ids, object()))

    def adopt(self, age_s: float) -> bool:
        """Takes on some of what others have left unsettled or unsummed for this long. True if there is any."""
        before_ns, earlier_mark = time.time_ns() - age_s * 1e9, self._mark_seen
        with self._database.connected() as connection:
            oldest = connection.execute(_OLDEST_DIRTY.limit(ADOPTED_AT_ONCE)).all()
            self._mark_seen = connection.scalar(_FIRST_MARK)
        self.note_stored(left := [trace_id for trace_id, touched_ns in oldest if touched_ns < before_ns])
        return bool(left or (self._mark_seen and (self._mark_seen == earlier_mark or not age_s)))

    def backlog(self) -> int:
        with self._database.reading() as connection:
            return int(connection.scalar(_BACKLOG) or 0)

    def is_stuck(self) -> bool:
        """True if settling has been failing, or making no progress, for `STUCK_AFTER_S`."""
        idle_since = self._trying_since and max(self._trying_since, self._settler.committed_at)
        waits = (idle_since, self._failing_since, self._summing_since, *self._held_since.values())
        return any(since and time.monotonic() - since > STUCK_AFTER_S for since in waits)

    def catch_up(self, *, unhurried: bool = False) -> bool:
        """Settles all that was stored before this call. False if it was `unhurried` and left what is cheaper later."""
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
        own = self._own_traces.copy()
        unnoted, dirty, stale = self._pending_work(own)
        if unnoted:
            self._note_late(unnoted)
            _, dirty, stale = self._pending_work(own)
        due = self._due_now(dirty) if unhurried else dirty
        held = self._settle(due, unhurried)
        self._note_held(dirty, held)
        left = held | {row.id for row in dirty} - {row.id for row in due}
        if own:
            self._forget_settled(own, but={row.trace_id for row in dirty if row.id in left})
        self._summing_since = self._summing_since or time.monotonic()
        has_sums = self._refresh(unhurried) if due or stale else True
        self._summing_since = None
        return has_sums and not left

    def _note_late(self, unnoted: list[_TraceState]) -> None:
        while unnoted:
            for versions in in_transactions(unnoted):
                self._settler.note_late(versions)
            if self._own_traces_only or len(unnoted) < UNNOTED_AT_ONCE:
                return
            with self._database.reading() as connection:
                unnoted = _states(connection.execute(_UNNOTED).all())

    def _note_held(self, dirty: list[_TraceState], held: set[int]) -> None:
        now, before = time.monotonic(), self._held_since
        states = ((row.id, row.settled) for row in dirty if row.id in held and row.id not in self._blocked_by)
        self._held_since = {state: before.get(state, now) for state in states}

    def _pending_work(self, own: Collection[bytes]) -> tuple[list[_TraceState], list[_TraceState], bool]:
        """Returns the unnoted traces, the dirty ones, and whether any sums are stale.

        They are read in one snapshot, since other settlers turn each kind into the next.
        """
        with self._database.reading() as connection:
            if self._own_traces_only:
                rows = _states(sorted(select_in(connection, _STATES, traces.c.trace_id, own)))
                unnoted, dirty = [row for row in rows if row.is_unnoted], [row for row in rows if row.is_dirty]
            else:
                unnoted, dirty = _states(connection.execute(_UNNOTED).all()), _states(connection.execute(_DIRTY).all())
            self.has_budgets = bool(connection.scalar(_HAS_BUDGETS))
            self._settler.rest_per_work = REST_PER_WORK_UNDER_BUDGETS if self.has_budgets else REST_PER_WORK
            return unnoted, dirty, any(what_is_stale(connection))

    def _due_now(self, dirty: list[_TraceState]) -> list[_TraceState]:
        now, settler = time.monotonic(), self._settler
        resting = settler.resting_until = {key: at for key, at in list(settler.resting_until.items()) if at > now}
        rootless = () if self.has_budgets else (row.id for row in dirty if row.awaits_root)
        awaited = {key: self._awaited_until.get(key, now + ROOT_WAIT_S) for key in rootless}
        self._awaited_until = {key: at for key, at in awaited.items() if at > now}
        self._blocked_by = {
            row.id: other for row in dirty if (other := self._blocked_by.get(row.id)) in self._awaited_until
        }
        waiting = {*resting, *self._awaited_until, *self._blocked_by}
        return [row for row in dirty if row.id not in waiting]

    def _settle(self, due: list[_TraceState], unhurried: bool) -> set[int]:
        """Settles the traces, beginning with those that no other settler holds. Returns the ones left for later."""
        held: set[int] = set()
        arriving = set(self._awaited_until if unhurried else ())
        must_wait = {row.id for row in due if row.is_set_aside}
        for versions in in_transactions(row for row in due if not row.is_set_aside):
            held_now, put_off = self._settler.settle_unless_held(versions, arriving)
            held |= held_now
            for group in put_off:
                if awaited := group & arriving:
                    self._blocked_by.update(dict.fromkeys(group, min(awaited)))
                    held |= group
                else:
                    must_wait |= group
        for versions in in_transactions(
            row for row in due if row.id in must_wait or (row.id in held and not unhurried)
        ):
            self._settler.settle(versions)
        return held if unhurried else set()

    def _refresh(self, unhurried: bool) -> bool:
        """Refreshes the sums. Only one process can at a time, so an unhurried one rests and then covers more."""
        with self._database.reading() as connection:
            last_mark, rounds_wait = what_is_stale(connection)
        if rounds_wait:
            advance_round_feed(self._database)
        if last_mark is None:
            return True
        if unhurried and time.monotonic() < self._sums_rest_until:
            return False
        took_s = refresh_sums(self._database, up_to_mark=last_mark)
        self._sums_rest_until = time.monotonic() + min(took_s * self._settler.rest_per_work, ROOT_WAIT_S)
        return True

    def _forget_settled(self, settled: dict[bytes, object], *, but: set[bytes]) -> None:
        with self._own_lock:
            for trace_id, commit in settled.items():
                if trace_id not in but and self._own_traces.get(trace_id) is commit:
                    del self._own_traces[trace_id]


def _states(rows: Iterable[Any]) -> list[_TraceState]:
    return [_TraceState(*row) for row in rows]


def in_transactions(rows: Iterable[Any]) -> Iterator[TraceVersions]:
    """Splits traces into portions that hold their locks briefly. A set-aside trace goes alone, as it may fail again."""
    rows = list(rows)
    total = sum(row.received for row in rows if not row.is_set_aside)
    portion = total / max(math.ceil(total / SPANS_PER_TRANSACTION), 1)  # even, since each costs a search
    versions: TraceVersions = {}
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
