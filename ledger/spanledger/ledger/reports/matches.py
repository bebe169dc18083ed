"""The tasks that match a question, whole or with only the spend that matches."""

from collections.abc import Iterable, Iterator
from itertools import islice

from spanledger.ledger.models import FoundTask, TaskPage
from spanledger.ledger.reports.parameters import MAX_LIMIT
from spanledger.ledger.reports.questions import typo_hints
from spanledger.ledger.reports.tasks import TraceViewer, row_of
from spanledger.ledger.reports.totals import totals_of
from spanledger.ledger.reports.usage import total_of
from spanledger.ledger.store import Question, RowOptions, Snapshot


def task_page(snapshot: Snapshot, question: Question, rows: RowOptions, viewer: TraceViewer | None) -> TaskPage:
    keys = snapshot.tasks.matching(question, rows)
    is_all = not rows.offset and len(keys) < rows.limit
    count = len(keys) if is_all else snapshot.tasks.count_matching(question, rows)
    return _page(snapshot, question, rows, count, _found(snapshot, question, keys, rows, viewer))


def all_tasks(
    snapshot: Snapshot, question: Question, rows: RowOptions, viewer: TraceViewer | None
) -> tuple[TaskPage, Iterator[FoundTask]]:
    """A page without items, and every task from its offset on. Only a portion is in memory at a time."""
    count = snapshot.tasks.count_matching(question, rows)
    rows = rows._replace(limit=count)
    found = _found(snapshot, question, snapshot.tasks.matching(question, rows), rows, viewer)
    return _page(snapshot, question, rows, count, ()), found


def _page(snapshot: Snapshot, question: Question, rows: RowOptions, count: int, items: Iterable[FoundTask]) -> TaskPage:
    is_a_figure = rows.matching and question.finding is None and rows.complete is None
    total = total_of(snapshot, question) if is_a_figure else None
    fields = {"items": list(items), "task_count": count, "total": total, "hints": typo_hints(snapshot, question)}
    return TaskPage.model_validate({**rows._asdict(), **fields})


def _found(
    snapshot: Snapshot, question: Question, keys: list[int], rows: RowOptions, viewer: TraceViewer | None
) -> Iterator[FoundTask]:
    found = snapshot.tasks.with_keys(keys, with_steps=rows.with_steps)
    while portion := list(islice(found, MAX_LIMIT)):
        parts = snapshot.usage.of_tasks(question, (task.id for task in portion)) if rows.matching else {}
        for task in portion:
            row = row_of(task, viewer)
            if part := parts.get(task.id):
                part.unsettled_traces = task.sums.unsettled_traces  # which no subtotal has
                row |= {**totals_of(part), "whole": totals_of(task.sums)}
            yield FoundTask.model_validate(row)
