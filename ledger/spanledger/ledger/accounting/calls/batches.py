"""The calls of batches. Spans in any traces tell of a batch, and its lines are filed with its submission."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spanledger.ledger.accounting.calls.call import CountedCall, call_from
from spanledger.ledger.accounting.calls.sightings import Sighting, has_figures, is_long_id
from spanledger.ledger.accounting.trace import SpanTree, time_order
from spanledger.ledger.facts import RANK_METER, BatchLine, BatchNews, Fact, ModelCallFact

_KEPT_NS = 30 * 86_400 * 10**9  # how long sellers keep results


class BatchSpan(NamedTuple):
    tree: SpanTree
    fact: Fact
    news: BatchNews


class Batch:
    """All that is known of one batch, or of one imported file."""

    def __init__(self, spans: list[BatchSpan]) -> None:
        self.spans = spans
        """In time order."""
        self.submissions = [span for span in spans if span.fact.signs]
        self._fetches = [span for span in spans if span.news.lines]
        self.home = (self.submissions or self._fetches or spans)[0]
        """The span whose task, run and tags the lines get."""
        self._lines = {line.key: (span, line) for span in reversed(self._fetches) for line in span.news.lines}
        around = (span.tree.above(span.fact).model_span for span in self.submissions + self._fetches)
        self.model_spans = [span for span in around if span]
        """The model spans around the submission or a fetch. Those that state no usage give way to the lines."""
        self._is_reported = any(map(states_usage, self.model_spans))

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
        tree, home, seller = self.home
        place, not_before_ns = tree.at(home), home.start_ns if self.submissions else 0
        ended_ns = min((span.news.ended_ns for span in self.spans if span.news.ended_ns), default=None)
        model = next((span.news.model for span in self.spans if span.news.model), None)
        uses = Counter(line.reply.response_id for _, line in self._lines.values())
        for _, (fetch, line) in sorted(self._lines.items()):
            response_id = line.reply.response_id
            model_call = call_of(line, fetch.news if seller.is_imported else seller, model)
            model_call.has_own_id = bool(response_id and is_long_id(response_id) and uses[response_id] == 1)
            # Two batches may have got the same answers. Two submissions show that, and else an id has to rule it out.
            model_call.fetched = seller.is_imported or (model_call.has_own_id and not self.submissions)
            at_ns = ended_ns or _time_of(line, fetch, not_before_ns)
            fact = Fact(
                home.trace_id, home.span_id, home.parent_id, at_ns, at_ns, home.origin, "model", None, model_call
            )
            call = call_from([Sighting(fact, place, tree, model_call)])
            call.is_further_request = True  # nobody waited for it, so it is no round
            if seller.is_imported:  # its span is the line's alone, and so is pruned with the call
                call.sightings[0].fact = fetch.fact
            yield call


def batches_in(parts: Iterable[tuple[SpanTree, Iterable[Fact]]]) -> list[Batch]:
    """Gathers the spans by batch. An imported file joins only a batch whose submission is known.

    Mocks and local servers use ids again. So a batch's id means its latest submission, and a file's id means the batch
    that has last named it, as a status does.
    """
    spans = [
        BatchSpan(tree, fact, fact.batch) for tree, facts in parts for fact in facts if fact.batch and fact.batch.names
    ]
    spans.sort(key=lambda span: time_order(span.fact))
    submissions: dict[int, list[BatchSpan]] = defaultdict(list)
    naming: dict[int, list[BatchSpan]] = defaultdict(list)
    for span in spans:
        earlier = submissions[span.news.names[0]]
        # A client and its gateway see one submission at the same time.
        if span.fact.signs and not (earlier and span.fact.start_ns < earlier[-1].fact.end_ns):
            earlier.append(span)
        for file in span.news.names[1:]:
            naming[file].append(span)
    by_batch: dict[object, list[BatchSpan]] = defaultdict(list)
    for span in spans:
        named = _latest(naming[span.news.names[0]], span) or span
        if submission := _latest(submissions[name := named.news.names[0]], named):
            by_batch[name, submission.fact.start_ns].append(span)
        else:
            by_batch[span.fact.trace_id if span.news.is_imported else name].append(span)
    return list(map(Batch, by_batch.values()))


def _latest(spans: list[BatchSpan], before: BatchSpan) -> BatchSpan | None:
    """Returns the last of the spans that had begun by then. If none had, it is the first, since clocks may differ."""
    begun = bisect_right(spans, before.fact.start_ns, key=lambda span: span.fact.start_ns)
    return spans[max(begun - 1, 0)] if spans else None


def states_usage(span: Fact | None) -> bool:
    return bool(span and span.model_call and has_figures(span.model_call))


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


def _time_of(line: BatchLine, fetch: BatchSpan, not_before_ns: int) -> int:
    """Dates a line whose batch has no known end: by its own time if that is plausible, or else by its first reading."""
    read_ns = fetch.fact.start_ns
    earliest_ns = max(not_before_ns, 0 if fetch.news.is_imported else read_ns - _KEPT_NS)
    if line.created_ns and earliest_ns <= line.created_ns <= read_ns:
        return line.created_ns
    return max(read_ns, not_before_ns)
