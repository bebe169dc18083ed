"""Stage 2: reading the model call or tool call that a span describes.

The producer's reader goes first. What follows here holds for every producer: further counts, the provider's raw
response, the terms of the price, and counts that no call can have.
"""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads.counts import CountsByKey, bounded, not_restating, take_counts
from spanledger.ledger.dialects.payloads.cut_values import names_providers_work, note_cut_values
from spanledger.ledger.dialects.payloads.provider_tools import add_provider_tools, unit_of_request
from spanledger.ledger.dialects.payloads.responses import (
    listed_passes,
    nanos_of,
    read_response,
    read_usage,
)
from spanledger.ledger.dialects.payloads.vocabulary import is_ai
from spanledger.ledger.dialects.producers.completing import (
    add_reasoning,
    doubt_the_cache,
    take_reasoning_from_total,
    took_no_time,
)
from spanledger.ledger.dialects.producers.conventions import Reader, adopt
from spanledger.ledger.dialects.producers.trust import api_of
from spanledger.ledger.dialects.stages.keys import COST_KEYS, HOST_KEYS, KeyProfile, TermKeys, left_over
from spanledger.ledger.dialects.values import MAX_COUNT, NumberReader, boolean, first_of, mapping, parsed, positive
from spanledger.ledger.facts import RANK_METER, Fact, ModelCallFact, Reply, Usage
from spanledger.ledger.pricing.caches import smallest_cached_prompt
from spanledger.ledger.pricing.sellers import is_openrouter
from spanledger.ledger.spans import Attributes, Content, Message, SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import COUNT_FIELDS, UNKNOWN_TOOL, input_variants, output_variants, with_passes

MAX_UNITS = 32

_NO_CONTENT = Content()
_SELLERS_TIERS = re.compile(
    r"(on_demand_)?(default|standard|batch|flex|priority|scale|(ultra)?fast|reserved|offpeak)|provisioned_throughput"
)
_REASONS_BEYOND_THE_LIMIT = re.compile(r"grok|gemini|deepseek|qwen|glm|kimi")
_FIRST_EVENT_TOKENS = 16  # a producer may add the count of a stream's first event to the final one


def read_call(
    fact: Fact, reader: Reader, span: SpanData, keys: KeyProfile, numbers: NumberReader, *, failed: bool
) -> Content | None:
    """Sets the fact's role and its call, and returns the call's messages."""
    fact.role = role = reader.role(span)
    if role == "model":
        fact.model_call = call = read_model_call(reader, span, keys, numbers)
        content = _NO_CONTENT if call.embedding else span.content or reader.model_content(span, call)
        # The meter has read the answer's bill itself.
        _check_against_answer(call, span, None if call.rank == RANK_METER else content.result, failed=failed)
        if not (span.content or call.rank == RANK_METER or (call.raw_usage and call.raw_usage.units)):
            was_parsed = content.result is not None
            note_cut_values(call, span.attributes, reader.answer_names, has_usage=False, was_parsed=was_parsed)
            if keys.tools or call.guesses_tools:
                _guess_tools(call, reader, span, keys, content.result)
        return content
    if role == "tool":
        fact.tool_call = reader.tool_call(span)
        return span.content or Content(result=reader.tool_message(span))
    if role != "other":
        if total := reader.declared_total(span, numbers):
            _complete(total, reader, span, keys, numbers)
            fact.model_call = total
        fact.replies = reader.replies(span, numbers)
    return None


def read_model_call(reader: Reader, span: SpanData, keys: KeyProfile, numbers: NumberReader) -> ModelCallFact:
    call = reader.model_call(span, numbers)
    _complete(call, reader, span, keys, numbers)
    return call


def _complete(call: ModelCallFact, reader: Reader, span: SpanData, keys: KeyProfile, numbers: NumberReader) -> None:
    """Adds what the reader left: counts under keys that it does not know, the raw response and the price's terms."""
    attributes = span.attributes
    counts, objects = left_over(reader, span, keys) if keys.counts or keys.values or span.events else ({}, [])
    trust, api = reader.trust(span), api_of(call.provider, call.response_model or call.request_model)
    exclusive, further_keys = bool(api & trust.input_as_sent), counts.keys()
    stated, output = call.usage, call.usage.output
    if call.embedding and stated.input is None:
        stated.input = numbers.count(attributes.get("gen_ai.usage.total_tokens"))
    if counts or exclusive or _is_exceeded_by_a_part(stated):
        counts = take_counts(stated, counts, input_leaves_out_cache=exclusive)
    if keys.has_host:
        call.host = _host_of(str(first_of(attributes, HOST_KEYS) or "")[:300])
    if stated.output == output:
        add_reasoning(call, span, trust, api, further_keys)
    if keys.terms:
        _read_terms(call, attributes, keys.terms)
    if reply := reader.response(span, numbers) or (objects and _response_among(objects, attributes, stated)):
        _adopt_if_its_own(call, reply)
    if call.raw_usage and (trust.copies_usage or _is_a_providers(call.raw_usage, reply or None)):
        call.blind_to_cache_reads = call.blind_to_cache_writes = False
    else:
        doubt_the_cache(call, trust, api)
    if call.charge_nanos is None and keys.has_cost and not reader.estimates_cost:
        _read_charge(call, attributes)
    if keys.has_declared:
        _read_declared_terms(call, attributes, numbers)
    if call.raw_usage:
        _fill_in(call.raw_usage, stated)
    usage = call.raw_usage or stated
    if counts or objects or call.unread:
        _keep_unread(call, usage, counts, objects)
        take_reasoning_from_total(call, api)
    if reader.response_names and not call.raw_usage:
        note_cut_values(call, attributes, reader.response_names, has_usage=True)
    # A whole usage object marks a replay, and a log record is not timed.
    if trust.sees_replays and not (call.raw_usage and trust.copies_usage) and not span.record:
        call.took_no_time = took_no_time(call, span, trust)
    if span.dropped_attributes and not call.raw_usage:  # a cache figure may be among them
        call.blind_to_cache_reads = call.blind_to_cache_writes = usage.cache_read is None
        call.partial = call.partial or (exclusive and usage.cache_read is None)
    may_have_cached = exclusive or call.partial or numbers.anomalies or not usage.input
    if not may_have_cached and (usage.input or 0) < smallest_cached_prompt(call.response_model or call.request_model):
        call.blind_to_cache_reads = call.blind_to_cache_writes = False


def _is_a_providers(raw: Usage, reply: Reply | None) -> bool:
    """True unless a usage object may be a framework's extract, which has the input and the output and no more."""
    return (
        raw.cache_read is not None or raw.cache_write is not None or bool(reply and (reply.response_id or reply.model))
    )


def _guess_tools(call: ModelCallFact, reader: Reader, span: SpanData, keys: KeyProfile, answer: Message | None) -> None:
    """Counts a unit that has no rate, where a provider's tool was offered or run and the span cannot say how often."""
    if call.raw_usage or call.rank or call.usage.units or call.cut_value or not call.usage.output:
        call.guesses_tools = False
    elif call.guesses_tools or (
        reader.hides_tools(span, answer) and any(names_providers_work(span.attributes[key]) for key in keys.tools)
    ):
        call.guesses_tools, call.usage.units = True, {UNKNOWN_TOOL: 1}


def _check_against_answer(model_call: ModelCallFact, span: SpanData, answer: Message | None, *, failed: bool) -> None:
    """Count the provider's own tools, and forget counts that no answered call can have."""
    usage = model_call.raw_usage or model_call.usage
    if answer and (answer.provider_tools or answer.tool_calls) and not (model_call.raw_usage and usage.units):
        requested = (unit_of_request(call.id, call.name, call.arguments) for call in answer.tool_calls)
        add_provider_tools(usage, [*answer.provider_tools, *filter(None, requested)])
    if failed or model_call.cache_hit:
        return
    if usage.input == 0:
        usage.input, usage.output = None, usage.output or None
    elif usage.output == 0 and answer and (answer.text or answer.tool_calls):
        usage.output = None
    elif "gen_ai.request.max_tokens" in span.attributes and _exceeds_its_limit(model_call, span.attributes):
        # The running totals of a stream's chunks were added up, so even the input is too high.
        model_call.unread = {"gen_ai.usage.output_tokens above gen_ai.request.max_tokens": usage.output or 0}
        model_call.usage = Usage()
    elif model_call.output_may_be_high and model_call.finish_reason in ("length", "max_tokens") and not usage.units:
        limit = positive(span.attributes.get("gen_ai.request.max_tokens"))
        if limit and 0 < (usage.output or 0) - limit <= _FIRST_EVENT_TOKENS:
            usage.output = int(limit)


def _is_exceeded_by_a_part(usage: Usage) -> bool:
    cached = (usage.cache_read or 0) + (usage.cache_write or 0)
    return cached > (usage.input or 0) or (usage.reasoning or 0) > (usage.output or 0)


def _response_among(objects: list[tuple[str, CountsByKey]], attributes: Attributes, stated: Usage) -> Reply | None:
    """Finds the provider's response under a key that no reader knows. Its counts must be the span's own."""
    for key in dict(objects):
        body = mapping(parsed(attributes.get(key)))
        reply = read_response(body, NumberReader())
        # Only in Anthropic's and Bedrock's own forms is an input sure to leave out the cache.
        inputs = input_variants(reply.usage) if "stop_reason" in body or "stopReason" in body else {reply.usage.input}
        if stated.input and stated.input in inputs and stated.output in output_variants(reply.usage):
            return reply
    return None


def _adopt_if_its_own(call: ModelCallFact, reply: Reply) -> None:
    """Takes a raw response's figures unless both its counts contradict the span's.

    An answer's text can look like a response. A stream's response may hold only the usage of its first event.
    """
    stated, raw = call.usage, reply.usage
    whole = with_passes(raw, reply.passes)
    if raw.input is not None and stated.input and stated.output:
        same_input = stated.input in input_variants(raw) | input_variants(whole)
        if not same_input and stated.output not in output_variants(raw) | output_variants(whole):
            call.unread = {"the response's input tokens": raw.input}
            return
        if stated.input > (whole.input or 0):
            raw.input = stated.input
        if stated.output > (whole.output or 0):
            raw.output = stated.output
    adopt(call, reply)


def _fill_in(raw: Usage, stated: Usage) -> None:
    for name in COUNT_FIELDS:
        if getattr(raw, name) is None:
            setattr(raw, name, getattr(stated, name))
    if stated.units:
        raw.units = stated.units | (raw.units or {})
    raw.by_modality = raw.by_modality or stated.by_modality


def _keep_unread(
    call: ModelCallFact, usage: Usage, counts: CountsByKey, objects: list[tuple[str, CountsByKey]]
) -> None:
    whole = with_passes(usage, call.passes)
    unread = not_restating(whole, not_restating(usage, counts))
    for key, found in objects:
        for known in (usage, whole, *(one.usage for one in call.passes or ())):
            found = not_restating(known, found)
        unread |= {f"{key}: {path}": count for path, count in found.items()}
    call.unread = bounded(unread | (call.unread or {})) or None


@lru_cache(maxsize=256)
def _host_of(address: str) -> str | None:
    """Returns the host in an address, which producers write as a name, a name with a port, or a whole URL."""
    try:
        return label(urlsplit(address if "//" in address else f"//{address}").hostname)
    except ValueError:
        return None


def _read_charge(call: ModelCallFact, attributes: Attributes) -> None:
    """Reads the charge, which only OpenRouter states. A cost of 0 is what producers write where they have none."""
    if is_openrouter(call.provider, call.host):
        call.charge_nanos = next(filter(None, (nanos_of(attributes.get(name)) for name in COST_KEYS)), None)


def _read_declared_terms(call: ModelCallFact, attributes: Attributes, numbers: NumberReader) -> None:
    usage = call.raw_usage or call.usage
    keys = [key for key in attributes if key.startswith(names.UNIT_PREFIX) and key != names.CACHE_WRITE_1H_TOKENS]
    for key in keys[:MAX_UNITS]:
        unit, count = label(key.removeprefix(names.UNIT_PREFIX)), positive(attributes[key])
        if unit and unit.endswith("text_tokens"):
            usage.by_modality = True
        elif unit and count and count <= MAX_COUNT:
            usage.units = {**(usage.units or {}), unit: count}
    call.region = label(attributes.get(names.REGION)) or call.region
    if (charge := nanos_of(attributes.get(names.CHARGE_USD))) is not None:
        call.charge_nanos = charge
    passes = listed_passes(attributes.get(names.PASSES), lambda one: read_usage(mapping(one.get("usage")), numbers)[0])
    call.passes = passes or call.passes


def _exceeds_its_limit(call: ModelCallFact, attributes: Attributes) -> bool:
    usage, limit = call.usage, positive(attributes["gen_ai.request.max_tokens"])
    if call.raw_usage or call.partial_if_tools_below or call.passes or usage.units or not limit:
        return False
    streamed = boolean(attributes.get("gen_ai.request.stream", attributes.get("llm.is_streaming")))
    hides_reasoning = usage.reasoning is None and _REASONS_BEYOND_THE_LIMIT.search((call.request_model or "").lower())
    if streamed is False or (hides_reasoning and not streamed):
        return False
    allowed = limit * (positive(attributes.get("gen_ai.request.choice.count")) or 1)
    return (usage.output or 0) - (usage.reasoning or 0) > allowed + _FIRST_EVENT_TOKENS * call.output_may_be_high


def _read_terms(call: ModelCallFact, attributes: Attributes, keys: TermKeys) -> None:
    """Reads the tier, the region and a gateway's cache hit, under whichever keys the producer gives them."""
    for key, term in keys:
        value = str(attributes[key]).lower().rpartition(".")[2]  # an enum's member may come with its class
        if term == "inference geo":
            call.region = call.region or label(value)
        elif "cache" in term:
            call.may_be_replayed |= value in ("true", "hit")
        elif term == "speed":
            if value == "fast" and "claude" in f"{call.request_model} {call.response_model}":
                call.service_tier = "fast"
        elif term.endswith("batch"):
            if boolean(value) and is_ai(key):
                call.service_tier = call.service_tier or "batch"
        elif _SELLERS_TIERS.fullmatch(value):
            call.service_tier = call.service_tier or value
