import json

import pytest
from sqlalchemy import func, select

from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.store import PruneSelection, Store
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.facts import stored_traces
from spanledger.ledger.store.maintenance.prune import expire_traces_without_genai
from spanledger.ledger.store.settle import scheduler, transaction
from tests.support import corpus
from tests.support.mixed_load import mixed
from tests.support.spans import BASE_NS, SDK, Span, agent, batch_of, chat, task

FETCH = {"gen_ai.operation.name": "fetch_response"}


def says(text):
    return {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}])}


def prune(store, **selection):
    store.catch_up()
    store.prune(PruneSelection(**selection))
    store.rebuild()


def rows_left(store):
    store.catch_up()
    with store.database.reading() as connection:
        counts = {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in schema.metadata.tables.items()
        }
    hold_no_usage = {"spanledger_settings", "spanledger_price_entries", "spanledger_blocks"}
    return {name for name, count in counts.items() if count} - hold_no_usage


def tokens_by_run(ledger):
    return {run.run_id: run.total_tokens for run in ledger.runs().items}


def test_a_run_goes_with_everything_under_it(store, ledger):
    for case in corpus.CASES:
        for request in corpus.one_span_requests(case, run_id="r"):
            store.append(batch_of(request))
    prune(store, run_id="r")
    assert rows_left(store) == set()


def test_other_runs_in_the_same_trace_stay(send, store, ledger):
    request = Span("request", 0, 2000)
    gone, kept = task(run="gone", parent=request), task(start=1000, end=2000, run="kept", parent=request)
    send(request, gone, kept, chat(gone, more=says("private")), chat(kept, 1010, 1020, (7, 0), more=says("public")))
    prune(store, run_id="gone")
    assert tokens_by_run(ledger) == {"kept": 7}
    assert ledger.run_usage("kept").items[0].steps[0].content == "public"
    store.catch_up()
    with store.database.reading() as connection:
        assert connection.scalars(select(schema.messages.c.content)).all() == ["public"]


def test_duplicates_replays_and_frames_do_not_surface(send, store, ledger):
    key = {"spanledger.metric_key": "k"}
    turn, replay = task(run="gone", session="s"), task(start=2000, end=3000, run="later", session="s")
    frame = {"spanledger.marker": "subagent", "gen_ai.conversation.id": "s", "spanledger.subagent.tool_call_id": "c"}
    send(turn, chat(turn, 10, 30, more=key), chat(None, 12, 28, scope=SDK), replay, chat(replay, 2010, 2020, more=key))
    send(agent(more={**frame, "spanledger.subagent.task_id": turn.attributes["spanledger.task.id"]}))
    assert tokens_by_run(ledger) == {"gone": 110}
    prune(store, run_id="gone")
    assert rows_left(store) == set()


def test_before_a_date(send, store, ledger):
    def marker(kind, at):
        return Span(kind, at, at, {"spanledger.marker": kind, "spanledger.run.execution_id": "x"})

    send(marker("run_start", 1), chat(), marker("run_end", 50), run="old")
    send(marker("run_start", 1), chat(), chat(None, 5000, 5010, (7, 0)), run="across")
    prune(store, before_ns=BASE_NS + 10**9)
    assert tokens_by_run(ledger) == {"across": 7}
    assert ledger.run_summary("across").status == "open"


def test_only_the_text(send, store, ledger):
    send(chat(more=says("private-words")), run="gone")
    send(chat(more=says("public")), run="kept")
    store.catch_up()
    store.prune(PruneSelection("gone"), content_only=True)
    store.rebuild()
    assert tokens_by_run(ledger) == {"gone": 110, "kept": 110}
    assert [ledger.run_usage(run).items[0].steps[0].content for run in ("gone", "kept")] == [None, "public"]
    if path := store.database.path:
        assert not any(b"private-words" in file.read_bytes() for file in path.parent.iterdir())


def test_a_trace_expires_unless_it_shows_a_genai_span(send, store, ledger):
    early = Span("request", 0, 100)
    send(Span("GET /health", 0, 1), early)
    expire_traces_without_genai(store.database)
    send(chat(early))
    expire_traces_without_genai(store.database, lifetime_s=0)
    assert ledger.run_summary("r").complete
    store.catch_up()
    with store.database.reading() as connection:
        assert connection.scalars(select(schema.traces.c.trace_id)).all() == [bytes.fromhex(early.trace_id)]


@pytest.mark.parametrize("selection", [{"run_id": "r"}, {"before_ns": BASE_NS + 10**12}])
def test_a_turn_of_declared_clones_goes_too(selection, send, store):
    original, replay = task(session="s"), task(session="s")
    clone = chat(replay, more={"spanledger.deduplicated_from": "k", **says("again")})
    send(original, chat(original), replay, clone)
    store.catch_up()
    store.prune(PruneSelection(run_id="other"), content_only=True)
    assert "spanledger_messages" in rows_left(store)
    store.prune(PruneSelection(**selection), content_only=True)
    assert "spanledger_messages" not in rows_left(store)
    prune(store, **selection)
    assert rows_left(store) == set()


def test_a_long_trace_that_goes_on_does_not_bring_back_what_another_process_pruned(send, store, ledger, monkeypatch):
    monkeypatch.setattr(transaction, "LONG_TRACE_SPANS", 4)
    batch = Span("batch", 0, 2000)
    old, kept, later = (
        task(start=at, end=at + 50, run=run, parent=batch) for at, run in [(0, "old"), (100, "kept"), (200, "kept")]
    )
    send(old, chat(old, 10, 20), kept, chat(kept, 110, 120))
    store.catch_up()
    other_process = Store(store.database.url)
    other_process.prune(PruneSelection(run_id="old"))
    other_process.close()

    send(later, chat(later, 210, 220))
    assert tokens_by_run(ledger) == {"kept": 220}


@pytest.mark.parametrize("selection", [{"run_id": "r"}, {"before_ns": BASE_NS + 10**9}])
def test_traces_with_no_row_go_too(selection, send, store):
    def rowless(at):
        return Span("GET /", at, at + 1), Span("create_agent", at, at + 1, {"gen_ai.operation.name": "create_agent"})

    send(*rowless(0))
    send(*(kept := rowless(5000)), run="later")
    store.catch_up()
    assert store.prune_extent(PruneSelection(**selection), 1).traces_without_rows == 2
    prune(store, **selection)
    with store.database.reading() as connection:
        left = connection.scalars(select(schema.traces.c.trace_id)).all()
    assert {trace_id.hex() for trace_id in left} == {span.trace_id for span in kept}


def test_neither_what_goes_whole_nor_what_stays_is_read(store, ledger, monkeypatch):
    loads = {run: mixed(12, seed=day, run_id=run, start=day * 86_400) for day, run in enumerate(["old", "new"], 20_000)}
    for body in loads["old"][0] + loads["new"][0]:
        store.append(Batch().read(decode_protobuf(body)))
    store.catch_up()
    monkeypatch.setattr(stored_traces, "unpack", lambda _: pytest.fail("facts were read"))
    store.prune(PruneSelection(before_ns=20_001 * 86_400 * 10**9))
    assert tokens_by_run(ledger) == {"new": loads["new"][1].input_tokens + loads["new"][1].output_tokens}


def test_spans_that_wait_to_be_settled_are_pruned_by_what_they_hold(send, store, ledger):
    both = Span("request", 0, 2000)
    gone, kept = task(run="gone", parent=both), task(start=1000, end=2000, run="kept", parent=both)
    send(both, kept, chat(kept, 1010, 1020, (7, 0)), gone, chat(gone), chat(), run="gone")
    store.prune(PruneSelection("gone"))
    assert tokens_by_run(ledger) == {"kept": 7}


@pytest.mark.parametrize("selection", [{"run_id": "r"}, {"before_ns": 2**62}])
def test_no_trace_is_lost_between_pages(send, store, monkeypatch, selection):
    monkeypatch.setattr("spanledger.ledger.store.maintenance.selection._PAGE", 2)
    send(*(chat(tokens=(count, 0)) for count in range(1, 6)), *(Span("GET /", 0, 5) for _ in range(4)))
    assert store.rebuild().traces == 5
    prune(store, **selection)
    assert rows_left(store) == set()


def test_replays_of_a_replaying_turn_do_not_surface(send, store, ledger, monkeypatch):
    monkeypatch.setattr(scheduler, "SPANS_PER_TRANSACTION", 1)
    for n, run in enumerate(["gone", "gone", "kept"]):
        turn, at = task(start=n * 1000, end=n * 1000 + 100, run=run, session="s"), n * 1000
        keys = [{"spanledger.metric_key": f"k{one}"} for one in (n - 1, n)]
        send(turn, chat(turn, at + 10, at + 20, more=keys[0]), chat(turn, at + 30, at + 40, more=keys[1]))
    assert tokens_by_run(ledger) == {"gone": 330, "kept": 110}
    prune(store, run_id="gone")
    assert tokens_by_run(ledger) == {"kept": 110}


def test_of_traces_that_only_share_a_response_id_just_the_next_is_read(send, store, ledger, monkeypatch):
    send(chat(id="always"), run="gone")
    send(*(chat(None, at, at + 10, id="always") for at in (100, 200, 300)), run="kept")
    store.catch_up()
    read, plain = set(), stored_traces.unpack
    monkeypatch.setattr(stored_traces, "unpack", lambda body: read.add(body) or plain(body))
    store.prune(PruneSelection("gone"))
    assert (tokens_by_run(ledger), len(read)) == ({"kept": 330}, 1)
    assert ledger.run_summary("kept").caveats.possible_duplicates == 2


def test_a_fetch_of_a_pruned_response_does_not_surface(send, store, ledger):
    send(chat(id="resp"), run="gone")
    send(chat(None, 9000, 9010, id="resp", more=FETCH), run="later")
    assert tokens_by_run(ledger) == {"gone": 110}
    prune(store, run_id="gone")
    assert rows_left(store) == set()


def test_the_text_of_a_task_that_has_just_arrived_stays(send, store, ledger):
    both = Span("request", 0, 2000)
    gone, kept = task(run="gone", parent=both), task(start=1000, end=2000, run="kept", parent=both)
    send(both, gone, chat(gone, more=says("private")))
    store.catch_up()
    send(kept, chat(kept, 1010, 1020, more=says("public")))
    store.prune(PruneSelection("gone"), content_only=True)
    assert [ledger.run_usage(run).items[0].steps[0].content for run in ("gone", "kept")] == [None, "public"]
