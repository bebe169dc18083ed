"""Seeded loads that are less tidy than the plain one. They rework its traces, so its totals still hold."""

import itertools
import random
from collections import defaultdict

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import load

TRACE_INTERVAL_NS = 10**7  # some 700 traces are under way at once, so a request holds about one span of each
WEB_TRACES_PER_AGENT_TRACE = 18

_OPENINFERENCE = {
    "gen_ai.provider.name": "llm.provider",
    "gen_ai.request.model": "llm.model_name",
    "gen_ai.usage.input_tokens": "llm.token_count.prompt",
    "gen_ai.usage.output_tokens": "llm.token_count.completion",
    "gen_ai.usage.cache_read.input_tokens": "llm.token_count.prompt_details.cache_read",
    "gen_ai.input.messages": "llm.input_messages.0.message.content",
    "gen_ai.output.messages": "llm.output_messages.0.message.content",
    "gen_ai.tool.name": "tool.name",
}
_SPAN_KINDS = {"chat": "LLM", "execute_tool": "TOOL", "invoke_agent": "AGENT"}


def mixed(traces, *, seed=0, run_id, start=load.DEFAULT_START, batch_size=load.BATCH_SIZE):
    """Four kinds of agent in turn, all with tags. Spans leave in the order in which they end, so roots come last."""
    rng, totals, sent = random.Random(seed), load.Totals(), []
    kinds = (_chat_turn, _under_two_instrumentors, _by_openinference, _through_a_gateway)
    for n in range(traces):
        spans = list(load.trace_spans(rng, start * 10**9 + n * TRACE_INTERVAL_NS, totals))
        _add(spans[-1], {"spanledger.tag.customer": f"customer-{rng.randrange(200)}", "spanledger.tag.plan": "pro"})
        sent += kinds[n % len(kinds)](rng, spans, f"{run_id}-{seed}-{n // 20}")
    return _requests(sent, run_id, batch_size, totals)


def mostly_web(traces, *, seed=0, run_id, start=load.DEFAULT_START, batch_size=load.BATCH_SIZE):
    """Nine spans in ten are of web requests and their queries, in traces that call no model."""
    rng, totals, sent = random.Random(seed), load.Totals(), []
    for n in range(traces):
        at_ns = start * 10**9 + n * 500 * 10**6
        sent += [("agents", "spanledger.load", span) for span in load.trace_spans(rng, at_ns, totals)]
        for _ in range(WEB_TRACES_PER_AGENT_TRACE):
            sent += web_request(rng, at_ns + rng.randrange(500 * 10**6))
    return _requests(sent, run_id, batch_size, totals)


def _chat_turn(rng, spans, session):
    _add(spans[-1], {"gen_ai.conversation.id": session, "user.id": f"user-of-{session}"})
    return [("chat", "spanledger.load", span) for span in spans]


def _under_two_instrumentors(rng, spans, _):
    inner = [_second_sighting(rng, span, span.trace_id, span.span_id) for span in spans if _is_chat(span)]
    sent = [("batch", "opentelemetry.instrumentation.openai_v2", span) for span in inner]
    return sent + [("batch", "opentelemetry.instrumentation.langchain", span) for span in spans]


def _through_a_gateway(rng, spans, _):
    """The trace context is not passed on, so the gateway reports each call in a trace of its own."""
    alone = [_second_sighting(rng, span, rng.randbytes(16), b"") for span in spans if _is_chat(span)]
    return [("gateway", "gateway", span) for span in alone] + [("support", "spanledger.load", span) for span in spans]


def _by_openinference(rng, spans, _):
    for span in spans:
        operation = span.attributes.pop(0).value.string_value
        for pair in span.attributes:
            pair.key = _OPENINFERENCE.get(pair.key, pair.key)
        _add(span, {"openinference.span.kind": _SPAN_KINDS[operation]})
    return [("search", "openinference.instrumentation.langchain", span) for span in spans]


def _second_sighting(rng, span, trace_id, parent_id):
    return Span(
        trace_id=trace_id,
        span_id=rng.randbytes(8),
        parent_span_id=parent_id,
        name=span.name,
        kind=span.kind,
        start_time_unix_nano=span.start_time_unix_nano + 10**6,
        end_time_unix_nano=span.end_time_unix_nano - 10**6,
        attributes=[pair for pair in span.attributes if not pair.key.endswith(".messages")],
    )


def web_request(rng, at_ns):
    trace_id, root_id, order = rng.randbytes(16), rng.randbytes(8), rng.randrange(10**6)
    query = {
        "db.system.name": "postgresql",
        "db.namespace": "shop",
        "db.query.text": "SELECT id, total, status FROM orders WHERE customer_id = $1 ORDER BY created_at",
        "server.address": "db.internal",
        "server.port": 5432,
    }
    request = {
        "http.request.method": "GET",
        "http.route": "/orders/{id}",
        "url.path": f"/orders/{order}",
        "url.scheme": "https",
        "http.response.status_code": 200,
        "user_agent.original": "Mozilla/5.0 (X11; Linux x86_64)",
    }

    def span(name, start_ms, end_ms, attributes, **ids):
        times = {"start_time_unix_nano": at_ns + start_ms * 10**6, "end_time_unix_nano": at_ns + end_ms * 10**6}
        return Span(trace_id=trace_id, name=name, attributes=load.key_values(attributes), **times, **ids)

    queries = [
        span("SELECT orders", at, at + 5, query, span_id=rng.randbytes(8), parent_span_id=root_id)
        for at in (5, 15, 25, 35)
    ]
    root = span("GET /orders/{id}", 0, 50, request, span_id=root_id)
    sent = [("web", "opentelemetry.instrumentation.psycopg", one) for one in queries]
    return [*sent, ("web", "opentelemetry.instrumentation.fastapi", root)]


def _is_chat(span):
    return span.name.startswith("chat")


def _add(span, attributes):
    span.attributes.extend(load.key_values(attributes))


def _requests(sent, run_id, batch_size, totals):
    """`sent` holds each span with its service and scope."""
    totals.spans = len(sent)
    in_order, bodies = iter(sorted(sent, key=lambda one: one[2].end_time_unix_nano)), []
    while batch := list(itertools.islice(in_order, batch_size)):
        grouped = defaultdict(lambda: defaultdict(list))
        for service, scope, span in batch:
            grouped[service][scope].append(span)
        request = ExportTraceServiceRequest()
        for service, scopes in grouped.items():
            of_service = request.resource_spans.add()
            of_service.resource.attributes.extend(
                load.key_values({"service.name": service, "spanledger.run.id": run_id})
            )
            for scope, spans in scopes.items():
                of_service.scope_spans.add(scope={"name": scope}, spans=spans)
        bodies.append(request.SerializeToString())
    return bodies, totals
