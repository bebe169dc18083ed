"""A trace's usage rows, from its tallied calls and the spans that say how each task ended."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from msgspec import Struct, field

from spanledger.ledger.accounting.tasks.outcome import TaskOutcome, outcome_of
from spanledger.ledger.accounting.tasks.subagents import SettledSubagent, record_from_span
from spanledger.ledger.accounting.tasks.tally import Round, Tally
from spanledger.ledger.accounting.trace import (
    NO_LABELS,
    PlaceInTrace,
    SpanTree,
    TaskKey,
    merged_labels,
    run_id_of,
    task_id_of,
    task_key,
    time_order,
)
from spanledger.ledger.facts import Fact, Labels, Origin, Tags
from spanledger.ledger.sums import Sums

_ENDED_EARLY = ("skipped", "failed", "cancelled")


class SettledTask(Struct, gc=False):
    task_id: str
    trace_id: bytes
    run_id: str
    session_id: str | None
    labels: Labels
    origin: Origin
    started_ns: int
    outcome: TaskOutcome
    tally: Tally
    totals: Sums
    tag_sets: list[Tags]
    """The sets of tags of the task's calls and of the task itself, indexed by `tag_set`."""
    nested: bool
    """True if the task's wall time is already in that of another task of its session."""
    subagents: list[SettledSubagent]
    rounds: list[Round]
    """The task's rounds, from `tally.first_round` on."""

    def set_subagents(self, records: list[SettledSubagent]) -> None:
        self.subagents = records
        self.totals.subagents_without_calls = sum(
            one.total_tokens is not None and not one.calls_seen for one in records
        )

    @property
    def last_started_ns(self) -> int:
        """The latest start of the task itself, of one of its calls, or of a span that left a gap."""
        of_subtotals = (one.started_ns for one in self.tally.subtotals.recent.values())
        return max([self.started_ns, *of_subtotals, *(call.fact.start_ns for call in self.tally.calls)])

    @property
    def main_model(self) -> tuple[str | None, str | None]:
        """The provider and name of the model that used most tokens."""
        tokens: dict[tuple[str | None, str | None], int] = defaultdict(int)
        for (_, provider, model, *_), sums in self.tally.subtotals.by_day():
            if provider or model:
                tokens[provider, model] += sums.total_tokens or 0
        return max(tokens, key=tokens.__getitem__, default=(None, None))


class Replay(Struct, gc=False):
    """A turn made only of clones, which gives no row."""

    names: tuple[str, str | None]
    """The task id that the turn's row would have, and the declared one."""
    run_id: str
    session_id: str | None
    started_ns: int


class _OutcomeSpans(Struct, gc=False):
    """The spans that decide a task's outcome, in time order."""

    own: list[Fact] = field(default_factory=list)
    agents: list[Fact] = field(default_factory=list)
    subagents: list[Fact] = field(default_factory=list)
    interrupts: list[Fact] = field(default_factory=list)
    drops: list[Fact] = field(default_factory=list)
    watched: bool = False


def tasks_of(
    tree: SpanTree, tallies: dict[TaskKey, Tally], only: set[TaskKey] | None
) -> tuple[list[SettledTask], list[Fact]]:
    """Returns the trace's rows, or `only` some, and the markers of dropped spans that belong to none of them."""
    wanted = tree.notable if only is None else [one for one in tree.notable if task_key(tree, tree.at(one)) in only]
    evidence = _outcome_spans(tree, wanted)
    tasks, unplaced = [], []
    with_batches = cache(lambda: {task_key(tree, tree.at(fact)) for fact in tree.spans.values() if fact.batch})
    for key in sorted(tallies.keys() | evidence.keys(), key=repr):
        tally, found = tallies.get(key) or Tally(), evidence[key]
        if not tally.is_replay and (
            tally.call_count or tally.unread_spans or found.own or any(agent.failure for agent in found.agents)
        ):
            tasks.append(_task(tree, key, tally, found, with_batches))
        else:
            unplaced += found.drops
    return tasks, unplaced


def replays_of(tree: SpanTree, tallies: dict[TaskKey, Tally]) -> list[Replay]:
    return [
        Replay(
            (task_id_of(tree.trace_id, key), tally.labels.task_id),
            run_id_of(tally.origin, tally.labels, tally.session_id, tree.trace_id),
            tally.session_id,
            tally.first_start_ns or 0,
        )
        for key, tally in tallies.items()
        if tally.is_replay and tally.origin
    ]


def _outcome_spans(tree: SpanTree, notable: list[Fact]) -> dict[TaskKey, _OutcomeSpans]:
    evidence: dict[TaskKey, _OutcomeSpans] = defaultdict(_OutcomeSpans)
    for fact in sorted(notable, key=time_order):
        above, place = tree.above(fact), tree.at(fact)
        found = evidence[task_key(tree, place)]
        if _opens_task(fact, above, place):
            found.own.append(fact)
        elif fact.role == "agent" and not above.tool_span and (not above.agent_span or above.agent_span.task_end):
            found.agents.append(fact)
        if fact.role == "agent" and above.tool_span and place.subagent is fact:
            found.subagents.append(fact)
        if fact.interrupted:
            found.interrupts.append(fact)
        if fact.marker and fact.marker.dropped_spans:
            found.drops.append(fact)
        found.watched |= fact.watched
    return evidence


def _opens_task(fact: Fact, above: PlaceInTrace, place: PlaceInTrace) -> bool:
    """True for the outermost span with a task's id. Any but a workflow span must be known to have nothing above it."""
    if fact.task_end is None or place.labels.task_id in (None, above.labels.task_id):
        return False
    return fact.task_end.is_workflow or above.top is not fact or not above.parent_missing


def _task(
    tree: SpanTree, key: TaskKey, tally: Tally, found: _OutcomeSpans, with_batches: Callable[[], set[TaskKey]]
) -> SettledTask:
    own = [span for span in found.own if span.task_end and span.task_end.is_workflow] or found.own
    labels, session_id, origin = tally.labels, tally.session_id, tally.origin
    missing = tally.missing_parents
    if own:
        place = tree.at(own[0])
        labels, session_id, origin = merged_labels(place.labels, labels), place.session_id or session_id, own[0].origin
    elif origin is None:
        place = tree.at(found.agents[0])
        labels, session_id, origin = place.labels, place.session_id, found.agents[0].origin
    if isinstance(key, bytes):
        tops = list(tally.tops.values()) or [tree.at(agent).top for agent in found.agents]
        own = [] if missing else tops

    outcome, orphans = TaskOutcome(), sum(missing.values()) if isinstance(key, bytes) else 0
    if own:
        # A later agent invocation has recovered from an earlier one's failure, or resumed after its interrupt.
        latest = found.agents[-1] if found.agents else None
        interrupted = any(latest is None or span.end_ns >= latest.start_ns for span in found.interrupts)
        outcome = outcome_of(
            own,
            agent_failure=latest.failure if latest else None,
            call_failure=tally.last_call_failure,
            interrupted=interrupted,
        )
        ends = [span.task_end for span in own if span.task_end]
        if missing:
            still_running = {span_id for end in ends for span_id in end.open_spans}
            orphans = sum(count for parent, count in missing.items() if parent.hex() not in still_running)
        if ends and (open_calls := [span_id for end in ends for span_id in end.open_calls]):
            tally.subtotals.reopen()
            arrived = {fact.span_id.hex() for fact in tree.spans.values()}
            if never_ended := sum(span_id not in arrived for span_id in open_calls):
                tally.subtotal_of_span(own[0], tree.at(own[0])).cut_off_calls += never_ended
    dropped = sum(fact.marker.dropped_spans for fact in found.drops if fact.marker)
    if not (tally.call_count or tally.subtotals.recent):
        first = (own or found.agents)[0]
        # A task that ran to its end with no call may have used a client that nobody instruments, unless the meter saw
        # it deal with a batch.
        is_explained = outcome.status in _ENDED_EARLY or key in with_batches()
        is_unbilled = is_explained and not (dropped or tally.unaccounted_tokens)
        tally.subtotal_of_span(first, tree.at(first), "task").cost_nanos = 0 if is_unbilled else None
    elif found.drops:  # so that the gap also shows in the period in which the spans were lost
        tally.subtotals.reopen()
        for marker in found.drops:
            tally.subtotal_of_span(marker, tree.at(marker))
    totals = tally.subtotals.total()
    totals.open_tasks, totals.dropped_spans = int(outcome.status == "open"), dropped
    totals.calls_without_parent, totals.unaccounted_tokens = orphans, tally.unaccounted_tokens
    # Of several entry points to a trace, none speaks for the others.
    declared = tree.at(own[0]).labels if own and (len(own) == 1 or isinstance(key, str)) else NO_LABELS
    labels, tag_sets = tally.payers.of_task(labels, declared, origin)

    outer = tree.above(own[0]) if own and isinstance(key, str) else None
    starts = [span.start_ns for span in own or found.agents[:1]]
    return SettledTask(
        task_id=task_id_of(tree.trace_id, key),
        trace_id=tree.trace_id,
        run_id=run_id_of(origin, labels, session_id, tree.trace_id),
        session_id=session_id,
        labels=labels,
        origin=origin,
        started_ns=min(starts if own or tally.first_start_ns is None else [tally.first_start_ns]),
        outcome=outcome,
        tally=tally,
        totals=totals,
        tag_sets=tag_sets,
        nested=bool(outer and outer.labels.task_id and outer.session_id == session_id),
        subagents=[record_from_span(tree, agent, tally) for agent in found.subagents],
        rounds=tally.rounds() if session_id or found.watched else [],
    )
