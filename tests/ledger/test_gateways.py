"""A client and a gateway both report one call. It counts once, in one trace or two, or else it is flagged."""

import json

import pytest

from spanledger.ledger.store import PruneSelection
from spanledger.ledger.store.db.schema import call_index
from spanledger.ledger.store.settle import transaction
from tests.support.spans import SDK, agent, chat, task, tool

CLAUDE = {"model": "claude-sonnet-4-5", "provider": "anthropic"}
BEDROCK = {"model": "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "provider": "aws.bedrock"}
GATEWAY = {"scope": "gateway", "resource": {"service.name": "gateway"}}
LONG_ID, SHORT_ID = "msg_01XFDUDYJgAACzvnptvVoYEL", "chatcmpl-123"
CACHE = {"gen_ai.usage.cache_read.input_tokens": 5000, "gen_ai.usage.cache_creation.input_tokens": 1000}
COMPACTION = {"anthropic.usage.compaction.input_tokens": 5000, "anthropic.usage.compaction.output_tokens": 200}
START, DAY = 1_000_000, 86_400_000

in_one_trace_or_two = pytest.mark.parametrize("in_one_trace", [True, False], ids=["one trace", "two traces"])


def counted(ledger):
    summary = ledger.run_summary("r")
    return summary.llm_step_count, summary.total_input_tokens, summary.caveats.possible_duplicates


@pytest.fixture
def both(send, ledger, in_one_trace):
    """Sends a client's span and then a gateway's, and settles in between."""

    def send_both(client, gateway, skew_ms=0):
        root = agent(start=START, end=START + 1000)
        send(root, chat(root, START + 10, START + 900, **CLAUDE | client))
        ledger.runs()
        send(chat(root if in_one_trace else None, START + 20 + skew_ms, START + 890 + skew_ms, **CLAUDE | gateway))

    return send_both


# Sonnet 4.5 costs $3 a million for input, $0.30 for cache reads, $3.75 for cache writes and $15 for output.
@in_one_trace_or_two
@pytest.mark.parametrize(("response_id", "skew_ms"), [(LONG_ID, 0), (LONG_ID, -90_000), (SHORT_ID, 200_000)])
@pytest.mark.parametrize(
    ("client", "at_the_gateway", "millionths"),
    [
        ({"tokens": (9000, 100), "more": CACHE}, (4000, 100), 3000 * 3 + 5000 * 0.3 + 1000 * 3.75 + 100 * 15),
        ({"tokens": (4000, 100), "more": COMPACTION, "scope": SDK}, (9000, 300), 9000 * 3 + 300 * 15),
    ],
    ids=["leaves out the cache reads", "adds a compaction"],
)
def test_a_gateway_that_counts_in_another_way(client, at_the_gateway, millionths, response_id, skew_ms, both, ledger):
    both({"id": response_id, **client}, {"id": response_id, "tokens": at_the_gateway, **GATEWAY}, skew_ms)
    assert counted(ledger) == (1, 9000, 0)
    assert ledger.run_summary("r").estimated_cost_usd == pytest.approx(millionths / 10**6)


@in_one_trace_or_two
@pytest.mark.parametrize(
    ("response_id", "scope", "skew_ms", "expected"),
    [
        (LONG_ID, "gateway", 0, (1, 9000, 0)),
        (LONG_ID, "app", 0, (1, 9000, 0)),
        (LONG_ID, "app", 3000, (2, 13_000, 1)),  # or a cache has answered a second call
        (SHORT_ID, "gateway", 0, (1, 9000, 0)),
        (SHORT_ID, "app", 0, (2, 13_000, 1)),  # or the server gives every call this id
    ],
)
def test_a_gateway_under_its_clients_service_name(response_id, scope, skew_ms, expected, both, ledger):
    client = {"id": response_id, "tokens": (9000, 100), "more": CACHE}
    both(client, {"id": response_id, "tokens": (4000, 100), "scope": scope}, skew_ms)
    assert counted(ledger) == expected


@in_one_trace_or_two
@pytest.mark.parametrize(
    ("response_id", "at_the_gateway"), [(None, (4000, 100)), (LONG_ID, (4321, 100))], ids=["no id", "other counts"]
)
def test_where_the_evidence_falls_short_both_count_and_one_is_flagged(response_id, at_the_gateway, both, ledger):
    client = {"id": response_id, "tokens": (9000, 100), "more": CACHE}
    both(client, {"id": response_id, "tokens": at_the_gateway, **GATEWAY})
    assert counted(ledger) == (2, 9000 + at_the_gateway[0], 1)


@in_one_trace_or_two
@pytest.mark.parametrize(
    ("name", "flagged"),
    [(BEDROCK, 1), ({"model": "anthropic/claude-sonnet-4.5"}, 1), ({"model": "claude-opus-4-5"}, 0)],
)
def test_a_repeat_is_flagged_in_any_spelling_of_its_model(name, flagged, both, ledger):
    both({"id": LONG_ID}, {"id": LONG_ID, **GATEWAY, **name}, skew_ms=DAY)
    assert counted(ledger) == (2, 200, flagged)


@in_one_trace_or_two
@pytest.mark.parametrize(
    "word", ["None", "null", "undefined", "0", "-", "chatcmpl-", "chatcmpl-None", "__REDACTED__", "NOT_GIVEN", "0" * 32]
)
def test_the_word_for_a_missing_id_is_no_id(word, both, ledger):
    both({"id": word}, {"id": word}, skew_ms=DAY)
    assert counted(ledger) == (2, 200, 0)
    assert {call.response_id for row in ledger.run_usage("r").items for call in ledger.task(row.task_id).calls} == {
        None
    }


@in_one_trace_or_two
def test_such_a_word_does_not_conflict_with_a_real_id(both, ledger):
    both({"id": "None"}, {"id": LONG_ID, "scope": SDK})
    assert counted(ledger) == (1, 100, 0)


def test_such_a_word_gives_way_to_the_id_in_the_raw_response(send, ledger):
    response = {"id": LONG_ID, "type": "message", "usage": {"input_tokens": 100, "output_tokens": 10}}
    raw = {"openinference.span.kind": "LLM", "output.value": json.dumps(response)}
    send(chat(id="None", more=raw, **CLAUDE), chat(None, 60_000, 60_010, id=LONG_ID, **CLAUDE, **GATEWAY))
    assert counted(ledger) == (1, 100, 0)


@pytest.mark.parametrize("id_of", ["call_{}".format, lambda _: "call_0"], ids=["distinct ids", "one id"])
def test_a_tool_that_its_server_reports_in_another_trace_counts_once(id_of, send, ledger):
    for n in range(12):  # more than the few that the index reads of one id
        for options in ({}, GATEWAY):
            send(tool(None, n * 100, n * 100 + 50, id=id_of(n), **options))
            ledger.runs()
    assert ledger.run_summary("r").tool_call_count == 12


@pytest.mark.parametrize(
    ("response_id", "other", "expected"),
    [(LONG_ID, {}, (2, 200, 1)), (SHORT_ID, GATEWAY, (2, 200, 1)), (LONG_ID, GATEWAY, (1, 100, 0))],
)
def test_only_a_gateways_long_id_makes_one_call_of_two_tasks(response_id, other, expected, send, ledger):
    first, second = task(), task(**other)
    times = (10, 90) if not other else (60_000, 60_080)
    send(first, second, chat(first, 20, 80, id=response_id), chat(second, *times, id=response_id, **other))
    assert counted(ledger) == expected


def test_two_calls_part_again_when_their_id_turns_out_to_be_reused(send, ledger):
    send(chat(None, 10, 90, id=LONG_ID), chat(None, 20, 80, id=LONG_ID))
    assert counted(ledger) == (1, 100, 0)
    send(chat(None, 200_000, 200_090, (7, 1), id=LONG_ID))
    assert counted(ledger) == (3, 207, 1)


@pytest.mark.parametrize("response_id", [LONG_ID, SHORT_ID])
@pytest.mark.parametrize(("every_ms", "with_gateway"), [(30, False), (30, True), (240_000, False), (299_900, True)])
def test_one_id_on_every_call_ties_no_traces_together(response_id, every_ms, with_gateway, send, ledger, monkeypatch):
    settled, plain = [], transaction.settle
    monkeypatch.setattr(
        transaction, "settle", lambda traces, *more: settled.append(len(traces)) or plain(traces, *more)
    )
    tokens = [100 + n * (every_ms < 1000) for n in range(20)]  # the rare calls get one cached answer
    for n, count in enumerate(tokens):
        for options in [{}, GATEWAY][: 1 + with_gateway]:
            send(chat(None, n * every_ms, n * every_ms + 100, (count, 10), id=response_id, **options))
        ledger.runs()
    assert counted(ledger) == (20, sum(tokens), 20 - len(set(tokens)))
    assert max(settled) <= 4


def test_pruning_takes_a_trace_out_of_the_index(send, store, ledger):
    def rows():
        with store.database.reading() as connection:
            return [row[1:] for row in connection.execute(call_index.select())]

    send(chat(id=LONG_ID))
    before = rows()
    send(chat(id=SHORT_ID), run="old")
    ledger.runs()
    store.prune(PruneSelection("old"))
    assert rows() == before
