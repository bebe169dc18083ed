"""Several settlers on one PostgreSQL database."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx
import pytest
from sqlalchemy import select

from spanledger.ledger import Ledger
from spanledger.ledger.errors import StoreBusy, StoreUnavailable
from spanledger.ledger.store import Store
from spanledger.ledger.store.db import database, schema
from spanledger.ledger.store.settle import locks, scheduler, transaction
from tests.pipeline.checks import assert_equals_load, metrics_of, post_once, summary_of
from tests.support.mixed_load import mixed
from tests.support.programs import PATIENCE_S, eventually
from tests.support.server import Server
from tests.support.spans import SDK, agent, batch_of, chat, request, task

pytestmark = pytest.mark.programs


@pytest.fixture
def stores(postgres, monkeypatch):
    """Each settles what it stored, and each trace has a lock of its own."""
    monkeypatch.setattr(locks, "_TRACES_PER_LOCK", 1)
    url = postgres.new_database()
    opened = [Store(url, own_traces_only=True).open(create=True) for _ in range(2)]
    yield opened
    for store in opened:
        store.close()


def settle_at_once(stores, monkeypatch, meet_at):
    """Each waits for the other at the given step, for as long as a lock does not keep that one away."""
    both, plain = threading.Barrier(2), getattr(transaction, meet_at)

    def meeting(*arguments):
        with suppress(threading.BrokenBarrierError):
            both.wait(timeout=1)
        return plain(*arguments)

    monkeypatch.setattr(transaction, meet_at, meeting)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Store.catch_up, stores))


def test_one_does_not_wait_for_the_other(stores, monkeypatch):
    both, plain = threading.Barrier(2), transaction.mark_settled
    for store in stores:
        store.append(batch_of(request(chat(model=None))))
    monkeypatch.setattr(transaction, "mark_settled", lambda *a, **k: (both.wait(PATIENCE_S), plain(*a, **k)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Store.catch_up, stores))
    assert Ledger(stores[0]).run_summary("r").total_tokens == 220


def seen_twice():
    return [chat(id="x")], [chat(None, 12, 18, id="x", scope=SDK)]


def replayed():
    turns = task(start=2000, end=3000, session="s"), task(session="s")
    return [[one, chat(one, one.start + 10, one.start + 20, more={"spanledger.metric_key": "k"})] for one in turns]


@pytest.mark.parametrize("meet_at", ["settle", "write_results"])
@pytest.mark.parametrize("halves", [seen_twice, replayed])
def test_a_call_that_both_hold_counts_once(stores, monkeypatch, halves, meet_at):
    for store, spans in zip(stores, halves(), strict=True):
        store.append(batch_of(request(*spans)))
    settle_at_once(stores, monkeypatch, meet_at)
    assert Ledger(stores[0]).run_summary("r").total_tokens == 110


@pytest.mark.parametrize("meet_at", ["settle", "write_results"])
def test_a_status_report_finds_the_task_that_the_other_is_settling(stores, monkeypatch, meet_at):
    turn = task(session="s")
    names = {"marker": "subagent", "subagent.tool_call_id": "c", "subagent.total_tokens": 5}
    names["subagent.task_id"] = turn.attributes["spanledger.task.id"]
    report = agent(more={"gen_ai.conversation.id": "s", **{f"spanledger.{key}": one for key, one in names.items()}})
    stores[0].append(batch_of(request(turn, chat(turn))))
    stores[1].append(batch_of(request(report)))
    settle_at_once(stores, monkeypatch, meet_at)
    assert Ledger(stores[0]).run_summary("r").gaps.subagents_without_calls == 1


@pytest.mark.parametrize("holds", ["a trace", "the sums"])
def test_a_server_is_stuck_behind_a_frozen_one_although_it_settles_other_traces(postgres, monkeypatch, holds):
    monkeypatch.setattr(locks, "_TRACES_PER_LOCK", 1)
    monkeypatch.setattr(scheduler, "STUCK_AFTER_S", 0.5)
    url = postgres.new_database()
    with closing(Store(url, lock_wait_s=0.05).open(create=True)) as store:

        def goes_on_and_is_stuck():
            store.append(batch_of(request(chat())))
            with suppress(StoreBusy):
                store.settle_backlog(unhurried=True)
            return store.is_stuck()

        with store.database.settling() if holds == "a trace" else store.database.summing(one_snapshot=True) as frozen:
            if holds == "a trace":
                locks.SettleLocks(frozen).wait_for([1])
            eventually(goes_on_and_is_stuck)
        store.catch_up()
        assert not store.is_stuck()


def test_the_locks_of_a_frozen_process_end(stores, monkeypatch):
    frozen, other = stores
    other.append(batch_of(request(chat())))
    with pytest.raises(StoreUnavailable), ExitStack() as stack:  # noqa: PT012
        with monkeypatch.context() as patched:
            patched.setattr(database, "SILENCE_S", 0.3)
            locks.SettleLocks(stack.enter_context(frozen.database.settling())).wait_for([1])
        tokens = Ledger(other).run_summary("r").total_tokens
    assert tokens == 110


def test_four_servers_with_split_traces_duplicates_and_kills(postgres):
    url, rng = postgres.new_database(), random.Random(16)
    bodies, totals = mixed(600, run_id="r", batch_size=40)
    feed, cursor = {}, 0

    def deliver(body):
        def is_taken():
            with suppress(httpx.TransportError):
                return post_once(random.choice(servers), body).is_success

        eventually(is_taken)
        with suppress(httpx.HTTPError):
            random.choice(servers).get("/api/runs", limit=1)

    def follow_feed():
        with follower.reading(settle_first=False) as snapshot:
            feed.update((one.round_id, one) for one in snapshot.rounds.changed(None, cursor))
            return snapshot.rounds.latest_cursor()

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        servers = list(pool.map(lambda _: stack.enter_context(Server(url)), range(4)))
        stack.callback((follower := Store(url).open(create=False)).close)
        sent, started = [pool.submit(deliver, body) for body in bodies], list(servers)
        for n in sorted(rng.sample(range(len(sent)), 5)):
            sent[n].result()
            cursor, victim = follow_feed(), rng.randrange(4)
            servers[victim].process.kill()
            servers[victim] = stack.enter_context(Server(url))
            started.append(servers[victim])
        for one in sent:
            one.result()

        for server in servers:
            assert_equals_load(summary_of(server, "r"), totals)
        assert metrics_of(servers[0])["unsettled_traces"] == 0
        assert not any("Traceback" in server.log for server in started)
        follow_feed()
        with follower.database.reading() as connection:
            stored = dict(connection.execute(select(*schema.rounds.c["round_id", "retracted"])).all())
    assert list(stored.values()).count(0) == totals.llm_calls // 4  # a quarter of the traces are chat turns
    assert {round_id: one.retracted for round_id, one in feed.items()} == stored
