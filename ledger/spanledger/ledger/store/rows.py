"""Settled tasks and calls as rows, in the column order of `schema`."""

import json
from typing import Any
from zlib import crc32

from msgspec.structs import astuple

from spanledger.ledger.accounting.calls import DEFAULT_AGENT, Call
from spanledger.ledger.accounting.rounds import is_fallback
from spanledger.ledger.accounting.subagents import Subagent
from spanledger.ledger.accounting.tasks import Task
from spanledger.ledger.facts import Fact
from spanledger.ledger.store import schema
from spanledger.ledger.text import hex_digest

Row = tuple[Any, ...]

_NO_USAGE = (None,) * 9
_NO_FAILURE = (None, None)


def task_row(key: int, trace: int, task: Task) -> Row:
    outcome, labels, tally = task.outcome, task.labels, task.tally
    return (
        key,
        task.task_id,
        trace,
        task.trace_id.hex(),
        task.run_id,
        outcome.status,
        task.started_ns,
        outcome.ended_ns,
        outcome.duration_ms,
        task.totals.total_tokens,
        *astuple(task.totals),
        task.calls_without_parent,
        task.dropped_spans,
        tally.unaccounted_tokens,
        task.session_id,
        labels.subject_id or (labels.subject and hex_digest(labels.subject)),
        labels.subject,
        *task.main_model,
        outcome.error_type,
        outcome.error_message,
        outcome.diagnostic_code,
        outcome.skip_reason,
        int(task.nested),
        tally.call_count - tally.clones,
        tally.elapsed_ms,
        tally.fallbacks,
        task.subagents_without_calls,
        labels.tool_invocation_mode,
    )


def call_row(task_key: int, index: int, call: Call) -> Row:
    fact, labels, model = call.fact, call.labels, call.model
    lacks = schema.WITHOUT_PARENT if call.place.cut_off else 0
    details: Row
    if model:
        usage, rates = call.usage, call.rates
        lacks |= (
            call.without_usage * schema.WITHOUT_USAGE
            | call.unpriced * schema.UNPRICED
            | call.without_cache_detail * schema.WITHOUT_CACHE_DETAIL
            | call.priced_by_name * schema.PRICED_BY_NAME
        )
        details = (
            *(call.model_name, call.provider, model.response_id, model.finish_reason),
            *(usage.input, usage.output, usage.cache_read, usage.cache_write, usage.reasoning, call.cost_nanos),
            *(usage.cache_write_1h, rates and rates.entry_id, call.input_cost_nanos, None),
        )
        ttft_ms = model.ttft_ms if labels.first_item_ms is None else labels.first_item_ms
    else:
        tool = call.tool
        assert tool is not None
        details, ttft_ms = (tool.name, None, tool.call_id, None, *_NO_USAGE, tool.result and tool.result.chars), None
    # Calls share a thread when they continue one conversation: that of the agent invocation above them.
    agent_span = call.subagent or call.place.tool or call.place.agent_span
    return (
        task_key,
        index,
        fact.span_id[:8].hex(),
        fact.origin.scope,
        0 if model else 1,
        call.status,
        fact.start_ns,
        call.elapsed_ms,
        lacks,
        *details,
        agent_span and crc32(agent_span.span_id),
        json.dumps([_span(one.fact) for one in call.sightings[1:]]) if len(call.sightings) > 1 else None,
        *((call.failure.type, call.failure.message) if call.failure else _NO_FAILURE),
        None if call.agent == DEFAULT_AGENT else call.agent,
        call.kind if labels.call_kind or (model and model.embedding) else None,
        labels.metric_key,
        labels.event_id,
        labels.event_name,
        1 if labels.used_fallback or (labels.call_kind and is_fallback(call)) else None,
        ttft_ms,
    )


def _span(fact: Fact) -> dict[str, str]:
    return {"trace_id": fact.trace_id.hex(), "span_id": fact.span_id[:8].hex(), "scope": fact.origin.scope}


def subagent_row(trace: int, task_id: str, position: int, session_id: str | None, record: Subagent) -> Row:
    return (trace, task_id, position, session_id, *astuple(record)[:-1], int(record.calls_seen))


def run_event_row(trace: int, run_id: str, fact: Fact) -> Row:
    marker = fact.marker
    assert marker is not None
    details = (marker.execution_id, marker.status, marker.error_message, marker.dropped_spans)
    return (trace, run_id, marker.kind, fact.start_ns, *details)
