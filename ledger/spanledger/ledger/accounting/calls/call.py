"""Making one call from the sightings that describe it: the best of their fields, and its outcome."""

from itertools import compress
from operator import is_not
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from spanledger.ledger.accounting.calls.sightings import (
    Sighting,
    has_figures,
    is_metered,
    meter_sighting_in,
    restates,
    usage_of,
)
from spanledger.ledger.accounting.trace import PlaceInTrace, SpanTree, time_order
from spanledger.ledger.facts import (
    RANK_RAW_RESPONSE,
    CallLabels,
    Fact,
    Failure,
    MessageRef,
    ModelCallFact,
    ToolCallFact,
    Usage,
)
from spanledger.ledger.figures import FLAG_BITS, USAGE_COLUMNS
from spanledger.ledger.pricing.catalogue import find_provider, seller_at
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.usage_arithmetic import COUNT_FIELDS, usage_by_field

_S = TypeVar("_S", bound=Struct)
CallStatus = Literal["answered", "failed", "cut_off", "cache_hit", "clone"]

DEFAULT_AGENT = "chat_agent"
NO_CALL_LABELS = CallLabels()
_NO_FINISH = (None, "error", "unknown", "other")
_NO_USAGE = usage_by_field(lambda name: 0 if name in USAGE_COLUMNS.values() else None)


class BilledPass(Struct, gc=False):
    kind: str
    model_name: str | None
    usage: Usage
    cost_nanos: int | None


class CountedCall(Struct, gc=False, eq=False):
    fact: Fact
    """The span that gives the call its place."""
    place: PlaceInTrace
    tree: SpanTree
    sightings: list[Sighting]
    agent: str
    labels: CallLabels
    status: CallStatus
    failure: Failure | None
    model_call: ModelCallFact | None
    tool_call: ToolCallFact | None
    usage: Usage
    """The billed usage, which is nothing for a tool, a cache hit or a clone."""
    node: str | None
    tool_span: Fact | None
    """The nearest tool's span above the call."""
    prompt_trace: bytes
    result_trace: bytes
    """The traces under which the call's messages are stored: those of the spans that carried them."""
    is_further_request: bool
    """True for a retry or an extra request within another call. The outer call has the time and the round."""
    provider: str | None = None
    model_name: str | None = None
    tier: str | None = None
    cost_nanos: int | None = 0
    missing_nanos: int | None = None
    """An estimate of what the call cost beyond `cost_nanos`. It is set only if the call has a gap, with a size."""
    stand_in_nanos: int = 0
    """What budgets charge beyond `cost_nanos` where the gap has no size, as for a model without a price."""
    input_cost_nanos: int | None = None
    cache_saving_nanos: int = 0
    rates: Rates | None = None
    unit_rates: Rates | None = None
    """The same, but for a charge that the seller stated, where these are the list's."""
    flags: int = 0
    """The gaps and caveats that the call counts towards, as `FLAG_BITS`."""
    flag_details: tuple[tuple[str, str], ...] = ()
    """Pairs of a flag's name and its details in words, for the flags that have any."""
    passes: tuple[BilledPass, ...] = ()
    """The extra passes, which are included in `usage` and `cost_nanos`."""
    subagent: Fact | None = None
    user: str | None = None
    tag_set: int = 0
    """`user` and `tag_set` say whose spend this is. `Tally.add` sets them."""
    thread: int | None = None
    """The calls of a task share this number when they continue one conversation. `Tally.add` sets it."""

    def flag(self, name: str, *details: str) -> None:
        self.flags |= FLAG_BITS[name]
        self.note(name, *details)

    def note(self, name: str, *details: str) -> None:
        self.flag_details += tuple((name, one) for one in details if (name, one) not in self.flag_details)

    @property
    def kind(self) -> str:
        default = (
            "tool_execution" if not self.model_call else "embedding" if self.model_call.embedding else "chat_completion"
        )
        return self.labels.call_kind or default

    @property
    def tool(self) -> str | None:
        """The name of the tool that this call is, or was made inside of."""
        tool_call = self.tool_call if not self.model_call else self.tool_span and self.tool_span.tool_call
        return tool_call.name if tool_call else None

    @property
    def elapsed_ms(self) -> int:
        measured = self.labels.elapsed_ms
        return (self.fact.end_ns - self.fact.start_ns + 500_000) // 1_000_000 if measured is None else measured


def call_from(group: list[Sighting]) -> CountedCall:
    if len(group) > 1:
        return _merged_call(group)
    only = group[0]
    fact, place, model_call = only.fact, only.place, only.model_call
    return CountedCall(
        fact,
        place,
        only.tree,
        group,
        place.agent or DEFAULT_AGENT,
        fact.call_labels or NO_CALL_LABELS,
        "failed" if fact.failure else "answered",
        fact.failure,
        model_call,
        fact.tool_call,
        _NO_USAGE,
        place.node,
        place.tool_span,
        fact.trace_id,
        fact.trace_id,
        model_call is not None and model_call.enclosed,
    )


def _merged_call(group: list[Sighting]) -> CountedCall:
    request = meter_sighting_in(group)
    group.sort(key=lambda sighting: _placing_order(sighting, request))
    call = call_from(group[:1])
    call.sightings = group
    failures, labels, finished = [], [], False
    for one in reversed(group):
        call.agent, call.node = one.place.agent or call.agent, one.place.node or call.node
        call.tool_span = one.place.tool_span or call.tool_span
        call.is_further_request &= bool(one.model_call and one.model_call.enclosed)
        if one.fact.call_labels:
            labels.append(one.fact.call_labels)
        if one.fact.failure:
            failures.append(one.fact.failure)
        elif one.model_call and one.model_call.finish_reason:
            finished = True  # the provider finished its answer, whatever went wrong in the caller afterwards
    if request:
        finished = not request.fact.failure
    call.labels = _coalesced(labels[::-1]) if labels else NO_CALL_LABELS
    call.failure = _coalesced(failures[::-1]) if failures and not finished else None
    call.status = "failed" if call.failure else "answered"
    if call.tool_call:
        call.tool_call = _coalesced([sighting.fact.tool_call for sighting in group if sighting.fact.tool_call])
        carriers = (one for one in group if one.fact.tool_call and one.fact.tool_call.result)
        call.result_trace = next(carriers, group[0]).fact.trace_id
    else:
        _merge_models(call, group)
        if request:
            _prefer_the_meter(call, request)
    return call


def _placing_order(sighting: Sighting, request: Sighting | None) -> tuple[Any, ...]:
    """Orders sightings by their claim to place the call: really timed, in a task, not alone in its trace, outermost."""
    fact = sighting.fact
    return (
        bool(fact.tool_call and fact.tool_call.inferred),
        sighting.place.labels.task_id is None,
        not sighting.place.top.parent_id and sighting.place.top.role == "model",
        request is not None and _is_filed(request) and not _is_filed(sighting),
        is_metered(sighting) or bool(sighting.model_call and sighting.model_call.same_as),
        time_order(fact),
    )


def _is_filed(sighting: Sighting) -> bool:
    return bool(sighting.place.labels.run_id or sighting.place.session_id)


def _trust_order(model_call: ModelCallFact, fact: Fact) -> tuple[Any, ...]:
    """Orders sightings by trust: the meter's, the provider SDK's, a raw response, then the nearest to the request."""
    return *_grade(model_call), -fact.start_ns, fact.end_ns, fact.span_id


def _grade(model_call: ModelCallFact) -> tuple[bool, int]:
    return model_call.partial and not model_call.raw_usage, -max(
        model_call.rank, RANK_RAW_RESPONSE if model_call.raw_usage else 0
    )


def _put_the_fuller_first(models: list[ModelCallFact]) -> None:
    """Overrules a gateway, which is nearest to the request but may leave out the cache or add in a priced pass."""
    for index, model_call in enumerate(models[1:], 1):
        first, own = usage_of(models[0]), usage_of(model_call)
        differs = (first.input, first.output or 0) != (own.input, own.output or 0)
        if differs and _grade(model_call) == _grade(models[0]) and restates(models[0], model_call):
            models.insert(0, models.pop(index))


def _knows_its_tools(model_call: ModelCallFact) -> bool:
    return bool(model_call.raw_usage or model_call.rank or (model_call.usage.units and not model_call.guesses_tools))


def _merge_models(call: CountedCall, group: list[Sighting]) -> None:
    by_standing = [(one.model_call, one.fact) for one in group if one.model_call]
    models = [model_call for model_call, _ in sorted(by_standing, key=lambda pair: _trust_order(*pair))]
    _put_the_fuller_first(models)
    usages = [usage_of(model_call) for model_call in models]
    if any(one.guesses_tools for one in models) and any(map(_knows_its_tools, models)):
        usages = [
            replace(one.usage, units=None) if one.guesses_tools and not one.raw_usage else usage_of(one)
            for one in models
        ]
    call.model_call = best = _coalesced(models)
    best.raw_usage, best.usage = None, _coalesced(usages)
    for usage in usages[1:]:  # some producers write a 0 that they never measured
        for part in ("cache_read", "cache_write", "reasoning"):
            if getattr(best.usage, part) == 0:
                setattr(best.usage, part, getattr(usage, part) or 0)
        if usage.units:
            best.usage.units = usage.units | (best.usage.units or {})
    counted = [model_call for model_call in models if usage_of(model_call).input is not None] or models
    if counted[0].output_may_be_high and best.usage.output:
        whole = (usage_of(model_call) for model_call in counted if model_call.raw_usage or not model_call.partial)
        best.usage.output = min(usage.output for usage in (best.usage, *whole) if usage.output)
    if best.passes is not None:
        # A raw response has each pass with its cache figures, where an SDK's span has only their sum.
        best.passes = max(
            models, key=lambda model_call: (len(model_call.passes or ()), model_call.raw_usage is not None)
        ).passes
    if best.unread is not None:
        best.unread = {key: count for model_call in models for key, count in (model_call.unread or {}).items()} or None
    if best.cut_value and any(model_call.raw_usage and not model_call.cut_value for model_call in models):
        best.cut_value = None
    if best.host:
        _prefer_the_last_hop(best, models)
    best.partial = counted[0].partial and not counted[0].raw_usage
    best.blind_to_cache_reads = best.blind_to_cache_writes = True
    for model_call in counted:
        best.blind_to_cache_reads &= model_call.blind_to_cache_reads
        best.blind_to_cache_writes &= model_call.blind_to_cache_writes
    for model_call in models:
        best.fetched &= model_call.fetched
        best.took_no_time &= model_call.took_no_time
        best.partial_if_tools_below &= model_call.partial_if_tools_below
        best.cache_hit |= model_call.cache_hit
        best.may_be_replayed |= model_call.may_be_replayed
        best.asked_for_tools = best.asked_for_tools or model_call.asked_for_tools
    # Text comes from the span in the agent's tree, so that all steps of a task read alike.
    for model_call, fact in reversed(by_standing):
        if model_call.prompt:
            best.prompt, call.prompt_trace = model_call.prompt, fact.trace_id
        if model_call.answer and (model_call.answer.chars or not (best.answer and best.answer.chars)):
            best.answer, call.result_trace = model_call.answer, fact.trace_id


def _prefer_the_meter(call: CountedCall, request: Sighting) -> None:
    best, metered = call.model_call, request.model_call
    assert best is not None
    assert metered is not None
    others = [(one.model_call, one.fact) for one in call.sightings if one.model_call and not is_metered(one)]
    best.may_be_billed = metered.may_be_billed
    # Behind an unknown host the meter can only guess the seller, which the application may have named.
    best.provider = next(
        (model_call.provider for model_call, _ in others if find_provider(model_call.provider)), best.provider
    )
    if call.prompt_trace == request.fact.trace_id:
        best.prompt = with_roles_left_out(best.prompt, metered.prompt)
    if best.estimate:  # a gateway, say, may have seen the end of an answer that the client did not wait for
        whole = (usage_of(model_call) for model_call, fact in others if _saw_it_all(model_call, fact))
        best.estimate = next(whole, best.estimate)
    if has_figures(metered):
        unreported = {name: getattr(best.usage, name) for name in COUNT_FIELDS if getattr(metered.usage, name) is None}
        best.usage = replace(metered.usage, **unreported)
        best.passes, best.unread, best.cut_value = metered.passes, metered.unread, None
    elif counted := [(model_call, fact) for model_call, fact in others if has_figures(model_call)]:
        here = request.fact.origin.service
        best.partial |= all(model_call.may_estimate and fact.origin.service == here for model_call, fact in counted)


def with_roles_left_out(prompt: tuple[MessageRef, ...], sent: tuple[MessageRef, ...]) -> tuple[MessageRef, ...]:
    """Adds what the meter saw of the roles that a producer leaves out, as some do with the system text."""
    roles = {one.role for one in prompt}
    left_out = [one for one in sent if one.role not in roles]
    return tuple(sorted((*prompt, *left_out), key=lambda one: one.role != "system")) if left_out else prompt


def _saw_it_all(model_call: ModelCallFact, fact: Fact) -> bool:
    is_doubtful = fact.failure or model_call.may_estimate or (model_call.partial and not model_call.raw_usage)
    return has_finished(model_call) and not is_doubtful


def has_finished(model_call: ModelCallFact) -> bool:
    """True if the span has counts of both input and output, and a reason why the answer ended."""
    usage = usage_of(model_call)
    return bool(usage.input and usage.output) and model_call.finish_reason not in _NO_FINISH


def _prefer_the_last_hop(best: ModelCallFact, models: list[ModelCallFact]) -> None:
    """Takes the host that is a seller's. A client names the gateway that it called, and the gateway the seller."""
    if len(hosts := [model_call.host for model_call in models if model_call.host]) > 1:
        best.host = next(filter(seller_at, hosts), best.host)


def _coalesced(structs: list[_S]) -> _S:
    """Returns a struct with each field from the first of these that has it."""
    best = replace(structs[0])
    for later in structs[1:]:
        for name in compress(best.__struct_fields__, map(is_not, astuple(best), astuple(later))):
            if getattr(best, name) is None:
                setattr(best, name, getattr(later, name))
    return best
