"""Stage 5: noting signs of usage on a span that is no model call, so that an unknown producer leaves a gap.

`accounting/calls/usage_checks.py` later drops the signs that counted calls explain.
"""

import re
from collections.abc import Iterable, Iterator

from spanledger.ledger.dialects.payloads.counts import (
    MAX_KEY_CHARS,
    CountsByKey,
    bounded,
    may_hold_usage,
    names_usage,
    short_key,
    usage_objects,
)
from spanledger.ledger.dialects.payloads.vocabulary import Strength, is_ai, meaning_of, words_of
from spanledger.ledger.dialects.producers import batches
from spanledger.ledger.dialects.producers.conventions import MODEL_OPERATIONS, Reader
from spanledger.ledger.dialects.producers.meter import BATCH_NEWS
from spanledger.ledger.dialects.stages.keys import KeyProfile, left_over, profile_without_reader
from spanledger.ledger.dialects.values import positive
from spanledger.ledger.facts import Fact, UsageSign
from spanledger.ledger.spans import Attributes, SpanData

MAX_OBJECTS = 16
MAX_LABELS = 8

_MODEL_NAME = re.compile(
    r"\b(gpt-|o[134]\b|claude|gemini|llama|mi[sx]tral|deepseek|qwen|grok|command-|nova-[a-z2]"
    r"|whisper|tts-|text-embed)",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"(^| )(model( name| id)?|provider( name)?|system|vendor|operation( name)?|response id|service tier)$"
)
_MODEL_SPAN_NAME = re.compile(rf"({'|'.join(MODEL_OPERATIONS)})( |$)|.*(Chat|Completion|LLM|llm)")
_NOT_ABOUT_MODELS = re.compile(
    r"\b(rate ?limit\w*|limiter|throttl\w+|bucket|o?auth[nz]?|authenticat\w+|login|jwt|tokeni[sz]\w+|count tokens)\b"
)
_PERHAPS_OTHER_TOKENS = re.compile(r"\b(tokens?|quota|authori[sz]\w+|verify|acquire|lex\w*|pars\w+)\b")


def may_show_usage(attributes: Attributes, events: Iterable[Attributes] = (), *, lost_some: bool = False) -> bool:
    """A quick test for span hooks. It may say yes where `find_signs` finds nothing."""
    for one in (attributes, *events):
        keys = profile_without_reader(one)
        if keys.answers or (keys.is_ai and (keys.models or lost_some)) or (keys.models and keys.has_request):
            return True
        if may_have_counts(one, keys):
            return True
    return False


def may_have_counts(attributes: Attributes, keys: KeyProfile) -> bool:
    return any(positive(attributes[key]) for key in keys.counts) or any(
        may_hold_usage(key, attributes[key]) and usage_objects(key, attributes[key]) for key in keys.values
    )


def find_signs(fact: Fact, reader: Reader, span: SpanData, keys: KeyProfile) -> None:
    may_have_some = keys.may_have_signs or span.events or span.dropped_attributes
    if may_have_some and not reader.is_free(span) and (signs := tuple(_signs(fact, reader, span, keys))):
        fact.signs = signs
        if not span.record:  # in a log, any value may be text
            labels = ((key, value) for key, value in span.attributes.items() if _LABEL.search(" ".join(words_of(key))))
            kept = {short_key(key): short_key(value) for key, value in labels if isinstance(value, str)}
            fact.sign_labels = dict(sorted(kept.items())[:MAX_LABELS]) or None
    fact.signs += reader.stated_signs(span)
    if BATCH_NEWS in span.attributes:
        fact.batch = batches.unpacked(span.attributes[BATCH_NEWS])
        if fact.batch is None:
            fact.signs += (UsageSign("job", {"news of a batch that was damaged on its way": 0}),)


def _signs(fact: Fact, reader: Reader, span: SpanData, keys: KeyProfile) -> Iterator[UsageSign]:
    counts, objects = left_over(reader, span, keys)
    if fact.model_call:  # a declared total, whose counts have been dealt with
        counts = {}
    elif reader.has_usage(span):
        counts |= {key: count for key in reader.usage_keys if (count := positive(span.attributes.get(key)))}
    if counts or objects:
        needed = _strength_needed(span, keys)
        if any((meaning := meaning_of(key)) and meaning.strength >= needed for key in counts):
            yield _sign("counts", counts)
        for key, found in objects[-MAX_OBJECTS:] if needed < Strength.AI else ():
            if fact.role != "tool" or names_usage(key):  # a tool's result is a message's text
                yield _sign("object", found, key)
    if fact.model_call or fact.failure or fact.interrupted or fact.role == "tool" or keys.is_database:
        return
    may_be_a_call = fact.role != "agent" and not reader.states_its_kind(span)
    if marks := _marks(span, keys, may_be_a_call=may_be_a_call) if may_be_a_call or fact.role == "agent" else ():
        yield UsageSign("marks", dict.fromkeys(map(short_key, marks[:MAX_LABELS]), 0))
    elif (
        may_be_a_call
        and span.dropped_attributes
        and (keys.is_ai or keys.has_request or _MODEL_SPAN_NAME.match(span.name))
    ):
        yield UsageSign("dropped_attributes", {"dropped attributes": span.dropped_attributes})


def _strength_needed(span: SpanData, keys: KeyProfile) -> Strength:
    name = " ".join(words_of(span.name))
    if keys.is_database or _NOT_ABOUT_MODELS.search(name):
        return Strength.AI
    if any(is_ai(key) or _MODEL_NAME.search(str(span.attributes[key])[:MAX_KEY_CHARS]) for key in keys.models):
        return Strength.VAGUE
    if keys.is_ai:
        return Strength.BARE
    if span.record or keys.has_other_tokens or _PERHAPS_OTHER_TOKENS.search(name):
        return Strength.CLEAR
    return Strength.AMOUNT if keys.is_web else Strength.BARE


def _marks(span: SpanData, keys: KeyProfile, *, may_be_a_call: bool) -> list[str]:
    """Returns the keys that mark a model call: any that only models have, or a known model by a request or answer."""
    named = {key: value for key in keys.models if isinstance(value := span.attributes[key], str) and value}
    marks = [key for key in named if is_ai(key)]
    if may_be_a_call:
        marks += [key for key in keys.answers if is_ai(key) and span.attributes[key]]
        if keys.answers or keys.has_request:
            marks += [key for key, name in named.items() if _MODEL_NAME.search(name) and key not in marks]
    return marks


def _sign(kind: str, counts: CountsByKey, attribute: str | None = None) -> UsageSign:
    sign = UsageSign(kind, bounded(counts), attribute and short_key(attribute))  # type: ignore[arg-type]
    for key, count in counts.items():
        if (meaning := meaning_of(key)) and meaning.kind in ("input", "output", "total"):
            setattr(sign, meaning.kind, max(count, getattr(sign, meaning.kind) or 0))
    return sign
