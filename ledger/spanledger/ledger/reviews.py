"""The terms of savings: what the meter finds in a request, and the waste that the ledger works out from that.

A review holds counts, positions and fixed words, and of a request's text only the name of a tool.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

ChangeCause = Literal["system_changed", "tools_changed", "history_changed", "settings_changed"]
PlanCause = Literal["cache_not_requested", "cache_expired", "cache_never_read"]
RepeatCause = Literal["repeated_request", "repeated_tool_call"]
Cause = Literal[ChangeCause, PlanCause, RepeatCause]
Looks = Literal["time", "id", "order"]

Markers = Literal["none", "start", "end", "both", "automatic"]
"""Where a request has cache markers: in its tools or system text, which is the start, or in its messages."""
Extent = Literal["nothing", "shared", "all"]
"""A part of a request. The shared part is the prefix that it has in common with other conversations."""

_Count = Annotated[int, Meta(ge=0, le=10**9)]
_Name = Annotated[str, Meta(max_length=256, pattern=r"^[^\x00]*$")]
_PLACES_IN_A_MESSAGE = 2**31


class _ByName(Struct, omit_defaults=True, frozen=True, gc=False):
    """Sent and stored with the names of its fields, so those are a format."""


class Change(_ByName, frozen=True):
    """The earliest small change in a prefix that an earlier request had too."""

    cause: ChangeCause
    tokens: _Count = 0
    """How many more tokens would have been read from the cache, without this change and any that follow it."""
    message: _Count = 0
    character: _Count = 0
    """These two count from 1, and are 0 where they do not apply or are unknown."""
    looks_like: Looks | None = None
    setting: _Name | None = None
    also: tuple[ChangeCause, ...] = ()
    """The other parts that change later in the request."""
    may_be_meant: bool = False
    """It may be another agent's prompt, or a new version. Only several such calls show a fault."""
    is_stated: bool = False
    """The provider's own diagnostics name this cause."""

    @property
    def kind(self) -> "WasteKind":
        return WasteKind(self.cause, self.setting or "", self.looks_like, self.also, self.may_be_meant, self.is_stated)

    @property
    def place(self) -> int:
        """The position as one number, which sorts as the request does."""
        return self.message * _PLACES_IN_A_MESSAGE + self.character


def message_and_character(place: int) -> tuple[int | None, int | None]:
    message, character = divmod(place, _PLACES_IN_A_MESSAGE)
    return message or None, character or None


class Repeat(_ByName, frozen=True):
    """A request that was answered before, or one that carries the results of repeated tool calls."""

    cause: RepeatCause
    is_needless: bool = False
    """The task could have done with one call less."""
    tool: _Name | None = None
    asking_output: _Count = 0
    """The output of the call that asked for the tool again."""
    new_tokens: _Count = 0
    resent_tokens: _Count = 0
    """The input that repeated results make up, by whether an earlier request had them."""


class CacheChoices(_ByName, frozen=True):
    """What other markers or lifetimes would have made of a request, once its small changes are mended."""

    markers: Markers
    is_long: bool = False
    """The request asks for the longer lifetime."""
    shared: _Count = 0
    """The tokens of the shared part, or 0 if they are too few to cache."""
    unwritten: _Count = 0
    """The shared tokens that an earlier request had as well, but could not know to be shared."""
    reusable: _Count = 0
    """What the best markers would have read, within the lifetime that the request uses."""
    reusable_longer: _Count | None = None
    """The same within the longer lifetime, if the request could have chosen that."""
    is_parallel: bool = False
    """A request with the same prefix was under way, and had yet to fill the cache."""

    @property
    def habit(self) -> str:
        """Calls with one habit are advised together."""
        return f"{self.markers}, long" if self.is_long else self.markers


class Review(_ByName, frozen=True):
    """What the meter found by comparing an answered request with those before it. Most are empty."""

    change: Change | None = None
    repeat: Repeat | None = None
    choices: CacheChoices | None = None

    def of_note(self, cache_read: int) -> "Review":
        """What explains this very call's miss or its repeat, without what only bears on sums."""
        change = self.change if self.change and self.change.tokens else None
        repeat = self.repeat if self.repeat and (self.repeat.is_needless or self.repeat.new_tokens) else None
        could_read = self.choices and max(self.choices.reusable, self.choices.reusable_longer or 0)
        return Review(change, repeat, self.choices if not change and (could_read or 0) > cache_read else None)


class CachePlan(Struct, array_like=True, frozen=True, gc=False):
    """A way to use a cache."""

    extent: Extent
    """How much of each request is cached."""
    longer: Extent = "nothing"
    """How much of that moves to the longer lifetime."""


LAST_RESORT = CachePlan("all", "shared")
"""Two lifetimes in one request are advised only where no simpler plan saves anything."""
PLANS = (
    *(CachePlan("nothing"), CachePlan("shared"), CachePlan("all")),
    *(CachePlan("shared", "shared"), CachePlan("all", "all"), LAST_RESORT),
)
"""The simplest come first."""


def plans_for(choices: CacheChoices) -> list[CachePlan]:
    possible = [plan for plan in PLANS if plan.longer == "nothing" or choices.reusable_longer is not None]
    return [plan for plan in possible if choices.markers != "automatic" or plan.longer == "all"]


def cause_of_plan(choices: CacheChoices, plan: CachePlan) -> PlanCause:
    if choices.markers == "none":
        return "cache_not_requested"
    if plan.longer != "nothing":
        return "cache_expired"
    writes_less = plan.extent == "nothing" or (plan.extent == "shared" and choices.markers != "start")
    return "cache_never_read" if writes_less else "cache_not_requested"


FAILED_CALL: Literal["failed_call"] = "failed_call"


class WasteKind(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """What the calls of one row of waste share. It is stored, so the order of its fields is a format."""

    cause: Cause | Literal["examined", "failed_call"]
    """Two are no causes of savings: all the spend whose requests were read, and calls that failed."""
    subject: str = ""
    """The setting, the tool, the reason for a failure, or the habit that a plan would replace."""
    looks_like: Looks | None = None
    also: tuple[ChangeCause, ...] = ()
    is_doubtful: bool = False
    """A change may be meant, or a failed call may have cost an unknown amount."""
    is_stated: bool = False
    plan: CachePlan | None = None


EXAMINED = WasteKind("examined")


class Waste(Struct, frozen=True, gc=False):
    kind: WasteKind
    call_count: int
    cost_nanos: int
    """It is negative for a plan that would have cost more."""
    missing_nanos: int = 0
    place: int = 0
    """The earliest position of a change."""

    def __add__(self, other: "Waste") -> "Waste":
        return Waste(
            self.kind,
            self.call_count + other.call_count,
            self.cost_nanos + other.cost_nanos,
            self.missing_nanos + other.missing_nanos,
            min(self.place, other.place),
        )
