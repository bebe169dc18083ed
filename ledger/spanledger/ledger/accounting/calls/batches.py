"""The calls of batches. Spans in any traces tell of a batch, and its lines are filed with its submission."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spanledger.ledger.accounting.calls.call import CountedCall, call_from
from spanledger.ledger.accounting.calls.candidates import connected_components
from spanledger.ledger.accounting.calls.sightings import Sighting, is_long_id
from spanledger.ledger.accounting.trace import SpanTree, time_order
from spanledger.ledger.facts import RANK_METER, BatchLine, BatchNews, Fact, ModelCallFact

UNREAD_RESULTS = "a batch whose results have not all been fetched"

_KEPT_NS = 30 * 86_400 * 10**9  # how long sellers keep results


class BatchSpan(NamedTuple):
    tree: SpanTree
    fact: Fact
    news: BatchNews


class Batch:
    """All that is known of one batch, or of one imported file."""

    def __init__(self, spans: list[BatchSpan]) -> None:
        self.spans = spans = sorted(spans, key=lambda span: time_order(span.fact))
        self.submissions = [span for span in spans if span.fact.signs]
        self._fetches = [span for span in spans if span.news.lines]
        self.home = (self.submissions or self._fetches or spans)[0]
        """The span whose task, run and tags the lines get."""
        self._lines = {line.key: (span, line) for span in reversed(self._fetches) for line in span.news.lines}
        self._is_reported = any(span.tree.above(span.fact).model_span for span in self.submissions + self._fetches)

    @property
    def is_complete(self) -> bool:
        """True if every billed line is in. A status may include in its count some lines that turn out to be free."""
        stated = [span.news.billed for span in self.spans if span.news.billed is not None]
        have, free = len(self._lines), max(span.news.free for span in self.spans)
        return bool(stated) and have >= min(stated) and have + free >= max(stated)

    @property
    def lacks_lines(self) -> bool:
        """True if a fetch has brought only some lines, and no submission's gap says so."""
        return bool(self._lines) and not (
            self.submissions or self.home.news.is_imported or self._is_reported or self.is_complete
        )

    def calls(self) -> Iterator[CountedCall]:
        """Yields a call for each line, unless a model span around the submission or a fetch reports the usage."""
        if self._is_reported:
            return
        tree, home, _ = self.home
        place, not_before_ns = tree.at(home), home.start_ns if self.submissions else 0
        ended_ns = min((span.news.ended_ns for span in self.spans if span.news.ended_ns), default=None)
        model = next((span.news.model for span in self.spans if span.news.model), None)
        uses = Counter(line.reply.response_id for _, line in self._lines.values())
        for _, (fetch, line) in sorted(self._lines.items()):
            seller = fetch.news if fetch.news.is_imported else self.home.news
            model_call, response_id = call_of(line, seller, model), line.reply.response_id
            model_call.fetched = fetch.news.is_imported
            model_call.has_own_id = bool(response_id and is_long_id(response_id) and uses[response_id] == 1)
            at_ns = ended_ns or _time_of(line, fetch.fact, not_before_ns)
            fact = Fact(
                home.trace_id, home.span_id, home.parent_id, at_ns, at_ns, home.origin, "model", None, model_call
            )
            call = call_from([Sighting(fact, place, tree, model_call)])
            call.is_further_request = True  # nobody waited for it, so it is no round
            if fetch.news.is_imported:  # its span is the line's alone, and so is pruned with the call
                call.sightings[0].fact = fetch.fact
            yield call


def batches_in(parts: Iterable[tuple[SpanTree, Iterable[Fact]]]) -> list[Batch]:
    """Gathers the spans by batch. A status ties a batch's id to that of its file of results."""
    spans = [BatchSpan(tree, fact, fact.batch) for tree, facts in parts for fact in facts if fact.batch]
    if not spans:
        return []
    names = connected_components((span.news.names[0], name) for span in spans for name in span.news.names)
    first_name = {name: min(group) for group in names for name in group}
    by_batch = defaultdict(list)
    for span in spans:
        by_batch[first_name[span.news.names[0]]].append(span)
    return [Batch(by_batch[name]) for name in sorted(by_batch)]


def call_of(line: BatchLine, seller: BatchNews, model: str | None) -> ModelCallFact:
    reply = line.reply
    return ModelCallFact(
        reply.usage,
        seller.provider,
        model,
        reply.response_id,
        reply.finish_reason,
        response_model=reply.model,
        rank=RANK_METER,
        embedding=line.embedding,
        service_tier="batch",
        host=seller.host,
        region=reply.region,
        charge_nanos=reply.charge_nanos,
        passes=reply.passes,
        unread=reply.unread,
        quoted_nanos=reply.quoted_nanos,
        refusal=reply.refusal,
        batch_line=line.key,
    )


def _time_of(line: BatchLine, fetch: Fact, not_before_ns: int) -> int:
    """Dates a line whose batch's end is unknown: by its own time if that is recent, or else when it was first read."""
    if line.created_ns and max(not_before_ns, fetch.start_ns - _KEPT_NS) <= line.created_ns <= fetch.start_ns:
        return line.created_ns
    return max(fetch.start_ns, not_before_ns)
