"""Which ended spans the ledger needs: GenAI spans and their ancestors. Other traffic writes nothing."""

import threading
from collections import OrderedDict

from opentelemetry.sdk.trace import ReadableSpan

from spanledger.instrumentation._export.sdk_spans import attributes_of, opens_a_task, scope_of
from spanledger.instrumentation._shared.latest import keep_latest
from spanledger.ledger.dialects.producers import is_genai
from spanledger.ledger.dialects.signs.finding import may_show_usage

MAX_AWAITED = 50_000
MAX_RECENT = 1_024


class LedgerSpanFilter:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalised generator can end a span in the middle of this
        self._awaited: OrderedDict[tuple[int, int], None] = OrderedDict()
        self._recent: OrderedDict[tuple[int, int], ReadableSpan] = OrderedDict()
        """Spans passed over, in case background work that they started turns out to be GenAI."""

    def needed_with(self, span: ReadableSpan) -> list[ReadableSpan]:
        if span.context is None:
            return []
        attributes, key = attributes_of(span), (span.context.trace_id, span.context.span_id)
        wanted = opens_a_task(attributes) or is_genai(scope_of(span), attributes)
        if not wanted:
            events = (event.attributes or {} for event in span.events)
            wanted = may_show_usage(attributes, events, lost_some=span.dropped_attributes > 0)
        with self._lock:
            if self._awaited.pop(key, False) is False and not wanted:
                keep_latest(self._recent, key, span, MAX_RECENT)
                return []
            needed = [span]
            while (parent := needed[-1].parent) and not parent.is_remote:
                key = (parent.trace_id, parent.span_id)
                if key not in self._recent:
                    keep_latest(self._awaited, key, None, MAX_AWAITED)
                    break
                needed.append(self._recent.pop(key))
            return needed
