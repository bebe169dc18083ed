"""Removing text, error messages and names from stored traces, which are then settled again to the same figures."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Column, Connection, bindparam, select

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.candidates import connected_components
from spanledger.ledger.accounting.calls.counting import calls_in
from spanledger.ledger.accounting.redaction import (
    Erasure,
    Pseudonyms,
    Redaction,
    RedactionTargets,
    casefolded,
    is_pseudonym,
)
from spanledger.ledger.accounting.trace import SpanTree, task_id_of, task_key
from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import FLAG_BITS
from spanledger.ledger.pricing.book import CallPrice, PriceBook
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import (
    calls,
    price_entries,
    rounds,
    run_events,
    sessions,
    steps,
    subagents,
    tags,
    tasks,
    traces,
)
from spanledger.ledger.store.db.statements import among, delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.facts.stored_traces import (
    StoredTrace,
    delete_messages,
    fill_in_sizes,
    find_traces,
    keep_only_messages,
    load_readable,
    runs_named_by,
    store_redacted,
)
from spanledger.ledger.store.maintenance.selection import (
    WAS_ERASED,
    FilterMatches,
    advance_versions,
    lock_against_intake,
)
from spanledger.ledger.store.settle import related_traces
from spanledger.ledger.store.settle.transaction import SettleTransaction
from spanledger.ledger.store.sums import mark_stale

_PriceKey = tuple[int, str | None, int, int]
"""Identifies a call or a pass by its start, its model, and its input and output tokens."""

_MODEL_CALLS = (
    select(calls, price_entries.c.entry)
    .outerjoin(price_entries, price_entries.c.id == calls.c.price_entry)
    .where(calls.c.is_tool == 0)
)

_TASKS = select(*tasks.c["id", "task_id", "trace", "run_id", "session_id", "user_id", "subject_path", "subject_id"])
_FILED_UNDER = (tasks.c.session_id, tasks.c.run_id, run_events.c.run_id, subagents.c.session_id)


def redact(matches: FilterMatches, pseudonym_key: bytes, keys: list[int], txn: SettleTransaction) -> None:
    """Redacts these traces, and in the same transaction all others that must change for the figures to stay."""
    _RedactionBatch(matches, Pseudonyms(pseudonym_key), txn).redact(set(keys))


class _RedactionBatch:
    def __init__(self, matches: FilterMatches, pseudonyms: Pseudonyms, txn: SettleTransaction) -> None:
        self._selection, self._matches, self._pseudonyms = matches.selection, matches, pseudonyms
        self._txn, self._connection = txn, txn.connection
        self._readable: list[StoredTrace] = []
        self._damaged: list[StoredTrace] = []
        self._rows: list[Any] = []
        self._selected_by_note: set[int] = set()
        self._links: set[tuple[int, int]] = set()
        self._filings: set[str] = set()
        """The ids of the sessions that the traces name, and of their rows' runs."""
        self._ended: set[str] = set()
        """The sessions among `_filings` that get a pseudonym."""

    def redact(self, keys: set[int]) -> None:
        self._gather(keys)
        self._txn.prices = _KeptPrices(self._connection, [row.id for row in self._rows], self._txn.prices)
        erasure = self._erasure() if self._selection.erases else None
        chosen = {row.task_id: bool(row.is_selected) or row.session_id in self._ended for row in self._rows}
        fill_in_sizes(self._connection, {trace.key: trace.old + trace.new for trace in self._readable})
        trees = {trace.key: SpanTree(trace.old + trace.new) for trace in self._readable}
        chosen |= dict.fromkeys(self._stopped_tasks(trees.values()) & chosen.keys(), True)
        choice = RedactionTargets(chosen, self._selection.holds_span, self._matches.runs, erasure)
        redaction = Redaction(trees.values(), self._calls(trees), choice, self._pseudonyms)

        changed, unchanged = [], {}
        for trace in self._readable:
            facts, redacted = redaction.of_trace(trace.trace_id)
            if trace.pseudonyms or facts != trace.old + trace.new:
                self._pseudonyms.numbers |= trace.pseudonyms.numbers if trace.pseudonyms else {}
                trace.old, trace.new, trace.pseudonyms = facts, [], self._pseudonyms
                trace.redacted |= redacted
                changed.append(trace)
            elif redacted:
                unchanged[trace.key] = facts
        keep_only_messages(self._connection, unchanged)  # a repeat that was dropped may have left text behind
        set_aside = {trace.key for trace in self._readable + self._damaged if trace.is_set_aside}
        set_aside_rows = [row for row in self._rows if row.trace in set_aside and chosen[row.task_id]]
        emptied = self._empty_damaged({row.trace for row in set_aside_rows}, chosen)
        if not (changed := changed + emptied):
            return
        advance_versions(self._connection, changed)
        store_redacted(self._connection, changed)
        self._redact_rows(set_aside_rows, set_aside & {trace.key for trace in changed}, erasure)
        if erasure:
            self._rename_carried_over(redaction.task_ids, erasure)
        again = [trace for trace in (self._readable if erasure else changed) if not trace.is_set_aside]
        for trace in again:
            trace.start_afresh()
        self._txn.settle(again)

    def _stopped_tasks(self, trees: Iterable[SpanTree]) -> set[str]:
        """The tasks in which a budget stopped a request that the filters match. It left no call to find them by."""
        return {
            task_id_of(tree.trace_id, task_key(tree, tree.at(fact)))
            for tree in (trees if self._selection.where else ())
            for fact in tree.notable
            if fact.marker and fact.marker.stop and self._selection.holds_span(fact, tree.at(fact))
        }

    def _gather(self, pending: set[int]) -> None:
        """Locks and loads the traces, with the others that must be redacted at the same time.

        Duplicates and replays hold the same text, and a session's turns must take on its pseudonym together.
        """
        connection, txn, members = self._connection, self._txn, set[int]()
        while pending:
            follows_replays = self._selection.erases or not members
            members |= pending
            txn.locks.require(pending)
            self._selected_by_note |= lock_against_intake(connection, pending, self._selection)
            if dirty := [one for one in find_traces(connection, pending) if one.settled < one.received]:
                # A separate object, since `txn` would remember their facts as they are now.
                SettleTransaction(connection, txn.locks, txn.prices, {}).settle(
                    [trace for trace in dirty if not trace.is_set_aside]
                )
            readable, damaged = load_readable(connection, find_traces(connection, pending))
            self._readable, self._damaged = self._readable + readable, self._damaged + damaged
            judged = _TASKS.add_columns(self._selection.tasks.label("is_selected"), WAS_ERASED.label("was_erased"))
            self._rows += (rows := select_in(connection, judged, tasks.c.trace, pending))

            self._links |= (pairs := related_traces.linked_pairs(connection, pending))
            if follows_replays and (losing := {row.trace for row in rows if row.is_selected}):
                pairs = pairs | related_traces.replays(
                    connection, losing, related_traces.keys_claimed_by(connection, losing)
                )
            named = {fact.session_id for trace in readable for fact in trace.old + trace.new}
            named |= {one for row in rows for one in (row.session_id, row.run_id)}
            named |= {one for row in self._events(pending) for one in (row.session_id, row.run_id)}
            self._filings.update(filter(None, named))
            ended = self._own_sessions(readable, rows, named) - self._ended if self._selection.erases else set()
            self._ended |= ended
            pending = (set().union(*pairs) | self._traces_filed_under(ended)) - members
        for trace in self._damaged:
            trace.is_set_aside = 1

    def _own_sessions(self, readable: list[StoredTrace], rows: list[Any], named: set[Any]) -> set[str]:
        """Returns the `named` sessions with no other task. It adds those that the search missed for lack of a row."""
        found, with_rows = {row.session_id for row in rows if row.is_selected}, {row.trace for row in rows}
        for trace in readable:
            if trace.is_set_aside or trace.key not in with_rows:
                found |= self._selection.sessions_in(trace).held
        self._matches.add_sessions(self._connection, found)
        return named & self._matches.own_sessions

    def _events(self, keys: Iterable[int]) -> list[Any]:
        query = select(*run_events.c["trace", "run_id", "session_id"])
        return select_in(self._connection, query, run_events.c.trace, keys)

    def _traces_filed_under(self, ids: set[str]) -> set[int]:
        found = {key for one in ids for key in self._matches.noted_in.get(one, ())}
        for column in _FILED_UNDER:
            found.update(row.trace for row in select_in(self._connection, select(column.table.c.trace), column, ids))
        return found

    def _erasure(self) -> Erasure:
        others = [row for row in self._rows if not (row.is_selected or row.was_erased)]
        self._ended -= {one for row in others for one in (row.session_id, row.run_id)}  # these came after the search
        of_rows, with_rows = {row.session_id for row in self._rows}, {row.trace for row in self._rows}
        for trace in self._readable:
            if trace.is_set_aside and trace.key not in with_rows:  # it may hold a turn of someone else
                held, not_held = self._selection.sessions_in(trace)
                of_rows |= not_held - held
                self._ended -= not_held - held
        # A session inside another, or of a web request, is shared only if some task has it.
        elsewhere = select(tasks.c.session_id).distinct()
        in_use = select_in(self._connection, elsewhere, tasks.c.session_id, self._filings - of_rows)
        shared = of_rows.union(row.session_id for row in in_use) - self._ended
        runs = self._filings.union(*(runs_named_by(trace.old + trace.new) for trace in self._readable))
        ended = self._ended | (runs & self._matches.own_runs)
        return Erasure(self._selection.matched_tags, ended, {one for one in shared if one and not is_pseudonym(one)})

    def _calls(self, trees: dict[int, SpanTree]) -> list[CountedCall]:
        """Counts the calls of each group of linked traces. A set-aside trace may fail again, and is then left out."""
        set_aside = {trace.key for trace in self._readable if trace.is_set_aside}

        def among_traces(keys: set[int]) -> list[CountedCall]:
            parts = [(trees[key], trees[key].spans.values()) for key in sorted(keys & trees.keys())]
            return calls_in([*parts], self._txn.prices, (), are_connected=False).calls

        found = []
        for group in connected_components(self._links | {(key, key) for key in trees}):
            if group & set_aside:
                with suppress(Exception):
                    found += among_traces(group)
                    continue
            found += among_traces(group - set_aside)
        return found

    def _empty_damaged(self, with_chosen_tasks: set[int], chosen: dict[str, bool]) -> list[StoredTrace]:
        """Deletes the selected facts that cannot be read or redacted. Their trace stays set aside, with its rows."""
        connection, keys = self._connection, {trace.key for trace in self._damaged}
        doomed = keys & (with_chosen_tasks | self._selected_by_note)
        events = self._events(keys - {row.trace for row in self._rows})
        doomed |= {row.trace for row in events if self._matches.holds_filing(row, self._ended)}
        staying = [row.id for row in self._rows if doomed and not chosen[row.task_id]]
        needed = select_in(connection, select(steps.c.trace, steps.c.digest), steps.c.task, staying)
        delete_messages(connection, doomed, keep={(key, digest) for key, digest in needed})
        delete_in(connection, schema.fact_chunks.c.trace, doomed)
        return [trace for trace in self._damaged if trace.key in doomed]

    def _rename_carried_over(self, task_ids: dict[str, str], erasure: Erasure) -> None:
        """Renames the rows from which settling carries over tasks' keys, rounds' ids and sessions' modes."""
        connection, names = self._connection, self._pseudonyms.names
        keys = [trace.key for trace in self._readable + self._damaged]
        renamed = {one: names[one] for one in self._filings if one in names and one not in erasure.shared}
        _rename(connection, [tasks.c.task_id], [row.id for row in self._rows], task_ids.get)
        _rename(connection, [rounds.c.task_id, subagents.c.task_id], keys, task_ids.get)
        _rename(connection, [rounds.c.session_id], keys, renamed.get)
        known = select_in(connection, select(sessions), sessions.c.session_id, self._ended & renamed.keys())
        rows = [row_type(sessions)(**{**row._asdict(), "session_id": renamed[row.session_id]}) for row in known]
        insert_rows(connection, sessions, rows, if_new=True)
        # Links are hashes of sessions and task names, which settling makes anew.
        delete_in(connection, schema.links.c.trace, keys)
        related_traces.link_pairs(connection, self._links)

    def _redact_rows(self, set_aside_rows: list[Any], set_aside: set[int], erasure: Erasure | None) -> None:
        """Changes the rows of set-aside traces in place, since they cannot be derived again."""
        connection, keys, name = self._connection, [row.id for row in set_aside_rows], self._pseudonyms.name
        _clear(connection, [tasks.c.error_message, calls.c.error_message, steps.c.digest], keys)
        _clear(connection, [run_events.c.error_message], set_aside, run_events.c.kind != schema.SET_ASIDE)
        if not (erasure and set_aside):
            return

        def filing(one: str) -> str | None:
            return name(one) if one in erasure.ended else None

        _clear(connection, [tasks.c.skip_reason], keys)
        delete_in(connection, schema.budget_stops.c.trace, set_aside)
        of_calls = (*calls.c["metric_key", "event_id", "user_id"], schema.subtotals.c.user_id)
        _rename(connection, [*tasks.c["user_id", "subject_path", "subject_id"], *of_calls], keys, name)
        of_person = {one for row in set_aside_rows for one in (row.user_id, row.subject_path, row.subject_id)}
        of_person |= {row.session_id for row in set_aside_rows if row.session_id in erasure.ended}
        names = casefolded(of_person | self._selection.matched_names)
        for key, _, tag, value in select_in(connection, select(tags), tags.c.task, keys):
            if erasure.is_personal(tag, value, names):
                is_this = (tags.c.task == key, tags.c.name == tag, tags.c.value == value)
                connection.execute(tags.update().where(*is_this).values(value=name(value)))
        runs = {row.run_id for row in set_aside_rows + self._events(set_aside)}
        _rename(connection, [*tasks.c["run_id", "session_id"], schema.findings.c.run_id], keys, filing)
        of_traces = [*run_events.c["run_id", "session_id"], *traces.c["run_id", "session_id"], subagents.c.session_id]
        _rename(connection, of_traces, set_aside, filing)
        # The claims of metric keys are hashes of the session.
        ended = {row.trace for row in set_aside_rows if row.session_id in erasure.ended}
        for some in among(connection, schema.claims.c.trace, ended):
            connection.execute(schema.claims.delete().where(some, schema.claims.c.key >= 0))
        session_ids = {row.session_id for row in set_aside_rows if row.session_id}
        run_ids, session_ids = (ids | {filing(one) or one for one in ids} for ids in (runs, session_ids))
        mark_stale(connection, keys, run_ids=run_ids, session_ids=session_ids)


def _owner_column(column: Column[Any]) -> Column[Any]:
    """The column of the same table that holds the key of a row's task, or failing that of its trace."""
    return next(column.table.c[name] for name in ("id", "task", "trace") if name in column.table.c)


def _clear(connection: Connection, columns: list[Column[Any]], owners: Collection[int], *conditions: Any) -> None:
    for column in columns:
        for some in among(connection, _owner_column(column), owners):
            connection.execute(column.table.update().where(some, *conditions).values({column: None}))


def _rename(
    connection: Connection, columns: list[Column[Any]], owners: Collection[int], new: Callable[[str], Any]
) -> None:
    """Replaces each value in the owners' rows with `new(value)`, unless that is None."""
    for column in columns:
        owner = _owner_column(column)
        found = select_in(connection, select(owner, column).where(column.is_not(None)).distinct(), owner, owners)
        if changes := [{"owner": key, "old": old, "new": value} for key, old in found if (value := new(old))]:
            update = column.table.update().where(owner == bindparam("owner"), column == bindparam("old"))
            connection.execute(update.values({column: bindparam("new")}), changes)


class _KeptPrices(PriceBook):
    """Gives stored calls the prices that they have, since removing text must move no dollar even if prices changed.

    Any other call is priced as usual. So are calls that look the same but had different prices.
    """

    def __init__(self, connection: Connection, task_keys: Collection[int], usual: PriceBook) -> None:
        super().__init__(usual.own, usual.table, usual.as_of)
        self._usual = usual
        self._kept: dict[_PriceKey, CallPrice | None] = {}
        ambiguous = set()
        for row in select_in(connection, _MODEL_CALLS, calls.c.task, task_keys):
            for key, priced in _stored_prices_of(row):
                if self._kept.setdefault(key, priced) != priced:
                    ambiguous.add(key)
        for key in ambiguous:
            del self._kept[key]

    def price(
        self, terms: CallTerms, usage: Usage, start_ns: int, charge_nanos: int | None = None, *, is_sum: bool = False
    ) -> CallPrice | None:
        today = self._usual.price(terms, usage, start_ns, charge_nanos, is_sum=is_sum)
        key = (start_ns, terms.response_model or terms.request_model, usage.input or 0, usage.output or 0)
        if (kept := self._kept.get(key, today)) is None or kept is today:
            return kept
        # A row does not hold what the cache saved, and a seller's charge has no rates to work that out from.
        saving = today.cache_saving_nanos if kept.is_stated and today else kept.rates.charge(usage)[2]
        remedy = today.remedy if today and kept.assumptions else None
        return replace(kept, cache_saving_nanos=saving, remedy=remedy, listed=today.listed if today else None)


def _stored_prices_of(row: Any) -> Iterator[tuple[_PriceKey, CallPrice | None]]:
    """Splits a call's row into its answer and its passes. A pass's rates are not stored, so only its cost is kept."""
    details = json.loads(row.details or "{}")
    tokens_in, tokens_out, cost = row.input_tokens or 0, row.output_tokens or 0, row.cost_nanos or 0
    rates, is_stated = _rates_of(row.entry) if row.entry else (None, False)
    for extra in details.get("passes", ()):
        own_in, own_out, usd = extra["input_tokens"] or 0, extra["output_tokens"] or 0, extra["estimated_cost_usd"]
        own_cost = round((usd or 0) * 10**9)
        tokens_in, tokens_out, cost = tokens_in - own_in, tokens_out - own_out, cost - own_cost
        if usd is None or rates:
            priced = CallPrice(own_cost, None, 0, rates) if rates and usd is not None else None
            yield (row.started_ns, extra["model_name"], own_in, own_out), priced
    by_name, assumptions = bool(row.lacks & FLAG_BITS["calls_priced_by_name"]), tuple(details.get("assumptions", ()))
    is_old = bool(row.lacks & FLAG_BITS["calls_at_old_prices"])
    priced = CallPrice(cost, row.input_cost_nanos, 0, rates, by_name, assumptions, is_stated, is_old) if rates else None
    yield (row.started_ns, row.name, tokens_in, tokens_out), priced


@lru_cache(maxsize=1024)
def _rates_of(entry: str) -> tuple[Rates, bool]:
    """Returns a price entry's rates, and whether they stand for a charge that the seller stated."""
    description = json.loads(entry)
    rates = {name: Decimal(str(usd)) for name, usd in description.pop("rates").items()}
    return Rates(rates, description), description["source"] == "seller"
