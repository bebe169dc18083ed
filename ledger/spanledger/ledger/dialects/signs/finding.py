"""What is left of a span once its reader has taken what it knows."""

import re
from collections.abc import Iterable, Iterator

from spanledger.ledger.dialects.convention import MODEL_OPERATIONS, Reader
from spanledger.ledger.dialects.signs.shapes import Shape, shape_of
from spanledger.ledger.dialects.signs.usage_objects import CountsByKey, may_hold_usage, names_usage, usage_objects
from spanledger.ledger.dialects.signs.vocabulary import Strength, is_ai, meaning_of, words_of
from spanledger.ledger.dialects.values import positive
from spanledger.ledger.facts import Fact, Sign
from spanledger.ledger.spans import Attributes, SpanData
from spanledger.ledger.text import storable

MAX_COUNTS = 32
MAX_OBJECTS = 16
MAX_LABELS = 8
MAX_KEY_CHARS = 128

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

# Readers take nothing from events, and nothing from a span that they do not know for a call.
_NO_READER = Reader()
_NO_READER.taken_keys = frozenset()

LeftOver = tuple[CountsByKey, list[tuple[str, CountsByKey]]]
"""The counts that no reader took, and the usage objects with the key of the value that holds each."""


def left_over(reader: Reader, span: SpanData, shape: Shape) -> LeftOver:
    found: LeftOver = {}, []
    _search(found, reader, span, span.attributes, shape)
    for event in span.events:
        _search(found, reader, span, event.attributes, shape_of(_NO_READER, event.attributes))
    return found


def _search(found: LeftOver, reader: Reader, span: SpanData, attributes: Attributes, shape: Shape) -> None:
    counts, objects = found
    for key in shape.counts:
        if count := positive(attributes[key]):
            counts[key] = count
    for key in shape.values:
        if may_hold_usage(key, value := attributes[key]) and not reader.repeats_its_calls(span, value):
            objects += [(key, one) for one in usage_objects(key, value)]


def may_show_usage(attributes: Attributes, events: Iterable[Attributes] = (), *, lost_some: bool = False) -> bool:
    """A quick test for span hooks. It may say yes where `find_signs` finds nothing."""
    for one in (attributes, *events):
        keys = shape_of(_NO_READER, one)
        if keys.answers or (keys.is_ai and (keys.models or lost_some)) or (keys.models and keys.has_request):
            return True
        if any(positive(one[key]) for key in keys.counts):
            return True
        if any(may_hold_usage(key, one[key]) and usage_objects(key, one[key]) for key in keys.values):
            return True
    return False


def find_signs(fact: Fact, reader: Reader, span: SpanData, keys: Shape) -> None:
    """Of a span that is no model call."""
    if not reader.is_free(span) and (signs := tuple(_signs(fact, reader, span, keys))):
        labels = ((key, value) for key, value in span.attributes.items() if _LABEL.search(" ".join(words_of(key))))
        kept = {_short(key): _short(value) for key, value in labels if isinstance(value, str)}
        fact.signs, fact.sign_labels = signs, dict(sorted(kept.items())[:MAX_LABELS]) or None


def _signs(fact: Fact, reader: Reader, span: SpanData, keys: Shape) -> Iterator[Sign]:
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
        yield Sign("marks", dict.fromkeys(map(_short, marks[:MAX_LABELS]), 0))
    elif (
        may_be_a_call
        and span.dropped_attributes
        and (keys.is_ai or keys.has_request or _MODEL_SPAN_NAME.match(span.name))
    ):
        yield Sign("dropped_attributes", {"dropped attributes": span.dropped_attributes})


def _strength_needed(span: SpanData, keys: Shape) -> Strength:
    name = " ".join(words_of(span.name))
    if keys.is_database or _NOT_ABOUT_MODELS.search(name):
        return Strength.AI
    if any(is_ai(key) or _MODEL_NAME.search(str(span.attributes[key])[:MAX_KEY_CHARS]) for key in keys.models):
        return Strength.VAGUE
    if keys.is_ai:
        return Strength.BARE
    if keys.has_other_tokens or _PERHAPS_OTHER_TOKENS.search(name):
        return Strength.CLEAR
    return Strength.AMOUNT if keys.is_web else Strength.BARE


def _marks(span: SpanData, keys: Shape, *, may_be_a_call: bool) -> list[str]:
    """A model's name under a key that only models have, or a known name beside a request or an answer."""
    named = {key: value for key in keys.models if isinstance(value := span.attributes[key], str) and value}
    marks = [key for key in named if is_ai(key)]
    if may_be_a_call:
        marks += [key for key in keys.answers if is_ai(key) and span.attributes[key]]
        if keys.answers or keys.has_request:
            marks += [key for key, name in named.items() if _MODEL_NAME.search(name) and key not in marks]
    return marks


def _sign(kind: str, counts: CountsByKey, attribute: str | None = None) -> Sign:
    sign = Sign(kind, bounded(counts), attribute and _short(attribute))  # type: ignore[arg-type]
    for key, count in counts.items():
        if (meaning := meaning_of(key)) and meaning.kind in ("input", "output", "total"):
            setattr(sign, meaning.kind, max(count, getattr(sign, meaning.kind) or 0))
    return sign


def bounded(counts: CountsByKey) -> CountsByKey:
    largest = sorted(counts.items(), key=lambda item: -item[1])[:MAX_COUNTS]
    return {_short(key): count for key, count in sorted(largest)}


def _short(text: str) -> str:
    return storable(text[:MAX_KEY_CHARS])
