"""Maintenance outlasts other writers, and they outlast it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.pricing.changes import with_fields
from spanledger.ledger.store import PruneSelection, Store
from spanledger.ledger.store.db import database
from spanledger.ledger.store.db import database as database_module
from tests.support.server import eventually
from tests.support.spans import batch_of, chat, request


def make_free(store, patience_s=database.PATIENCE_S):
    fields = {"model": "gpt-5-mini", "free": True}
    return store.stored_prices.change(lambda stored: with_fields(stored, fields, str), patience_s)


@pytest.fixture
def hasty(store, database):
    with closing(Store(database, lock_wait_s=0.005).open(create=False)) as opened:
        yield opened


@pytest.fixture
def outlasts(store, caplog, monkeypatch):
    """Runs a job while all settlers are shut out, until the job has said that it waits."""
    monkeypatch.setattr(database, "NOTICE_AFTER_S", 0)

    def run(job):
        caplog.clear()
        with ThreadPoolExecutor(1) as pool:
            with store.database.exclusive():
                result = pool.submit(job)
                eventually(lambda: "busy database" in caplog.text or result.done())
                assert not result.done(), result.exception()
            return result.result(timeout=60)

    return run


def test_maintenance_waits_for_its_turn(send, ledger, hasty, outlasts):
    send(chat())
    assert ledger.run_summary("r").estimated_cost_usd == 0.000045
    assert len(outlasts(lambda: make_free(hasty))) == 1
    assert outlasts(hasty.rebuild).traces == 1
    assert ledger.run_summary("r").estimated_cost_usd == 0
    send(chat())
    assert outlasts(hasty.rebuild).traces == 2
    outlasts(lambda: hasty.prune(PruneSelection("r")))
    assert ledger.runs().items == []


def test_it_gives_up_once_its_patience_is_over(store, hasty):
    with store.database.exclusive(), pytest.raises(StoreBusy):
        make_free(hasty, patience_s=0.02)


@pytest.mark.programs
def test_a_change_of_prices_waits_for_no_settler_on_postgresql(postgres):
    with closing(Store(postgres.new_database()).open(create=True)) as store, store.database.settling():
        assert len(make_free(store, patience_s=0)) == 1


@contextmanager
def writing_without_a_break(store):
    stop, has_begun = threading.Event(), threading.Event()

    def write():
        while not stop.is_set():
            with store.database.writing():
                has_begun.set()
                stop.wait(0.05)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        has_begun.wait(60)
        try:
            yield
        finally:
            stop.set()
        writer.result()


def test_a_sqlite_writer_that_never_rests_still_lets_others_in(tmp_path, monkeypatch):
    monkeypatch.setattr(database_module, "_TURN_S", 0.01)
    busy, other = (Store(tmp_path / "ledger.db").open(create=True) for _ in range(2))
    with closing(busy), closing(other), writing_without_a_break(busy):
        for _ in range(5):
            other.append(batch_of(request(chat())))
        assert other.backlog() == 5
