"""Hand-made spans in OTLP/JSON. Times are milliseconds after 2026-12-25T00:00Z."""

import itertools
from dataclasses import dataclass, field

from spanledger.collector.otlp_json import decode_json
from spanledger.ledger.dialects.reading import Batch

BASE_NS = 1_798_156_800 * 10**9
SDK = "com.anthropic.sdk.python"

_ids = itertools.count(1)


def any_value(value):
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    return {"doubleValue" if isinstance(value, float) else "stringValue": value}


def key_values(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items() if value is not None]


@dataclass
class Span:
    name: str
    start: float
    end: float
    attributes: dict = field(default_factory=dict)
    parent: "Span | None" = None
    scope: str = "app"
    error: str | None = None
    resource: dict = field(default_factory=dict)
    trace_id: str = ""
    span_id: str = field(default_factory=lambda: f"{next(_ids):016x}")
    flags: int = 0

    def __post_init__(self):
        self.trace_id = self.trace_id or (self.parent.trace_id if self.parent else f"{next(_ids):032x}")

    def as_json(self):
        return {
            "traceId": self.trace_id,
            "spanId": self.span_id,
            "parentSpanId": self.parent.span_id if self.parent else "",
            "name": self.name,
            "flags": self.flags,
            "startTimeUnixNano": str(BASE_NS + round(self.start * 10**6)),
            "endTimeUnixNano": str(BASE_NS + round(self.end * 10**6)),
            "attributes": key_values(self.attributes),
            "status": {} if self.error is None else {"code": 2, "message": self.error},
        }


def chat(
    parent=None,
    start=10,
    end=20,
    tokens=(100, 10),
    *,
    model="gpt-5-mini",
    provider="openai",
    id=None,
    more=None,
    **options,
):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.response.id": id,
        "gen_ai.usage.input_tokens": tokens[0],
        "gen_ai.usage.output_tokens": tokens[1],
    }
    return Span(f"chat {model}", start, end, attributes | (more or {}), parent, **options)


def tool(parent=None, start=30, end=40, name="search", *, id=None, more=None, **options):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": id}
    return Span(f"execute_tool {name}", start, end, attributes | (more or {}), parent, **options)


def agent(parent=None, start=0, end=1000, name=None, *, more=None, **options):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return Span(f"invoke_agent {name}", start, end, attributes | (more or {}), parent, **options)


def task(subject="a.py", start=0, end=1000, *, run=None, session=None, parent=None, more=None, **options):
    attributes = {
        "gen_ai.operation.name": "invoke_workflow",
        "spanledger.task.id": f"task-{next(_ids)}",
        "spanledger.task.subject": subject,
        "spanledger.run.id": run,
        "gen_ai.conversation.id": session,
    }
    return Span("task", start, end, attributes | (more or {}), parent, **options)


def run_marker(kind, at, *, execution="x", status=None, run=None):
    """What `run()` leaves: `kind` is run_start or run_end."""
    attributes = {"marker": kind, "run.execution_id": execution, "run.status": status, "run.id": run}
    return Span(kind, at, at, {f"spanledger.{name}": value for name, value in attributes.items()})


def request(*spans, run="r"):
    """`run` goes on the resource, so a span's own run id wins."""
    return {
        "resourceSpans": [
            {
                "resource": {
                    "attributes": key_values({"service.name": "shop", "spanledger.run.id": run, **span.resource})
                },
                "scopeSpans": [{"scope": {"name": span.scope}, "spans": [span.as_json()]}],
            }
            for span in spans
        ]
    }


def batch_of(otlp_request):
    return Batch().read(decode_json(otlp_request))
