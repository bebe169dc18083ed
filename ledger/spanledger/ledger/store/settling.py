"""Settling some traces in one transaction. One process does so at a time, so each trace sees all its partners."""

import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection

from spanledger.ledger.accounting.incremental import UNSEALED_SPANS, GrowingTrace
from spanledger.ledger.accounting.repeats import without_repeats
from spanledger.ledger.accounting.settle import Settlement, settle
from spanledger.ledger.accounting.tasks import run_id_of
from spanledger.ledger.accounting.tree import NO_LABELS
from spanledger.ledger.facts import Fact, Marker
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store import partners
from spanledger.ledger.store.bulk import insert_rows, placeholder
from spanledger.ledger.store.chunks import StoredTrace, find_traces, load_facts, replace_facts
from spanledger.ledger.store.results import write_results
from spanledger.ledger.store.schema import links, traces

logger = logging.getLogger("spanledger")

LONG_TRACE_SPANS = 1_000
CAUTION = 4  # a trace that was sealed too early leaves this many times as much unsealed from then on

Remembered = dict[int, tuple[int, GrowingTrace]]
"""Long traces by key, each with the version at which this process settled it."""


class Settling:
    def __init__(self, connection: Connection, prices: PriceBook, remembered: Remembered) -> None:
        self.connection, self.prices, self._remembered = connection, prices, remembered
        self.grown: Remembered = {}
        self.long_traces: list[int] = []
        self.mode_conflicts = 0
        self._unsealed: dict[int, int] = {}

    def settle(self, wanted: list[StoredTrace]) -> None:
        """These traces, and all that they are linked with."""
        loaded: dict[int, StoredTrace] = {}
        alone: dict[int, Settlement] = {}
        pairs: set[tuple[int, int]] = set()
        while wanted:
            loaded.update((trace.key, trace) for trace in wanted)
            alone.update(self._settle_alone(wanted))
            found = partners.linked_pairs(self.connection, [trace.key for trace in wanted])
            pairs |= found
            wanted = find_traces(self.connection, {key for pair in found for key in pair} - loaded.keys())
        if not loaded:
            return
        together = []
        for keys in partners.groups_of(pairs):
            group = [loaded[key] for key in keys if key in loaded]
            load_facts(self.connection, [trace for trace in group if self.grown.pop(trace.key, None)])
            together.append(_guarded(partial(settle, [trace.old + trace.new for trace in group], self.prices), group))
            for key in keys:
                alone.pop(key, None)
        keys_by_id = {trace.trace_id: key for key, trace in loaded.items()}
        self.mode_conflicts += write_results(self.connection, keys_by_id, [*alone.values(), *together])
        self._mark_settled(list(loaded.values()))

    def _settle_alone(self, stored: list[StoredTrace]) -> dict[int, Settlement]:
        """Most traces have no partner, and for the others this result says where to look for one."""
        results = {trace.key: result for trace in stored if (result := self._continue(trace))}
        whole = [trace for trace in stored if trace.key not in results]
        load_facts(self.connection, whole)
        for trace in whole:
            self._drop_repeats(trace)
            results[trace.key] = _guarded(partial(self._start, trace), [trace])
        partners.link_duplicates(self.connection, {trace.key: trace.new for trace in stored})
        declared = {link for key, result in results.items() for link in partners.declared_links(key, result)}
        insert_rows(self.connection, links, sorted(declared), if_new=True)
        return results

    def _start(self, trace: StoredTrace) -> Settlement:
        facts = trace.old + trace.new
        # A trace whose root has just come has most likely ended, so it is not worth remembering.
        if len(facts) < LONG_TRACE_SPANS or any(not fact.parent_id for fact in trace.new):
            return settle([facts], self.prices)
        growing = GrowingTrace(facts, self.prices, unsealed=self._unsealed.get(trace.key, UNSEALED_SPANS))
        result = growing.settle()
        self.grown[trace.key] = (trace.received, growing)
        return result

    def _continue(self, trace: StoredTrace) -> Settlement | None:
        version, growing = self._remembered.pop(trace.key, (None, None))
        if growing is None or version != trace.settled:
            return None
        load_facts(self.connection, [trace], only_new=True)
        if not growing.add(trace.new):
            self._unsealed[trace.key] = min(growing.unsealed * CAUTION, trace.received)
            return None
        self.grown[trace.key] = (trace.received, growing)
        return growing.settle()

    def _drop_repeats(self, trace: StoredTrace) -> None:
        """So that sending everything again takes no more disk."""
        facts = trace.old + trace.new
        if len({fact.span_id for fact in facts}) < len(facts) and len(kept := without_repeats(facts)) < len(facts):
            replace_facts(self.connection, trace, kept)
            old = set(map(id, trace.old))
            trace.old, trace.new = ([fact for fact in kept if (id(fact) in old) is side] for side in (True, False))

    def _mark_settled(self, settled: list[StoredTrace]) -> None:
        """A trace that has received more in the meantime stays dirty. Rows are locked in the order that intake uses."""
        mark = placeholder(self.connection)
        settled.sort(key=lambda trace: trace.trace_id)
        self.connection.exec_driver_sql(
            f"UPDATE {traces.name} SET settled = {mark} WHERE id = {mark}",
            [(trace.received, trace.key) for trace in settled],
        )
        self.long_traces += [trace.key for trace in settled if trace.received >= LONG_TRACE_SPANS]


def _guarded(attempt: Callable[[], Settlement], group: list[StoredTrace]) -> Settlement:
    """A fault in the rules must not stop every later read. The facts stay, and their run shows a gap."""
    try:
        return attempt()
    except Exception:
        logger.exception("Could not settle trace %s", ", ".join(trace.trace_id.hex() for trace in group))
    events = []
    for trace in group:
        facts = trace.old + trace.new
        first = next((fact for fact in facts if fact.labels), facts[0])
        marker = Marker("dropped", dropped_spans=len(facts))
        gap = Fact(trace.trace_id, b"", b"", first.start_ns, first.start_ns, first.origin, marker=marker)
        events.append((run_id_of(first.origin, first.labels or NO_LABELS, first.session_id, trace.trace_id), gap))
    return Settlement(run_events=events)
