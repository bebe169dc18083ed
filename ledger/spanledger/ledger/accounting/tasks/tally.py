"""Adding up a task's calls, one by one in time order, into its steps, subtotals, rounds, users and tags."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from typing import Self, TypeVar
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT, CountedCall
from spanledger.ledger.accounting.calls.waste import waste_of
from spanledger.ledger.accounting.tasks.steps import Transcript
from spanledger.ledger.accounting.tasks.subtotals import Subtotal, SubtotalKind, Subtotals, add_model_call, move_pass
from spanledger.ledger.accounting.trace import NO_LABELS, PlaceInTrace, merged_labels
from spanledger.ledger.facts import Fact, Failure, Labels, Origin, Tags, ToolCallFact
from spanledger.ledger.figures import total
from spanledger.ledger.sums import Sums

_TOOL_FINISH_REASONS = ("tool_calls", "tool_call", "tool-calls", "tool_use", "function_call")
_SCOPE_OF_OWN_BLOCKS = "spanledger"

_T = TypeVar("_T")

_MAX_ASKS = 256
_MAX_DETAILS = 5  # for each flag of a task


class Round(Struct, gc=False):
    """The statistics of one model call that the conversation waited for."""

    span_ids: tuple[str, ...]
    """The call's spans, in the order in which they end, and so arrive."""
    started_ns: int
    ttft_ms: int | None
    elapsed_ms: int
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    cached_tokens: int | None
    had_event: bool


class Tally:
    def __init__(self) -> None:
        self.calls: list[CountedCall] = []
        self.first_index = 0
        self.transcript = Transcript()
        self.subtotals = Subtotals()
        self.payers = _Payers()
        self.by_subagent: dict[bytes, Sums] = defaultdict(Sums)
        self.subagent_models: dict[bytes, str] = {}
        self.round_calls: list[CountedCall] = []
        self.first_round = 0
        self.rounds_with_tools: set[int] = set()
        self.clones = self.fallbacks = self.elapsed_ms = self.unaccounted_tokens = 0
        self.labels = NO_LABELS
        self.session_id: str | None = None
        self.origin: Origin | None = None
        self.first_start_ns: int | None = None
        self.tops: dict[bytes, Fact] = {}
        """The outermost spans above the calls, where nothing is missing above them."""
        self.missing_parents: dict[bytes, int] = {}
        """How many calls hang from each span that has not arrived."""
        self.last_call_failure: Failure | None = None
        self.unread_spans = 0
        self.flag_details: set[tuple[str, str]] = set()
        self._last_place: PlaceInTrace | None = None
        self._last_threads: dict[int | None, int | None] = {}
        """For each of our own spans that has calls beneath it, the thread of its latest step."""
        self._asks: list[tuple[str | None, str | None, int | None]] = []
        """The id, name and thread of the latest tool calls that the meter saw asked for, and that have not run."""

    def forget_rows(self) -> None:
        """Keep the sums, but not the calls, steps and rounds that have been written and cannot change."""
        self.calls, self.first_index = [], self.call_count
        self.transcript.forget_steps()
        self.subtotals.finalise()
        if (final := len(self.round_calls) - 1) > 0:  # a tool call may yet follow the last
            self.round_calls, self.first_round = self.round_calls[final:], self.first_round + final
            self.rounds_with_tools = {0} if final in self.rounds_with_tools else set()

    def copied(self) -> Self:
        other = _with_own_collections(self)
        other.transcript, other.subtotals = self.transcript.copied(), self.subtotals.copied()
        other.payers = _with_own_collections(self.payers)
        other.by_subagent.update((key, copy(sums)) for key, sums in self.by_subagent.items())
        return other

    @property
    def call_count(self) -> int:
        return self.first_index + len(self.calls)

    @property
    def is_replay(self) -> bool:
        return 0 < self.clones == self.call_count and not self.unread_spans

    def note(self, fact: Fact, place: PlaceInTrace) -> None:
        """Learn where the task is filed from one of its spans. The first to say wins."""
        self._last_place = place
        if place.labels != self.labels:
            self.labels = merged_labels(self.labels, place.labels)
        self.session_id = self.session_id or place.session_id
        if self.origin is None:
            self.origin, self.first_start_ns = fact.origin, fact.start_ns
        if not place.parent_missing:
            self.tops[place.top.span_id] = place.top

    def add(self, call: CountedCall) -> None:
        index = self.first_index + len(self.calls)
        self.calls.append(call)
        if call.place is not self._last_place:
            self.note(call.fact, call.place)
        labels = _labels_of(call)
        call.user, call.tag_set = labels.user, self.payers.note(labels, call.fact.origin)
        call.thread = self._thread_of(call)
        if call.status == "clone":
            self.clones += 1
            return
        if call.place.parent_missing:
            missing = call.place.top.parent_id
            self.missing_parents[missing] = self.missing_parents.get(missing, 0) + 1
        self.transcript.add(call, index)
        if not call.is_further_request:
            self.last_call_failure = call.failure
        if call.model_call:
            self._add_model_call(call)
        else:
            self._subtotal(call, "other").sums.tool_call_count += 1
            if call.subagent:
                self.by_subagent[call.subagent.span_id].tool_call_count += 1
            elif not call.place.labels.in_subagent:
                self.rounds_with_tools.add(len(self.round_calls) - 1)

    def add_unread(self, fact: Fact, place: PlaceInTrace, details: str) -> None:
        self.note(fact, place)
        self.unread_spans += 1
        self.subtotal_of_span(fact, place).unread_usage += 1
        self._keep_details("unread_usage", details)

    def subtotal_of_span(self, fact: Fact, place: PlaceInTrace, kind: SubtotalKind = "other") -> Sums:
        """Returns the sums for a span that is no call, so that spend by day or by service shows its gaps."""
        agent = None if kind == "task" else place.agent or DEFAULT_AGENT
        tag_set = self.payers.note(place.labels, fact.origin)
        tool_call = fact.tool_call or (place.tool_span and place.tool_span.tool_call)
        tool = tool_call.name if tool_call else None
        return self.subtotals.of(fact, kind, None, None, None, agent, place.node, tool, place.labels.user, tag_set).sums

    def rounds(self) -> list[Round]:
        return [_round_of(call, index in self.rounds_with_tools) for index, call in enumerate(self.round_calls)]

    def _thread_of(self, call: CountedCall) -> int | None:
        """A framework's span stands for one conversation. One of ours may hold several, which the meter numbers."""
        span = call.subagent or call.place.tool_span or call.place.agent_span
        of_span = crc32(span.span_id) if span else None
        if span and span.origin.scope != _SCOPE_OF_OWN_BLOCKS:
            return of_span
        if model_call := call.model_call:
            thread = of_span if model_call.thread is None else model_call.thread
            if not (model_call.embedding or is_fallback(call)):
                self._last_threads[of_span] = thread
            if model_call.thread is not None:
                self._asks = [*self._asks[-_MAX_ASKS:], *((*ask, thread) for ask in model_call.asked_for_tools)]
            return thread
        assert call.tool_call is not None
        number = self._thread_that_asked(call.tool_call) if self._asks else None
        return call.tool_call.thread or number or self._last_threads.get(of_span, of_span)

    def _thread_that_asked(self, tool: ToolCallFact) -> int | None:
        """Finds the request for a tool by its id, or else takes the earliest open one for its name."""
        asks = [ask for ask in self._asks if ask[1] == tool.name and tool.thread in (None, ask[2])]
        if ask := next((ask for ask in asks if tool.call_id and ask[0] == tool.call_id), asks[0] if asks else None):
            self._asks.remove(ask)
        return ask[2] if ask else None

    def _add_model_call(self, call: CountedCall) -> None:
        if _is_round(call):
            self.round_calls.append(call)
        if call.status == "cache_hit":
            self._subtotal(call, "other").sums.cost_nanos = 0
            return
        subtotal = self._subtotal(call, "model", call.provider, call.model_name)
        add_model_call(subtotal.sums, call)
        subtotal.stand_in_nanos += call.stand_in_nanos
        if found := waste_of(call):
            subtotal.add_waste(found)
        for one in call.passes:
            if one.model_name != call.model_name:
                move_pass(one, subtotal.sums, self._subtotal(call, "model", call.provider, one.model_name).sums)
        for flag, details in call.flag_details:
            self._keep_details(flag, details)
        if call.labels.call_kind:
            self.fallbacks += is_fallback(call)
        self.elapsed_ms += 0 if call.is_further_request else call.elapsed_ms
        if call.subagent:
            add_model_call(self.by_subagent[call.subagent.span_id], call)
            if call.model_name:
                self.subagent_models.setdefault(call.subagent.span_id, call.model_name)

    def _subtotal(
        self, call: CountedCall, kind: SubtotalKind, provider: str | None = None, model: str | None = None
    ) -> Subtotal:
        return self.subtotals.of(
            call.fact, kind, provider, model, call.tier, call.agent, call.node, call.tool, call.user, call.tag_set
        )

    def _keep_details(self, flag: str, details: str) -> None:
        """Keeps a flag's details. Beyond the limit, the last in sorted order go, so arrival order does not matter."""
        self.flag_details.add((flag, details))
        if len(of_flag := [one for one in self.flag_details if one[0] == flag]) > _MAX_DETAILS:
            self.flag_details.remove(max(of_flag))


class _Payers:
    """Whose spend a task's calls are. A call's own user and tags decide, and its task's stand in for any it lacks."""

    def __init__(self) -> None:
        self._users: set[str] = set()
        self._numbers: dict[tuple[Tags, Tags], int] = {}
        """A number for each pair of a span's and a resource's tags. Rows hold the number, so a set can yet change."""

    def note(self, labels: Labels, origin: Origin) -> int:
        """Records a span's user and tags, and returns the number of its set of tags."""
        if labels.user:
            self._users.add(labels.user)
        return self._numbers.setdefault((labels.tags, origin.tags), len(self._numbers))

    def of_task(self, labels: Labels, declared: Labels, origin: Origin) -> tuple[Labels, list[Tags]]:
        """Returns the task's labels, and each set of tags in full. One of the sets is the task's.

        A task has what its own span declares. Beyond that, it has what its calls name, unless they disagree.
        """
        implied = _overlaid(origin.tags, _undisputed(tags for tags, _ in self._numbers))
        own = _overlaid(implied, declared.tags)
        sets = [_overlaid(implied, of_resource, declared.tags, tags) for tags, of_resource in self._numbers]
        user = declared.user or (next(iter(self._users)) if len(self._users) == 1 else None)
        return replace(labels, tags=own, user=user), sets if own in sets else [*sets, own]


def is_fallback(call: CountedCall) -> bool:
    return call.model_call is not None and call.labels.call_kind == "argument_fallback"


def _is_round(call: CountedCall) -> bool:
    if call.model_call is None or call.model_call.embedding or call.labels.call_kind == "embedding":
        return False
    return not (is_fallback(call) or call.subagent or call.place.labels.in_subagent or call.is_further_request)


def _round_of(call: CountedCall, is_followed_by_tool: bool) -> Round:
    model_call, labels, usage = call.model_call, call.labels, call.usage
    assert model_call is not None
    by_end = sorted((one.fact for one in call.sightings), key=lambda fact: (fact.end_ns, fact.span_id))
    asked = (
        model_call.asked_for_tools
        or model_call.finish_reason in _TOOL_FINISH_REASONS
        or labels.event_id
        or labels.event_name
    )
    # A foreign span has one time to first token at most, which then stands for both.
    has_both_times = labels.first_item_ms is not None or labels.first_text_ms is not None
    had_event = bool(asked) or (is_followed_by_tool and not call.failure)
    return Round(
        span_ids=tuple(f"{fact.trace_id.hex()}/{fact.span_id.hex()}" for fact in by_end),
        started_ns=call.fact.start_ns,
        ttft_ms=labels.first_text_ms if has_both_times else model_call.ttft_ms,
        elapsed_ms=call.elapsed_ms,
        prompt_tokens=usage.input,
        completion_tokens=usage.output,
        total_tokens=total(usage.input, usage.output),
        cached_tokens=usage.cache_read,
        had_event=had_event if labels.had_event is None else labels.had_event,
    )


def _labels_of(call: CountedCall) -> Labels:
    """Returns a call's labels. Any of the application's spans may give its user and tags, but a gateway's may not."""
    labels = call.place.labels
    if len(call.sightings) == 1:
        return labels
    for one in reversed(call.sightings):
        if (own := one.fact.labels) and own != labels and one.fact.origin.service == call.fact.origin.service:
            payer = Labels(tags=own.tags, user=own.user)
            labels = merged_labels(labels, payer) if own.are_defaults else merged_labels(payer, labels)
    return labels


def _undisputed(sets: Iterable[Tags]) -> Tags:
    values: dict[str, str | None] = {}
    for tags in sets:
        for name, value in tags:
            if values.setdefault(name, value) != value:
                values[name] = None
    return tuple((name, value) for name, value in values.items() if value is not None)


def _overlaid(*layers: Tags) -> Tags:
    """Merges sets of tags. A later layer's value wins."""
    return tuple(sorted(dict(sum(layers, ())).items())) if any(layers) else ()


def _with_own_collections(original: _T) -> _T:
    other = copy(original)
    vars(other).update((name, copy(one)) for name, one in vars(original).items() if isinstance(one, list | set | dict))
    return other
