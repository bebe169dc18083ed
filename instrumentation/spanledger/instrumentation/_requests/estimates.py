"""What a call in flight or without usage probably uses, by its request, its stream and its model's habits."""

import math
import time

from msgspec.structs import replace

from spanledger.instrumentation._requests.habits import Sample, habits_of
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.sizes import Size
from spanledger.instrumentation._requests.turns import Turn
from spanledger.ledger.facts import ModelCallFact, Usage

_OVERRUN_TOKENS = 5  # a model writes on until it notices that the client has left
# A hold that is too large only makes others wait, so these err on the high side.
_MARGIN_OF_INPUT, _MARGIN_OF_NEW_MODEL = 1.1, 1.5
_OUTPUT_TO_HOLD = 2_000
_ANSWERS_TO_GO_BY = 4  # one short answer, as to a health check, says little of the next


def usage_to_hold(parts: RequestParts, call: ModelCallFact) -> Usage:
    """The most that a request will probably use: what others like it did, or else its input and its limit."""
    habits = habits_of(call.provider, call.request_model)
    samples, style, limit = habits.samples(), parts.style, parts.output_limit
    as_long = [one.usage.input or 0 for one in samples if math.isclose(one.length, parts.length, rel_tol=0.1)]
    measured = habits.input_tokens(parts.size(), has_tools=bool(parts.tools))
    tokens = max([measured * (_MARGIN_OF_INPUT if samples else _MARGIN_OF_NEW_MODEL), *as_long])
    alike = [
        one.usage.output or 0
        for one in samples
        if (one.style, one.output_limit) == (style, limit) and math.isclose(one.length, parts.length, rel_tol=0.5)
    ]
    output = max([*alike, 0 if len(alike) >= _ANSWERS_TO_GO_BY else (limit or _OUTPUT_TO_HOLD) * style.choices])
    return replace(habits.with_cache(max(round(tokens), 1), 0, 0), output=0 if call.embedding else round(output))


class Estimator:
    """Learns from one request if it is answered with usage, and estimates that usage if it is not."""

    def __init__(self, parts: RequestParts, model: tuple[object, ...], before: Turn | None, opening: int) -> None:
        """`before` is the turn that the request continues, and `opening` a digest of its system text."""
        self._parts, self._habits, self._before, self._opening = parts, habits_of(*model), before, opening
        self._resent = (before.usage.input or 0) if before and before.usage else 0
        self._began = time.monotonic()

    def learn(self, call: ModelCallFact, shown: Size) -> None:
        parts, habits, usage = self._parts, self._habits, call.usage
        seconds = time.monotonic() - self._began
        habits.learn(
            Sample(usage, self._opening, self._resent, parts.style, shown, seconds, parts.length, parts.output_limit)
        )
        ran_tools = call.passes or any(not unit.endswith("_tokens") for unit in usage.units or ())
        is_telling = not (ran_tools or parts.continues) and habits.wants_to_measure(parts.length)
        if is_telling and not (size := parts.size()).unmeasured:
            habits.learn_ratio(size, usage.input or 0, has_tools=bool(parts.tools))

    def estimate(self, seen: ModelCallFact, shown: Size, *, is_cut_off: bool, goes_on: bool) -> tuple[Usage, bool]:
        """The call's probable usage, and whether that is all of it. `shown` is the size of the output that was seen."""
        usage, is_whole = seen.usage, True
        if not usage.input:
            tokens, is_whole = self._input_tokens()
            usage = self._habits.with_cache(max(round(tokens), 1), self._opening, self._resent)
        if seen.embedding:
            return replace(usage, output=0), is_whole
        parts = self._parts
        usual = self._habits.usual_output(parts.style)
        # A model reasons before it writes, so a stream that shows nothing has got only as far as its time allowed.
        share_of_hidden = (
            1 if shown.chars or not is_cut_off else min((time.monotonic() - self._began) / usual.seconds, 1)
        )
        output = self._habits.tokens(shown) + usual.hidden * share_of_hidden + _OVERRUN_TOKENS * is_cut_off
        output = min(max(output, usual.tokens * goes_on), (parts.output_limit or math.inf) * parts.style.choices)
        return replace(usage, output=max(round(output), seen.usage.output or 0)), is_whole

    def _input_tokens(self) -> tuple[float, bool]:
        """Where the call before it was counted, only what is new needs an estimate."""
        parts, habits, before = self._parts, self._habits, self._before
        if before and before.usage and self._resent:
            if parts.continues:
                new = parts.size_from(0)
                return self._resent + (before.usage.output or 0) + habits.tokens(new), not new.unmeasured
            # A cache marker or a time may have changed, but not the history itself.
            if math.isclose(parts.length_before(before.message_count), before.length, rel_tol=0.02, abs_tol=100):
                new = parts.size_from(before.message_count)
                return self._resent + habits.tokens(new), not new.unmeasured
        size = parts.size()
        return habits.input_tokens(size, has_tools=bool(parts.tools)), not size.unmeasured
