"""Token counts that no reader names: finding them inside a value, and fitting them into a call's usage.

A value may be JSON, nested values or Python's repr, whole or cut off. `vocabulary.py` says what each count means.
"""

import re
from collections.abc import Iterator
from typing import Any

from spanledger.ledger.dialects.payloads.vocabulary import Strength, meaning_of, word_set, words_of
from spanledger.ledger.dialects.values import MAX_COUNT, is_mapping, mapping, mappings, parsed, positive
from spanledger.ledger.facts import ModelCallFact, Reply, Usage
from spanledger.ledger.text import storable
from spanledger.ledger.usage_arithmetic import CITATIONS, COUNT_FIELDS, TOOL_PROMPT, add_unit, restatements

ODD_COUNTS = "counts that are no whole numbers"
MAX_COUNTS = 32
MAX_KEY_CHARS = 128
MAX_DEPTH = 32

CountsByKey = dict[str, float]

_SHORTEST_OBJECT = len('{"in":1}')
_WHOLE = ("input", "output", "total")
_PARTS = tuple(name for name in COUNT_FIELDS if name not in _WHOLE)
_NO_UNIT = (*_WHOLE, "tool_prompt", "other")
_UNITS = ("input_characters", "audio_seconds", "web_searches")
_TEXT_WORDS = word_set(
    "input inputs prompt prompts request message messages content text args arguments parameters params instructions"
    " definitions description schema statement query header headers stacktrace url history"
)
_HISTORY_WORDS = word_set("input inputs messages history")
_LOOKS_LIKE_A_REPR = re.compile(r"\s*(?:[\[{(<]|[\w.]+[(=]|(?:data|event): )")
# A count with its name, a name whose value opens a structure, or a string, whose inside is text.
_PIECE = re.compile(
    r"""(?<![\w'"])(['"]?)(\w{1,80})\1\s?[:=]\s?(?:(\d{1,15})(?![\w.])|(?=[\w.]{0,80}[{(]))"""
    r"""|'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[})]""",
    re.DOTALL,
)


def holds_text(key: str) -> bool:
    """Whether the key's value is a message or a request. Usage in those is history, or only talked about."""
    words = words_of(key)
    if words[-1:] in (("response",), ("result",)) and _HISTORY_WORDS.isdisjoint(words):
        return False
    return not _TEXT_WORDS.isdisjoint(words) and "usage" not in words and "tokens" not in words


def may_hold_usage(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return len(value) >= _SHORTEST_OBJECT and (
            "oken" in value
            or "usage" in value
            or "Usage" in value
            or "eval_count" in value
            or ("{" in value and names_usage(key))
        )
    if type(value) is int:
        return False
    if isinstance(value, (list, tuple)):
        ends = (*value[:1], *value[-1:])
        return any(may_hold_usage(key, item) if isinstance(item, str) else is_mapping(item) for item in ends)
    return is_mapping(value)


def usage_objects(key: str, value: Any) -> list[CountsByKey]:
    """Returns the counts of each usage object in a value, by their path within the object."""
    name = key.rpartition(".")[2] if names_usage(key) else ""
    return [counts for counts in _objects(name, value, 0) if _is_usage(counts)]


def _is_usage(counts: CountsByKey) -> bool:
    meanings = filter(None, map(meaning_of, counts))
    return any(one.kind in (*_WHOLE, *_UNITS) and one.strength > Strength.BARE for one in meanings)


def counts_in(name: str, value: Any, depth: int = 0) -> CountsByKey:
    """Returns all that a usage object counts, its details included."""
    counts: CountsByKey = {}
    for key, item in mapping(value).items() if depth < MAX_DEPTH else ():
        if item:
            path = f"{name}.{key}" if name else str(key)
            if is_mapping(item):
                counts |= counts_in(path, item, depth + 1)
            elif (count := positive(item)) and meaning_of(path):
                counts[path] = count
    return counts


def names_usage(key: str) -> bool:
    return "usage" in (words := words_of(key)) or "tokens" in words


def _objects(name: str, value: Any, depth: int) -> Iterator[CountsByKey]:
    if depth > MAX_DEPTH:
        return
    if isinstance(value, str):
        if may_hold_usage(name, value) and _LOOKS_LIKE_A_REPR.match(value):
            structure = parsed(value)
            yield from _in_repr(name, value) if structure is None else _objects(name, structure, depth + 1)
    elif is_mapping(value):
        prefix = name if names_usage(name) else ""
        own = [key for key, item in value.items() if item and type(item) not in (dict, list) and positive(item)]
        if own and _is_usage({f"{prefix}.{key}" if prefix else str(key): 1 for key in own}):
            yield counts_in(prefix, value)
            # Anthropic's other iterations are billed, and are not in the counts above them.
            yield from (
                counts_in(prefix, one) for one in mappings(value.get("iterations")) if one.get("type") != "message"
            )
            return
        for key, item in value.items():
            if item and (not isinstance(item, str) or (may_hold_usage(str(key), item) and not holds_text(str(key)))):
                yield from _objects(str(key), item, depth + 1)
    elif isinstance(value, (list, tuple)):
        for item in _since_the_last_question(value):
            yield from _objects(name, item, depth + 1)


def _since_the_last_question(items: list[Any] | tuple[Any, ...]) -> Any:
    """Returns the items after the last human message. Usage before it is that of earlier turns, in other traces."""
    for index in reversed(range(len(items))):
        fields = mapping(mapping(items[index]).get("kwargs", items[index]))
        if (fields.get("role") or fields.get("type")) in ("user", "human"):
            return items[index + 1 :]
    return items


def _in_repr(name: str, text: str) -> Iterator[CountsByKey]:
    """Yields the usage objects in a repr, or in JSON that was cut off."""
    counts: CountsByKey = {}
    path = [name if names_usage(name) else ""]
    for piece in _PIECE.finditer(text):
        if piece[3]:
            key = f"{path[-1]}.{piece[2]}" if path[-1] else piece[2]
            if key in counts:  # the next object has begun
                yield counts
                counts = {}
            if int(piece[3]) and meaning_of(key):
                counts[key] = int(piece[3])
        elif piece[2]:
            path.append(piece[2] if names_usage(piece[2]) or "details" in piece[2].lower() else "")
        elif piece[0] in "})" and len(path) > 1:
            path.pop()
    yield counts


def note_unread(holder: ModelCallFact | Reply, what: str) -> None:
    """Notes something billed that has no count. Its stand-in is no whole number, so no figure can explain it."""
    holder.unread = {**(holder.unread or {}), what: 0.5}


def bounded(counts: CountsByKey) -> CountsByKey:
    """Returns the largest counts, few enough and with keys short enough to store."""
    largest = sorted(counts.items(), key=lambda item: -item[1])[:MAX_COUNTS]
    return {short_key(key): count for key, count in sorted(largest)}


def short_key(text: str) -> str:
    return storable(text[:MAX_KEY_CHARS])


def take_counts(usage: Usage, counts: CountsByKey, *, input_leaves_out_cache: bool = False) -> CountsByKey:
    """Complete a call's usage from further counts of the same call. Returns those that it cannot account for."""
    found: dict[str, float] = {}
    for key, count in counts.items():
        if (meaning := meaning_of(key)) and count <= MAX_COUNT:
            found[meaning.kind] = max(count, found.get(meaning.kind, 0))
    short_lived = int(found.pop("cache_write_5m", 0))
    if CITATIONS in found and usage.output is not None:  # Perplexity counts these and reasoning beside the output
        usage.output += int(found[CITATIONS] + (usage.reasoning or found.get("reasoning", 0)))
    for kind, count in found.items():
        if kind in _PARTS:
            setattr(usage, kind, getattr(usage, kind) or int(count))
        elif kind == "text":
            usage.by_modality = True
        elif kind not in (*_NO_UNIT, "part", "loose"):
            usage.units = {kind: count, **(usage.units or {})}
    if by_lifetime := short_lived + (usage.cache_write_1h or 0) + int(found.get("cache_write_12h_tokens", 0)):
        usage.cache_write = max(usage.cache_write or 0, by_lifetime)
        if usage.cache_write_1h is None and short_lived == usage.cache_write:
            usage.cache_write_1h = 0
    _make_inclusive(usage, int(found.get("total", 0)), int(found.get("tool_prompt", 0)), input_leaves_out_cache)
    if (tool_prompt := found.get("tool_prompt", 0)) <= (usage.input or 0):
        add_unit(usage, TOOL_PROMPT, tool_prompt)
    return not_restating(usage, counts)


def not_restating(usage: Usage, counts: CountsByKey) -> CountsByKey:
    """Returns the counts that neither repeat a figure of `usage` nor are a part of one."""
    plain = (usage.input, usage.output, usage.cache_read, usage.reasoning, (usage.input or 0) + (usage.output or 0))
    if all(count in plain for count in counts.values()):
        return {}
    known = restatements(usage)
    return {
        key: count
        for key, count in counts.items()
        if count not in known and (meaning := meaning_of(key)) and _is_unexplained(meaning.kind, count, usage)
    }


def _is_unexplained(kind: str, count: float, usage: Usage) -> bool:
    if kind in ("total", "tool_prompt", "input", "output"):
        # A count below the one that was read is a part of it.
        # A producer's tool-use prompt is in the input where that is the larger.
        whole = {"total": (usage.input or 0) + (usage.output or 0), "output": usage.output}.get(kind, usage.input)
        return count > (whole or 0) or (kind in ("input", "output") and bool(whole))
    return kind not in ("part", "loose", "text", "cache_write_5m")


def _make_inclusive(usage: Usage, total: int = 0, tool_prompt: int = 0, input_leaves_out_cache: bool = False) -> None:
    """Adds cache, reasoning and tool prompts to the input or output, if their size or the total shows them left out."""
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
