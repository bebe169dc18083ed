"""Adding up `Usage`, and recognising its figures in other forms."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import astuple

from spanledger.ledger.facts import ExtraPass, Usage
from spanledger.ledger.figures import total

TOOL_PROMPT = "input_tool_tokens"
CITATIONS = "output_citation_tokens"
SEARCH_CONTEXT = "input_search_tokens"
"""The part of the input that Google's Search or Maps gave to Gemini, which is not billed."""
UNKNOWN_TOOL = "provider_tool_calls"
"""The unit of a provider's tool that we do not know. No list has a rate for it, so its call gets a caveat."""
COUNT_FIELDS = tuple(name for name in Usage.__struct_fields__ if name not in ("units", "by_modality"))


def usage_by_field(count_of: Callable[[str], Any]) -> Usage:
    return Usage(**{name: count_of(name) for name in COUNT_FIELDS})


def sum_usage(usages: Iterable[Usage]) -> Usage:
    listed = list(usages)
    result = usage_by_field(lambda name: total(*(getattr(one, name) for one in listed)))
    for one in listed:
        for unit, count in (one.units or {}).items():
            add_unit(result, unit, count)
    return result


def difference(whole: Usage, part: Usage) -> Usage:
    def count_of(name: str) -> int | None:
        count = getattr(whole, name)
        return None if count is None else max(count - (getattr(part, name) or 0), 0)

    return usage_by_field(count_of)


def with_passes(usage: Usage, passes: tuple[ExtraPass, ...] | None) -> Usage:
    return sum_usage([usage, *(one.usage for one in passes)]) if passes else usage


def add_unit(usage: Usage, unit: str, count: float | None) -> None:
    if count:
        units = usage.units or {}
        usage.units = {**units, unit: units.get(unit, 0) + count}


def input_variants(usage: Usage) -> set[float]:
    """Returns each way to state this input: with or without the cache, and the prompts of Gemini's own tools."""
    whole, read, written = usage.input or 0, usage.cache_read or 0, usage.cache_write or 0
    of_tools = (usage.units or {}).get(TOOL_PROMPT, 0)
    return {whole, whole - read, whole - written, whole - read - written, whole - of_tools, whole - of_tools - read}


def output_variants(usage: Usage) -> set[float]:
    """Returns each way to state this output: with or without reasoning, and citations."""
    visible = (usage.output or 0) - (usage.reasoning or 0)
    return {usage.output or 0, visible, visible - (usage.units.get(CITATIONS, 0) if usage.units else 0)}


def total_variants(usage: Usage) -> set[float]:
    return {one + other for one in input_variants(usage) for other in output_variants(usage)}


def restatements(usage: Usage) -> set[float]:
    """Returns every number that is one of this usage's counts, or follows from them."""
    written = usage.cache_write or 0
    parts = {count for count in astuple(usage) if type(count) is int} | set((usage.units or {}).values())
    derived = {written + (usage.cache_read or 0), written - (usage.cache_write_1h or 0)}
    return parts | derived | input_variants(usage) | output_variants(usage) | total_variants(usage)
