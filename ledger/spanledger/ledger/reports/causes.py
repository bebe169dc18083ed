"""Each cause of waste in words: what happens, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

from spanledger.ledger.pricing.caches import CacheRules, cache_rules
from spanledger.ledger.reports.totals import FieldValues
from spanledger.ledger.reviews import LAST_RESORT, CachePlan, ChangeCause, Review, WasteKind

PARTS: dict[str, str] = {
    "system_changed": "system",
    "tools_changed": "tools",
    "history_changed": "messages",
    "settings_changed": "settings",
}
"""The part of a request that each kind of change is in."""

_PART_NAMES = {
    "system_changed": "the system text",
    "tools_changed": "the tools",
    "history_changed": "the messages",
    "settings_changed": "the settings",
}
_WHAT_CHANGES = {"time": "A time", "id": "An id", "order": "The order", None: "Something"}
_VALUES = {"time": "the time", "id": "the id", None: "what varies"}
_SHARED_PART = "the end of what all requests share (usually the system text)"


class Circumstances(NamedTuple):
    rules: CacheRules
    seller: str | None
    message: int | None = None
    character: int | None = None
    also: tuple[ChangeCause, ...] = ()


def explained(kind: WasteKind, where: Circumstances) -> tuple[str, str]:
    """What happens, in a sentence, and what to do, in one or two."""
    if kind.cause == "repeated_request":
        advice = "Use the first answer again: look for a step that runs twice. For samples, ask for several at once."
        return "A task sends a request that was already answered.", advice
    if kind.cause == "repeated_tool_call":
        advice = (
            f"Tell the model to use the results that it has. If it is polling, make {kind.subject} wait for a change."
        )
        return f"A task calls {kind.subject} again with the same arguments, and gets the same result.", advice
    description, advice = _of_plan(kind, kind.plan, where) if kind.plan else _of_change(kind, where)
    if where.also:
        advice += f" To save it all, also keep {' and '.join(map(_PART_NAMES.__getitem__, where.also))} from changing."
    return description, advice


def _of_change(kind: WasteKind, where: Circumstances) -> tuple[str, str]:
    part, looks = _PART_NAMES[kind.cause], kind.looks_like
    if kind.cause == "settings_changed":
        advice = f"Use one value of {kind.subject} for all requests that share a prompt."
        return f"The setting {kind.subject} changes, so the cache misses.", advice
    places = [
        f"{name} {number:,}" for name, number in (("message", where.message), ("character", where.character)) if number
    ]
    place = f" ({', '.join(places)})" if places else ", according to the provider" if kind.is_stated else ""
    description = f"{_WHAT_CHANGES[looks]} changes in {part}{place}, so the cache misses from there on."
    if looks == "order":
        return description, f"Build {part} in one fixed order: sort any set, list or keys that go into it."
    if kind.cause == "tools_changed":
        mend = f"Take {_VALUES[looks]} out of the tools' definitions" if looks else "Define the same tools every time"
        return description, f"{mend}, and say in the last message what applies now."
    if kind.cause == "history_changed":
        return (
            description,
            f"Send each message again exactly as it was, and put {_VALUES[looks]} after all that repeats.",
        )
    advice = f"Take {_VALUES[looks]} out of the system text, or put it in the newest message and leave it there."
    return description, advice


def _of_plan(kind: WasteKind, plan: CachePlan, where: Circumstances) -> tuple[str, str]:
    rules = where.rules
    marker = "cachePoint (in InvokeModel, cache_control)" if where.seller == "aws" else rules.marker
    explicit = 'set prompt_cache_options.mode to "explicit"'
    if plan.extent == "nothing":
        advice = f"Use no {marker} in these requests" + (f", and {explicit}." if rules.marks_the_end else ".")
        return "Requests pay extra to write to the cache, and too little of that is read again.", advice
    if rules.marks_the_end:
        rest = f"and {explicit}" if plan.extent == "shared" else 'and leave prompt_cache_options.mode at "implicit"'
    else:
        rest = "and none after it" if plan.extent == "shared" else "and another on the last message"
    marking = f"a {marker} at {_SHARED_PART}, {rest}"
    if plan.longer == "nothing" or not rules.longer:
        if kind.cause == "cache_never_read":
            return "Requests pay extra to cache their last messages, which are seldom read again.", f"Put {marking}."
        return "Requests repeat a prefix that no cache marker covers.", f"Put {marking}."
    longer = f'{rules.lifetime_setting or "ttl"} to "{rules.longer.name}"'
    longer += " on the first of them" if plan == LAST_RESORT and not rules.lifetime_setting else ""
    advice = f"Put {marking}, and set {longer}." if marker else f"Set {longer}."
    if kind.cause == "cache_not_requested":
        return "Requests repeat a prefix after pauses, and no cache marker covers it.", advice
    return _too_late(rules), advice


def _too_late(rules: CacheRules) -> str:
    return f"A prefix comes back after more than {rules.lifetime.seconds // 60} minutes, when the cache has dropped it."


def notes_on_call(review: Review, seller: str | None, model: str | None, read: int) -> Iterator[FieldValues]:
    """The fields of a `CallFinding` for each thing that a call's review shows of that very call."""
    rules, change, repeat, choices = cache_rules(seller, model), review.change, review.repeat, review.choices
    if repeat:
        description, _ = explained(WasteKind(repeat.cause, repeat.tool or ""), Circumstances(rules, seller))
        yield {"cause": repeat.cause, "description": description, "missed_tokens": None}
    if change:
        where = Circumstances(rules, seller, change.message or None, change.character or None)
        yield {"cause": change.cause, "description": _of_change(change.kind, where)[0], "missed_tokens": change.tokens}
    elif choices and choices.reusable > read:
        description = "The request repeats a prefix that no cache marker covers."
        yield {"cause": "cache_not_requested", "description": description, "missed_tokens": choices.reusable - read}
    elif choices and choices.reusable_longer and choices.markers != "none":
        description = _too_late(rules)
        yield {"cause": "cache_expired", "description": description, "missed_tokens": choices.reusable_longer - read}
