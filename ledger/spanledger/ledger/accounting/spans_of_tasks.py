"""Finding the spans that must be deleted or redacted with some tasks, so that nothing of them surfaces elsewhere."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from spanledger.ledger.accounting.calls.batches import batches_in
from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.claims import claim_keys
from spanledger.ledger.accounting.settle import Settlement, Tallies, settlement_of, tally_calls
from spanledger.ledger.accounting.trace import PlaceInTrace, SpanTree, TaskKey, task_id_of, task_key
from spanledger.ledger.facts import Fact, Origin
from spanledger.ledger.pricing.book import PriceBook


class FiledSpan(NamedTuple):
    """A span with the task that it belongs to."""

    fact: Fact
    place: PlaceInTrace
    key: TaskKey
    task_id: str


def spans_of(tree: SpanTree) -> dict[bytes, FiledSpan]:
    spans, id_of = {}, cache(partial(task_id_of, tree.trace_id))
    for span_id, fact in tree.spans.items():
        key = task_key(tree, place := tree.at(fact))
        spans[span_id] = FiledSpan(fact, place, key, id_of(key))
    return spans


def with_replays(calls: Sequence[CountedCall], is_chosen: Callable[[CountedCall], bool]) -> set[CountedCall]:
    """Returns the chosen calls and their clones."""
    chosen = set(filter(is_chosen, calls))
    originals = {key for call in chosen if call.status != "clone" for key in claim_keys(call)}
    return chosen | {call for call in calls if call.status == "clone" and originals.intersection(claim_keys(call))}


def spans_to_delete(
    traces: list[list[Fact]],
    prices: PriceBook,
    known_elsewhere: Container[int],
    *,
    task_ids: set[str],
    run_ids: set[str],
    is_selected: Callable[[Fact, PlaceInTrace], bool],
    reports_before_ns: int | None,
) -> dict[tuple[bytes, bytes, int], Fact | None]:
    """Returns the trace id, span id and start of each span to delete, with what takes its place, if anything.

    They are the tasks' own spans, their duplicates, replays, status reports and batches, and the runs' markers. What
    a task has read of another's batch stays, in a span that tells nothing of the reader. `is_selected` judges a
    read outside any task.
    """
    tallies: dict[SpanTree, Tallies] = {SpanTree(facts): {} for facts in traces}
    calls = tally_calls([(tree, tree.spans.values()) for tree in tallies], prices, tallies, known_elsewhere).calls
    settlement, spans = settlement_of(tallies), {tree: spans_of(tree) for tree in tallies}
    doomed_calls = with_replays(calls, lambda call: spans[call.tree][call.fact.span_id].task_id in task_ids)
    doomed = [sighting.fact for call in doomed_calls for sighting in call.sightings]
    doomed += [fact for run_id, fact in settlement.run_events if run_id in run_ids]
    doomed += _doomed_reports(tallies, settlement, task_ids, reports_before_ns)
    of_calls = {id(sighting.fact) for call in calls for sighting in call.sightings}
    of_other_batches: set[int] = set()
    for batch in batches_in((tree, tree.spans.values()) for tree in tallies):
        if spans[batch.home.tree][batch.home.fact.span_id].task_id in task_ids:
            doomed += [span.fact for span in batch.spans]
        elif not batch.home.news.is_imported:
            of_other_batches.update(id(span.fact) for span in batch.spans)
    gone = set(map(id, doomed))
    staying_ids = {task.task_id for task in settlement.tasks} - task_ids
    touched = {task.trace_id for task in settlement.tasks if task.task_id in task_ids} | {f.trace_id for f in doomed}
    reads = (one for of_trace in spans.values() for one in of_trace.values() if id(one.fact) in of_other_batches)
    touched |= {one.fact.trace_id for one in reads if one.task_id not in staying_ids and is_selected(*one[:2])}
    for tree in (tree for tree in tallies if tree.trace_id in touched):
        needed: set[bytes] = set()
        for fact, _, _, task_id in spans[tree].values():
            # A span stays if its task does, or if it is a marker, a duplicate or a replay that belongs elsewhere.
            is_foreign = id(fact) in of_calls or (fact.marker and not (fact.marker.dropped_spans or fact.marker.stop))
            if id(fact) not in gone and (task_id in staying_ids or is_foreign):
                _keep_with_ancestors(tree, fact, needed)
            if task_id not in staying_ids and _brings_a_row(fact):
                doomed.append(fact)
        doomed += [fact for fact in tree.spans.values() if fact.span_id not in needed]
    return {
        (fact.trace_id, fact.span_id[:8], fact.start_ns): _only_news(fact) if id(fact) in of_other_batches else None
        for fact in doomed
    }


def _only_news(fact: Fact) -> Fact:
    origin = Origin(fact.origin.scope, 0)
    return Fact(fact.trace_id, fact.span_id[:8], b"", fact.start_ns, fact.end_ns, origin, batch=fact.batch)


def _brings_a_row(fact: Fact) -> bool:
    """True if the span would bring back a deleted task's row, so that it cannot be kept even for its labels."""
    declares_usage = fact.signs or (fact.role != "model" and fact.model_call)
    return bool(fact.task_end or declares_usage or (fact.role == "agent" and fact.failure))


def _keep_with_ancestors(tree: SpanTree, fact: Fact | None, needed: set[bytes]) -> None:
    while fact and fact.span_id not in needed:
        needed.add(fact.span_id)
        fact = tree.parent(fact)


def _doomed_reports(
    trees: Iterable[SpanTree], settlement: Settlement, task_ids: set[str], before_ns: int | None
) -> Iterator[Fact]:
    doomed = [task for task in settlement.tasks if task.task_id in task_ids]
    named = {(task.session_id, name) for task in doomed for name in (task.task_id, task.labels.task_id)}
    named |= {(replay.session_id, name) for replay in settlement.replays for name in replay.names} - {
        (task.session_id, task.labels.task_id) for task in settlement.tasks
    }
    if before_ns is not None:
        named |= {
            (one.session_id, one.task_id) for one in settlement.reported_without_task if one.first.start_ns < before_ns
        }
    for tree in trees:
        for fact in tree.notable:
            if fact.marker and fact.marker.report and (fact.session_id, fact.marker.report.task_id) in named:
                yield fact
