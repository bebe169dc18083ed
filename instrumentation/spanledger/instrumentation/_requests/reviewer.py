"""The review of one request: what it lost in the cache, and whether its task had done the same work before."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import Span

from spanledger.instrumentation._requests.caching.comparison import Comparison
from spanledger.instrumentation._requests.caching.recent import Sender, recent
from spanledger.instrumentation._requests.caching.review import review_cache
from spanledger.instrumentation._requests.caching.stated import with_diagnostics
from spanledger.instrumentation._requests.habits import habits_of
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.repeats import forget_requests, repeated_request, repeated_tools
from spanledger.instrumentation._requests.steps import NewSteps
from spanledger.instrumentation._requests.turns import Turn, task_key_of
from spanledger.ledger import attributes as names
from spanledger.ledger.facts import ModelCallFact, Usage
from spanledger.ledger.pricing.caches import cache_rules
from spanledger.ledger.reviews import Review


class Reviewer:
    def __init__(self, parts: RequestParts, call: ModelCallFact, span: Span) -> None:
        attributes = getattr(span, "attributes", {})
        cache = call.host, attributes.get("server.port"), call.request_model, str(parts.stored_content)
        self._parts, self._model = parts, (call.provider, call.request_model)
        self._sender = Sender(cache, task_key_of(span), attributes.get(names.RUN_ID))
        self._compared: tuple[Comparison, NewSteps, Turn] | None = None

    def compare(self, steps: NewSteps, turn: Turn, sent_ns: int) -> None:
        """Compares a request that has messages with those before it. An embedding has none, and no cache."""
        rules = cache_rules(*self._model)
        if rules.lifetime_setting and rules.marker and not self._parts.may_be_stored:
            rules = rules._replace(longer=None)  # OpenAI has twelve hours only for Responses
        before = steps.before.sent if steps.before else None
        cache = Comparison(self._parts, steps.system_messages, rules, self._sender, before, sent_ns)
        self._compared, turn.sent = (cache, steps, turn), cache.sent

    def answer_began(self) -> None:
        if self._compared:
            self._compared[0].became_readable()

    def review(self, usage: Usage, body: Mapping[str, Any]) -> Review:
        """Reviews a request that has been answered in full."""
        repeat = repeated_request(self._parts, self._sender)
        if not self._compared:
            return Review(repeat=repeat)
        cache, steps, turn = self._compared
        cache.became_readable()  # on a route that this answer has only now proved
        cache.sent.input_tokens = usage.input
        cache.sent.shown_output_tokens = max((usage.output or 0) - (usage.reasoning or 0), 0)
        if (before := steps.before) and before.task == turn.task and (cache.continued or repeat):
            of_tools = repeated_tools(turn, before, self._parts, usage, has_only_results=steps.has_only_results)
            repeat = repeat or of_tools
        change, choices = review_cache(cache, usage, habits_of(*self._model))
        return Review(with_diagnostics(change, body, usage, cache), repeat, choices)

    def close(self) -> None:
        if self._compared:
            self._compared[0].close()


def forget_reviews() -> None:
    recent.clear()
    forget_requests()
