"""Which ended spans the ledger needs: GenAI spans and their ancestors. Other traffic writes nothing."""

import threading
from collections import OrderedDict

from opentelemetry.sdk.trace import ReadableSpan

from spanledger.instrumentation._export.sdk_spans import attributes_of, opens_a_task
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
        attributes, scope = attributes_of(span), span.instrumentation_scope
        key = (span.context.trace_id, span.context.span_id)
        wanted = opens_a_task(attributes) or is_genai(scope.name if scope else "", attributes)
        if not wanted:
            events = (event.attributes or {} for event in span.events)
            wanted = may_show_usage(attributes, events, lost_some=span.dropped_attributes > 0)
        with self._lock:
            if self._awaited.pop(key, False) is False and not wanted:
                self._recent[key] = span
                if len(self._recent) > MAX_RECENT:
                    self._recent.popitem(last=False)
                return []
            needed = [span]
            while (parent := needed[-1].parent) and not parent.is_remote:
                key = (parent.trace_id, parent.span_id)
                if key not in self._recent:
                    self._awaited[key] = None
                    self._awaited.move_to_end(key)
                    if len(self._awaited) > MAX_AWAITED:
                        self._awaited.popitem(last=False)
                    break
                needed.append(self._recent.pop(key))
            return needed
