"""Spend in any grouping: from the sums by day where they suffice, and else from each task's subtotals."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Select, and_, case, func, select, union_all

from spanledger.ledger.accounting.tasks.subtotals import NS_PER_DAY
from spanledger.ledger.figures import FIGURES, TASK_FLAGS
from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import DAILY_KEYS, days, subtotals, tasks
from spanledger.ledger.store.queries.questions import Question, Spend, TimeRange, near_in_time, task_keys_near, within
from spanledger.ledger.store.queries.records import GroupSums, Queries, groups_from
from spanledger.ledger.store.sums.lines import added_up, grouped, lines_of

_IN_DAILY_SUMS = {"day", "month", *DAILY_KEYS}


class UsageQueries(Queries):
    def groups(self, question: Question) -> list[GroupSums]:
        """In no order. A task, and its own gaps, count once for each group that it has spend in."""
        window, whole_days = question.window, _whole_days(question.window)
        if whole_days is None or not question.names <= _IN_DAILY_SUMS:
            parts = self._lines_of_tasks(question)
        else:
            parts = [_lines_of_days(replace(question, window=whole_days))]
            edges = [TimeRange(window.since_ns, whole_days.since_ns), TimeRange(whole_days.until_ns, window.until_ns)]
            if edges := [edge for edge in edges if edge.since_ns != edge.until_ns]:
                parts += self._lines_beyond(question, whole_days, edges)
        return groups_from(self._connection.execute(added_up(parts)))

    def task_keys_near(self, window: TimeRange) -> range | None:
        return task_keys_near(self._connection, window)

    def _lines_of_tasks(self, question: Question) -> list[Select[Any]]:
        spend, near = Spend(question), near_in_time(self._connection, question.window, subtotals.c.task)
        return lines_of(spend.source, spend.keys(), [*spend.conditions(), *near])

    def _lines_beyond(self, question: Question, whole_days: TimeRange, edges: list[TimeRange]) -> list[Select[Any]]:
        """What parts of days add to the whole days between them."""
        spend, other = Spend(question), subtotals.alias()
        at_edges = [
            select(other.c.task).where(
                *within(edge, None, other.c.started_ns), *near_in_time(self._connection, edge, other.c.task)
            )
            for edge in edges
        ]
        conditions = [*spend.conditions(), tasks.c.id.in_(union_all(*at_edges))]
        is_summed = and_(*within(whole_days, None, subtotals.c.started_ns))
        return lines_of(spend.source, spend.keys(), conditions, counted_elsewhere=is_summed)


def _lines_of_days(question: Question) -> Select[Any]:
    """Each cell of a shape holds the same tasks, so what counts once for a task is taken from one of them."""
    spend = Spend(question, days, days)
    is_once_a_task = days.c.flag.is_(None) | days.c.flag.in_(TASK_FLAGS)
    count = case((is_once_a_task, func.max(days.c.count)), else_=func.sum(days.c.count)).label("count")
    columns = (days.c.flag, count, *(summed(days.c[name]) for name in FIGURES))
    return grouped(days, spend.keys(), spend.conditions(), *columns).group_by(days.c.shape, days.c.flag)


def _whole_days(window: TimeRange) -> TimeRange | None:
    since_ns = window.since_ns and window.since_ns + -window.since_ns % NS_PER_DAY
    until_ns = window.until_ns and window.until_ns - window.until_ns % NS_PER_DAY
    if (since_ns or 0) >= (2**63 if until_ns is None else until_ns):
        return None
    return TimeRange(since_ns, until_ns)
