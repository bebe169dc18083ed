"""Round statistics: one record for each model call that the conversation waited for."""

from msgspec import Struct

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.figures import total

_TOOL_FINISH_REASONS = ("tool_calls", "tool_call", "tool-calls", "tool_use", "function_call")


class Round(Struct, gc=False):
    span_ids: tuple[str, ...]
    """In the order in which they end, and so arrive."""
    started_ns: int
    ttft_ms: int | None
    elapsed_ms: int
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    cached_tokens: int | None
    had_event: bool


def is_fallback(call: CountedCall) -> bool:
    return call.model_call is not None and call.labels.call_kind == "argument_fallback"


def is_round(call: CountedCall) -> bool:
    if call.model_call is None or call.model_call.embedding or call.labels.call_kind == "embedding":
        return False
    return not (is_fallback(call) or call.subagent or call.place.labels.in_subagent or call.is_further_request)


def round_of(call: CountedCall, is_followed_by_tool: bool) -> Round:
    model_call, labels, usage = call.model_call, call.labels, call.usage
    assert model_call is not None
    by_end = sorted((one.fact for one in call.sightings), key=lambda fact: (fact.end_ns, fact.span_id))
    asked = (
        model_call.asked_for_tools
        or model_call.finish_reason in _TOOL_FINISH_REASONS
        or labels.event_id
        or labels.event_name
    )
    # A foreign span has one time to first token at most, which then stands for both.
    has_both_times = labels.first_item_ms is not None or labels.first_text_ms is not None
    had_event = bool(asked) or (is_followed_by_tool and not call.failure)
    return Round(
        span_ids=tuple(f"{fact.trace_id.hex()}/{fact.span_id.hex()}" for fact in by_end),
        started_ns=call.fact.start_ns,
        ttft_ms=labels.first_text_ms if has_both_times else model_call.ttft_ms,
        elapsed_ms=call.elapsed_ms,
        prompt_tokens=usage.input,
        completion_tokens=usage.output,
        total_tokens=total(usage.input, usage.output),
        cached_tokens=usage.cache_read,
        had_event=had_event if labels.had_event is None else labels.had_event,
    )
