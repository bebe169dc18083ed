"""Usage that no reader takes is a gap, and what only looks like usage is none."""

import json
import random
import re

import pytest

from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.figures import GAPS
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store.facts.stored_traces import find_traces, load_facts
from spanledger.ledger.sums import add_up
from tests.support import cases, corpus
from tests.support.spans import Span, agent, batch_of, chat, request, task, tool

OPENAI_USAGE = {"prompt_tokens": 700, "completion_tokens": 70, "total_tokens": 770}
ANSWER = json.dumps({"id": "x", "choices": [{"message": {"content": "hi"}}], "usage": OPENAI_USAGE})

SIGNS = [
    {"acme.tokens_in": 700, "acme.tokens_out": 70},
    {"acme.llm.promptTokens": "700"},
    {"billing.tokens_used": 770},
    {"acme.tokens": 770},
    {"acme.usage.input": 700, "acme.usage.output": 70},
    {"ai.total_tokens.used": 770},
    {"prompt_eval_count": 700, "eval_count": 70},
    {"gen_ai.usage.total_tokens": 770},
    {"tts.usage.characters": 4000},
    {"acme.response": ANSWER},
    {"acme.response": ANSWER[:-2]},
    {"acme.response": json.dumps({"wrapped": ANSWER})},
    {"acme.result": {"usage": OPENAI_USAGE}},
    {"acme.result": repr({"usage": OPENAI_USAGE, "ok": True})},
    {"acme.result": "Completion(id='x', usage=Usage(input_tokens=700, output_tokens=70), text='a (b')"},
    {"acme.usage": '{"input": 700, "output": 70}'},
    {"acme.usage": "total_tokens=770 prompt_tokens=700 completion_tokens=70"},
    {"acme.inputtokens": 700},
    {"sql_agent.prompt_tokens": 700},
    {"memory.llm.input_tokens": 700},
    {"acme.llm.cost_usd": 0.02},
    {"acme.response": '{"usage": {"input_tokens": "700", "output_tokens": "70"}}'},
    {"acme.response": '{"usage": {"characters": 4000}}'},
    {"text_writer.response": ANSWER},
    {"acme.chunks": ["{}", ANSWER]},
    {"acme.stream": f"data: {{}}\n\ndata: {ANSWER}\n\n"},
    {"tts.model": "tts-1"},
    {"gen_ai.operation.name": "execute_tool", "acme.usage": json.dumps(OPENAI_USAGE)},
    {"gen_ai.operation.name": "dream", "gen_ai.request.model": "gpt-5"},
    {"llm.model": "gpt-5"},
    {"acme.model": "claude-haiku-4-5", "acme.finish_reason": "stop"},
    {"gen_ai.operation.name": "invoke_agent", "gen_ai.request.model": "gpt-5"},
    {"gen_ai.operation.name": "execute_tool", "gen_ai.usage.input_tokens": 700, "gen_ai.usage.output_tokens": 70},
]
NO_SIGNS = [
    ("GET /", {"http.request.method": "GET", "http.response.body.size": 700, "user.tokens": 3, "app.api_usage": 42}),
    ("POST", {"http.method": "POST", "http.response.header.x-ratelimit-remaining-tokens": "700"}),
    ("SELECT", {"db.system": "postgresql", "db.query.text": "SELECT input_tokens=5", "input_tokens": 700}),
    ("INSERT", {"db.system": "mongodb", "db.statement": ANSWER, "embedding.model_name": "text-embedding-3-small"}),
    ("auth.login", {"auth.token.expires_in": 3600, "oauth.tokens_issued": 2, "token_count": 2, "token": 123456}),
    ("refresh", {"access_token.length": 700, "session.token.ttl": 60, "csrf_token": "123456", "token.id": 7}),
    ("RateLimiter.acquire", {"tokens": 5, "tokens_consumed": 5, "input_tokens": 700}),
    ("take", {"ratelimit.tokens": 5, "token_bucket.tokens": 9, "bucket.tokens_remaining": 4}),
    ("sample", {"process.cpu.usage": 0.5, "memory.usage.total": 700, "disk_usage": 80, "feature.usage_count": 3}),
    ("configure", {"max_tokens": 700, "llm.max_output_tokens": 70, "token_budget": 9000, "tokens_per_second": 40.5}),
    ("tokenize", {"token_count": 700}),
    ("split", {"chunk_size_tokens": 512, "estimated_tokens": 700, "acme.tokens_in": 0}),
    ("save", {"model": "User", "device.model": "Pixel", "app.model": "gpt-5"}),
    ("note", {"user.message": ANSWER, "comment": "It said input_tokens=700 and output_tokens=70."}),
    ("reply", {"acme.result": json.dumps({"content": ANSWER, "max_tokens": 5})}),
    ("consume", {"tokens": 1, "tokens_remaining": 4}),
    ("check", {"rate_limit.cost": 1, "rl.tokens": 5}),
    ("issue_token", {"token.count": 1, "api_tokens.count": 3}),
    ("notify", {"device_tokens": 12, "fcm.tokens.sent": 12, "semaphore.tokens": 2}),
    ("invoice", {"license.usage.total": 4, "billed.total": 30, "web_search.count": 3}),
    ("classify", {"inference.model": "resnet50"}),
    ("create_agent", {"gen_ai.operation.name": "create_agent", "gen_ai.request.model": "gpt-5"}),
]


def advice(summary, name):
    return next(one.message for one in summary.advice if one.name == name)


@pytest.mark.parametrize("attributes", SIGNS, ids=lambda attributes: str(attributes)[:60])
def test_a_sign_makes_a_row_with_a_gap_that_names_its_scope_and_keys(attributes, send, ledger):
    send(Span("work", 0, 100, attributes, scope="acme.sdk"))
    summary = ledger.run_summary("r")
    assert (summary.task_count, summary.total_tokens, summary.estimated_cost_usd) == (1, None, None)
    assert (cases.flags(summary), summary.gaps.unread_usage) == ({"unread_usage"}, 1)
    assert "scope acme.sdk: " in advice(summary, "unread_usage")
    assert any(key in advice(summary, "unread_usage").partition("acme.sdk")[2] for key in attributes)


@pytest.mark.parametrize(("name", "attributes"), NO_SIGNS, ids=[name for name, _ in NO_SIGNS])
def test_other_traffic_makes_no_row_and_spoils_no_total(name, attributes, send, ledger):
    send(Span(name, 0, 100, attributes), run="alone")
    root = agent()
    send(root, chat(root), Span(name, 500, 600, attributes, root))
    assert [(run.run_id, cases.flags(run)) for run in ledger.runs().items] == [("r", set())]


@pytest.mark.parametrize("name", ["parse_invoice", "authorize_refund", "author_bio", "quota_assistant"])
def test_a_spans_name_does_not_hide_a_models_counts(name, send, ledger):
    send(Span(name, 0, 100, {"acme.prompt_tokens": 700}))
    assert cases.flags(ledger.run_summary("r")) == {"unread_usage"}


@pytest.mark.parametrize(("model", "explained"), [("gpt-5-mini", True), ("our-router", True), ("gpt-4.1", False)])
def test_marks_are_explained_by_a_call_beside_them_only_if_it_may_be_of_that_model(model, explained, send, ledger):
    root = agent()
    send(root, chat(root, 10, 500), Span("work", 5, 600, {"llm.model": model}, root))
    assert ledger.run_summary("r").complete is explained


def test_an_agent_is_not_explained_by_the_calls_of_one_that_runs_beside_it(send, ledger):
    root = task()
    seen, unseen = (agent(root, 5, 600, name, more={"gen_ai.request.model": "gpt-5-mini"}) for name in "ab")
    send(root, seen, unseen, chat(seen, 10, 500))
    assert ledger.run_summary("r").gaps.unread_usage == 1


def test_the_gap_shows_in_every_total(send, ledger):
    turn = task(session="s")
    send(turn, chat(turn), Span("work", 100, 200, SIGNS[0], turn, scope="acme.sdk"))
    totals = [ledger.usage("day"), ledger.session_usage("s"), ledger.task(ledger.run_usage("r").items[0].task_id)]
    assert all("acme.tokens_in, acme.tokens_out" in advice(one, "unread_usage") for one in totals)
    assert [group.complete for group in totals[0].items] == [False]


def test_the_fact_keeps_the_evidence_and_no_text(send, store):
    text = "private words"
    answer = json.dumps({"choices": [{"message": {"content": text}}], "usage": OPENAI_USAGE})
    many = {f"acme.step{n}.tokens": n + 1 for n in range(100)}
    send(Span("work", 0, 100, {"acme.model": "acme-1", "acme.response": answer, "acme.prompt": text, **many}))
    with store.database.reading() as connection:
        load_facts(connection, stored := find_traces(connection, [1]))
    (fact,) = stored[0].new
    counts, found = fact.signs[:2]
    assert (len(counts.counts), found.attribute, found.input, found.output) == (32, "acme.response", 700, 70)
    assert (fact.sign_labels, text in repr(fact)) == ({"acme.model": "acme-1"}, False)


@pytest.mark.parametrize(
    ("place", "tokens", "explained"),
    [
        ("above", (300, 30), True),
        ("above", (200, 20), True),
        ("above", (900, 30), False),
        ("above", (50, 5), False),
        ("below", (100, 10), True),
        ("below", (50, 5), False),
        ("at the same time", (100, 10), True),
        ("later", (100, 10), False),
    ],
)
def test_a_sign_that_repeats_counted_calls_is_explained(place, tokens, explained, send, ledger):
    counts = dict(zip(("acme.tokens_in", "acme.tokens_out"), tokens, strict=True))
    root = agent(more=counts if place == "above" else {})
    first = chat(root, 10, 20)
    beside = {"below": (11, 19, first), "at the same time": (9, 21, root), "later": (500, 600, root)}.get(place)
    send(root, first, chat(root, 30, 40, (200, 20)), *([Span("w", *beside[:2], counts, beside[2])] if beside else []))
    assert (ledger.run_summary("r").total_tokens, ledger.run_summary("r").complete) == (330, explained)


def test_a_response_that_is_handed_on_and_an_earlier_turns_usage_are_explained(send, ledger):
    def said(role, **usage):
        return {"role": role, "content": "x", "usage": usage or None}

    history = [said("assistant", input_tokens=5, output_tokens=6), said("user"), said("assistant", **OPENAI_USAGE)]
    root = agent(more={"acme.state": json.dumps({"turns": history})})
    send(root, chat(root, 10, 20, (700, 70)), Span("parse it", 30, 90, {"acme.result": ANSWER}, root))
    send(tool(root, 100, 110, more={"acme.result": json.dumps({"usage": {"input_tokens": 1, "output_tokens": 2}})}))
    assert cases.flags(ledger.run_summary("r")) == set()


def test_a_gap_closes_when_the_call_arrives(send, ledger):
    root = agent(more={"gen_ai.request.model": "gpt-5-mini"})
    send(root)
    assert cases.flags(ledger.run_summary("r")) == {"unread_usage"}
    send(chat(root))
    assert (cases.flags(ledger.run_summary("r")), ledger.run_summary("r").advice) == (set(), [])


@pytest.mark.parametrize(
    ("more", "explained"),
    [
        ({"gen_ai.usage.total_tokens": 110, "acme.tokens_in": 100}, True),
        ({"gen_ai.usage.details.accepted_prediction_tokens": 4, "rag.context_tokens": 60}, True),
        ({"acme.session.total_tokens": 9000, "gen_ai.usage.cost": 0.5}, True),
        ({"gen_ai.usage.total_tokens": 500}, False),
        ({"gen_ai.usage.advisor.input_tokens": 5000}, False),
        ({"acme.usage.hidden_tokens": 7}, False),
        ({"acme.raw": ANSWER}, False),
    ],
)
def test_further_counts_on_a_counted_call(more, explained, send, ledger):
    send(chat(more=more))
    (call,) = ledger.task(ledger.run_usage("r").items[0].task_id).calls
    assert (call.total_tokens, call.lacks) == (110, [] if explained else ["unread_usage"])


def send_with_dropped_attributes(store, *spans):
    whole = request(*spans)
    corpus.span_of(whole)["droppedAttributesCount"] = 9
    store.append(batch_of(whole))


@pytest.mark.parametrize(
    ("span", "flags"),
    [
        (Span("ChatCompletion", 0, 9, {"llm.input_messages.0.message.role": "user"}), {"unread_usage"}),
        (chat(tokens=(None, None)), {"calls_without_usage"}),
        (chat(tokens=(5000, 10), scope="pydantic-ai"), {"calls_without_cache_detail"}),
        (chat(tokens=(5000, 10), more={"gen_ai.usage.cache_read.input_tokens": 0}), set()),
        (tool(), set()),
    ],
)
def test_a_span_that_lost_attributes_to_the_sdks_limit(span, flags, store, ledger):
    send_with_dropped_attributes(store, span)
    send_with_dropped_attributes(store, Span("GET /", 0, 9, {"http.request.method": "GET"}))
    assert (ledger.run_summary("r").task_count, cases.flags(ledger.run_summary("r"))) == (1, flags)


USAGE_KEY = re.compile(r"usage|token_?count|_tokens$", re.IGNORECASE)
RENAMINGS = [
    lambda key: f"acme.{key.replace('.', '_')}",
    lambda key: f"{key}_v2",
    lambda key: re.sub("(?i)input|prompt", "ingress", re.sub("(?i)output|completion", "egress", key)),
    lambda key: re.sub("(?i)cache", "reuse", key),
    lambda key: f"vendor.usage.{len(key)}{key[-7]}{key[-14:-13]}",
]
CAPTURES = [(corpus.requests(case), case) for case in corpus.CASES] + [
    (list(map(json.loads, cases.spans_file(case).read_text().splitlines())), case)
    for case in cases.CASES
    if case.startswith("producers/")
]


@pytest.mark.parametrize(("requests", "case"), CAPTURES, ids=[case for _, case in CAPTURES])
def test_with_renamed_usage_keys_a_total_is_never_complete_with_fewer_tokens(requests, case):
    def outcome(rename):
        spans = json.loads(json.dumps(corpus.split_by_span(requests)))
        for pair in (pair for one in spans for pair in corpus.span_of(one).get("attributes", [])):
            pair["key"] = rename(pair["key"])
        facts = [fact for one in spans for fact in batch_of(one).facts]
        traces = [[fact for fact in facts if fact.trace_id == trace] for trace in {fact.trace_id for fact in facts}]
        totals = add_up([one.totals for one in settle(traces, PriceBook()).tasks])
        return totals.total_tokens or 0, not any(getattr(totals, name, 0) for name in GAPS)

    before, _ = outcome(lambda key: key)
    keys = {pair["key"] for one in corpus.split_by_span(requests) for pair in corpus.span_of(one).get("attributes", [])}
    usage_keys, rng = sorted(filter(USAGE_KEY.search, keys)), random.Random(case)
    for attempt in range(8):
        chosen = usage_keys if attempt < 2 else rng.sample(usage_keys, min(len(usage_keys), rng.randint(1, 3)))
        renamed = {key: rng.choice(RENAMINGS)(key) for key in chosen}
        tokens, complete = outcome(lambda key, renamed=renamed: renamed.get(key, key))
        assert tokens >= before or not complete, renamed
