"""OTLP/JSON logs: hand-made records, and the coding agents' captures. Times are as in `spans.py`."""

import json
from datetime import UTC, datetime

from spanledger.collector.files.formats import decode_document
from spanledger.collector.limits import MAX_REQUEST_BYTES
from spanledger.ledger.dialects.reading import Batch
from tests.support import cases
from tests.support.spans import BASE_NS, any_value, key_values

INFERENCE = "gen_ai.client.inference.operation.details"
_PATHS = {"resourceLogs": ("scopeLogs", "logRecords"), "resourceSpans": ("scopeSpans", "spans")}


def record(at, attributes=None, *, body=None, event=None, under=None, scope="app", resource=None):
    """A request with one record. `under` is the span that was current."""
    fields = {"timeUnixNano": str(BASE_NS + round(at * 10**6)), "attributes": key_values(attributes or {})}
    fields |= {"eventName": event} if event else {}
    fields |= {} if body is None else {"body": any_value(body)}
    fields |= {"traceId": under.trace_id, "spanId": under.span_id} if under else {}
    resource = key_values({"service.name": "shop", "spanledger.run.id": "r", **(resource or {})})
    scoped = {"scope": {"name": scope}, "logRecords": [fields]}
    return {"resourceLogs": [{"resource": {"attributes": resource}, "scopeLogs": [scoped]}]}


def inference(at, tokens=(100, 10), *, id=None, more=None, **options):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5-mini",
        "gen_ai.response.id": id,
        "gen_ai.usage.input_tokens": tokens[0],
        "gen_ai.usage.output_tokens": tokens[1],
    }
    return record(at, attributes | (more or {}), event=INFERENCE, **options)


def _of_agent(scope, service, prefix, defaults):
    def event(name, at, attributes=None, *, resource=None, **options):
        moment = datetime.fromtimestamp(BASE_NS / 1e9 + at / 1e3, UTC).isoformat(timespec="milliseconds")
        attributes = {"event.name": prefix + name, "event.timestamp": moment, **defaults, **(attributes or {})}
        return record(at, attributes, scope=scope, resource={"service.name": service, **(resource or {})}, **options)

    return event


claude = _of_agent(
    "com.anthropic.claude_code.events",
    "claude-code",
    "",
    {"session.id": "s1", "prompt.id": "p1", "user.id": "machine", "model": "claude-haiku-4-5"},
)
codex = _of_agent("codex_otel.log_only", "codex_exec", "codex.", {"conversation.id": "s1", "model": "gpt-5"})
gemini = _of_agent("gemini-cli", "gemini-cli", "gemini_cli.", {"session.id": "s1", "model": "gemini-3.8-flash"})


def claude_call(at, more=None, **options):
    counts = {"input_tokens": 1000, "output_tokens": 100, "duration_ms": 5}
    return claude("api_request", at, counts | (more or {}), **options)


def codex_call(at, tokens=(1000, 100), more=None, **options):
    """The records of one call: its request, and its response 5 ms later."""
    counts = {"input_token_count": str(tokens[0]), "output_token_count": str(tokens[1])}
    request = {"endpoint": "/responses", "http.response.status_code": 200, "duration_ms": "1"}
    return [
        codex("api_request", at, request | (more or {}), **options),
        codex("sse_event", at + 5, {"event.kind": "response.completed", **counts, **(more or {})}, **options),
    ]


def gemini_call(at, more=None, **options):
    counts = {"input_token_count": 1000, "output_token_count": 60, "thoughts_token_count": 40, "duration_ms": 5}
    return [
        gemini("api_request", at, more, **options),
        gemini("api_response", at + 5, counts | (more or {}), **options),
    ]


def captured(case, signals=("logs", "spans")):
    files = (cases.FOLDER / case / f"{signal}.jsonl" for signal in signals)
    return [json.loads(line) for file in files if file.exists() for line in file.read_text().splitlines()]


def one_by_one(requests, run_id="r"):
    """Splits requests of either signal into one for each record or span, and files them under a run."""
    run = key_values({"spanledger.run.id": run_id})
    return [
        {
            top: [
                {"resource": {"attributes": resource["resource"]["attributes"] + run}, scopes: [scope | {items: [one]}]}
            ]
        }
        for request in requests
        for top, (scopes, items) in _PATHS.items()
        for resource in request.get(top, ())
        for scope in resource[scopes]
        for one in scope.get(items, ())
    ]


def item_of(request):
    ((top, (resource,)),) = request.items()
    scopes, items = _PATHS[top]
    return resource[scopes][0][items][0]


def store_all(store, requests, **options):
    spans = [span for request in requests for span in decode_document(request, MAX_REQUEST_BYTES).spans]
    store.append(Batch(**options).read(spans))
