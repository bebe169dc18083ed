"""What an attribute's key says, judged by its words alone, so that it holds for producers that we do not know."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+[a-z]*")
_RUN_TOGETHER = re.compile(r"(?<=[a-z])(tokens|token(?=count))")
_LONGEST_KEY = 200


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


AI_WORDS = word_set("llm llms genai ai gpt openai anthropic claude gemini bedrock ollama embedding embeddings tts")
_TOKENS = word_set("tokens toks tok tkns")
_USAGE = word_set("usage billed billable")
_INPUT = word_set("input inputs prompt in sent request evaluated")
_OUTPUT = word_set("output outputs completion out candidates generated response received predicted")
_CLEAR_SIDES = (_INPUT | _OUTPUT) - word_set("in out sent received request response")
_CACHE, _WRITE = word_set("cache cached"), word_set("write writes written creation create")
_REASONING = word_set("reasoning thinking thoughts thought")
_MODALITIES = word_set("audio image video")
_LIFETIMES = word_set("5m 30m 1h 1hr 12h")
_AMOUNTS = word_set("total used consumed spent") | _USAGE
_FILLER = (
    _TOKENS
    | _AMOUNTS
    | AI_WORDS
    | word_set(
        "token count counts num n number of detail details units metadata model gen content eval read reads hit hits"
    )
    | word_set("inference ephemeral ttl above modality")
)
_KNOWN = _FILLER | _INPUT | _OUTPUT | _CACHE | _WRITE | _REASONING | _MODALITIES | _LIFETIMES | {"text"}

# These words rule a key out. They name settings, limits, rates, credentials, and tokens of other kinds.
_NO_USAGE = word_set(
    "max maximum min minimum limit limits budget remaining reset rate ratelimit ratelimiter limiter bucket quota"
    " available capacity left window threshold allowed allowance reserved requested granted refill balance"
    " settings config options params parameter parameters header headers"
    " estimate estimated estimates approx approximate expected saved savings"
    " per second ttft latency ms avg average mean percent percentage pct ratio utilization"
    " auth oauth oauth2 oidc saml mfa otp csrf xsrf jwt bearer secret credential credentials expires expiry expired"
    " expiration issued revoked rotated tokenizer tokeniser lexer"
)
# These rule a key out too, unless it ends as a model's count does: `sql_agent.prompt_tokens`.
_OTHER_SUBJECTS = word_set(
    "target time first access refresh age id ids index offset version length len size active deleted"
    " cpu memory mem disk heap gpu bytes storage db sql pool network net bandwidth filesystem fs battery"
    " parser analyzer graphql wallet erc security device push fcm apns semaphore lock retry"
)
_ENDS_AS_A_MODELS = re.compile(
    r"\b(prompt|completion|input|output|reasoning|embedding|llm( usage)?( total)?) (tokens|token count)$"
)
_COST = word_set("cost costs usd price credits ticks")
_RUNNING = word_set("cumulative running session conversation daily monthly lifetime accumulated")
_WITHIN_THE_TOTALS = word_set("prediction uncached miss no non fresh")
_PIECES_OF_A_PROMPT = word_set(
    "system history context document documents chunk chunks message messages query retrieved"
)
_PIECES_OF_A_PROMPT |= word_set("tool tools schema result user question answer established")
_KINDS_OF_SEARCH = {"file": "storage_searches", "units": "rerank_searches", "x": "social_searches"}
_OTHER_TOOLS = word_set("maps grounding code sources connector connectors")
_COUNTS_OF_CALLS = word_set("requests calls steps turns iterations retries")


class Strength(IntEnum):
    """How strongly a key suggests that its number is a model's usage."""

    VAGUE = -1
    """The key could name the usage of anything."""
    BARE = 0
    """The key says only "tokens"."""
    AMOUNT = 1
    """The key names tokens that were used."""
    CLEAR = 2
    """The key names input, output or a part of them."""
    AI = 3
    """The key has a word that only models have."""


class Meaning(NamedTuple):
    kind: str
    """A field of `Usage`, a unit, "total", "tool_prompt", "text", "cache_write_5m", "other" for an unknown count,
    "part" for one that lies within the totals, or "loose" for one that need not match any call."""
    strength: Strength


@lru_cache(maxsize=8192)
def words_of(key: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(_RUN_TOGETHER.sub(r" \1 ", key[-_LONGEST_KEY:])))


def is_ai(key: str) -> bool:
    return not AI_WORDS.isdisjoint(words_of(key))


@lru_cache(maxsize=8192)
def meaning_of(key: str) -> Meaning | None:
    """Returns what a number under this key counts, or None if it is no sign of usage."""
    words = set(words_of(key))
    if not words.isdisjoint(_NO_USAGE) or key.startswith(("gen_ai.request.", "llm.request.")) or "count_tokens" in key:
        return None
    if not words.isdisjoint(_OTHER_SUBJECTS) and not _ENDS_AS_A_MODELS.search(" ".join(words_of(key))):
        return None
    names_ai, is_usage = not words.isdisjoint(AI_WORDS), not words.isdisjoint(_USAGE)
    # A count of searches may lie among the details of tokens, whose name says nothing of it.
    own_words = set(words_of(key.rpartition("tokens_details.")[2]))
    if unit := _separate_unit(own_words, in_usage=is_usage):
        is_stated = is_usage or "requests" in words
        return Meaning(unit, (Strength.AI if names_ai else Strength.AMOUNT) if is_stated else Strength.VAGUE)
    is_clear = not words.isdisjoint(_CLEAR_SIDES | _REASONING)
    names_tokens = not words.isdisjoint(_TOKENS) or (
        "token" in words and (is_clear or not words.isdisjoint(_AMOUNTS | {"count", "counts", "num"}))
    )
    if not (
        names_tokens
        or {"eval", "count"} <= words
        or ".usage." in key
        or (names_ai and words & {"cost", "usd"})
        or (is_usage and (names_ai or is_clear or words & {"in", "out", "total"}))
    ):
        return None
    is_clear = is_clear or not words.isdisjoint(_CACHE | _INPUT | _OUTPUT | {"eval"})
    is_amount = names_tokens and not words.isdisjoint(_AMOUNTS)
    unclear = Strength.AMOUNT if is_amount else Strength.BARE if names_tokens else Strength.VAGUE
    strength = Strength.AI if names_ai else Strength.CLEAR if is_clear else unclear
    if not words.isdisjoint(_COST | _RUNNING | _COUNTS_OF_CALLS):
        return Meaning("loose", strength)
    return Meaning(_kind_of_tokens(_last_words(key), in_usage=is_usage or "token_count." in key), strength)


def _separate_unit(words: set[str], *, in_usage: bool) -> str | None:
    if words & (_TOKENS | _COST) or "token" in words:
        return None
    is_counted = in_usage or ("web" in words and words & {"requests", "count", "calls"})
    if words & {"search", "searches"} and is_counted and not words & {"result", "results"}:
        return next((unit for word, unit in _KINDS_OF_SEARCH.items() if word in words), "web_searches")
    if not in_usage:
        return None
    if words & {"characters", "chars", "character"}:
        return "part" if words & _OUTPUT else "input_characters"
    if words & {"seconds", "duration"}:
        return "audio_seconds" if "audio" in words else "loose"
    if words & _OTHER_TOOLS and words & {"requests", "calls", "used", "count"}:
        return "maps_searches" if "maps" in words else "code_executions" if "code" in words else UNKNOWN_TOOL
    if "fetch" in words:
        return "part"  # fetching a page costs only its tokens
    return "images" if "images" in words and not words & _INPUT else None


def _last_words(key: str) -> list[str]:
    """Returns a key's words without the producer's prefix: all after "usage", or else from the first known segment."""
    words = words_of(key)
    if "usage" in words[:-1]:
        return list(words[len(words) - words[::-1].index("usage") :])
    segments = [words_of(segment) for segment in re.split(r"[.:/]", key)]
    first = next((at for at, segment in enumerate(segments) if _KNOWN.intersection(segment) - AI_WORDS - {"gen"}), 0)
    return [word for segment in segments[first:] for word in segment]


def _kind_of_tokens(ordered: list[str], *, in_usage: bool) -> str:
    words = set(ordered)
    if words & _WITHIN_THE_TOTALS:
        return "part"
    if {"tool", "use"} <= words and words - {"tool", "use"} <= _KNOWN:
        return "part" if words & (_MODALITIES | {"text"}) else "tool_prompt"
    if "citation" in words:
        return "output_citation_tokens"
    if unknown := words - _KNOWN:
        return "part" if not in_usage and unknown & _PIECES_OF_A_PROMPT else "other"
    side = next(
        ("input" if word in _INPUT else "output" for word in reversed(ordered) if word in _INPUT | _OUTPUT), None
    )
    modality = next(iter(words & _MODALITIES), None)
    if lifetime := next(iter(words & _LIFETIMES), None):
        return {"1h": "cache_write_1h", "1hr": "cache_write_1h", "12h": "cache_write_12h_tokens"}.get(
            lifetime, "cache_write_5m"
        )
    if "text" in words:
        return "text"
    if words & _CACHE:
        if words & _WRITE:
            return "part" if modality else "cache_write"
        return f"cache_{modality}_read_tokens" if modality else "cache_read"
    if words & _REASONING:
        return "reasoning"
    if modality:
        return f"{side}_{modality}_tokens" if side else "other"
    return side or ("output" if "eval" in words else "total")
