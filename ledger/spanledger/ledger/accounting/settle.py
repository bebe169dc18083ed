"""From facts to rows. Arrival order, batching and repeats cannot change the result."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from spanledger.ledger.accounting.calls import Call, bill, call_from
from spanledger.ledger.accounting.declared_totals import Excess, check_declared_totals, check_wrapping_calls
from spanledger.ledger.accounting.merge import merge
from spanledger.ledger.accounting.sightings import sightings_in
from spanledger.ledger.accounting.subagents import Framed, assign_to_subagents, combine, records_from_frames
from spanledger.ledger.accounting.tally import Tally
from spanledger.ledger.accounting.tasks import Replay, Task, TaskKey, replays_of, run_id_of, task_key, tasks_of
from spanledger.ledger.accounting.tree import Tree, time_order
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook

Tallies = dict[TaskKey, Tally]
Part = tuple[Tree, Iterable[Fact]]


@dataclass
class Settlement:
    tasks: list[Task] = field(default_factory=list)
    run_events: list[tuple[str, Fact]] = field(default_factory=list)
    """A run's starts and ends, and the dropped spans that belong to none of its tasks."""
    frames: list[Framed] = field(default_factory=list)
    loose_frames: list[Framed] = field(default_factory=list)
    """Those whose task is not among these traces."""
    replays: list[Replay] = field(default_factory=list)
    changes_only: dict[bytes, set[str]] = field(default_factory=dict)
    """For a trace that was settled in part, the ids of the tasks concerned. Its other rows stand."""


def settle(traces: Iterable[Iterable[Fact]], prices: PriceBook) -> Settlement:
    """Settle a trace together with the traces that may hold the same calls."""
    trees = [Tree(facts) for facts in traces]
    tallies: dict[Tree, Tallies] = {tree: {} for tree in trees}
    tally_calls([(tree, tree.spans.values()) for tree in trees], prices, tallies)
    return conclude(tallies)


def tally_calls(parts: list[Part], prices: PriceBook, tallies: dict[Tree, Tallies]) -> None:
    calls, excesses = calls_in(parts, prices)
    for call in calls:
        of_trace, key = tallies[call.tree], task_key(call.tree, call.place)
        (of_trace.get(key) or of_trace.setdefault(key, Tally())).add(call)
    for tree, excess in excesses:
        tallies[tree].setdefault(task_key(tree, excess.place), Tally()).unaccounted_tokens += excess.tokens


def calls_in(parts: list[Part], prices: PriceBook) -> tuple[list[Call], list[tuple[Tree, Excess]]]:
    sightings = [sighting for tree, facts in parts for sighting in sightings_in(tree, facts)]
    calls = [call_from(group) for group in merge(sightings)]
    by_tree: dict[Tree, list[Call]] = defaultdict(list)
    for call in calls:
        for tree in (call.tree,) if len(parts) == 1 else {sighting.tree for sighting in call.sightings}:
            by_tree[tree].append(call)
    excesses = check_wrapping_calls(calls)
    for tree, facts in parts:
        remote_calls, excess = check_declared_totals(tree, facts, by_tree[tree])
        assign_to_subagents(tree, facts, by_tree[tree] + remote_calls)
        calls += remote_calls
        excesses += [(tree, one) for one in excess]
    calls.sort(key=lambda call: time_order(call.fact))
    _mark_clones(calls)
    above_tools = {id(sighting.place.model) for sighting in sightings if sighting.place.model and not sighting.model}
    for call in calls:
        if call.model:
            bill(
                call,
                prices,
                has_tools_below=bool(above_tools) and any(id(s.fact) in above_tools for s in call.sightings),
            )
    return calls, excesses


def _mark_clones(calls: list[Call]) -> None:
    """Rule 7: a metric key is one call, the earliest that was answered."""
    keyed: dict[Any, list[Call]] = defaultdict(list)
    for call in calls:
        if call.labels.deduplicated_from:
            call.status = "clone"
        elif call.labels.metric_key:
            scope = call.place.session_id or (call.fact.trace_id, task_key(call.tree, call.place))
            keyed[scope, call.labels.metric_key, call.model is None].append(call)
    for repeats in keyed.values():
        original = next((call for call in repeats if call.failure is None), repeats[0])
        for call in repeats:
            if call is not original:
                call.status = "clone"


def conclude(tallies: dict[Tree, Tallies], *, only: set[TaskKey] | None = None) -> Settlement:
    settlement = Settlement()
    frames = []
    for tree in sorted(tallies, key=lambda tree: tree.trace_id):
        tasks, drops = tasks_of(tree, tallies[tree], only)
        settlement.tasks += tasks
        settlement.replays += replays_of(tree, tallies[tree])
        markers = [fact for fact in tree.notable if fact.marker]
        frames += markers
        for fact in drops + [fact for fact in markers if fact.marker and fact.marker.kind.startswith("run_")]:
            place = tree.at(fact)
            settlement.run_events.append((run_id_of(fact.origin, place.labels, place.session_id, tree.trace_id), fact))
    if frames:
        _attach_frames(settlement, records_from_frames(frames))
    return settlement


def _attach_frames(settlement: Settlement, frames: list[Framed]) -> None:
    """A frame names its task by the ledger's id or by the declared one."""
    settlement.frames = frames
    named: dict[tuple[str | None, str | None], Task] = {}
    for task in sorted(settlement.tasks, key=lambda task: (task.started_ns, task.task_id)):
        named.setdefault((task.session_id, task.task_id), task)
        named.setdefault((task.session_id, task.labels.task_id), task)
    by_task: dict[str, list[Framed]] = defaultdict(list)
    replayed = {(replay.session_id, name) for replay in settlement.replays for name in replay.names}
    for framed in frames:
        if owner := named.get((framed.session_id, framed.task_id)):
            by_task[owner.task_id].append(framed)
        elif (framed.session_id, framed.task_id) not in replayed:
            settlement.loose_frames.append(framed)
    for task in settlement.tasks:
        task.subagents = combine(task.subagents, [framed.record for framed in by_task[task.task_id]])
