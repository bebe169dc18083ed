"""Counts that are known by the words in their keys, and totals that show what the input and output leave out."""

from spanledger.ledger.dialects.signs.usage_objects import CountsByKey
from spanledger.ledger.dialects.signs.vocabulary import meaning_of
from spanledger.ledger.dialects.values import MAX_COUNT
from spanledger.ledger.facts import Usage
from spanledger.ledger.usage_arithmetic import TOOL_PROMPT, add_unit, restatements

_PARTS = ("cache_read", "cache_write", "cache_write_1h", "reasoning")
_NO_UNIT = ("input", "output", "total", "tool_prompt", "other")


def take_counts(usage: Usage, counts: CountsByKey, *, input_leaves_out_cache: bool = False) -> CountsByKey:
    """Complete a call's usage from further counts of the same call. Returns those that it cannot account for."""
    found: dict[str, float] = {}
    for key, count in counts.items():
        if (meaning := meaning_of(key)) and count <= MAX_COUNT:
            found[meaning.kind] = max(count, found.get(meaning.kind, 0))
    short_lived = int(found.pop("cache_write_5m", 0))
    for kind, count in found.items():
        if kind in _PARTS:
            setattr(usage, kind, getattr(usage, kind) or int(count))
        elif kind == "text":
            usage.by_modality = True
        elif kind not in (*_NO_UNIT, "part", "loose"):
            usage.units = {kind: count, **(usage.units or {})}
    if short_lived or usage.cache_write_1h:
        usage.cache_write = max(usage.cache_write or 0, short_lived + (usage.cache_write_1h or 0))
        if usage.cache_write_1h is None and short_lived == usage.cache_write:
            usage.cache_write_1h = 0
    make_inclusive(usage, int(found.get("total", 0)), int(found.get("tool_prompt", 0)), input_leaves_out_cache)
    if (tool_prompt := found.get("tool_prompt", 0)) <= (usage.input or 0):
        add_unit(usage, TOOL_PROMPT, tool_prompt)
    return not_restating(usage, counts)


def not_restating(usage: Usage, counts: CountsByKey) -> CountsByKey:
    plain = (usage.input, usage.output, usage.cache_read, usage.reasoning, (usage.input or 0) + (usage.output or 0))
    if all(count in plain for count in counts.values()):
        return {}
    known = restatements(usage)
    return {
        key: count
        for key, count in counts.items()
        if count not in known and (meaning := meaning_of(key)) and _is_news(meaning.kind, count, usage)
    }


def _is_news(kind: str, count: float, usage: Usage) -> bool:
    if kind in ("total", "tool_prompt", "input", "output"):
        # Less than was read is a part of it. A producer's tool-use prompt is in the input where that is the larger.
        whole = {"total": (usage.input or 0) + (usage.output or 0), "output": usage.output}.get(kind, usage.input)
        return count > (whole or 0) or (kind in ("input", "output") and bool(whole))
    return kind not in ("part", "loose", "text", "cache_write_5m")


def make_inclusive(usage: Usage, total: int = 0, tool_prompt: int = 0, input_leaves_out_cache: bool = False) -> None:
    """Add the parts that lie beside the input and output: because they exceed them, or because the total says so."""
    cached, reasoning = (usage.cache_read or 0) + (usage.cache_write or 0), usage.reasoning or 0
    if usage.input is not None and cached and (input_leaves_out_cache or cached > usage.input):
        usage.input, cached = usage.input + cached, 0
    if usage.output is not None and reasoning > usage.output:
        usage.output, reasoning = usage.output + reasoning, 0
    if usage.input is None or usage.output is None:
        return
    if not total and tool_prompt > usage.input:
        usage.input += tool_prompt
    if (beyond := total - usage.input - usage.output) > 0:
        for_input = (
            0,
            cached,
            tool_prompt,
            cached + tool_prompt,
            *((usage.cache_read, usage.cache_write) if cached else ()),
        )
        for more_input, more_output in ((one or 0, other) for other in (reasoning, 0) for one in for_input):
            if more_input + more_output == beyond:
                usage.input, usage.output = usage.input + more_input, usage.output + more_output
                return
