"""What a span's keys alone decide. A producer writes the same few sets of keys, so each set is worked out once."""

import re
from dataclasses import dataclass
from functools import lru_cache

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.call_terms import TermKeys, term_keys
from spanledger.ledger.dialects.convention import PLAIN_KEYS, Reader
from spanledger.ledger.dialects.graph_nodes import NODE_KEYS
from spanledger.ledger.dialects.signs.usage_objects import holds_text
from spanledger.ledger.dialects.signs.vocabulary import is_ai, meaning_of, words_of
from spanledger.ledger.spans import Attributes

HOST_KEYS = ("server.address", "gen_ai.openai.api_base", "url.full")
COST_KEYS = ("gen_ai.usage.total_cost", "gen_ai.usage.cost")

_READ_ON_ANY_SPAN = ("session.id", "error.type", names.USER_ID, *NODE_KEYS)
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


@dataclass(frozen=True, slots=True)
class Shape:
    counts: tuple[str, ...]
    """The keys that the reader leaves and that name usage."""
    values: tuple[str, ...]
    """Those that it leaves and whose values may hold a usage object."""
    models: tuple[str, ...]
    answers: tuple[str, ...]
    terms: TermKeys
    is_blank: bool
    """Nothing in it is read or searched, as in most web and database spans."""
    may_have_signs: bool
    has_request: bool
    has_declared: bool
    has_node: bool
    has_host: bool
    has_cost: bool
    is_ai: bool
    is_database: bool
    is_web: bool
    has_other_tokens: bool
    """Its keys speak of credentials or of a rate limit."""


def shape_of(reader: Reader, attributes: Attributes) -> Shape:
    keys = tuple(attributes)
    return (_shape if len(keys) <= _MAX_CACHED_KEYS else _shape.__wrapped__)(reader, keys)


@lru_cache(maxsize=2048)
def _shape(reader: Reader, keys: tuple[str, ...]) -> Shape:
    spelt = {key: " ".join(words_of(key)) for key in keys if not key.startswith(names.PREFIX)}
    left = [key for key in spelt if key not in reader.taken_keys and not key.startswith(reader.other_prefixes)]
    values = tuple(key for key in left if key not in PLAIN_KEYS and not _NO_OBJECT.match(key) and not holds_text(key))
    models = tuple(key for key, words in spelt.items() if _NAMES_A_MODEL.search(words))
    answers = tuple(key for key, words in spelt.items() if _ANSWER.search(words))
    may_have_signs = bool(values or models or answers) or any(map(meaning_of, spelt))
    is_read = any(key.startswith(("gen_ai.", names.PREFIX)) or key in _READ_ON_ANY_SPAN for key in keys)
    return Shape(
        counts=tuple(key for key in left if meaning_of(key)),
        values=values,
        models=models,
        answers=answers,
        terms=term_keys(spelt),
        is_blank=type(reader) is Reader and not (may_have_signs or is_read),
        may_have_signs=may_have_signs,
        has_request=any(map(_REQUEST.search, spelt.values())),
        has_declared=len(spelt) < len(keys) or names.USER_ID in spelt,
        has_node=not spelt.keys().isdisjoint(NODE_KEYS),
        has_host=not spelt.keys().isdisjoint(HOST_KEYS),
        has_cost=not spelt.keys().isdisjoint(COST_KEYS),
        is_ai=any(map(is_ai, spelt)),
        is_database=any(key.startswith("db.") for key in keys),
        is_web=any(key.startswith(("http.", "rpc.", "messaging.", "url.")) for key in keys),
        has_other_tokens=any(map(_OF_OTHER_TOKENS.search, spelt.values())),
    )
