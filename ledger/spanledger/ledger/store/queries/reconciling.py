"""What reconciling with a bill needs beyond the sums by day: single calls, gaps by run, and the rates used."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, case, func, select

from spanledger.ledger.budgets import NS_PER_DAY
from spanledger.ledger.figures import FLAG_BITS, gaps_hiding
from spanledger.ledger.pricing.assumptions import ON_SUBSCRIPTION
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.store.db.schema import calls, fact_chunks, flags, price_entries, subtotals, tasks
from spanledger.ledger.store.db.statements import rounded_down
from spanledger.ledger.store.facts.stored_traces import UNREADABLE, unpack
from spanledger.ledger.store.queries.questions import CallSource, Question, SpendSource, near_in_time
from spanledger.ledger.store.queries.records import Queries, Record
from spanledger.ledger.store.sums import flags_of

_DAY = rounded_down(calls.c.started_ns, NS_PER_DAY)
_COLUMNS = {**tasks.c, **calls.c, "model": calls.c.name}


class BilledCall(Record):
    provider: str | None
    model: str | None
    request_id: str | None
    status: str
    started_ns: int
    elapsed_ms: int
    input_tokens: int | None
    output_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    cost_nanos: int | None
    details: str | None
    """The call's units, passes and assumptions, as JSON."""
    price_entry: int | None


class DuplicateCall(BilledCall):
    span_id: str
    task_id: str
    run_id: str


class RunDayGaps(Record):
    day_ns: int
    run_id: str
    provider: str | None
    model: str | None
    """If this and the provider are both None, the gaps may be of any model."""
    sums: dict[str, int]


class PriceUsed(Record):
    day_ns: int
    provider: str | None
    model: str | None
    price_entry: int
    hour_writes: int | None
    """The tokens that these calls wrote to the cache for an hour."""


class SeenTerms(NamedTuple):
    by_day: set[tuple[int, CallTerms]]
    """Days are numbered from 1970-01-01."""
    is_whole: bool


class ReconcilingQueries(Queries):
    def calls_with_fees(self, question: Question) -> Iterator[BilledCall]:
        """Yields the calls that paid for searches, or for code that the provider ran."""
        details = calls.c.details
        return self._calls(question, details.like('%_searches"%') | details.like('%"code_executions"%'))

    def calls_on_subscription(self, question: Question) -> Iterator[BilledCall]:
        """Finds them by what their price assumed, since a call's host is not stored."""
        return self._calls(question, calls.c.details.like(f"%{ON_SUBSCRIPTION}%"))

    def calls_across_midnight(self, question: Question) -> Iterator[BilledCall]:
        return self._calls(question, (NS_PER_DAY - calls.c.started_ns % NS_PER_DAY) // 10**6 < calls.c.elapsed_ms)

    def calls_through_openrouter(self, question: Question) -> Iterator[BilledCall]:
        """Also matches by response id, since a client may have taken OpenRouter for OpenAI."""
        return self._calls(question, (calls.c.provider == "openrouter") | calls.c.request_id.like("gen-%"))

    def possible_duplicates(self, question: Question, limit: int) -> list[DuplicateCall]:
        """Returns the first `limit` calls with that flag for each day and model."""
        group, order = (calls.c.provider, calls.c.name, _DAY), (calls.c.started_ns, calls.c.span_id)
        place = func.row_number().over(partition_by=group, order_by=order).label("place")
        is_flagged = calls.c.lacks.op("&")(FLAG_BITS["possible_duplicates"]) != 0
        found = self._of_calls(question, *_columns_of(DuplicateCall), place).where(is_flagged).subquery()
        rows = self._connection.execute(select(found).where(found.c.place <= limit).order_by(found.c.started_ns))
        return [DuplicateCall(*row[:-1]) for row in rows]

    def gaps_by_run(self, question: Question) -> Iterator[RunDayGaps]:
        """Yields the gaps that hide tokens. One run, day and model may come more than once."""
        spend, near = SpendSource(question), near_in_time(self._connection, question.window, subtotals.c.task)
        keys = {name: spend.key(name) for name in ("day", "run")}
        keys |= {
            name: case((flags.c.position == subtotals.c.position, subtotals.c[name])) for name in ("provider", "model")
        }
        conditions = [*spend.conditions(), *near, flags.c.flag.in_(gaps_hiding("tokens"))]
        lines: Any = self._connection.execute(flags_of(spend.source, keys, conditions))
        for day_ns, run_id, provider, model, flag, count in lines:
            yield RunDayGaps(day_ns, run_id, provider, model, {flag: count})

    def prices_used(self, question: Question) -> list[PriceUsed]:
        """Returns the price entries of each day and model, the most used first."""
        keys = (_DAY, calls.c.provider, calls.c.name, calls.c.price_entry)
        query = self._of_calls(question, *keys, func.sum(calls.c.cache_write_1h_tokens))
        query = query.where(calls.c.price_entry.is_not(None)).group_by(*keys)
        return [PriceUsed(*row) for row in self._connection.execute(query.order_by(func.count().desc()))]

    def terms_of_calls(self, question: Question, every: int, most_spans: int) -> SeenTerms:
        """Reads the terms from the stored spans, since the row of a call has neither its host nor the requested model.

        That is slow, so it reads one trace in `every`, and stops after `most_spans`.
        """
        wanted = self._of_calls(question, tasks.c.trace).where(tasks.c.trace % every == 0)
        query = select(fact_chunks.c.body).where(fact_chunks.c.trace.in_(wanted))
        seen, spans, is_whole = set[tuple[int, CallTerms]](), 0, every == 1
        with self._connection.execute(query) as chunks:
            for (body,) in chunks:
                try:
                    facts = unpack(body)
                except UNREADABLE:
                    facts, is_whole = [], False
                for fact in facts:
                    if one := fact.model_call:
                        names = (one.provider, one.response_model, one.request_model)
                        seen.add(
                            (fact.start_ns // NS_PER_DAY, CallTerms(*names, one.service_tier, one.host, one.region))
                        )
                if (spans := spans + len(facts)) > most_spans:
                    return SeenTerms(seen, is_whole=False)
        return SeenTerms(seen, is_whole)

    def price_entry(self, key: int) -> str:
        """Returns the entry as JSON."""
        return str(self._connection.scalar(select(price_entries.c.entry).where(price_entries.c.id == key)))

    def _calls(self, question: Question, condition: ColumnElement[bool]) -> Iterator[BilledCall]:
        query = self._of_calls(question, *_columns_of(BilledCall)).where(condition)
        for rows in self._connection.execute(query).partitions(10_000):
            yield from (BilledCall(*row) for row in rows)

    def _of_calls(self, question: Question, *columns: ColumnElement[Any]) -> Any:
        """Selects these columns of the matching requests that reached a provider."""
        query = CallSource(question).query(self._connection, *columns)
        return query.where(calls.c.is_tool == 0, calls.c.status != "cache_hit")


def _columns_of(kind: type[Record]) -> list[ColumnElement[Any]]:
    return [_COLUMNS[name] for name in kind.__struct_fields__]
