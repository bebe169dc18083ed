"""The waste that matches a question, the tasks that show a finding, and the calls to price again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, FromClause, Select, case, func, literal_column, select, true, union_all

from spanledger.ledger.figures import USAGE_COLUMNS
from spanledger.ledger.reviews import WasteKind
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import WASTE_KEYS, calls, day_waste, run_waste, subtotals, tasks, waste
from spanledger.ledger.store.db.statements import ZERO, rounded_down, summed
from spanledger.ledger.store.queries.questions import (
    CallSource,
    Question,
    SpendSource,
    matching_tasks,
    near_in_time,
    split_into_days,
)
from spanledger.ledger.store.queries.records import Queries, Record, records
from spanledger.ledger.store.sums import WASTE_OF_TASKS, waste_by

_IN_DAILY_SUMS = {"day", "month", *schema.DAILY_WASTE_KEYS}
_TASKS_SEARCHED = 2_048

_read_kind = lru_cache(maxsize=4096)(msgspec.json.Decoder(WasteKind).decode)


class WasteRecord(Record):
    """The sum of the rows of one finding and kind."""

    finding: int
    kind_json: str
    provider: str | None
    model: str | None
    agent: str | None
    call_count: int
    cost_nanos: float
    missing_nanos: float
    place: int
    last_task: int

    @property
    def kind(self) -> WasteKind:
        return _read_kind(self.kind_json)


class AlikeCalls(Record):
    """Calls to which any tariff gives the same rates."""

    provider: str | None
    model: str | None
    tier: str | None
    call_kind: str | None
    price: str | None
    details: str | None
    """This field and `price` hold JSON. Only calls with units have their details here."""
    started_ns: int
    call_count: int
    cost_nanos: float | None
    input_tokens: int | None
    output_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    cache_write_1h_tokens: int | None


class _DailyWaste(SpendSource):
    def is_of_model(self) -> ColumnElement[bool]:
        return true()


class SavingsQueries(Queries):
    def waste(self, question: Question) -> list[WasteRecord]:
        """Reads the sums for runs or for days where they suffice, and otherwise the tasks' own rows."""
        question = Question((), question.filters, question.window)
        whole_days, edges = split_into_days(question.window)
        if question.is_whole_run:
            parts = [_of_sums(run_waste, [run_waste.c.run_id == question.window.run_id])]
        elif whole_days and question.names <= _IN_DAILY_SUMS:
            summed_days = _DailyWaste(replace(question, window=whole_days), day_waste, day_waste)
            parts = [_of_sums(day_waste, summed_days.conditions())]
            parts += [self._of_tasks(replace(question, window=edge)) for edge in edges]
        else:
            parts = [self._of_tasks(question)]
        return records(WasteRecord, self._connection.execute(_of_sums(union_all(*parts).subquery(), [])).all())

    def _of_tasks(self, question: Question) -> Select[Any]:
        spend = SpendSource(question, joined=WASTE_OF_TASKS)
        conditions = [*spend.conditions(), *near_in_time(self._connection, question.window, waste.c.task)]
        if any(one.allowed for one in question.filters):  # a task has several rows of waste, and is tested just once
            conditions.append(waste.c.task.in_(matching_tasks(question)))
        return waste_by(waste, spend.source, {name: subtotals.c[name] for name in WASTE_KEYS}, conditions)

    def examples(self, question: Question, finding: int, last_task: int, limit: int) -> list[tuple[str, str | None]]:
        """The id and the subject of those of the finding's latest tasks that would save most."""
        spend = SpendSource(question.by(), joined=WASTE_OF_TASKS)
        is_near = [key.between(last_task - _TASKS_SEARCHED, last_task) for key in (waste.c.task, tasks.c.id)]
        query = (
            select(*(named := tasks.c["task_id", "subject_path"]))
            .select_from(spend.source)
            .where(waste.c.finding == finding, waste.c.call_count > 0, *is_near, *spend.conditions())
            .group_by(*named)
            .order_by(summed(waste.c.cost_nanos).desc(), tasks.c.task_id)
        )
        return [(row[0], row[1]) for row in self._connection.execute(query.limit(limit))]

    def alike_calls(self, question: Question, period_ns: int, sizes: Sequence[int]) -> list[AlikeCalls]:
        """Adds up the billed calls by their terms, their period, and which of these sizes their input is above."""
        spend = CallSource(question)
        with_units = case((calls.c.details.like(literal_column("""'%"units"%'""")), calls.c.details))
        bands = [case((calls.c.input_tokens > literal_column(str(int(size))), ZERO)) for size in sizes]
        keys = {"provider": calls.c.provider, "model": calls.c.name, "tier": spend.key("tier"), "details": with_units}
        keys |= {"call_kind": calls.c.call_kind}
        query = spend.query(
            self._connection,
            *(key.label(name) for name, key in keys.items()),
            select(schema.price_entries.c.entry).where(schema.price_entries.c.id == calls.c.price_entry).label("price"),
            func.min(calls.c.started_ns).label("started_ns"),
            func.count().label("call_count"),
            *(summed(calls.c[name]) for name in ("cost_nanos", *USAGE_COLUMNS, "cache_write_1h_tokens")),
        )
        is_billed = spend.is_of_model() & ((calls.c.input_tokens > 0) | (calls.c.cost_nanos > 0))
        alike = (rounded_down(calls.c.started_ns, period_ns), calls.c.price_entry, *keys.values(), *bands)
        return records(AlikeCalls, self._connection.execute(query.where(is_billed).group_by(*alike)).all())


def _of_sums(sums: FromClause, conditions: Sequence[Any]) -> Select[Any]:
    return waste_by(sums, sums, {name: sums.c[name] for name in WASTE_KEYS}, conditions)
