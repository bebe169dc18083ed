import json

import pytest
from sqlalchemy import func, select

from spanledger.ledger.store import schema, settling
from spanledger.ledger.store.prune import Selection, delete_selection, delete_text, expire_skeletons
from spanledger.ledger.store.store import Store
from tests.support import corpus
from tests.support.spans import BASE_NS, SDK, Span, agent, batch_of, chat, task


def says(text):
    return {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}])}


def prune(store, **selection):
    store.catch_up()
    delete_selection(store.database, store.settler, Selection(**selection))
    store.rebuild()


def rows_left(store):
    with store.reading() as connection:
        counts = {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in schema.metadata.tables.items()
        }
    return {name for name, count in counts.items() if count} - {"spanledger_settings", "spanledger_price_entries"}


def tokens_by_run(ledger):
    return {run.run_id: run.total_tokens for run in ledger.runs().items}


def test_a_run_goes_with_everything_under_it(store, ledger):
    for case in corpus.CASES:
        for request in corpus.one_span_requests(case, run_id="r"):
            if not corpus.span_of(request)["name"].startswith("create_agent"):  # a trace of no run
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
    with store.reading() as connection:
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
    delete_text(store.database, Selection("gone"))
    store.rebuild()
    assert tokens_by_run(ledger) == {"gone": 110, "kept": 110}
    assert [ledger.run_usage(run).items[0].steps[0].content for run in ("gone", "kept")] == [None, "public"]
    if path := store.database.path:
        assert not any(b"private-words" in file.read_bytes() for file in path.parent.iterdir())


def test_skeletons_expire_unless_their_trace_shows_a_genai_span(send, store, ledger):
    early = Span("request", 0, 100)
    send(Span("GET /health", 0, 1), early)
    expire_skeletons(store.database)
    send(chat(early))
    expire_skeletons(store.database, lifetime_s=0)
    assert ledger.run_summary("r").complete
    with store.reading() as connection:
        assert connection.scalars(select(schema.traces.c.trace_id)).all() == [bytes.fromhex(early.trace_id)]


@pytest.mark.parametrize("selection", [{"run_id": "r"}, {"before_ns": BASE_NS + 10**12}])
def test_a_turn_of_declared_clones_goes_too(selection, send, store):
    original, replay = task(session="s"), task(session="s")
    clone = chat(replay, more={"spanledger.deduplicated_from": "k", **says("again")})
    send(original, chat(original), replay, clone)
    store.catch_up()
    delete_text(store.database, Selection(run_id="other"))
    assert "spanledger_messages" in rows_left(store)
    delete_text(store.database, Selection(**selection))
    assert "spanledger_messages" not in rows_left(store)
    prune(store, **selection)
    assert rows_left(store) == set()


def test_a_long_trace_that_goes_on_does_not_bring_back_what_another_process_pruned(send, store, ledger, monkeypatch):
    monkeypatch.setattr(settling, "LONG_TRACE_SPANS", 4)
    batch = Span("batch", 0, 2000)
    old, kept, later = (
        task(start=at, end=at + 50, run=run, parent=batch) for at, run in [(0, "old"), (100, "kept"), (200, "kept")]
    )
    send(old, chat(old, 10, 20), kept, chat(kept, 110, 120))
    store.catch_up()
    other_process = Store(store.database.url)
    delete_selection(other_process.database, other_process.settler, Selection(run_id="old"))
    other_process.close()

    send(later, chat(later, 210, 220))
    assert tokens_by_run(ledger) == {"kept": 220}
