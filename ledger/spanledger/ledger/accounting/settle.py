"""From facts to rows. Arrival order, batching and repeats cannot change the result."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from spanledger.ledger.accounting.calls.claims import Claims
from spanledger.ledger.accounting.calls.counting import CountedCalls, TraceSpans, calls_in
from spanledger.ledger.accounting.tasks.subagents import ReportedSubagent, combine_subagents, records_from_reports
from spanledger.ledger.accounting.tasks.tally import Tally
from spanledger.ledger.accounting.tasks.task import Replay, SettledTask, replays_of, tasks_of
from spanledger.ledger.accounting.trace import SpanTree, TaskKey, run_id_of, task_key, time_order
from spanledger.ledger.budgets import ALL, Account, period_at
from spanledger.ledger.facts import Fact
from spanledger.ledger.payers import payer_of
from spanledger.ledger.pricing.book import PriceBook

Tallies = dict[TaskKey, Tally]


@dataclass
class Settlement:
    tasks: list[SettledTask] = field(default_factory=list)
    run_events: list[tuple[str, Fact]] = field(default_factory=list)
    """Each run's id with a marker: its start, its end, or dropped spans that belong to none of its tasks."""
    budget_stops: Counter[tuple[bytes, Account, int]] = field(default_factory=Counter)
    """The number of stopped requests by trace, by account and by the start of the period."""
    reported_subagents: list[ReportedSubagent] = field(default_factory=list)
    reported_without_task: list[ReportedSubagent] = field(default_factory=list)
    """The reported sub-agents whose task is not among these traces."""
    replays: list[Replay] = field(default_factory=list)
    changes_only: dict[bytes, set[str]] = field(default_factory=dict)
    """For a trace that was settled in part, the ids of the tasks concerned. Its other rows stand."""
    claims: Claims = field(default_factory=dict)
    withdrawn_claims: Claims = field(default_factory=dict)
    """The claims that a trace which was settled in part no longer makes. Its other claims stand."""


def settle(
    traces: Iterable[Iterable[Fact]],
    prices: PriceBook,
    known_elsewhere: Container[int] = (),
    are_connected: bool = False,
) -> Settlement:
    """Settle a trace together with the traces that may hold the same calls.

    `known_elsewhere` is what other traces show, as in `calls_in`. With `are_connected`, the caller has found the
    traces to be one group by the rules of `candidates`.
    """
    trees = [SpanTree(facts) for facts in traces]
    tallies: dict[SpanTree, Tallies] = {tree: {} for tree in trees}
    counted = tally_calls(
        [(tree, tree.spans.values()) for tree in trees], prices, tallies, known_elsewhere, are_connected
    )
    settlement = settlement_of(tallies)
    settlement.claims = counted.claims
    return settlement


def tally_calls(
    parts: list[TraceSpans],
    prices: PriceBook,
    tallies: dict[SpanTree, Tallies],
    known_elsewhere: Container[int],
    are_connected: bool = False,
) -> CountedCalls:
    """Counts the calls in these spans, and adds each to its task's entry in `tallies`."""
    counted = calls_in(parts, prices, known_elsewhere, are_connected)
    place, tally = None, None
    for call in counted.calls:
        if tally is None or call.place is not place:  # siblings share their place
            place = call.place
            of_trace, key = tallies[call.tree], task_key(call.tree, place)
            tally = of_trace.get(key) or of_trace.setdefault(key, Tally())
        tally.add(call)
    for tree, excess in counted.excesses:
        tallies[tree].setdefault(task_key(tree, excess.place), Tally()).unaccounted_tokens += excess.tokens
    for tree, fact, details in sorted(counted.unread, key=lambda unread: time_order(unread[1])):
        at = tree.at(fact)
        tallies[tree].setdefault(task_key(tree, at), Tally()).add_unread(fact, at, details)
    return counted


def settlement_of(tallies: dict[SpanTree, Tallies], *, only: set[TaskKey] | None = None) -> Settlement:
    """Turns the tallies into rows, for all tasks or `only` some."""
    settlement = Settlement()
    all_markers = []
    for tree in sorted(tallies, key=lambda tree: tree.trace_id):
        if not (tallies[tree] or tree.notable):
            continue
        tasks, drops = tasks_of(tree, tallies[tree], only)
        settlement.tasks += tasks
        settlement.replays += replays_of(tree, tallies[tree])
        if not (markers := [fact for fact in tree.notable if fact.marker]):
            continue
        all_markers += markers
        settlement.budget_stops.update(_budget_stops(tree, markers))
        for fact in drops + [fact for fact in markers if fact.marker and fact.marker.kind.startswith("run_")]:
            place = tree.at(fact)
            settlement.run_events.append((run_id_of(fact.origin, place.labels, place.session_id, tree.trace_id), fact))
    if all_markers:
        _attach_reported(settlement, records_from_reports(all_markers))
    return settlement


def _budget_stops(tree: SpanTree, markers: list[Fact]) -> Iterator[tuple[bytes, Account, int]]:
    for fact in markers:
        if stop := fact.marker and fact.marker.stop:
            values = {**payer_of(fact.origin, tree.at(fact).labels), "model": stop.model, ALL: ALL}
            if (value := values.get(stop.dimension)) is not None:
                start_ns, _ = period_at(stop.period, fact.start_ns)
                yield tree.trace_id, Account(stop.dimension, value, stop.period), start_ns


def _attach_reported(settlement: Settlement, reports: list[ReportedSubagent]) -> None:
    """Adds reported sub-agents to their tasks. A report names its task by the ledger's id or by the declared one."""
    settlement.reported_subagents = reports
    named: dict[tuple[str | None, str | None], SettledTask] = {}
    for task in sorted(settlement.tasks, key=lambda task: (task.started_ns, task.task_id)):
        named.setdefault((task.session_id, task.task_id), task)
        named.setdefault((task.session_id, task.labels.task_id), task)
    by_task: dict[str, list[ReportedSubagent]] = defaultdict(list)
    replayed = {(replay.session_id, name) for replay in settlement.replays for name in replay.names}
    for reported in reports:
        if owner := named.get((reported.session_id, reported.task_id)):
            by_task[owner.task_id].append(reported)
        elif (reported.session_id, reported.task_id) not in replayed:
            settlement.reported_without_task.append(reported)
    for task in settlement.tasks:
        task.set_subagents(combine_subagents(task.subagents, [one.record for one in by_task[task.task_id]]))
