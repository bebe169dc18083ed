"""Every format gives what OTLP gives for the same spans."""

import json

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from spanledger.collector.files.formats import decode_document
from spanledger.collector.limits import MAX_REQUEST_BYTES
from spanledger.collector.otlp_json import decode_json
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.support import corpus, formats
from tests.support.formats import imported
from tests.support.otlp import as_protobuf
from tests.support.programs import Jaeger, eventually, post_spans
from tests.support.spans import BASE_NS, SDK, agent, chat, key_values, request

WHOLE = {
    "base64 ids": formats.protobuf_json,
    "snake case": lambda spans: formats.protobuf_json(spans, preserving_proto_field_name=True, indent=None),
    "with defaults": lambda spans: formats.protobuf_json(spans, always_print_fields_with_no_presence=True),
    "Tempo": formats.tempo_v1,
    "Tempo 1": lambda spans: (
        formats.tempo_v1(spans)
        .replace('"scopeSpans"', '"instrumentationLibrarySpans"')
        .replace('"scope":', '"instrumentationLibrary":')
    ),
    "Tempo's API v2": formats.tempo_v2,
}
LOSSY = {"Jaeger": formats.jaeger, "Grafana": formats.grafana, "console": formats.console}


def rich_request():
    """One span with every field that the ledger reads."""
    more = {"gen_ai.response.finish_reasons": ["stop"], "text": "[1]", "ratio": 0.5, "on": True, "large": 2**60}
    span = chat(agent(), more=more, scope=SDK, error="Too many", resource={"process.command_args": ["a.py", "-v"]})
    span.name = "anthropic.messages.create"
    whole = request(span)
    corpus.span_of(whole).update(
        kind=2,
        flags=0x300,
        links=[{"traceId": "ab" * 16, "spanId": "cd" * 8}],
        events=[{"name": "exception", "timeUnixNano": str(BASE_NS), "attributes": key_values({"exception.type": "E"})}],
    )
    return whole


def spans_in(text):
    return decode_document(json.loads(text), MAX_REQUEST_BYTES).spans


@pytest.mark.parametrize("name", WHOLE)
def test_otlp_in_any_spelling_keeps_every_field(name):
    whole = rich_request()
    corpus.span_of(whole)["droppedAttributesCount"] = 3
    corpus.span_of(whole)["attributes"] += [
        *key_values({"map": {"a": [1]}}),
        {"key": "b", "value": {"bytesValue": "/+8="}},
    ]
    (span,) = spans_in(WHOLE[name](whole))
    assert [span] == decode_protobuf(as_protobuf(whole))
    assert (span.attributes["b"], span.dropped_attributes, span.links) == (
        b"\xff\xef",
        3,
        [(b"\xab" * 16, b"\xcd" * 8)],
    )


@pytest.mark.parametrize("name", LOSSY)
def test_other_formats_keep_every_field(name):
    whole = rich_request()
    (span,), (original,) = spans_in(LOSSY[name](whole)), decode_protobuf(as_protobuf(whole))
    for field in ("start_ns", "end_ns"):
        assert abs(getattr(span, field) - getattr(original, field)) < 1000
        setattr(span, field, getattr(original, field))
    assert span == original


def test_jaegers_older_tags_short_ids_and_values_as_text():
    tags = {"otel.library.name": ("string", "app"), "error": ("bool", "true"), "tokens": ("int64", "9007199254740993")}
    span = {
        "traceID": "7",
        "spanID": "a2",
        "references": [{"refType": "FOLLOWS_FROM", "traceID": "7", "spanID": "1"}],
        "tags": [{"key": key, "type": kind, "value": value} for key, (kind, value) in tags.items()],
        "process": {"serviceName": "shop"},
    }
    (found,) = spans_in(json.dumps({"traceID": "7", "spans": [span]}))
    assert (found.trace_id, found.span_id, found.parent_id) == ((7).to_bytes(16), (0xA2).to_bytes(8), (1).to_bytes(8))
    assert (found.origin.scope, found.origin.service, found.failed) == ("app", "shop", True)
    assert found.attributes == {"tokens": 9007199254740993}


def test_the_spellings_of_hand_written_senders():
    whole = request(chat(more={"n": 5, "s": "x", "l": ["y"]}))
    (original,) = decode_json(whole)
    corpus.span_of(whole)["attributes"][-3:] = [
        {"key": "n", "value": {"intValue": {"low": 5, "high": 0}}},
        {"Key": "s", "Value": {"Value": {"StringValue": "x"}}},
        {"key": "l", "value": ["y"]},
    ]
    assert decode_json(whole) == [original]
    corpus.span_of(whole)["attributes"] = dict(original.attributes)
    assert decode_json(whole) == [original]


@pytest.mark.parametrize("name", LOSSY)
def test_a_full_span_is_taken_to_have_lost_attributes(name):
    def dropped(extra):
        return spans_in(LOSSY[name](request(chat(more=dict.fromkeys(map(str, range(extra)), 1)))))[0].dropped_attributes

    room = SpanLimits().max_span_attributes - len(decode_json(request(chat()))[0].attributes)
    assert (dropped(room - 1), dropped(room)) == (0, 1)


def test_a_span_that_the_console_printed_before_its_end_gives_way(store, ledger):
    tracer = TracerProvider(resource=Resource({"spanledger.run.id": "r"})).get_tracer("app")
    span = tracer.start_span("chat", attributes=chat(tokens=(100, 1)).attributes)
    early = span.to_json()
    span.set_attribute("gen_ai.usage.output_tokens", 10)
    span.end()
    assert imported(store, "\n".join([early, span.to_json(), early])) == []
    assert (ledger.run_summary("r").total_tokens, ledger.run_summary("r").llm_step_count) == (110, 1)


def test_a_trace_that_tempo_gave_only_in_part_leaves_a_gap_until_the_rest_comes(store, ledger):
    root = agent()
    spans = [root, chat(root), chat(root, 30, 40)]
    (problem,) = imported(store, formats.tempo_v2(request(*spans[:2]), status="PARTIAL", message="Trace too large"))
    assert "Trace too large" in problem
    assert not ledger.run_summary("r").complete
    assert imported(store, formats.tempo_v2(request(*spans))) == []
    assert (ledger.run_summary("r").total_tokens, ledger.run_summary("r").complete) == (220, True)


@pytest.fixture(scope="module")
def corpus_as_otlp():
    return {case: formats.joined(corpus.requests(case)) for case in corpus.CASES}


@pytest.mark.parametrize("name", ["console", pytest.param("Grafana", marks=pytest.mark.programs)])
def test_the_corpus_gives_its_bills_and_counts_once_beside_its_otlp(name, corpus_as_otlp, tmp_path):
    with Ledger(store := Store(tmp_path / "ledger.db").open(create=True)) as ledger:
        for case, spans in corpus_as_otlp.items():
            assert imported(store, LOSSY[name](spans), run_id=case) == []
            corpus.assert_matches(ledger.run_summary(case), case)
        assert imported(store, "\n".join(map(json.dumps, corpus_as_otlp.values()))) == []
        for case in corpus_as_otlp:
            corpus.assert_matches(ledger.run_summary(case), case)


@pytest.mark.programs
def test_the_real_jaegers_downloads(corpus_as_otlp, tmp_path):
    def downloads(spans, route):
        sent = decode_json(spans)
        trace_ids = {span.trace_id.hex() for span in sent}
        eventually(lambda: sum(len(jaeger.spans(one)) for one in trace_ids) == len(sent))
        return "".join(jaeger.download(f"{route}/{one}") for one in sorted(trace_ids))

    rich = rich_request()
    with Jaeger() as jaeger:
        for spans in (rich, *corpus_as_otlp.values()):
            post_spans(jaeger.otlp_url, as_protobuf(spans)).raise_for_status()
        assert spans_in(downloads(rich, "/api/traces")) == spans_in(formats.jaeger(rich)) == decode_json(rich)
        for n, route in enumerate(("/api/traces", "/api/v3/traces")):
            with Ledger(store := Store(tmp_path / f"{n}.db").open(create=True)) as ledger:
                for case, spans in corpus_as_otlp.items():
                    assert imported(store, downloads(spans, route), run_id=case) == []
                    corpus.assert_matches(ledger.run_summary(case), case)
                (problem,) = imported(store, jaeger.download(f"{route}/{'9' * 32}"))
                assert "error message" in problem
