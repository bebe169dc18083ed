"""One call from the spans that describe it: the best of their fields, its outcome and its price."""

import re
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from spanledger.ledger.accounting.sightings import Sighting, usage_of
from spanledger.ledger.accounting.tree import Place, Tree, time_order
from spanledger.ledger.facts import RANK_RAW_RESPONSE, CallLabels, Fact, Failure, Model, Tool, Usage
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.rates import Rates

S = TypeVar("S", bound=Struct)
CallStatus = Literal["answered", "failed", "cut_off", "cache_hit", "clone"]

DEFAULT_AGENT = "chat_agent"
NO_CALL_LABELS = CallLabels()
NOTHING = Usage(0, 0, 0, 0, 0)

_CUT_OFF = re.compile(
    r"cancel|time[d ]*out|deadline|abort|connect|GeneratorExit|KeyboardInterrupt|SystemExit|incomplete"
    r"|(?<!to )stream|RemoteProtocol|ReadError|BrokenPipe|ECONNRESET|EPIPE|terminated|socket|fetch failed",
    re.IGNORECASE,
)
# Clients raise these on an answer that they have received.
_UNUSABLE_ANSWER = re.compile(r"FinishReason|ValidationError|OutputParser|JSONDecode|JSONParse|NoObjectGenerated")
_NO_FINISH = (None, "error", "unknown", "other")


class Call(Struct, gc=False, eq=False):
    fact: Fact
    """The span that gives the call its place."""
    place: Place
    tree: Tree
    sightings: list[Sighting]
    agent: str
    labels: CallLabels
    status: CallStatus
    failure: Failure | None
    model: Model | None
    tool: Tool | None
    usage: Usage
    """What is billed: nothing for a tool, a cache hit or a clone."""
    provider: str | None = None
    model_name: str | None = None
    cost_nanos: int | None = 0
    input_cost_nanos: int | None = None
    cache_saving_nanos: int = 0
    rates: Rates | None = None
    without_usage: bool = False
    unpriced: bool = False
    without_cache_detail: bool = False
    priced_by_name: bool = False
    subagent: Fact | None = None
    prompt_trace: bytes = b""
    result_trace: bytes = b""
    """Message texts are stored under the trace of the span that carried them."""

    @property
    def kind(self) -> str:
        default = "tool_execution" if not self.model else "embedding" if self.model.embedding else "chat_completion"
        return self.labels.call_kind or default

    @property
    def elapsed_ms(self) -> int:
        measured = self.labels.elapsed_ms
        return (self.fact.end_ns - self.fact.start_ns + 500_000) // 1_000_000 if measured is None else measured


def call_from(group: list[Sighting]) -> Call:
    only = group[0]
    if len(group) > 1:
        return _merged_call(group)
    fact = only.fact
    call = Call(
        fact,
        only.place,
        only.tree,
        group,
        only.place.agent or DEFAULT_AGENT,
        fact.call_labels or NO_CALL_LABELS,
        "failed" if fact.failure else "answered",
        fact.failure,
        only.model,
        fact.tool,
        NOTHING,
    )
    call.prompt_trace = call.result_trace = fact.trace_id
    return call


def _merged_call(group: list[Sighting]) -> Call:
    group.sort(key=_standing)
    call = call_from(group[:1])
    call.sightings = group
    call.agent = next((sighting.place.agent for sighting in group if sighting.place.agent), DEFAULT_AGENT)
    call.labels = _best_of([sighting.fact.call_labels or NO_CALL_LABELS for sighting in group])
    failures = [sighting.fact.failure for sighting in group if sighting.fact.failure]
    # The provider finished its answer, whatever went wrong in the caller afterwards.
    finished = any(one.model and one.model.finish_reason and not one.fact.failure for one in group)
    call.failure = _best_of(failures) if failures and not finished else None
    call.status = "failed" if call.failure else "answered"
    if call.tool:
        call.tool = _best_of([sighting.fact.tool for sighting in group if sighting.fact.tool])
        carriers = (one for one in group if one.fact.tool and one.fact.tool.result)
        call.result_trace = next(carriers, group[0]).fact.trace_id
    else:
        _merge_models(call, group)
    return call


def _standing(sighting: Sighting) -> tuple[Any, ...]:
    """The span with a place in the agent's tree goes first: in a task, not alone in its trace, outermost."""
    fact = sighting.fact
    return (
        sighting.place.labels.task_id is None,
        not sighting.place.top.parent_id and sighting.place.top.role == "model",
        time_order(fact),
    )


def _trust(model: Model, fact: Fact) -> tuple[Any, ...]:
    """The provider SDK's span, then a raw response, then the span nearest to the request."""
    rank = max(model.rank, RANK_RAW_RESPONSE if model.raw_usage else 0)
    return model.partial and not model.raw_usage, -rank, -fact.start_ns, fact.end_ns, fact.span_id


def _merge_models(call: Call, group: list[Sighting]) -> None:
    by_standing = [(one.model, one.fact) for one in group if one.model]
    models = [model for model, _ in sorted(by_standing, key=lambda pair: _trust(*pair))]
    usages = [usage_of(model) for model in models]
    call.model = best = _best_of(models)
    best.raw_usage, best.usage = None, _best_of(usages)
    for part in ("cache_read", "cache_write", "reasoning"):  # some producers write a 0 that they never measured
        if getattr(best.usage, part) == 0:
            setattr(best.usage, part, next((count for usage in usages if (count := getattr(usage, part))), 0))
    counted = [model for model in models if usage_of(model).input is not None] or models
    if counted[0].output_may_be_high and best.usage.output:
        whole = (usage_of(model) for model in counted if model.raw_usage or not model.partial)
        best.usage.output = min(usage.output for usage in (best.usage, *whole) if usage.output)
    best.partial = counted[0].partial and not counted[0].raw_usage
    best.blind_to_cache_reads = all(model.blind_to_cache_reads for model in counted)
    best.blind_to_cache_writes = all(model.blind_to_cache_writes for model in counted)
    best.asked_for_tools = next((model.asked_for_tools for model in models if model.asked_for_tools), ())
    best.cache_hit = any(model.cache_hit for model in models)
    best.partial_if_tools_below = all(model.partial_if_tools_below for model in models)
    # Text comes from the span in the agent's tree, so that all steps of a task read alike.
    best.prompt, call.prompt_trace = next(((m.prompt, f.trace_id) for m, f in by_standing if m.prompt), ((), b""))
    best.answer, call.result_trace = next(((m.answer, f.trace_id) for m, f in by_standing if m.answer), (None, b""))


def _best_of(structs: list[S]) -> S:
    """Each field from the first that has it."""
    columns = zip(*map(astuple, structs), strict=True)
    return type(structs[0])(*(next((value for value in column if value is not None), None) for column in columns))


def bill(call: Call, prices: PriceBook, *, has_tools_below: bool) -> None:
    """Give a model call its tokens, its price and its gaps (rules 2, 6, 10 and 11)."""
    model = call.model
    assert model is not None
    call.provider = prices.provider_name(model.provider)
    call.model_name = model.response_model or model.request_model
    if call.status == "clone":
        return
    if model.cache_hit:
        call.status = "cache_hit"
        return
    call.usage = usage = model.raw_usage or model.usage
    call.cost_nanos = None
    reported = usage.input is not None or usage.output is not None
    if call.failure and usage.input and usage.output and model.finish_reason not in _NO_FINISH:
        call.status, call.failure = "answered", None  # whatever went wrong in the caller afterwards
    if call.failure:
        started = bool(usage.input or usage.output) or _first_item_came(call, model)
        if _may_have_been_billed(call.failure, started=started):
            call.status = "cut_off"
    else:
        call.without_usage = (
            usage.input is None
            or (usage.output is None and not model.embedding)
            or (model.partial and not model.raw_usage)
            or (model.partial_if_tools_below and has_tools_below)
            or (usage.cache_read or 0) + (usage.cache_write or 0) > usage.input
            or (usage.reasoning or 0) > (usage.output or 0)
        )
    if not reported:
        return
    tariff = prices.tariff(model.provider, (model.response_model, model.request_model), model.service_tier)
    call.rates = rates = tariff.rates(call.fact.start_ns, usage.input or 0) if tariff else None
    if tariff is None or rates is None:
        call.unpriced = True
        return
    call.cost_nanos, call.input_cost_nanos, call.cache_saving_nanos = rates.charge(usage)
    call.priced_by_name = tariff.by_name
    call.without_cache_detail = not model.embedding and (
        (model.blind_to_cache_reads and usage.cache_read is None and rates.depends_on_cache_reads)
        or (model.blind_to_cache_writes and usage.cache_write is None and rates.depends_on_cache_writes)
    )


def _first_item_came(call: Call, model: Model) -> bool:
    return call.labels.first_item_ms is not None or model.ttft_ms is not None or model.response_id is not None


def _may_have_been_billed(failure: Failure, *, started: bool) -> bool:
    if started:
        return True
    evidence = _CUT_OFF.search(f"{failure.type} {failure.message}") or _UNUSABLE_ANSWER.search(failure.type or "")
    return not failure.http_status and bool(evidence)
