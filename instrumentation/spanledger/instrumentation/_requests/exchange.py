"""All that is read of one request and its answer.

Steps, tool spans, estimates and the review come from the same parts.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from spanledger.instrumentation._export.sdk_spans import scope_of
from spanledger.instrumentation._requests import turns
from spanledger.instrumentation._requests.answer_text import AnswerText
from spanledger.instrumentation._requests.estimates import Estimator
from spanledger.instrumentation._requests.habits import forget_habits
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.reviewer import Reviewer, forget_reviews
from spanledger.instrumentation._requests.steps import NewSteps, forget_steps
from spanledger.instrumentation._requests.tool_spans import forget_reports
from spanledger.instrumentation._requests.turns import Ask, Turn, task_key_of
from spanledger.instrumentation._scopes.pairing import UnenclosedRequest
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import LANGCHAIN, runtime
from spanledger.instrumentation._shared.span_attributes import message_attributes
from spanledger.instrumentation._shared.span_text import remember_text
from spanledger.ledger.accounting.calls.sightings import has_figures
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.facts import ModelCallFact, Usage
from spanledger.ledger.spans import Content, Message


class Exchange:
    """The meter makes one as it sends, then calls `answer_began`, `answered`, `ended` and `close` if they apply."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        call: ModelCallFact,
        text: AnswerText,
        span: Span,
        sent_ns: int,
        model_span: ReadableSpan | None,
        unenclosed: UnenclosedRequest | None,
    ) -> None:
        """`model_span` is another producer's span around the request."""
        self._parts = parts = RequestParts(fields)
        self._text, self._span = text, span
        self._exports_text = runtime.export_content and scope_of(model_span) != LANGCHAIN  # whose span has it already
        self._answer: Message | None = None
        self._steps = self._turn = before = None
        self._reviewer = Reviewer(parts, call, span)
        if not call.embedding:
            task, parent = task_key_of(span), (model_span and model_span.context) or span.get_span_context()
            self._steps = steps = NewSteps(parts, task)
            steps.tell(span, sent_ns)
            remember_text(span, Content(steps.read_messages))
            before = steps.before
            self._turn = Turn(task, steps.opening, len(parts.messages), parts.length, parent, unenclosed)
            self._turn.thread = before.thread if before else None
            with contain_faults("comparing a request with earlier ones"):
                self._reviewer.compare(steps, self._turn, sent_ns)
        opening = self._turn.opening if self._turn else 0
        self._estimator = Estimator(parts, (call.provider, call.request_model), before, opening)

    def answer_began(self) -> None:
        self._reviewer.answer_began()

    def close(self) -> None:
        self._reviewer.close()

    def answered(self, body: Mapping[str, Any], at_ns: int) -> None:
        """Read the answer so far. The application may run the tools before it reads a stream's last events."""
        self._answer, turn = self._text.message(body), self._turn
        if turn and self._answer.tool_calls and not turn.answered_ns:
            asked = zip(self._answer.tool_calls, self._text.digests_of_arguments(), strict=True)
            turn.open_asks, turn.answered_ns = [Ask(one.id, one.name, digest) for one, digest in asked], at_ns
            turn.thread = turn.thread or self._span.get_span_context().span_id % 2**31 + 1
            turns.asking.add(turn, list({key for ask in turn.open_asks for key in (ask.id, ask.name) if key}))

    def ended(
        self, call: ModelCallFact, body: Mapping[str, Any], *, is_cut_off: bool, goes_on: bool
    ) -> tuple[ModelCallFact, ModelCallFact]:
        """Remember a call that may be billed. `goes_on` means that the model wrote more than we have seen.

        Returns the call for the ledger and for the budgets, with an estimate if its usage is not all there. Only the
        budgets get one that is known to leave something out.
        """
        usage, before = call.usage, self._steps and self._steps.before
        if before and not is_cut_off:
            before.is_continued = True
        is_billed_otherwise = has_figures(call) and not (usage.input or usage.output)
        if call.cache_hit or (is_billed_otherwise and not is_cut_off):
            self._remember(call, None)
        elif usage.input and (usage.output is not None or call.embedding) and not is_cut_off:
            self._estimator.learn(call, self._text.size)
            self._remember(call, usage)
            with contain_faults("comparing a request with earlier ones"):
                call.review = self._reviewer.review(usage, body)
        else:
            estimate, is_whole = self._estimator.estimate(call, self._text.size, is_cut_off=is_cut_off, goes_on=goes_on)
            self._remember(call, estimate if is_whole else None)
            estimated = replace(call, estimate=estimate)
            return estimated if is_whole else call, estimated
        return call, call

    def so_far(self, call: ModelCallFact, *, goes_on: bool) -> ModelCallFact:
        """The call with an estimate of what it would cost if its stream were left now."""
        estimate, _ = self._estimator.estimate(call, self._text.size, is_cut_off=True, goes_on=goes_on)
        return replace(call, estimate=estimate)

    def take_back_steps(self) -> None:
        if self._steps:
            self._steps.take_back()

    def content(self) -> Content:
        return Content(self._steps.messages if self._steps else (), self._answer)

    def attributes(self) -> dict[str, Any]:
        """Text has the conventions' names on any span, so that a Collector's rules for removing it apply."""
        if self._turn is None:
            return {}
        content = self.content()
        texts = message_attributes(content) if self._exports_text else {}
        return {meter.THREAD: self._turn.thread, meter.STEPS: meter.outline_of(content), **texts}

    def _remember(self, call: ModelCallFact, usage: Usage | None) -> None:
        if (turn := self._turn) and self._steps:
            turn.usage = usage
            stored_as = filter(None, (self._parts.conversation_id, self._parts.may_be_stored and call.response_id))
            turns.answered.add(turn, [self._steps.last_digest, *stored_as])


def forget_exchanges() -> None:
    for forget in (
        turns.answered.clear,
        turns.asking.clear,
        forget_steps,
        forget_reports,
        forget_habits,
        forget_reviews,
    ):
        forget()
