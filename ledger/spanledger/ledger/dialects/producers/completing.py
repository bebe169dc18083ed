"""Completing a call's counts by what is known of its producer, and marking those that stay in doubt."""

import re
from collections.abc import Iterable

from spanledger.ledger.dialects.payloads import reasoning
from spanledger.ledger.dialects.payloads.vocabulary import meaning_of
from spanledger.ledger.dialects.producers.trust import GEMINI, Api, Trust
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData

# A mock on the same machine answers in about 4 ms, and LangChain takes as long to load its first replay.
# So the longer limit needs a second sign.
_INSTANT_NS = 2_000_000
_INSTANT_WITHOUT_ID_NS = 5_000_000

_CACHES_BESIDE_THE_INPUT = re.compile(r"claude-(?!v2|instant|3-sonnet)|nova-")


def doubt_the_cache(call: ModelCallFact, trust: Trust, api: Api) -> None:
    """Marks the cache counts whose absence proves nothing, and forgets a 0 that was never measured."""
    usage = call.usage
    if not api & trust.reads:
        call.blind_to_cache_reads = True
        if trust.false_zeros and not usage.cache_read:
            usage.cache_read = None
    if not api & trust.writes:
        call.blind_to_cache_writes = True
        if trust.false_zeros and not usage.cache_write:
            usage.cache_write = None
    if api & trust.input_as_sent and call.blind_to_cache_reads and usage.cache_read is usage.cache_write is None:
        # Cached tokens would be in no count at all.
        call.partial |= bool(_CACHES_BESIDE_THE_INPUT.search(call.response_model or call.request_model or ""))


def add_reasoning(call: ModelCallFact, span: SpanData, trust: Trust, api: Api, further_keys: Iterable[str]) -> None:
    """Adds reasoning that is known to lie beside the output. Where it only may, the counts are partial."""
    usage, rule = call.usage, reasoning.reasoning_beside(call.response_model or call.request_model)
    if not rule or usage.output is None or usage.reasoning == 0 or api & trust.output_whole:
        return
    seller = f"{call.provider} {call.host} {(call.response_id or '')[:4]}".lower()
    has_total = rule.is_in_total and not trust.own_total and any(map(_is_total, further_keys))
    if has_total or reasoning.CONVERTING_RESELLERS.search(seller):
        return
    as_sent, is_beside = bool(api & trust.output_as_sent), bool(rule.seller.search(seller))
    if rule is reasoning.GEMINI:
        is_beside |= api == GEMINI
        # Proxies convert, and so does a producer that follows the conventions over Google's own API.
        may_be_google = is_beside or (as_sent and not call.host)
        if not may_be_google or (api == GEMINI and not (as_sent or trust.output_unchecked)):
            return
    elif responses := reasoning.used_responses_api(span):
        return
    elif rule is reasoning.XAI:
        is_beside &= responses is False or trust.marks_responses_api
    if usage.reasoning is None:
        # Google's imitation of OpenAI's API may show reasoning only in its total.
        is_none = trust.states_reasoning and (rule is not reasoning.GEMINI or api == GEMINI)
        call.partial |= (as_sent or trust.output_unchecked) and not is_none
    elif as_sent and is_beside:
        usage.output += usage.reasoning
    else:
        call.partial = True


def _is_total(key: str) -> bool:
    return (meaning := meaning_of(key)) is not None and meaning.kind == "total"


def take_reasoning_from_total(call: ModelCallFact, api: Api) -> None:
    """Takes the excess of a total for reasoning. In Google's own API it may be the prompts of tools instead."""
    usage, rule = call.raw_usage or call.usage, reasoning.reasoning_beside(call.response_model or call.request_model)
    if not (rule and call.unread and usage.input) or usage.output is None or usage.reasoning:
        return
    for key, count in call.unread.items():
        if _is_total(key) and (api != GEMINI or key == "usage.total_tokens") and count > usage.input + usage.output:
            usage.reasoning = int(count) - usage.input - usage.output
            usage.output += usage.reasoning
            call.unread = {other: left for other, left in call.unread.items() if left != count} or None
            return


def took_no_time(call: ModelCallFact, span: SpanData, trust: Trust) -> bool:
    """True if an answer came too quickly to be a model's. A clock that counts whole seconds shows nothing."""
    limit_ns = _INSTANT_WITHOUT_ID_NS if trust.replays_lack_ids and not call.response_id else _INSTANT_NS
    if not 0 <= span.end_ns - span.start_ns < limit_ns or span.start_ns % 10**9 == span.end_ns % 10**9 == 0:
        return False
    return bool(call.usage.output or call.raw_usage) and not call.embedding and call.ttft_ms is None
