"""An agent's budgets follow the ledger's prices, though the agent writes nothing."""

import json
import os
from contextlib import closing

import pytest
from sqlalchemy import event

from spanledger.instrumentation import instrument, model_call, task
from spanledger.instrumentation._budgets import following
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger import StoreUnavailable
from spanledger.ledger.pricing.changes import with_fields
from spanledger.ledger.pricing.published import FetchedTable
from spanledger.ledger.store import Store
from tests.support.postgres import Postgres
from tests.support.price_tables import GPT_7, bundle, published
from tests.support.server import eventually


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch, exported):
    monkeypatch.setattr("spanledger.instrumentation._export.writer.OPEN_EVERY_S", 0.01)
    monkeypatch.setattr(following, "FETCH_EVERY_S", 0.01)
    monkeypatch.setattr(following, "FETCH_AFTER_A_CHANGE_S", 0.01)
    bundle(monkeypatch, published())
    yield
    instrument(database=None).shutdown()


def set_price(database):
    with closing(Store(database).open(create=True)) as store:
        store.stored_prices.change(lambda stored: with_fields(stored, {"model": "gpt-7", **GPT_7["prices"]}, str))


def fetch_table(database):
    with closing(Store(database).open(create=True)) as store:
        store.stored_prices.replace_table(FetchedTable(json.dumps(published(GPT_7))))


def cost_for_budgets():
    with task() as current, model_call("gpt-7", provider="openai") as call:
        call.usage(input_tokens=1000, output_tokens=100)
    return current.cost_usd


def after_a_change(change):
    """Waits without making a call, since storing one would load the prices too."""
    before = runtime.prices()
    change()
    eventually(
        lambda: (now := runtime.prices()) is not before and (now.own.entries or now.table.find_listing(None, "gpt-7"))
    )
    return cost_for_budgets()


@pytest.mark.parametrize("change", [set_price, fetch_table])
def test_an_idle_process_takes_them_up(change, tracing, database):
    assert after_a_change(lambda: change(database)) == 0.02


def test_a_fetched_table_is_in_force_from_the_first_request(store, database, monkeypatch):
    monkeypatch.setattr(following, "FETCH_EVERY_S", 600)
    monkeypatch.setattr(following, "FETCH_AFTER_A_CHANGE_S", 600)
    fetch_table(database)
    instrument(database)
    assert cost_for_budgets() == 0.02


def test_a_look_that_finds_nothing_new_is_one_statement(store):
    cursor = store.balance_feed(None).cursor
    statements = []
    event.listen(store.database._engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    store.balance_feed(cursor)
    assert [statement.split()[0] for statement in statements] == ["SELECT"]


@pytest.mark.databases("sqlite")
def test_a_deleted_file_is_not_made_again_and_its_successor_is_followed(tracing, database):
    os.remove(database)
    with pytest.raises(StoreUnavailable):
        tracing.ledger._store.balance_feed(None)
    assert not os.path.exists(database)
    set_price(f"{database}.new")
    assert after_a_change(lambda: os.rename(f"{database}.new", database)) == 0.02


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_takes_them_up(tracing, database):
    if not (child := os.fork()):
        status = 1
        try:
            status = int(after_a_change(lambda: set_price(database)) != 0.02)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.programs
def test_a_process_that_started_in_an_outage_takes_them_up_when_it_ends():
    with Postgres() as postgres:
        fetch_table(database := postgres.new_database())
        postgres.stop()
        tracing = instrument(database)
        assert after_a_change(postgres.start) == 0.02
        tracing.shutdown()
