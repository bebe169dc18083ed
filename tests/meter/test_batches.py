"""Each billed line of a batch counts once, at half price, for whoever submitted it."""

import asyncio
import gzip
import io
import random
import threading
import uuid
from functools import partial

import anthropic
import openai
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from spanledger.collector.importer import Importer
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.instrumentation import model_call, run, session, task
from spanledger.instrumentation._meter.batches import forget_statuses
from spanledger.ledger.dialects.producers.batches import unpacked
from spanledger.ledger.dialects.producers.meter import BATCH_NEWS
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.store import PruneSelection
from spanledger.ledger.store.facts.stored_traces import find_traces, load_facts
from tests.support import answers
from tests.support.batches import CUSTOM_ID, AnthropicBatch, GeminiBatch, OpenAiBatch, jsonl
from tests.support.clients import KEY, anthropic_at, gemini_at, openai_at
from tests.support.wire import Answer, whole


def azure_at(url):
    return openai.AzureOpenAI(azure_endpoint=url, api_key=KEY, api_version="2025-03-01-preview", max_retries=0)


KINDS = {
    "openai": (OpenAiBatch, openai_at),
    "azure": (lambda: OpenAiBatch([answers.chat() for _ in range(3)]), azure_at),
    "anthropic": (AnthropicBatch, anthropic_at),
    "gemini's file": (GeminiBatch, gemini_at),
    "gemini inline": (partial(GeminiBatch, inline=True), gemini_at),
}


def figures(ledger, run_id):
    """A run's calls, cost and flags."""
    summary = ledger.run_summary(run_id)
    flags = {name: count for name, count in (*summary.gaps, *summary.caveats) if count}
    return summary.llm_step_count, pytest.approx(summary.estimated_cost_usd or 0, abs=1e-7), flags


@pytest.fixture
def now(tracing):
    return lambda seen: tracing.flush() and figures(tracing.ledger, seen.run_id)


@pytest.mark.parametrize("kind", KINDS)
def test_lines_count_once_for_the_task_that_submitted_them(kind, wire, recording, tracing, now, warnings):
    batch, twin, client = KINDS[kind][0](), KINDS[kind][0](), KINDS[kind][1](wire.url)
    with session(uuid.uuid4().hex, user="ada", tags={"team": "search"}), recording() as submitting:
        batch.submit(wire, client)
        twin.submit(wire, client)
    assert submitting.flags == {"unread_usage": 2}
    for one, gaps in ((batch, {"unread_usage": 1}), (batch, {"unread_usage": 1}), (twin, {})):
        forget_statuses()
        with recording(max_cost=0) as fetching:
            one.fetch(wire, client)
        assert (fetching.calls, fetching.flags, fetching.task.cost_usd) == ((0, 0), {}, 0)
        assert now(submitting)[2] == gaps
    assert now(submitting) == (6, 6 * batch.line_usd, {})
    assert submitting.task.cost_usd == pytest.approx(6 * batch.line_usd)
    (row,) = tracing.ledger.run_usage(submitting.run_id).items
    assert (row.task_id, row.duration_ms) == (submitting.row.task_id, submitting.row.duration_ms)
    where = [f"run={submitting.run_id}", "user=ada", "tag:team=search"]
    assert tracing.ledger.usage(where=where, since="2026-12-26", until="2026-12-27").total.llm_step_count == 6
    news = [unpacked(span.attributes[BATCH_NEWS]) for span in fetching.spans if BATCH_NEWS in span.attributes]
    told = repr([news, *(span.to_json() for span in fetching.spans)])
    assert CUSTOM_ID not in told
    assert answers.TEXT not in told
    assert warnings() == []


def test_async_and_streamed_downloads(wire, recording):
    first, second, third, fourth = OpenAiBatch(), AnthropicBatch(), GeminiBatch(), GeminiBatch()

    async def fetch():
        async with openai_at(wire.url, openai.AsyncOpenAI) as client:
            await first.submit(wire, client)
            await first.poll(wire, client)
            wire.add(Answer([gzip.compress(jsonl(first.lines).rstrip())], headers={"Content-Encoding": "gzip"}))
            async with client.files.with_streaming_response.content(first.file) as response:
                assert len([line async for line in response.iter_lines()]) == 5
        async with anthropic_at(wire.url, anthropic.AsyncAnthropic) as client:
            await second.submit(wire, client)
            assert len([one async for one in await second.results(wire, client)]) == 6
        async with gemini_at(wire.url).aio as client:
            for batch, options in ((third, {}), (fourth, {"destination": io.BytesIO()})):
                await batch.submit(wire, client)
                await batch.poll(wire, client)
                await batch.read_file(wire, client, **options)

    with recording() as seen:
        asyncio.run(fetch())
    assert (seen.calls, seen.flags) == ((12, 0), {})
    assert seen.cost == 3 * (first.line_usd + second.line_usd + 2 * third.line_usd)


def test_lines_without_a_response_id(wire, recording):
    client, gemini = openai_at(wire.url), gemini_at(wire.url)
    vector = {"embedding": {"values": [0.5]}, "tokenCount": "1000"}
    with recording() as seen:
        for _ in range(2):  # the two batches get the same answers
            batch = OpenAiBatch([answers.embeddings(), answers.embeddings()])
            batch.submit(wire, client)
            inline = GeminiBatch([vector, vector], inline=True)
            for _ in range(2):
                batch.fetch(wire, client)
                forget_statuses()
                inline.poll(wire, gemini, "SUCCEEDED", "gemini-embedding-001")
    # The price table has no batch rates for embeddings.
    assert (seen.calls, seen.summary.total_input_tokens, seen.flags) == ((8, 0), 24_000, {"calls_at_assumed_rate": 8})


def test_a_list_brings_inline_results_and_repeats_nothing(wire, recording, now):
    client, batches = gemini_at(wire.url), [GeminiBatch(inline=True) for _ in range(2)]
    with recording() as submitting:
        batches[0].submit(wire, client)
    with run(listing := uuid.uuid4().hex):
        for _ in range(2):
            wire.add(whole({"operations": [batch.status() for batch in batches]}))
            assert len(list(client.batches.list())) == 2
    assert now(submitting) == (3, 3 * GeminiBatch.line_usd, {})
    submitting.run_id = listing  # nobody saw the other one's submission
    assert now(submitting) == (3, 3 * GeminiBatch.line_usd, {})


def test_a_reader_that_stops_midway_leaves_the_gap(wire, recording, now):
    batch, client, go_on = AnthropicBatch(), anthropic_at(wire.url), threading.Event()
    with recording() as seen:
        batch.submit(wire, client)
        results = batch.results(wire, client, Answer([jsonl(batch.lines)[: len(jsonl(batch.lines[:1])) + 40], go_on]))
        next(results)
        results.close()
    go_on.set()
    assert now(seen) == (1, batch.line_usd, {"unread_usage": 1})
    batch.lines.reverse()
    batch.fetch(wire, client)
    assert now(seen) == (3, 3 * batch.line_usd, {})
    assert seen.task.cost_usd == pytest.approx(3 * batch.line_usd)


def test_a_batch_that_ends_with_nothing_billed_leaves_no_gap(wire, recording):
    failed, cancelled, errored, google = OpenAiBatch(), OpenAiBatch(), AnthropicBatch(0), GeminiBatch()
    client, claude, gemini = openai_at(wire.url), anthropic_at(wire.url), gemini_at(wire.url)
    with recording() as seen:
        for batch, its_client in ((failed, client), (cancelled, client), (errored, claude), (google, gemini)):
            batch.submit(wire, its_client)
        failed.poll(wire, client, "failed")
        google.poll(wire, gemini, "CANCELLED")
        wire.add(whole(cancelled.status("cancelled")), whole({"data": [errored.status(wire)], "has_more": False}))
        client.batches.cancel(cancelled.id)
        claude.messages.batches.list()
    assert (seen.calls, seen.row.estimated_cost_usd, seen.flags) == ((0, 0), 0, {})


def test_a_task_that_only_asks_after_a_batch_costs_nothing(wire, recording):
    batch, client = OpenAiBatch(), openai_at(wire.url)
    with recording():
        batch.submit(wire, client)
    for ask in (partial(batch.poll, state="in_progress"), batch.poll, batch.poll, batch.read_file):
        with recording() as seen:
            ask(wire, client)
        assert (seen.row.estimated_cost_usd, seen.flags) == (0, {})


@pytest.mark.parametrize("reused", [("id",), ("file",), ("id", "file")])
@pytest.mark.parametrize("by_one_process", [True, False])
def test_a_server_that_uses_its_ids_again(reused, by_one_process, wire, recording, now):
    first, second, client, runs = OpenAiBatch(), OpenAiBatch([answers.chat()]), openai_at(wire.url), []
    vars(second).update({name: getattr(first, name) for name in reused})
    for batch in (first, second):
        with recording() as seen:
            batch.submit(wire, client)
        assert seen.flags == {"unread_usage": 1}
        batch.poll(wire, client)
        if not by_one_process:
            forget_statuses()
        batch.read_file(wire, client)
        runs.append(seen)
    assert list(map(now, runs)) == [(3, 3 * first.line_usd, {}), (1, first.line_usd, {})]


@pytest.mark.parametrize("are_submitted", [True, False])
def test_two_lines_with_one_response_id_both_count(are_submitted, wire, recording, now):
    answer, client, runs = answers.chat(), openai_at(wire.url), []
    for batch in (OpenAiBatch([answer]), OpenAiBatch([answer])):
        with recording() as seen:
            if are_submitted:
                batch.submit(wire, client)
            batch.fetch(wire, client)
        runs.append(seen)
    found = sorted(map(now, runs), key=lambda one: len(one[2]))
    assert found == [(1, batch.line_usd, {}), (1, batch.line_usd, {"possible_duplicates": 1})]


def test_a_billed_line_that_cannot_be_read_is_a_gap(wire, recording):
    batch, client = OpenAiBatch([answers.chat(), {**answers.chat(), "usage": None}]), openai_at(wire.url)
    with recording() as seen:
        batch.submit(wire, client)
        batch.poll(wire, client)
        wire.add(Answer([b'{"id": "batch_req_1", "custom_id": "broken\n', jsonl(batch.lines)]))
        client.files.content(batch.file)
    assert (seen.cost, seen.flags) == (batch.line_usd, {"calls_without_usage": 2})


@pytest.mark.parametrize("count", [None, "n/a", -1])
def test_a_count_that_is_no_number_is_a_gap(count, wire, recording):
    batch = AnthropicBatch()
    batch.lines[0]["result"]["message"]["usage"]["input_tokens"] = count
    with recording() as seen:
        batch.fetch(wire, anthropic_at(wire.url))
    assert (seen.calls, seen.summary.complete) == ((3, 0), False)


def test_a_file_is_tied_to_its_batch_by_a_status_at_any_time_or_by_its_name(wire, recording, now):
    batch, named, client = OpenAiBatch(), OpenAiBatch(), openai_at(wire.url)
    with recording() as submitting:
        batch.submit(wire, client)
        named.submit(wire, client)
    with recording() as fetching:
        batch.read_file(wire, client)
        named.read_file(wire, client, **{"Content-Disposition": f'attachment; filename="{named.id}_output.jsonl"'})
    assert (now(submitting), now(fetching)) == (
        (3, 3 * batch.line_usd, {"unread_usage": 1}),
        (3, 3 * batch.line_usd, {}),
    )
    batch.poll(wire, client)
    assert (now(submitting), now(fetching)) == ((6, 6 * batch.line_usd, {}), (0, 0, {}))


def test_other_files_pass_untouched(wire, recording):
    files = [
        jsonl([{"custom_id": "1", "method": "POST", "url": "/v1/responses", "body": {"model": "gpt-5-mini"}}] * 3),
        jsonl([{"messages": answers.MESSAGES}] * 3),
        jsonl([{"key": "a", "status": "ok", "response": {"text": "Hello"}}, {"key": "b"}]),
        jsonl([{"id": 1, "response": answers.gemini()}]),
        jsonl([{"id": 1, "custom_id": "q", "prompt": "Hi", "response": {"body": "hello"}}] * 3),
        jsonl([{"custom_id": "q", "response": {"status_code": 200, "body": {"text": "hello"}}}] * 9),
        jsonl([{"id": 1, "question": "Whom should we hire?" * 5, "response": {"candidates": ["Ann", "Bob"]}}] * 3),
        jsonl([{"key": "a", "prompt": "Hi", "response": answers.gemini()}]),
        random.Random(0).randbytes(100_000),
        b"",
    ]
    with recording(max_cost=0) as seen:
        for file in files:
            wire.add(Answer([file] if file else []))
            assert openai_at(wire.url).files.content("file-1").content == file
            wire.add(Answer([file] if file else []))
            assert gemini_at(wire.url).files.download(file="files/own") == file
    assert (seen.calls, seen.flags) == ((0, 0), {})
    assert not any(BATCH_NEWS in span.attributes for span in seen.spans)


@pytest.mark.parametrize(("first_key", "is_named"), [("anything", True), ("request", False)])
def test_lines_may_begin_with_another_key(first_key, is_named, wire, recording):
    batch, client = GeminiBatch(), gemini_at(wire.url)
    batch.lines = [{first_key: {"text": "Hello. " * 20}, **line} for line in batch.lines]
    with recording() as seen:
        (batch.fetch if is_named else batch.read_file)(wire, client)
    assert (seen.calls, seen.cost, seen.flags) == ((3, 0), 3 * batch.line_usd, {})


def test_a_model_call_that_states_no_usage_gives_way_to_the_lines(wire, recording, tracing, now):
    batches, client = [OpenAiBatch(), OpenAiBatch()], openai_at(wire.url)
    with recording() as seen, model_call("gpt-5-mini"):
        for batch in batches:
            batch.submit(wire, client)
    batches[0].fetch(wire, client)
    assert now(seen) == (3, 3 * batch.line_usd, {"unread_usage": 1})
    (advice,) = tracing.ledger.run_summary(seen.run_id).advice
    assert ("fetch them" in advice.message, "model_call" in advice.message) == (True, False)
    batches[1].fetch(wire, client)
    assert now(seen) == (6, 6 * batch.line_usd, {})


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("openai", "saved/{id}_output (1).jsonl"),
        ("openai", "{file}.jsonl"),
        ("openai", None),
        ("anthropic", "{id}_results.jsonl"),
        ("gemini's file", "{id}.jsonl"),
    ],
)
def test_an_imported_file_is_tied_to_its_submission(kind, name, wire, recording, tracing, now):
    batch, client = KINDS[kind][0](), KINDS[kind][1](wire.url)
    with session(uuid.uuid4().hex, tags={"team": "search"}), recording() as seen:
        batch.submit(wire, client)
        if name == "{file}.jsonl":
            batch.poll(wire, client)

    def read(content):
        importer = Importer(tracing.ledger._store, lambda _: None, "other", batch_id=None if name else batch.id)
        importer.read((name or "x").format(**vars(batch)), io.BufferedReader(io.BytesIO(content)))
        return now(seen)

    if kind == "openai":  # its file of errors
        assert read(jsonl(batch.lines[3:])) == (0, 0, {"unread_usage": 1})
    assert read(jsonl(batch.lines[:2])[:-20]) == (1, batch.line_usd, {"unread_usage": 1})
    assert read(jsonl(batch.lines)) == read(jsonl(batch.lines)) == (3, 3 * batch.line_usd, {})
    batch.fetch(wire, client)
    assert now(seen) == (3, 3 * batch.line_usd, {})
    assert tracing.ledger.usage(where=[f"run={seen.run_id}", "tag:team=search"]).total.llm_step_count == 3


@pytest.mark.parametrize("around", ["submission", "each result"])
def test_usage_that_the_application_records_counts_once(around, wire, recording):
    batch, client = AnthropicBatch(1), anthropic_at(wire.url)
    with recording() as seen:
        if around == "each result":
            batch.submit(wire, client)
            batch.fetch(wire, client)
        with model_call("claude-haiku-4-5", provider="anthropic") as call:
            if around == "submission":
                batch.submit(wire, client)
            call.usage(input_tokens=2000, cached_input_tokens=1000, output_tokens=500)
            call.response(id=batch.lines[0]["result"]["message"]["id"], service_tier="batch")
        batch.fetch(wire, client)
    assert (seen.calls, seen.cost, seen.flags) == ((1, 0), batch.line_usd, {})


def test_many_lines_travel_in_few_spans(wire, recording):
    batch, client = OpenAiBatch([answers.chat() for _ in range(2_500)]), openai_at(wire.url)
    with recording() as seen:
        batch.submit(wire, client)
        batch.poll(wire, client)
        wire.add(Answer([jsonl(batch.lines)]))
        client.files.content(batch.file)
    assert (seen.calls, seen.cost, seen.flags) == ((2_500, 0), 2_500 * batch.line_usd, {})
    assert len(seen.spans) < 20


@pytest.fixture
def traffic(wire, tracing, exported):
    """Three batches, each fetched twice, as spans that have crossed OTLP. Nobody saw the last one's submission."""
    batches = [(OpenAiBatch(), openai_at), (AnthropicBatch(), anthropic_at), (GeminiBatch(), gemini_at)]
    with run("submitting"), task(user="ada"):
        for batch, client_at in batches[:2]:
            batch.submit(wire, client_at(wire.url))
    for run_id in ("fetching", "again"):
        forget_statuses()
        for batch, client_at in batches:
            with run(run_id), task(f"{run_id}-subject", user=f"{run_id}-user", tags={"by": f"{run_id}-tag"}):
                batch.fetch(wire, client_at(wire.url))
    spans = decode_protobuf(encode_spans(exported.get_finished_spans()).SerializeToString())
    return [batch for batch, _ in batches], spans


def stored_facts(store):
    with store.database.reading() as connection:
        load_facts(connection, traces := find_traces(connection, range(100)))
    return repr([trace.old + trace.new for trace in traces])


def import_lines(store, batch, run_id, name="results"):
    Importer(store, pytest.fail, run_id).read(name, io.BufferedReader(io.BytesIO(jsonl(batch.lines))))


@pytest.mark.parametrize("seed", range(3))
def test_order_repeats_and_imports_do_not_change_the_bill(seed, traffic, store, ledger):
    (batches, spans), rng = traffic, random.Random(seed)
    arrivals = [partial(store.append, Batch().read([span])) for span in spans + rng.sample(spans, 10)]
    arrivals += [partial(import_lines, store, batch, run_id) for batch in batches for run_id in (None, "imported")]
    arrivals += [partial(import_lines, store, batch, "named", f"{batch.id}.jsonl") for batch in batches]
    for arrive in rng.sample(arrivals, len(arrivals)):
        arrive()
        if rng.random() < 0.4:
            store.catch_up()
    assert figures(ledger, "submitting") == (6, 3 * (batches[0].line_usd + batches[1].line_usd), {})
    assert figures(ledger, "fetching") == (3, 3 * batches[2].line_usd, {})
    assert ledger.usage().total.llm_step_count == 9


def test_lines_are_pruned_with_their_submission_and_not_with_a_fetch(traffic, store, ledger):
    batches, spans = traffic
    store.append(Batch().read(spans))
    import_lines(store, batches[0], "imported")
    import_lines(store, batches[1], "imported", batches[1].id)
    for run_id, left in (("again", 9), ("fetching", 6), ("submitting", 0)):
        store.catch_up()
        store.prune(PruneSelection(run_id))
        assert (ledger.usage().total.llm_step_count or 0) == left
        assert run_id not in stored_facts(store)


def test_a_pruned_run_that_fetched_outside_any_task_leaves_nothing(wire, tracing, exported, store, ledger):
    batch, client = OpenAiBatch(), openai_at(wire.url)
    with run("submitting"), task():
        batch.submit(wire, client)
    with run("fetching", tags={"by": "fetching-tag"}):
        batch.fetch(wire, client)
    store.append(Batch().read(decode_protobuf(encode_spans(exported.get_finished_spans()).SerializeToString())))
    store.catch_up()
    store.prune(PruneSelection("fetching"))
    assert "fetching" not in stored_facts(store)
    assert figures(ledger, "submitting") == (3, 3 * batch.line_usd, {})


def test_erasing_the_submitter_keeps_the_figures(traffic, store, ledger):
    store.append(Batch().read(traffic[1]))
    before = figures(ledger, "submitting")
    filters, _ = ledger.removal_filters("user=ada")
    store.prune(PruneSelection(where=filters, erases=True), content_only=True)
    assert figures(ledger, "submitting") == before
    assert '"ada"' not in ledger.usage(group_by="user").model_dump_json()


def test_news_that_was_damaged_on_its_way_is_a_gap(traffic, store, ledger):
    _, spans = traffic
    for span in spans:
        if span.attributes.get("spanledger.run.id") != "submitting" and BATCH_NEWS in span.attributes:
            span.attributes = {**span.attributes, BATCH_NEWS: span.attributes[BATCH_NEWS][:-2]}
    store.append(Batch().read(spans))
    assert figures(ledger, "submitting") == (0, 0, {"unread_usage": 2})
    assert not ledger.run_summary("fetching").complete
