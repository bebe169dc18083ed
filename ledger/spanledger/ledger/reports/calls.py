"""Calls and sub-agents, with where each figure came from."""

import json
from typing import Any

from sqlalchemy import Connection, Select, select

from spanledger.ledger.accounting.calls import DEFAULT_AGENT
from spanledger.ledger.dialects.values import total
from spanledger.ledger.models import Call, Subagent
from spanledger.ledger.reports.figures import Sums, usd
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.store import schema
from spanledger.ledger.store.schema import calls, price_entries, subagents, tasks

CALLS = (
    select(calls, tasks.c.task_id, tasks.c.trace_id, tasks.c.run_id, tasks.c.session_id, price_entries.c.entry)
    .join_from(tasks, calls, calls.c.task == tasks.c.id)
    .outerjoin(price_entries, price_entries.c.id == calls.c.price_entry)
)

_LACKS = {
    schema.WITHOUT_USAGE: "calls_without_usage",
    schema.UNPRICED: "unpriced_calls",
    schema.WITHOUT_PARENT: "calls_without_parent",
    schema.WITHOUT_CACHE_DETAIL: "calls_without_cache_detail",
    schema.PRICED_BY_NAME: "calls_priced_by_name",
}
_TOKENS = (*schema.SUMS[:5], "cache_write_1h_tokens")
_AS_STORED = ("task_id", "call_index", "status", "event_id", "event_name", "ttft_ms", "error_type", "error_message")


def read_calls(connection: Connection, query: Select[Any]) -> list[Call]:
    return [call_of(row) for row in connection.execute(query).mappings().all()]


def call_of(row: Sums) -> Call:
    is_tool = bool(row["is_tool"])
    tokens = {name: 0 if is_tool else row[name] for name in _TOKENS}
    own_span = {"trace_id": row["trace_id"], "span_id": row["span_id"], "scope": row["scope"]}
    lacks = [name for bit, name in _LACKS.items() if row["lacks"] & bit]
    return Call.model_validate(
        {
            **{name: row[name] for name in _AS_STORED},
            **tokens,
            "type": "tool" if is_tool else "model",
            "agent": row["agent"] or DEFAULT_AGENT,
            "call_kind": row["call_kind"] or ("tool_execution" if is_tool else "chat_completion"),
            "metric_key": row["metric_key"] or f"{row['task_id']}:{row['span_id']}",
            "used_fallback": bool(row["used_fallback"]),
            "model_provider": row["provider"],
            "model_name": None if is_tool else row["name"],
            "response_id": None if is_tool else row["request_id"],
            "tool_name": row["name"] if is_tool else None,
            "tool_call_id": row["request_id"] if is_tool else None,
            "total_tokens": total(tokens["input_tokens"], tokens["output_tokens"]),
            "estimated_cost_usd": 0 if is_tool else usd(row["cost_nanos"]),
            "started_at": from_ns(row["started_ns"]),
            "elapsed_ms": None if is_tool else row["elapsed_ms"],
            "tool_latency_ms": row["elapsed_ms"] if is_tool else None,
            "lacks": [*lacks, "cut_off_calls"] if row["status"] == "cut_off" else lacks,
            "spans": [own_span, *json.loads(row["merged_spans"] or "[]")],
            "price": row["entry"] and json.loads(row["entry"]),
        }
    )


def read_subagents(connection: Connection, query: Select[Any]) -> list[Subagent]:
    rows = connection.execute(query.order_by(subagents.c.trace, subagents.c.task_id, subagents.c.position)).mappings()
    return [
        Subagent.model_validate(
            {**row, "settled_at": from_ns(row["settled_ns"]), "estimated_cost_usd": usd(row["cost_nanos"])}
        )
        for row in rows.all()
    ]
