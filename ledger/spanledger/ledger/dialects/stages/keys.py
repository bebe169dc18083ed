"""Stage 1: sorting a span's attributes by their keys, so that later stages look only where something may be.

A producer writes the same few sets of keys again and again, so each set is sorted once.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads.counts import (
    CountsByKey,
    holds_text,
    may_hold_usage,
    usage_objects,
)
from spanledger.ledger.dialects.payloads.cut_values import TOOL_KEYS
from spanledger.ledger.dialects.payloads.vocabulary import is_ai, meaning_of, words_of
from spanledger.ledger.dialects.producers.conventions import PLAIN_KEYS, Reader
from spanledger.ledger.dialects.values import positive
from spanledger.ledger.spans import Attributes, SpanData

NODE_NAME = "langgraph_node"
# Each instrumentor passes LangChain's metadata on under a prefix of its own, or whole as JSON.
FLAT_NODE_KEYS = tuple(
    f"{prefix}.{NODE_NAME}"
    for prefix in ("traceloop.association.properties", "langsmith.metadata", "langfuse.observation.metadata")
)
_NODE_KEYS = (*FLAT_NODE_KEYS, "metadata")
HOST_KEYS = ("server.address", "gen_ai.openai.api_base", "url.full")
COST_KEYS = ("gen_ai.usage.total_cost", "gen_ai.usage.cost")

_READ_ON_ANY_SPAN = ("session.id", "error.type", names.USER_ID, *_NODE_KEYS)
_MAX_CACHED_KEYS = 160  # a sender can make up any number of keys, which must not stay in memory
# Known attributes that are names, numbers or settings. A body is not among them.
_NO_OBJECT = re.compile(
    r"(http|db|rpc|messaging)\.(?!.*(body|payload|result|response$))"
    r"|(url|net|network|server|client|peer|user_agent|thread|code|asgi)\.|(user|enduser|session)\.id$"
    r"|gen_ai\.(request|agent|workflow)\.|gen_ai\.task\.(id|name|kind|status|parent)|.*(mime_type|span\.kind)$"
    r"|traceloop\.(workflow|entity)\.(name|path)$|.*\.(langgraph|ls|lc)_\w+$"
)
_NAMES_A_MODEL = re.compile(r"(^| )model( name| id)?$")
_ANSWER = re.compile(r"(finish|stop) reasons?$|(^| )completion( \d+ .*)?$|output messages|gen ai response id$")
_REQUEST = re.compile(r"temperature$|(^| )prompts?( \d+ .*)?$|input messages")
_OF_OTHER_TOKENS = re.compile(
    r"\b(rate ?limit\w*|limiter|bucket|remaining|refill|granted|o?auth[nz]?|jwt|oidc|saml|expir\w+|revoked)\b"
)
_TERM = re.compile(
    r"(?:^| )(service tier|traffic type|speed|inference geo|(?<=request )batch|is batch"
    r"|(?<!prompt )cache (?:hit|status)|from cache|(?<=response )cached)$"
)
_OF_THE_APPLICATION = re.compile(r"\b(user|customer|tenant|account|org|organization|subscription|plan)\b")

_TAKES_NOTHING = Reader()
_TAKES_NOTHING.taken_keys = frozenset()

TermKeys = tuple[tuple[str, str], ...]
"""The keys that name a term of the call's price, such as its tier or region, each with that term."""
LeftOver = tuple[CountsByKey, list[tuple[str, CountsByKey]]]
"""The counts that no reader took, and the usage objects with the key of the value that holds each."""


@dataclass(frozen=True, slots=True)
class KeyProfile:
    """What the keys of a span's attributes tell, whatever their values are."""

    counts: tuple[str, ...]
    """The keys that the reader leaves and that name usage."""
    values: tuple[str, ...]
    """The keys that the reader leaves and whose values may hold a usage object."""
    models: tuple[str, ...]
    """The keys that may name a model."""
    answers: tuple[str, ...]
    """The keys that describe a model's answer, such as a finish reason."""
    tools: tuple[str, ...]
    """The keys that define the request's tools."""
    terms: TermKeys
    is_blank: bool
    """True if nothing in the span is read or searched, as in most web and database spans."""
    may_have_signs: bool
    has_request: bool
    has_declared: bool
    """True if the span has a `spanledger.*` attribute or `user.id`."""
    has_node: bool
    has_host: bool
    has_cost: bool
    is_ai: bool
    is_database: bool
    is_web: bool
    has_other_tokens: bool
    """True if the keys speak of credentials or of a rate limit."""


def profile_of(reader: Reader, attributes: Attributes) -> KeyProfile:
    keys = tuple(attributes)
    return (_profile if len(keys) <= _MAX_CACHED_KEYS else _profile.__wrapped__)(reader, keys)


def profile_without_reader(attributes: Attributes) -> KeyProfile:
    """Profiles attributes of which no reader takes any: those of an event, or of a span that no reader recognises."""
    return profile_of(_TAKES_NOTHING, attributes)


@lru_cache(maxsize=2048)
def _profile(reader: Reader, keys: tuple[str, ...]) -> KeyProfile:
    spelt = {key: " ".join(words_of(key)) for key in keys if not key.startswith(names.PREFIX)}
    left = [key for key in spelt if key not in reader.taken_keys and not key.startswith(reader.other_prefixes)]
    values = tuple(key for key in left if key not in PLAIN_KEYS and not _NO_OBJECT.match(key) and not holds_text(key))
    models = tuple(key for key, words in spelt.items() if _NAMES_A_MODEL.search(words))
    answers = tuple(key for key, words in spelt.items() if _ANSWER.search(words))
    may_have_signs = bool(values or models or answers) or any(map(meaning_of, spelt))
    is_read = any(key.startswith(("gen_ai.", names.PREFIX)) or key in _READ_ON_ANY_SPAN for key in keys)
    return KeyProfile(
        counts=tuple(key for key in left if meaning_of(key)),
        values=values,
        models=models,
        answers=answers,
        tools=tuple(filter(TOOL_KEYS.search, spelt)),
        terms=_term_keys(spelt),
        is_blank=type(reader) is Reader and not (may_have_signs or is_read),
        may_have_signs=may_have_signs,
        has_request=any(map(_REQUEST.search, spelt.values())),
        has_declared=len(spelt) < len(keys) or names.USER_ID in spelt,
        has_node=not spelt.keys().isdisjoint(_NODE_KEYS),
        has_host=not spelt.keys().isdisjoint(HOST_KEYS),
        has_cost=not spelt.keys().isdisjoint(COST_KEYS),
        is_ai=any(map(is_ai, spelt)),
        is_database=any(key.startswith("db.") for key in keys),
        is_web=any(key.startswith(("http.", "rpc.", "messaging.", "url.")) for key in keys),
        has_other_tokens=any(map(_OF_OTHER_TOKENS.search, spelt.values())),
    )


def left_over(reader: Reader, span: SpanData, keys: KeyProfile) -> LeftOver:
    found: LeftOver = {}, []
    _search(found, reader, span, span.attributes, keys)
    for event in span.events:
        _search(found, reader, span, event.attributes, profile_without_reader(event.attributes))
    return found


def _search(found: LeftOver, reader: Reader, span: SpanData, attributes: Attributes, keys: KeyProfile) -> None:
    counts, objects = found
    for key in keys.counts:
        if count := positive(attributes[key]):
            counts[key] = count
    for key in keys.values:
        if may_hold_usage(key, value := attributes[key]) and not reader.repeats_its_calls(span, value):
            objects += [(key, one) for one in usage_objects(key, value)]


def _term_keys(spelt: dict[str, str]) -> TermKeys:
    """Returns the keys that name a term of the price. The request's come last, since the answer says what applied."""
    named = [(key, found[1]) for key, words in spelt.items() if (found := _TERM.search(words))]
    named = [(key, term) for key, term in named if not _OF_THE_APPLICATION.search(spelt[key])]
    return tuple(sorted(named, key=lambda pair: "request" in words_of(pair[0])))
