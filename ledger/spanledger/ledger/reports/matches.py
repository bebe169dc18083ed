"""The tasks that match a question, each with the part of its spend that matches."""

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
    count = len(keys) if is_all else snapshot.tasks.count_matching(question, rows.complete)
    return _page(snapshot, question, rows, count, _found(snapshot, question, keys, rows, viewer))


def all_tasks(
    snapshot: Snapshot, question: Question, rows: RowOptions, viewer: TraceViewer | None
) -> tuple[TaskPage, Iterator[FoundTask]]:
    """A page without items, and every task from its offset on. Only a portion is in memory at a time."""
    count = snapshot.tasks.count_matching(question, rows.complete)
    rows = rows._replace(limit=count)
    found = _found(snapshot, question, snapshot.tasks.matching(question, rows), rows, viewer)
    return _page(snapshot, question, rows, count, ()), found


def _page(snapshot: Snapshot, question: Question, rows: RowOptions, count: int, items: Iterable[FoundTask]) -> TaskPage:
    is_narrowed = question.finding is not None or rows.complete is not None
    total = None if is_narrowed else total_of(snapshot, question)
    fields = {"items": list(items), "task_count": count, "total": total, "hints": typo_hints(snapshot, question)}
    return TaskPage.model_validate({**rows._asdict(), **fields})


def _found(
    snapshot: Snapshot, question: Question, keys: list[int], rows: RowOptions, viewer: TraceViewer | None
) -> Iterator[FoundTask]:
    found = snapshot.tasks.with_keys(keys, with_steps=rows.with_steps)
    while portion := list(islice(found, MAX_LIMIT)):
        parts = snapshot.usage.of_tasks(question, (task.id for task in portion))
        for task in portion:
            yield FoundTask.model_validate({**row_of(task, viewer), "matching": totals_of(parts[task.id])})
