"""All that is read of one request and its answer. Steps, tool spans and estimates come from the same parts."""

import math
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from opentelemetry.trace import Span, SpanContext

from spanledger.instrumentation._requests import turns
from spanledger.instrumentation._requests.answer_text import AnswerText
from spanledger.instrumentation._requests.estimates import Sample, forget_habits, habits_of
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.steps import NewSteps, forget_steps
from spanledger.instrumentation._requests.tool_spans import forget_reports
from spanledger.instrumentation._requests.turns import Ask, TaskKey, Turn
from spanledger.instrumentation._scopes.pairing import UnenclosedRequest
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.span_attributes import message_attributes
from spanledger.instrumentation._shared.span_text import remember_text
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.sightings import has_figures
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.facts import ModelCallFact, Usage
from spanledger.ledger.spans import Content, Message

_LABELS = (
    *(names.RUN_ID, names.SESSION_ID, names.TOOL_INVOCATION_MODE, names.TAG_PREFIX, names.USER_ID, names.NESTING),
    *("spanledger.task.", "gen_ai.conversation.id"),
)


class Exchange:
    """The meter calls `sent`, then `answered` once the model has stopped, and then `ended`."""

    def __init__(self, fields: Mapping[str, Any], text: AnswerText, span: Span, model: tuple[object, ...]) -> None:
        self._parts, self._text, self._span, self._habits = RequestParts(fields), text, span, habits_of(*model)
        self._length = self._parts.length_before(len(self._parts.messages))
        self._steps: NewSteps | None = None
        self._turn: Turn | None = None
        self._answer: Message | None = None

    def sent(self, at_ns: int, model_span: SpanContext | None, unenclosed: UnenclosedRequest | None) -> None:
        """Read a request that is part of a conversation. `model_span` is another producer's span around it."""
        parts, context = self._parts, self._span.get_span_context()
        task = TaskKey(context.trace_id, getattr(self._span, "attributes", {}).get(names.TASK_ID))
        self._steps = steps = NewSteps(parts, task)
        steps.tell(at_ns)
        remember_text(self._span, Content(steps.read_messages))
        thread = steps.before.thread if steps.before else None
        self._turn = Turn(
            task, thread, steps.opening, len(parts.messages), time.monotonic_ns(), model_span or context, unenclosed
        )

    def answered(self, body: Mapping[str, Any], at_ns: int) -> None:
        """Read the answer so far. The application may run the tools before it reads a stream's last events."""
        self._answer, turn = self._text.message(body), self._turn
        if turn and self._answer.tool_calls and not turn.answered_ns:
            attributes = getattr(self._span, "attributes", {})
            turn.labels = {name: attributes[name] for name in attributes if name.startswith(_LABELS)}
            turn.open_asks, turn.answered_ns = [Ask(one.id, one.name) for one in self._answer.tool_calls], at_ns
            turn.thread = turn.thread or self._span.get_span_context().span_id % 2**31 + 1
            turns.asking.add(turn, list({key for ask in turn.open_asks for key in ask if key}))

    def ended(self, call: ModelCallFact, *, is_cut_off: bool, goes_on: bool) -> tuple[ModelCallFact, ModelCallFact]:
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
            self._learn(call)
            self._remember(call, usage)
        else:
            estimate, is_whole = self._estimate(usage, goes_on=goes_on)
            self._remember(call, estimate if is_whole else None)
            estimated = replace(call, estimate=estimate)
            return estimated if is_whole else call, estimated
        return call, call

    def take_back_steps(self) -> None:
        if self._steps:
            self._steps.take_back()

    def content(self) -> Content:
        return Content(self._steps.messages if self._steps else (), self._answer)

    def attributes(self) -> dict[str, Any]:
        if self._turn is None:
            return {}
        content = self.content()
        texts = message_attributes(content) if runtime.export_content else {}
        return {meter.THREAD: self._turn.thread, meter.STEPS: meter.outline_of(content), **texts}

    def _learn(self, call: ModelCallFact) -> None:
        parts, habits, usage = self._parts, self._habits, call.usage
        habits.learn(Sample(usage, self._opening, self._resent))
        ran_tools = call.passes or any(not unit.endswith("_tokens") for unit in usage.units or ())
        is_telling = not (ran_tools or parts.continues) and habits.wants_to_measure(self._length)
        if is_telling and not (size := parts.size()).unmeasured:
            habits.learn_ratio(size, usage.input or 0, has_tools=bool(parts.tools))

    def _remember(self, call: ModelCallFact, usage: Usage | None) -> None:
        if (turn := self._turn) and self._steps:
            turn.length, turn.usage = self._length, usage
            stored_as = filter(None, (self._parts.conversation_id, self._parts.may_be_stored and call.response_id))
            turns.answered.add(turn, [self._steps.last_digest, *stored_as])

    def _estimate(self, seen: Usage, *, goes_on: bool) -> tuple[Usage, bool]:
        """The call's probable usage, and whether that is all of it."""
        usage, is_whole = seen, True
        if not seen.input:
            tokens, is_whole = self._input_tokens()
            usage = self._habits.with_cache(max(round(tokens), 1), self._opening, self._resent)
        if self._turn is None:
            return replace(usage, output=0), is_whole
        usual, reasoning = self._habits.usual_output()
        output = self._habits.tokens(self._text.size) + (0 if self._text.shows_thinking else reasoning)
        output = min(max(output, usual * goes_on), self._parts.output_limit or math.inf)
        return replace(usage, output=max(round(output), seen.output or 0)), is_whole

    @property
    def _opening(self) -> int:
        return self._turn.opening if self._turn else 0

    @property
    def _resent(self) -> int:
        before = self._steps and self._steps.before
        return (before.usage.input or 0) if before and before.usage else 0

    def _input_tokens(self) -> tuple[float, bool]:
        """Where the call before it was counted, only what is new needs an estimate."""
        parts, habits, before = self._parts, self._habits, self._steps and self._steps.before
        if before and before.usage and (earlier := before.usage.input):
            if parts.continues:
                new = parts.size_from(0)
                return earlier + (before.usage.output or 0) + habits.tokens(new), not new.unmeasured
            # A cache marker or a time may have changed, but not the history itself.
            if math.isclose(parts.length_before(before.message_count), before.length, rel_tol=0.02, abs_tol=100):
                new = parts.size_from(before.message_count)
                return earlier + habits.tokens(new), not new.unmeasured
        size = parts.size()
        return habits.input_tokens(size, has_tools=bool(parts.tools)), not size.unmeasured


def forget_exchanges() -> None:
    for forget in (turns.answered.clear, turns.asking.clear, forget_steps, forget_reports, forget_habits):
        forget()
