"""Erasing a person. Every place that can name her holds the mark ANN."""

import json
import random
import threading

import pytest
from sqlalchemy import select

from spanledger import instrumentation as scopes
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.ledger import Ledger
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.reports.questions import parse_question
from spanledger.ledger.store import PruneSelection, Store, sweep
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.settle import scheduler, transaction
from tests.releases.test_releases import each_release, restore
from tests.support import agents, corpus
from tests.support.mixed_load import mixed
from tests.support.offenders import damage
from tests.support.people import ANN, SESSION, conversation, of, says
from tests.support.remains import figures, marks_in
from tests.support.spans import SDK, Span, batch_of, chat, request, run_marker, task
from tests.support.spend import Traffic

END = {"spanledger.marker": "run_end", "spanledger.run.execution_id": "x", "spanledger.run.status": "failed"}


def selection_of(store, *where, **options):
    with store.reading() as snapshot:
        return PruneSelection(where=parse_question(snapshot, where=where).filters, **options)


def erase(store, *where):
    store.prune(selection_of(store, *where, erases=True), content_only=True)
    assert sweep(store, None).failures == []


def rows(ledger, who):
    return list(ledger.export(where=f"user={who}", steps=True))


def test_nothing_of_the_person_stays_and_every_figure_does(send, store, ledger):
    send(*conversation(ANN), *conversation("bob"), run=None)
    before, of_bob = figures(ledger), rows(ledger, "bob")
    assert (before["total"]["total_tokens"], before["total"]["gaps"]["cut_off_calls"]) == (660, 2)
    assert len(marks_in(store, ANN)) > 12
    with store.database.reading() as connection:
        hashes = [schema.messages.c.digest, schema.claims.c.key, schema.links.c.offers]
        hashes_before = [set(connection.scalars(select(column))) for column in hashes]

    erase(store, f"user={ANN}")
    for _ in range(2):
        assert marks_in(store, ANN) == set()
        assert (figures(ledger), rows(ledger, "bob")) == (before, of_bob)
        store.rebuild()

    erased = sorted(ledger.export(where="user!=bob", steps=True), key=lambda row: row["created_at"])
    assert len({(row["user"], row["session_id"], row["run_id"], row["subject_path"]) for row in erased}) == 1
    assert [(row["status"], row["diagnostic_code"], row["error_message"]) for row in erased] == [
        ("completed", None, None),
        ("failed", "context_length_exceeded", None),
        ("skipped", None, None),
    ]
    assert erased[0]["tags"]["team"] == "red"
    assert [step["role"] for step in erased[0]["steps"]] == ["human", "ai", "tool", "ai"]
    assert erased[0]["steps"][1]["tool_calls"] == [{"id": "c1", "name": "search", "arguments": None}]
    with store.database.reading() as connection:
        kept = [len(old & set(connection.scalars(select(one)))) for one, old in zip(hashes, hashes_before, strict=True)]
    # Bob's four messages; his metric key; and of the links, his half and the pair of Ann's traces.
    assert kept[:2] == [4, 1]
    assert kept[2] <= len(hashes_before[2]) // 2 + 1


@pytest.mark.programs
@pytest.mark.parametrize("erases", [True, False])
def test_captured_traces_keep_their_figures(erases, store, ledger):
    for case in corpus.CASES:
        for one in corpus.requests(case):
            store.append(batch_of(one))
    before = figures(ledger)
    store.prune(selection_of(store, *["user!=nobody"] * erases, erases=erases), content_only=True)
    assert figures(ledger) == before
    with store.database.reading() as connection:
        assert set(connection.scalars(select(schema.messages.c.content))) == {None}


def test_others_in_the_same_trace_run_and_session_stay_as_they_were(send, store, ledger):
    root = Span("request", 0, 9000, {"user.id": ANN, "spanledger.tag.plan": "pro", SESSION: "room"}, error=f"{ANN}-500")
    hers, his = task(f"{ANN}-letter", parent=root), of("bob", 2000, parent=root)
    key = {"spanledger.metric_key": "k"}
    send(root, hers, his, chat(hers, more=key | says(f"{ANN}-prompt")), chat(hers, 30, 40, more=says("Be brief.")))
    send(chat(his, 2010, 2020, more=key | says(f"{ANN}-prompt")), chat(his, 2030, 2040, more=says("Be brief.")))
    send(run_marker("run_start", 0), Span("end", 9000, 9000, {**END, "spanledger.run.error_message": f"{ANN}-raised"}))
    before, of_bob = figures(ledger), rows(ledger, "bob")
    assert (before["total"]["total_tokens"], of_bob[0]["steps"][0]["content"]) == (330, "Be brief.")
    assert store.prune_extent(selection_of(store, f"user={ANN}", erases=True), 0).shared_sessions == 1

    erase(store, f"user={ANN}")
    store.rebuild()
    assert (marks_in(store, ANN), figures(ledger), rows(ledger, "bob")) == (set(), before, of_bob)
    assert [step["content"] for step in next(ledger.export(where="user!=bob", steps=True))["steps"]] == [None] * 4

    erase(store, "user=bob")  # now the session is nobody else's
    assert (marks_in(store, "room"), figures(ledger)) == (set(), before)


def test_tasks_inside_and_around_an_erased_one_keep_what_they_inherit(send, store, ledger):
    outer = task("batch", more={"user.id": "clerk", "spanledger.tag.customer": "bulk"}, error=f"ValueError: {ANN}-bad")
    hers = task(f"{ANN}-letter", 1, 900, parent=outer, more={"spanledger.tag.customer": ANN}, error=f"{ANN}-bad")
    inner = task("audit", 2, 800, parent=hers, more={"spanledger.tag.customer": "house"})
    send(outer, hers, inner, chat(outer), chat(hers), chat(inner))
    erase(store, f"tag:customer={ANN}")
    users = {row["tags"]["customer"][:6]: row["user"][:6] for row in ledger.export()}
    assert (users, marks_in(store, ANN)) == ({"bulk": "clerk", "erased": "erased", "house": "clerk"}, set())


def test_a_tag_on_the_resource_goes_with_the_run_that_is_named_after_it(send, store, ledger):
    for who in (ANN, "bob"):
        resource = {"spanledger.tag.customer": who}
        start = Span("start", 0, 0, {"spanledger.marker": "run_start"}, resource=resource)
        send(start, chat(resource=resource), chat(None, 50, 60, resource=resource), run=f"import-{who}")
    before = figures(ledger)
    erase(store, f"tag:customer={ANN}")
    assert (marks_in(store, ANN), figures(ledger)) == (set(), before)
    groups = ledger.usage(["tag:customer", "run"]).items
    assert sorted((one.keys["run"][:7], one.total_tokens) for one in groups) == [("erased-", 220), ("import-", 220)]


def test_spans_that_come_again_stay_erased(send, store, ledger):
    send(*(spans := conversation(ANN)), run=None)
    before = figures(ledger)
    erase(store, f"user={ANN}")
    erased = list(ledger.export(steps=True))
    for some in (spans[1::2], spans):
        send(*some, run=None)
        assert (figures(ledger), list(ledger.export(steps=True))) == (before, erased)
    erase(store, f"user={ANN}")  # for the freed space, and the web request that nothing settles
    assert marks_in(store, ANN) == set()


@pytest.mark.parametrize(("long_trace_spans", "task_id"), [(2, "0123456789abcdef"), (1000, f"{ANN}-job")])
def test_late_spans_of_an_erased_task_are_erased_and_another_task_is_not(
    long_trace_spans, task_id, send, store, ledger, monkeypatch
):
    monkeypatch.setattr(transaction, "LONG_TRACE_SPANS", long_trace_spans)
    root = Span("batch", 0, 9000)
    copied = {"user.id": ANN, SESSION: f"{ANN}-chat", "spanledger.task.id": task_id}
    hers, his = task(f"{ANN}-letter", parent=root, more=copied, error=f"{ANN}-why"), of("bob", 2000, parent=root)
    asking = copied | says(f"{ANN}-prompt") | {"spanledger.task.inherited": True}
    send(chat(hers, more=asking), chat(hers, 21, 22, more=asking))
    store.catch_up()
    other_process = Store(store.database.url)
    erase(other_process, f"user={ANN}")
    other_process.close()
    for late in (chat(his, 2010, 2020, more=says("hello")), his, hers, chat(hers, 30, 40, more=asking), root):
        send(late)
        store.catch_up()
    sweep(store, None)
    assert marks_in(store, ANN) == set()
    found = [
        (row["status"], row["total_tokens"], [step["content"] for step in row["steps"]])
        for row in ledger.export(steps=True)
    ]
    assert sorted(found) == [("completed", 110, ["hello", None]), ("failed", 330, [None] * 4)]
    assert len(ledger.sessions().items) == 1


def test_spans_that_wait_to_be_settled_are_erased(send, store, ledger):
    selection = selection_of(store, f"user={ANN}", erases=True)
    send(*conversation(ANN), run=None)
    store.prune(selection, content_only=True)
    sweep(store, None)
    assert (marks_in(store, ANN), ledger.usage().total.total_tokens, len(ledger.sessions().items)) == (set(), 330, 1)


@pytest.mark.parametrize("had_rows", [True, False])
def test_a_trace_that_is_set_aside_is_erased_and_still_counts_once_it_settles(
    had_rows, send, store, ledger, monkeypatch
):
    turn = of(ANN, session=f"{ANN}-chat", error=f"{ANN}-why", more={"spanledger.tag.mail": f"{ANN}@example.com"})
    send(turn, chat(turn, more={"spanledger.metric_key": f"{ANN}-key", **says(f"{ANN}-prompt")}), run=None)
    if had_rows:
        store.catch_up()
    with monkeypatch.context() as broken:
        broken.setattr(transaction, "settle", lambda *_: 1 / 0)
        send(chat(turn, 30, 40, more=says(f"{ANN}-more")), run=None)
        before = ledger.usage().total
        assert before.gaps.unsettled_traces == 1
        erase(store, f"user={ANN}")
        assert (marks_in(store, ANN), ledger.usage().total) == (set(), before)
    store.rebuild()
    assert (marks_in(store, ANN), ledger.usage().total.total_tokens, store.set_aside_count()) == (set(), 220, 0)


def test_a_damaged_trace_keeps_its_rows_and_its_gap_but_not_the_person(send, store, ledger):
    turn, unknown = of(ANN, session=f"{ANN}-chat"), chat()
    send(turn, chat(turn, more=says(f"{ANN}-prompt")), run=None)
    store.catch_up()
    send(unknown)
    for trace_id in (turn.trace_id, unknown.trace_id):
        damage(store, trace_id)
    store.rebuild()
    before = ledger.usage().total
    assert store.prune_extent(selection_of(store, f"user={ANN}", erases=True), 0).unreadable_traces == 1
    erase(store, f"user={ANN}")
    store.rebuild()
    assert (marks_in(store, ANN), ledger.usage().total) == (set(), before)
    assert (before.total_tokens, before.gaps.unsettled_traces) == (110, 2)


def test_an_interrupted_erasure_keeps_the_figures_and_is_finished_with_the_same_pseudonyms(
    send, store, ledger, monkeypatch
):
    monkeypatch.setattr(scheduler, "SPANS_PER_TRANSACTION", 1)
    alone = of(ANN, 9000)
    send(*conversation(ANN), alone, chat(alone, 9010, 9020), run=None)
    before, selection = figures(ledger), selection_of(store, f"user={ANN}", erases=True)
    with monkeypatch.context() as failing:
        failing.setattr(transaction, "mark_settled", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            store.prune(selection, content_only=True)
    store.prune(selection, content_only=True, goes_on=iter([True, False]).__next__)
    assert figures(ledger) == before
    assert 0 < len(rows(ledger, ANN)) < 4
    erase(store, f"user={ANN}")
    assert (marks_in(store, ANN), figures(ledger), len(ledger.usage("user").items)) == (set(), before, 1)
    assert marks_in(store, "erasure_key") == set()


@pytest.mark.programs
def test_a_writer_beside_it_loses_nothing(send, store, ledger, monkeypatch):
    monkeypatch.setattr(scheduler, "SPANS_PER_TRANSACTION", 4)
    roots = [Span("request", 0, 9000) for _ in range(40)]
    for root in roots:
        send(root, hers := of(ANN, parent=root), chat(hers, more=says("Be brief.")))
    store.catch_up()

    def write():
        with Ledger(beside := Store(store.database.url).open(create=False)):
            for root in roots:
                his = of("bob", 2000, parent=root)
                beside.append(batch_of(request(his, chat(his, 2010, 2020, more=says("Be brief.")))))
                beside.catch_up()

    writer = threading.Thread(target=write)
    writer.start()
    erase(store, f"user={ANN}")
    writer.join(120)
    assert [row["steps"][0]["content"] for row in rows(ledger, "bob")] == ["Be brief."] * 40
    assert (marks_in(store, ANN), ledger.usage().total.total_tokens) == (set(), 80 * 110)


def test_pruning_content_removes_error_messages_and_keeps_names(send, store, ledger):
    send(*conversation(ANN), Span("end", 9000, 9000, {**END, "spanledger.run.error_message": f"{ANN}-raised"}))
    before = figures(ledger)
    store.prune(PruneSelection(), content_only=True)
    sweep(store, None)
    store.rebuild()
    assert marks_in(store, f"{ANN}-(?:prompt|answer|argument|result|more|why|detail|page|raised)") == set()
    assert (figures(ledger), len(rows(ledger, ANN)), ledger.run_summary("r").status) == (before, 3, "failed")


def test_a_reason_that_only_a_message_gave_is_not_taken_from_another_failure(send, store, ledger):
    turn = task(error="no such order")
    send(turn, chat(turn, error="slow", more={"error.type": "APITimeoutError"}))
    assert next(ledger.export())["diagnostic_code"] == "task_failed"
    store.prune(PruneSelection(), content_only=True)
    assert next(ledger.export())["diagnostic_code"] == "task_failed"


def test_a_call_stays_cut_off_if_only_its_inner_spans_message_said_so(send, store, ledger):
    outer = chat(None, 10, 30, (None, None), error="", more={"error.type": "APIError"})
    send(outer, chat(outer, 11, 29, (None, None), scope=SDK, error="socket closed"))
    store.prune(PruneSelection(), content_only=True)
    assert [(call["status"], call["error_message"]) for call in ledger.export("calls")] == [("cut_off", None)]


@pytest.mark.parametrize("content_only", [True, False])
def test_pruning_by_a_filter(content_only, send, store, ledger):
    send(*conversation(ANN), *conversation("bob"))
    of_bob = rows(ledger, "bob")
    store.prune(selection_of(store, f"user={ANN}"), content_only=content_only)
    sweep(store, None)
    store.rebuild()
    assert (rows(ledger, "bob"), ledger.usage().total.total_tokens) == (of_bob, 660 if content_only else 330)
    assert marks_in(store, f"{ANN}-prompt" if content_only else ANN) == set()
    assert marks_in(store, "bob-page")


@pytest.mark.programs
@pytest.mark.parametrize("erases", [True, False])
def test_filters_mean_what_they_do_in_questions(erases, store, ledger, monkeypatch):
    monkeypatch.setattr(scheduler, "SPANS_PER_TRANSACTION", 20)
    traffic = Traffic(random.Random(5), tasks=80)
    for spans in traffic.deliveries:
        store.append(batch_of(request(*spans, run=None)))
    before, left = figures(ledger), set(range(80))
    for where, holds in (
        (["user=ann", "status!=failed"], lambda call: call["user"] == "ann" and call["status"] != "failed"),
        (
            ["tag:plan=", "model_family=gpt-5-mini"],
            lambda call: (call["tag:plan"], call["model_family"]) == (None, "gpt-5-mini"),
        ),
        (["day=2026-12-27", "service=mail"], lambda call: (call["day"], call["service"]) == ("2026-12-27", "mail")),
        (["session=s1"], lambda call: call["session"] == "s1"),
    ):
        gone = left & {call["task"] for call in traffic.calls if holds(call)}
        assert gone
        left -= gone
        store.prune(selection_of(store, *where, erases=erases), content_only=erases)
        named = {row["subject_path"] for row in ledger.export() if not row["subject_path"].startswith("erased-")}
        assert named == {f"{number}.py" for number in left}
        assert not erases or figures(ledger) == before


@pytest.mark.programs
def test_calls_that_two_producers_saw_still_count_once(store, ledger):
    bodies, totals = mixed(40, run_id="r")
    for body in bodies:
        store.append(Batch().read(decode_protobuf(body)))
    before = figures(ledger)
    erase(store, "tag:plan=pro")
    store.rebuild()
    assert (figures(ledger), before["total"]["total_input_tokens"]) == (before, totals.input_tokens)
    assert marks_in(store, "user-of-") == set()


@pytest.mark.programs
@each_release
def test_a_ledger_of_an_earlier_release_keeps_its_figures_and_its_steps(release, database):
    restore(release, database)
    with Ledger(store := Store(database).open(create=False)) as ledger:
        store.rebuild()
        before = figures(ledger)
        store.prune(PruneSelection(), content_only=True)
        assert figures(ledger) == before
        assert {row["error_message"] for what in ("tasks", "calls") for row in ledger.export(what)} == {None}
        erase(store, "user!=nobody")
        assert figures(ledger) == before


@pytest.mark.programs
def test_a_real_agents_user(database, exported, provider):
    tracing = scopes.instrument(database=database, content=True)
    try:
        with scopes.run(f"export-{ANN}", tags={"customer": ANN}):
            for who in (ANN, "bob"):
                provider.add(*agents.conversation())
                with scopes.session(f"{who}-chat", user=who), scopes.task(f"{who}.txt", tags={"customer": who}):
                    agents.agent_for(provider).invoke({"messages": [("user", f"I am {who}.")]})
        assert tracing.flush()
    finally:
        scopes.instrument(database=None).shutdown()
    with Ledger(store := Store(database).open(create=False)) as ledger:
        before, of_bob = figures(ledger), rows(ledger, "bob")
        assert f"I am {ANN}." in str(rows(ledger, ANN))
        assert store.prune_extent(selection_of(store, f"tag:customer={ANN}", erases=True), 0).shared_runs == 1
        erase(store, f"tag:customer={ANN}")
        assert (figures(ledger), rows(ledger, "bob")) == (before, of_bob)
        assert [one for one in marks_in(store, ANN) if f"export-{ANN}".encode() not in one] == []


@pytest.mark.parametrize("erases", [True, False])
def test_a_price_that_has_changed_since_moves_no_dollar(erases, send, store, ledger, database, tmp_path):
    root = task(more={"user.id": ANN}, error="no")
    compaction = [{"kind": "compaction", "usage": {"input_tokens": 2_000_000, "output_tokens": 0}}]
    cached = {"gen_ai.usage.cache_read.input_tokens": 500_000}
    send(
        root,
        chat(root, 10, 20, (1_000_000, 0), more=cached),
        chat(root, 30, 40, (4_000_000, 0), more={"spanledger.passes": json.dumps(compaction)}),
        chat(root, 50, 60, model="home-made"),
        chat(root, 70, 80, model="sold", more={"spanledger.charge_usd": 7}),
    )
    before = figures(ledger)
    # gpt-5-mini lists at $0.25 a million, and $0.025 from the cache.
    assert before["total"]["estimated_cost_usd"] == pytest.approx(0.125 + 0.0125 + 1 + 0.5 + 7)
    (prices := tmp_path / "prices.toml").write_text(
        "".join(f"[models.{name}]\ninput_mtok = 9\noutput_mtok = 9\n" for name in ("gpt-5-mini", "home-made", "sold"))
    )
    Store(database, prices=prices).open(create=True).close()

    store.prune(selection_of(store, f"user={ANN}", erases=erases), content_only=True)
    assert figures(ledger) == before
    store.rebuild()
    assert figures(ledger)["total"]["estimated_cost_usd"] > 60


def test_deleting_a_persons_tasks_takes_the_error_that_their_run_repeats(send, store, ledger):
    own, end = task(more={"user.id": "ada"}, error=f"{ANN} is ill"), run_marker("run_end", 2000, status="failed")
    end.attributes["spanledger.run.error_message"] = f"ValueError: {ANN} is ill"
    other = task(more={"user.id": "bob"})
    send(run_marker("run_start", 0), own, chat(own), other, chat(other), end)
    store.prune(selection_of(store, "user=ada"))
    assert sweep(store, None).failures == []
    assert (marks_in(store, ANN), ledger.run_summary("r").task_count) == (set(), 1)


def test_the_name_goes_in_any_case_and_from_sub_agents_reports(send, store, ledger):
    own = task(session="s", more={"user.id": ANN.upper(), "spanledger.tag.email": f"{ANN.lower()}@example.com"})
    fields = {"task_id": own.attributes["spanledger.task.id"], "tool_call_id": "c", "total_tokens": 900}
    fields |= {"execution_id": f"job-{ANN}", "agent_status": f"done for {ANN}"}
    marked = {"spanledger.marker": "subagent", "spanledger.session.id": "s"}
    report = Span("report", 50, 50, marked | {f"spanledger.subagent.{name}": one for name, one in fields.items()})
    send(own, chat(own), report)
    before = figures(ledger)["total"]
    erase(store, f"user={ANN.upper()}")
    assert marks_in(store, f"(?:{ANN.upper()}|{ANN.lower()}|{ANN})") == set()
    assert figures(ledger)["total"] == before
