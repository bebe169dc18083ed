"""Calls and sub-agents, with where each figure came from."""

import json

from msgspec.structs import asdict

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT
from spanledger.ledger.figures import FLAG_BITS, USAGE_COLUMNS, total
from spanledger.ledger.models import Call, Subagent
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import CallRecord, SubagentRecord


def call_of(call: CallRecord) -> Call:
    is_tool = bool(call.is_tool)
    tokens = {name: 0 if is_tool else call.sums[name] for name in USAGE_COLUMNS}
    own_span = {"trace_id": call.trace_id, "span_id": call.span_id, "scope": call.scope}
    # The first release stored no bit for a call that was cut off.
    flags = call.lacks | FLAG_BITS["cut_off_calls"] if call.status == "cut_off" else call.lacks
    return Call.model_validate(
        {
            **asdict(call),
            **tokens,
            **json.loads(call.details or "{}"),
            "cache_write_1h_tokens": 0 if is_tool else call.cache_write_1h_tokens,
            "type": "tool" if is_tool else "model",
            "agent": call.agent or DEFAULT_AGENT,
            "call_kind": call.call_kind or ("tool_execution" if is_tool else "chat_completion"),
            "metric_key": call.metric_key or f"{call.task_id}:{call.span_id}",
            "used_fallback": bool(call.used_fallback),
            "model_provider": call.provider,
            "model_name": None if is_tool else call.name,
            "response_id": None if is_tool else call.request_id,
            "tool_name": call.name if is_tool else None,
            "tool_call_id": call.request_id if is_tool else None,
            "total_tokens": total(tokens["input_tokens"], tokens["output_tokens"]),
            "estimated_cost_usd": 0 if is_tool else usd(call.sums.cost_nanos),
            "started_at": from_ns(call.started_ns),
            "elapsed_ms": None if is_tool else call.elapsed_ms,
            "tool_latency_ms": call.elapsed_ms if is_tool else None,
            "lacks": [name for name, bit in FLAG_BITS.items() if flags & bit],
            "spans": [own_span, *json.loads(call.merged_spans or "[]")],
            "price": call.price and json.loads(call.price),
        }
    )


def subagent_of(record: SubagentRecord) -> Subagent:
    return Subagent.model_validate(
        {**asdict(record), "settled_at": from_ns(record.settled_ns), "estimated_cost_usd": usd(record.cost_nanos)}
    )
