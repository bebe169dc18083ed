"""Turning settled tasks and calls into table rows. Nothing here touches the database."""

import json
from functools import lru_cache
from typing import Any

from msgspec import to_builtins
from msgspec.json import encode
from msgspec.structs import asdict, astuple

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT, NO_CALL_LABELS, CountedCall
from spanledger.ledger.accounting.tasks.subagents import SettledSubagent
from spanledger.ledger.accounting.tasks.subtotals import DayKey, add_model_call
from spanledger.ledger.accounting.tasks.tally import is_fallback
from spanledger.ledger.accounting.tasks.task import SettledTask
from spanledger.ledger.facts import Fact, ModelCallFact
from spanledger.ledger.figures import FIGURES, FLAG_BITS, GAPS, TASK_FLAGS, UNKNOWN_UNLESS_REPORTED, USAGE_COLUMNS
from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.terms import STANDARD_TIER
from spanledger.ledger.reviews import WasteKind
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.statements import row_type
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import hex_digest, int_digest

TableRow = Any
"""An instance of some table's `row_type`."""

_TaskRow, _CallRow, _StepRow = row_type(schema.tasks), row_type(schema.calls), row_type(schema.steps)
_SubtotalRow, _FlagRow, _TagRow = row_type(schema.subtotals), row_type(schema.flags), row_type(schema.tags)
_SubagentRow, _RunEventRow = row_type(schema.subagents), row_type(schema.run_events)
_PriceRow, _FlagDetailRow = row_type(schema.price_entries), row_type(schema.findings)
_WasteRow = row_type(schema.waste)
_USAGE_COLUMNS = tuple(USAGE_COLUMNS.items())
_WITHOUT_PARENT = FLAG_BITS["calls_without_parent"]
_MAX_INTEGER = 2**63 - 1
_INFERRED = '{"inferred":true}'


def task_row(key: int, trace: int, task: SettledTask) -> TableRow:
    labels, tally = task.labels, task.tally
    provider, model = task.main_model
    stated, figures = task.totals.stated(), _figures(task.totals)
    if not stated.cost_nanos:
        figures["cost_nanos"] = stated.cost_nanos
    return _TaskRow(
        id=key,
        task_id=task.task_id,
        trace=trace,
        trace_id=task.trace_id.hex(),
        run_id=task.run_id,
        session_id=task.session_id,
        started_ns=task.started_ns,
        total_tokens=stated.total_tokens,
        subject_id=labels.subject_id or (labels.subject and hex_digest(labels.subject)),
        subject_path=labels.subject,
        model_provider=provider,
        model_name=model,
        nested=int(task.nested),
        call_count=tally.call_count - tally.clones,
        elapsed_ms=tally.elapsed_ms,
        fallback_count=tally.fallbacks,
        tool_invocation_mode=labels.tool_invocation_mode,
        user_id=labels.user,
        service=task.origin.service,
        environment=task.origin.environment,
        shape=_hash_of_cells(frozenset([cell for cell, _ in tally.subtotals.by_day()])),
        tag_set=task.tag_sets.index(labels.tags),
        **asdict(task.outcome),
        **figures,
    )


def _figures(sums: Sums) -> dict[str, Any]:
    figures = dict(zip(FIGURES, astuple(sums), strict=False))
    for name in ("cost_nanos", "missing_nanos", "cache_saving_nanos"):
        if figures[name] and abs(figures[name]) > _MAX_INTEGER:
            figures[name] = _storable(figures[name])
    return figures


def _storable(nanos: int) -> int:
    return min(max(nanos, -_MAX_INTEGER), _MAX_INTEGER)


def call_row(task_key: int, index: int, call: CountedCall, task: SettledTask) -> TableRow:
    fact, labels, task_origin = call.fact, call.labels, task.origin
    row = _CallRow(
        task=task_key,
        call_index=index,
        span_id=fact.span_id[:8].hex(),
        scope=fact.origin.scope,
        is_tool=0 if call.model_call else 1,
        status=call.status,
        started_ns=fact.start_ns,
        elapsed_ms=call.elapsed_ms,
        lacks=call.flags | _WITHOUT_PARENT if call.place.parent_missing else call.flags,
        node=call.node,
        thread=call.thread and call.thread & _MAX_INTEGER,
        user_id=call.user,
        tag_set=call.tag_set,
    )
    if fact.origin.service != task_origin.service:
        row.service = fact.origin.service or ""
    if fact.origin.environment != task_origin.environment:
        row.environment = fact.origin.environment or ""
    if call.model_call:
        _fill_model_call(row, call, call.model_call)
    elif tool_call := call.tool_call:
        row.name, row.request_id, row.result_chars = (
            tool_call.name,
            tool_call.call_id,
            tool_call.result and tool_call.result.chars,
        )
        row.tool, row.details = schema.OWN_NAME, _INFERRED if tool_call.inferred else None
    if len(call.sightings) > 1:
        row.merged_spans = encode([_span(one.fact) for one in call.sightings[1:]]).decode()
    if call.failure:
        row.error_type, row.error_message = call.failure.type, call.failure.message
    if call.agent != DEFAULT_AGENT:
        row.agent = call.agent
    if labels.call_kind or (call.model_call and call.model_call.embedding):
        row.call_kind = call.kind
    if labels is not NO_CALL_LABELS:
        row.used_fallback = 1 if labels.used_fallback or is_fallback(call) else None
        row.metric_key, row.event_id, row.event_name = labels.metric_key, labels.event_id, labels.event_name
    return row


def _fill_model_call(row: TableRow, call: CountedCall, model_call: ModelCallFact) -> None:
    row.name, row.provider, row.tier, row.tool = call.model_name, call.provider, _stored_tier(call.tier), call.tool
    row.request_id, row.finish_reason = model_call.response_id, model_call.finish_reason
    for column, field in _USAGE_COLUMNS:
        setattr(row, column, getattr(call.usage, field))
    row.cache_write_1h_tokens = call.usage.cache_write_1h
    row.cost_nanos, row.input_cost_nanos = call.cost_nanos, call.input_cost_nanos
    row.missing_nanos = call.missing_nanos and _storable(call.missing_nanos)
    if call.status == "failed":
        add_model_call(sums := Sums(), call)
        for column, figure in zip(UNKNOWN_UNLESS_REPORTED, astuple(sums.stated()), strict=False):
            setattr(row, column, figure)
    row.price_entry = call.rates and call.rates.entry_id
    row.ttft_ms = model_call.ttft_ms if call.labels.first_item_ms is None else call.labels.first_item_ms
    if (call.usage.units or call.passes or call.flag_details or model_call.review) and (details := _details(call)):
        row.details = json.dumps(details, sort_keys=True)


def _stored_tier(tier: str | None) -> str | None:
    return schema.STORED_STANDARD_TIER if tier == STANDARD_TIER else tier


def _details(call: CountedCall) -> dict[str, Any]:
    """The fields of the public model that few calls have, which share one JSON column."""
    passes = [
        {
            "kind": one.kind,
            "model_name": one.model_name,
            "input_tokens": one.usage.input,
            "output_tokens": one.usage.output,
            "estimated_cost_usd": one.cost_nanos and one.cost_nanos / 1e9,
        }
        for one in call.passes
    ]
    assumptions = [detail for flag, detail in call.flag_details if flag == "calls_at_assumed_rate"]
    fields: dict[str, Any] = {"units": call.usage.units, "passes": passes, "assumptions": assumptions}
    if call.status == "answered" and call.model_call and (review := call.model_call.review):
        fields["review"] = to_builtins(review.of_note(call.usage.cache_read or 0))
    return {name: value for name, value in fields.items() if value}


def _span(fact: Fact) -> dict[str, str]:
    return {"trace_id": fact.trace_id.hex(), "span_id": fact.span_id[:8].hex(), "scope": fact.origin.scope}


def step_rows(key: int, task: SettledTask, traces: dict[bytes, int]) -> list[TableRow]:
    transcript = task.tally.transcript
    return [
        _StepRow(
            task=key,
            step_index=index,
            role=step.role,
            trace=step.digest and traces[step.trace_id],
            digest=step.digest,
            call_index=step.call_index,
            name=step.name,
            tool_call_id=step.tool_call_id,
            chars=step.chars,
        )
        for index, step in enumerate(transcript.steps, transcript.first_index)
    ]


@lru_cache(maxsize=4096)
def _hash_of_cells(cells: frozenset[DayKey]) -> int:
    """The value of `tasks.shape`, which lets the sums by day count each task once in any grouping."""
    return int_digest(repr(sorted(map(repr, cells))))


def subtotal_rows(key: int, task: SettledTask) -> list[TableRow]:
    subtotals = task.tally.subtotals
    return [
        _SubtotalRow(
            task=key,
            position=position,
            started_ns=subtotal.started_ns,
            kind=split.kind,
            provider=split.provider,
            model=split.model,
            model_family=split.model and model_name(split.model).undated,
            tier=_stored_tier(split.tier),
            agent=split.agent,
            node=split.node,
            tool=split.tool,
            service=split.service,
            environment=split.environment,
            user_id=split.user,
            tag_set=split.tag_set,
            stand_in_nanos=_storable(subtotal.stand_in_nanos) if subtotal.stand_in_nanos else None,
            **_figures(subtotal.sums),
        )
        for position, (split, subtotal) in enumerate(subtotals.recent.items(), subtotals.first_index)
    ]


def flag_rows(key: int, task: SettledTask) -> list[TableRow]:
    if not (task_flags := task.totals.flags()):
        return []
    subtotals = task.tally.subtotals
    raised = [(schema.WHOLE_TASK, name, count) for name, count in task_flags.items() if name in TASK_FLAGS]
    for position, subtotal in enumerate(subtotals.recent.values(), subtotals.first_index):
        raised += [(position, name, count) for name, count in subtotal.sums.flags().items()]
    return [
        _FlagRow(task=key, position=position, flag=name, is_gap=int(name in GAPS), count=count)
        for position, name, count in raised
    ]


def waste_rows(key: int, task: SettledTask) -> list[TableRow]:
    subtotals = task.tally.subtotals
    return [
        _WasteRow(
            task=key,
            position=position,
            kind_json=encode(kind).decode(),
            finding=_finding_key(kind, split.provider, split.model, split.agent),
            call_count=one.call_count,
            cost_nanos=_storable(one.cost_nanos),
            missing_nanos=_storable(one.missing_nanos),
            place=one.place,
        )
        for position, (split, subtotal) in enumerate(subtotals.recent.items(), subtotals.first_index)
        if subtotal.waste
        for kind, one in subtotal.waste.items()
    ]


@lru_cache(maxsize=4096)
def _finding_key(kind: WasteKind, *whose: str | None) -> int:
    """One fault is one finding, even if its change looks like an id in some calls and like nothing in others."""
    return int_digest(encode([kind.cause, kind.subject, kind.plan, *whose]).decode())


def finding_rows(key: int, task: SettledTask) -> list[TableRow]:
    found = sorted(task.tally.flag_details)
    return [_FlagDetailRow(task=key, run_id=task.run_id, flag=flag, particulars=detail) for flag, detail in found]


def tag_rows(key: int, task: SettledTask) -> list[TableRow]:
    return [
        _TagRow(task=key, tag_set=number, name=name, value=value)
        for number, tags in enumerate(task.tag_sets)
        for name, value in tags
    ]


def subagent_row(trace: int, task_id: str, position: int, session_id: str | None, record: SettledSubagent) -> TableRow:
    row = _SubagentRow(trace=trace, task_id=task_id, position=position, session_id=session_id, **asdict(record))
    row.calls_seen = int(record.calls_seen)
    return row


def run_event_row(trace: int, run_id: str, fact: Fact) -> TableRow:
    marker = fact.marker
    assert marker is not None
    return _RunEventRow(
        trace=trace,
        run_id=run_id,
        kind=marker.kind,
        at_ns=fact.start_ns,
        execution_id=marker.execution_id,
        status=marker.status,
        error_message=marker.error_message,
        dropped_spans=marker.dropped_spans,
    )


def price_rows(tasks: list[SettledTask]) -> list[TableRow]:
    used = {call.rates for task in tasks for call in task.tally.calls}
    entries = {rates.entry_id: rates.entry for rates in used if rates}
    return [_PriceRow(id=key, entry=entries[key]) for key in sorted(entries)]  # sorted to avoid deadlocks
