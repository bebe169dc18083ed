"""Work that a task did twice: the same request, or the same tool call with the same result."""

from collections import OrderedDict
from collections.abc import Hashable

from xxhash import xxh3_64_intdigest

from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.turns import Turn
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.facts import Usage
from spanledger.ledger.reviews import Repeat

_MAX_REQUESTS = 16_384
_MAX_RESULTS = 1_024  # of one conversation

_answered: OrderedDict[int, None] = OrderedDict()


def repeated_request(parts: RequestParts, whose: Hashable) -> Repeat | None:
    """Notes an answered request. `whose` is its task and its model."""
    if parts.conversation_id:  # the seller has added to its history since
        return None
    key = hash((whose, xxh3_64_intdigest(parts.beside_messages), xxh3_64_intdigest(b",".join(parts.messages))))
    was_answered = key in _answered
    keep_latest(_answered, key, None, _MAX_REQUESTS)
    return Repeat("repeated_request", is_needless=True) if was_answered else None


def repeated_tools(
    turn: Turn, before: Turn, parts: RequestParts, usage: Usage, *, has_only_results: bool
) -> Repeat | None:
    """Notes the results that `turn` carries. Call it only if the request still has all those of `before`.

    Another agent of the task lacks those results, and so does this one after a compaction. Their calls are no repeats.
    """
    seen = turn.results_seen = {} if before.results_seen is None else before.results_seen
    turn.depth, repeated = before.depth + 1, []
    for order, result in enumerate(before.results):
        if seen.get(result.digest, (turn.depth, order)) < (turn.depth, order):
            repeated.append(result)
        elif len(seen) < _MAX_RESULTS:
            seen[result.digest] = turn.depth, order
    growth = (usage.input or 0) - (before.usage.input or 0) if before.usage else 0
    new_tokens, is_needless, tool = 0, False, before.repeated_tool
    if repeated and growth > 0 and not _shows_media(parts, before):
        tool = max(repeated, key=lambda result: result.chars).name
        is_needless = has_only_results and len(repeated) == len(before.results) and not before.open_asks
        share = sum(one.chars + 1 for one in repeated) / sum(one.chars + 1 for one in before.results)
        new_tokens = round(growth * share) if has_only_results else 0
    turn.repeated_tool, turn.repeated_tokens = tool, before.repeated_tokens + new_tokens
    if not turn.repeated_tokens:
        return None
    asking_output = (before.usage.output or 0) if before.usage and is_needless else 0
    return Repeat(
        "repeated_tool_call", is_needless, tool or "unknown", asking_output, new_tokens, before.repeated_tokens
    )


def _shows_media(parts: RequestParts, before: Turn) -> bool:
    """Two screenshots have the same text."""
    size = parts.size_from(0 if parts.continues else before.message_count)
    return bool(size.images or size.unmeasured)


def forget_requests() -> None:
    _answered.clear()
