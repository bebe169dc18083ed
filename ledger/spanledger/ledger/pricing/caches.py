"""How each seller's prompt cache works, as data. docs/reference/savings.md has the same in a table."""

import re
from functools import lru_cache
from typing import NamedTuple

_Paths = tuple[str, ...]


class Lifetime(NamedTuple):
    seconds: int
    """How long an entry lasts after the start of the last request that used it."""
    name: str = ""
    """The value by which a request asks for it."""


class Breakers(NamedTuple):
    """The settings whose change loses the cache, by the part from which on it is lost."""

    tools: _Paths = ()
    system: _Paths = ()
    messages: _Paths = ()


class CacheRules(NamedTuple):
    minimum: int
    """The fewest tokens that are cached."""
    lifetime: Lifetime = Lifetime(300)
    longer: Lifetime | None = None
    lifetime_setting: str | None = None
    """Where a request chooses its lifetime, if its markers do not."""
    is_longer_by_default: bool = False
    marker: str | None = None
    """If set, entries exist only where a request has this field. Otherwise any shared prefix is read."""
    marks_the_end: bool = False
    """The seller puts a marker at a request's end, unless that asks it not to."""
    step: int = 1
    """Reads are rounded down to a multiple of this."""
    needs_two_sightings: bool = False
    """A part of a request is stored only once two requests have shared it."""
    keeps_output: bool = False
    is_order_known: bool = True
    """False if the system text may come before the tools."""
    omits_zero: bool = False
    """An answer without a count of cached tokens has read none. Elsewhere, it may just not say."""
    breakers: Breakers = Breakers()
    disputed_minimum: int | None = None
    """A lower minimum that some of the seller's pages give."""


LOOK_BACK = 20
"""How many positions before a marker are searched for an entry."""

# platform.claude.com/docs/en/build-with-claude/prompt-caching
_CLAUDE = CacheRules(
    1024,
    Lifetime(300, "5m"),
    Lifetime(3600, "1h"),
    marker="cache_control",
    omits_zero=True,
    breakers=Breakers(
        system=("speed", "output_config.format"),
        messages=(
            *("tool_choice", "thinking", "output_config.effort"),
            *("toolConfig.toolChoice", "additionalModelRequestFields.thinking"),
        ),
    ),
)
# developers.openai.com/api/docs/guides/prompt-caching. It names Responses' settings, and chat's are taken to be alike.
_OPENAI_BREAKERS = Breakers(
    tools=(
        *("prompt_cache_key", "service_tier", "parallel_tool_calls", "reasoning.effort", "reasoning_effort"),
        *("text.format", "response_format", "text.verbosity", "verbosity"),
    )
)
_EARLIER_GPT = CacheRules(
    1024,
    Lifetime(300, "in_memory"),
    Lifetime(1800, "24h"),  # which usually lasts about 30 minutes
    "prompt_cache_retention",
    is_longer_by_default=True,
    step=128,
    breakers=_OPENAI_BREAKERS,
)
_LATER_GPT = CacheRules(
    1024,
    Lifetime(1800, "30m"),
    Lifetime(12 * 3600, "12h"),
    "prompt_cache_options.ttl",
    marker="prompt_cache_breakpoint",
    marks_the_end=True,
    breakers=_OPENAI_BREAKERS,
)
# ai.google.dev/gemini-api/docs/caching. It gives no lifetime, so we assume a short one.
_GEMINI = CacheRules(4096, Lifetime(600), is_order_known=False, omits_zero=True, disputed_minimum=1024)
# api-docs.deepseek.com/guides/kv_cache
_DEEPSEEK = CacheRules(64, Lifetime(2 * 3600), needs_two_sightings=True, keeps_output=True, is_order_known=False)
# As in vLLM and llama.cpp, where the chat template decides the order.
_ANY_OTHER = CacheRules(64, keeps_output=True, is_order_known=False)

_RULES = tuple(  # the first whose pattern is in "seller model" wins
    (re.compile(pattern), rules)
    for pattern, rules in (
        (r"claude-(opus-4[-.][56]|haiku-4[-.]5)", _CLAUDE._replace(minimum=4096)),
        # docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html
        (r"^aws.*claude-opus-4[-.]7", _CLAUDE._replace(minimum=4096)),
        (r"\bnova", CacheRules(1024, marker="cachePoint", omits_zero=True)),
        (r"claude-(opus-4[-.]7|3[-.](5-)?haiku)", _CLAUDE._replace(minimum=2048)),
        (r"claude-([34]|(opus|sonnet)-4|sonnet-5(?![-.]\d\b))", _CLAUDE),
        (r"claude", _CLAUDE._replace(minimum=512)),
        (r"gpt-(5\.[6-9]|[6-9])", _LATER_GPT),
        (r"gpt-5\.5", _EARLIER_GPT._replace(step=2048)),
        (r"gpt-(?!oss)|\bo\d", _EARLIER_GPT),
        (r" .*gemini-[12]\.", _GEMINI._replace(minimum=2048)),
        (r" .*gemini", _GEMINI),
        (r" deepseek-(chat|reasoner|flash|v4)|^deepseek ", _DEEPSEEK),
    )
)


@lru_cache(maxsize=1024)
def cache_rules(seller: str | None, model: str | None) -> CacheRules:
    named = f"{seller or ''} {model or ''}".lower()
    return next((rules for pattern, rules in _RULES if pattern.search(named)), _ANY_OTHER)


def smallest_cached_prompt(model: str | None) -> int:
    """Returns the fewest tokens that a model can cache. Below that, an absent cache figure can only be zero."""
    rules = cache_rules(None, model)
    return rules.disputed_minimum or rules.minimum
