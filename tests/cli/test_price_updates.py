"""`prices update` against a local server, and the date of the prices."""

import json
import shlex
from contextlib import closing
from datetime import date, timedelta
from functools import partial

import httpx2
import pytest
from genai_prices import UpdatePrices, data_snapshot
from genai_prices.data_units import unit_data
from sqlalchemy import event

from spanledger.ledger import Ledger
from spanledger.ledger.pricing.catalogue import bundled_table
from spanledger.ledger.pricing.published import FetchedTable
from spanledger.ledger.store import PruneSelection, Store
from tests.support.price_tables import GPT_7, PriceServer, bundle, published, set_today
from tests.support.server import Server, eventually, free_port
from tests.support.spans import batch_of, chat, request, task

both_databases = pytest.mark.databases("sqlite", "postgresql")

DAY_OF_SPANS = date(2026, 12, 25)
FORGET_DATES = "DELETE FROM spanledger_settings WHERE name = 'price_state'"
DEARER = {"prices": {"input_mtok": 1, "output_mtok": 10}}
LISTED_USD, DEARER_USD, GPT_7_USD = 0.00045, 0.002, 0.02  # 1,000 tokens in and 100 out; listed at $0.25 and $2


def execute(database, statement):
    with closing(Store(database)) as store, store.database.writing() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture
def database(new_database):
    """An empty ledger that has not priced yet."""
    execute(database := new_database(migrated=True), FORGET_DATES)
    return database


@pytest.fixture(autouse=True)
def site(monkeypatch):
    bundle(monkeypatch, published())
    set_today(monkeypatch, DAY_OF_SPANS)
    with PriceServer() as server:
        monkeypatch.setenv("SPANLEDGER_PRICES_URL", server.url)
        yield server


@pytest.fixture
def update(cli, site):
    def update(body, *options):
        site.body = body
        return cli("prices", "update", *options)

    return update


@pytest.fixture
def call(database):
    """Makes a call in a process that has just started, and returns the summary of its run."""
    runs = map(str, range(100))

    def call(model="gpt-5-mini"):
        with Ledger(store := Store(database).open(create=True)) as ledger:
            store.append(batch_of(request(chat(model=model, tokens=(1000, 100)), run=(run := next(runs)))))
            return ledger.run_summary(run)

    return call


@both_databases
@pytest.mark.parametrize("wrap", [list, lambda providers: {"units": unit_data, "providers": providers}])
def test_a_running_process_prices_new_calls_by_it_and_old_ones_on_rebuild(wrap, cli, update, send, ledger):
    send(chat(tokens=(1000, 100)), chat(model="gpt-7", tokens=(1000, 100)), run="before")
    assert ledger.run_summary("before").gaps.unpriced_calls == 1

    updated = update(wrap(published(GPT_7, gpt_5_mini=DEARER)))
    assert (updated.status, updated.err) == (0, "")
    assert "other rates gpt-5-mini at openai New models gpt-7 at openai Stored" in updated.words
    send(chat(tokens=(1000, 100)), chat(model="gpt-7", tokens=(1000, 100)), run="after")
    after = ledger.run_summary("after")
    assert (after.estimated_cost_usd, after.advice) == (DEARER_USD + GPT_7_USD, [])
    assert ledger.run_summary("before").estimated_cost_usd == LISTED_USD

    assert cli(*shlex.split(updated.out.splitlines()[-1])[1:]).status == 0
    assert ledger.run_summary("before").estimated_cost_usd == DEARER_USD + GPT_7_USD
    assert cli("prices", "set", "prod-1", "--same-as", "gpt-7").status == 0
    assert data_snapshot.get_snapshot().from_auto_update is False


def test_the_whole_bundled_table_reads_back_the_same(update, monkeypatch):
    monkeypatch.setattr("spanledger.ledger.pricing.book.bundled_table", bundled_table)
    updated = update(published(whole=True))
    assert ("No price changed." in updated.out, updated.err) == (True, "")


def _cut_off():
    return json.dumps(published()).encode()[:-50]


def _with(**fields):
    return lambda: published(GPT_7 | fields)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"<!doctype html><title>Sign in</title>", "a web page"),
        (lambda: b"\x80\x81 prices", "not JSON"),
        (_cut_off, "cut off"),
        (list, "lists no models"),
        (lambda: {"error": "try later"}, "Expected a provider array"),
        (lambda: [{"id": "openai"}], "name: Field required"),
        (_with(match={}), "not in a form"),
        (_with(match={"or": [{"regex": "gpt-(7"}]}), "gpt-7 at openai has a bad regular expression"),
        (lambda: [published()[0] | {"api_pattern": "("}], "anthropic has a bad regular expression"),
        (_with(prices={"input_mtok": -1}), "gpt-7 at openai has the negative rate -1"),
        (_with(prices={"input_mtok": {"base": 1, "tiers": [{"start": 9, "price": -2}]}}), "the negative rate -2"),
        (_with(prices={"input_mtok": 1e30}), "the absurd rate"),
        (_with(prices={"input_mtok": "NaN"}), "finite number"),
        (_with(prices=[{"constraint": {"moon": "full"}, "prices": {}}]), "the installed genai-prices"),
        (
            lambda: {"units": {"input_tokens": {"per": 1000, "price_key": "input_mtok"}}, "providers": published()},
            "input_mtok is for 1000 units",
        ),
    ],
)
def test_a_broken_table_is_an_error_that_names_the_cause(body, cause, update, tmp_path):
    refused = update(body(), "--db", tmp_path / "new.db")
    assert (refused.status, cause in refused.err, "Nothing changed." in refused.err) == (2, True, True), refused.err
    assert not (tmp_path / "new.db").exists()


def test_a_failed_request_leaves_the_last_table_and_its_date(update, site, call, monkeypatch):
    update(published(GPT_7))
    set_today(monkeypatch, DAY_OF_SPANS + timedelta(1))
    refused = update(b"", "--url", f"http://me:s3cret@127.0.0.1:{free_port()}/?key=s3cret").err
    assert ("the request failed" in refused, "s3cret" in refused) == (True, False)
    site.status = 503
    assert "answered 503" in update(published(GPT_7)).err
    impatient = partial(UpdatePrices, request_timeout=httpx2.Timeout(0.05))
    monkeypatch.setattr("spanledger.ledger.pricing.published.UpdatePrices", impatient)
    assert "timed out" in update(None).err
    summary = call("gpt-7")
    assert (summary.estimated_cost_usd, summary.prices_as_of) == (GPT_7_USD, DAY_OF_SPANS)


def test_the_librarys_own_address_and_fetch_are_used(cli, site, call, monkeypatch):
    monkeypatch.delenv("SPANLEDGER_PRICES_URL")
    monkeypatch.setattr("spanledger.ledger.pricing.published.UpdatePrices", partial(UpdatePrices, url=site.url))
    snapshot = data_snapshot.DataSnapshot(FetchedTable(json.dumps(published(GPT_7))).providers, True)
    monkeypatch.setattr(UpdatePrices, "fetch", lambda _: snapshot)
    assert cli("prices", "update").status == 0
    assert (call("gpt-7").estimated_cost_usd, site.requests) == (GPT_7_USD, 0)


_RISE = [{"prices": {"input_mtok": 0.25, "output_mtok": 2}}, {"constraint": {"start_date": "2026-12-01"}, **DEARER}]


@pytest.mark.parametrize(
    ("newer", "evidence"),
    [
        (lambda: published(GPT_7, gpt_5_mini=DEARER), "such as gpt-7 at openai"),
        (lambda: published(gpt_5_mini={"prices": _RISE}), "the price of gpt-5-mini at openai from 2026-12-01"),
        (lambda: published(gpt_5_mini=DEARER), "the same prices before"),
    ],
)
def test_an_older_table_is_refused_unless_forced(newer, evidence, update, call, monkeypatch):
    update(newer())
    set_today(monkeypatch, later := DAY_OF_SPANS + timedelta(5))
    refused, summary = update(published()), call()
    assert (refused.status, evidence in refused.err) == (2, True), refused.err
    assert (summary.estimated_cost_usd, summary.prices_as_of) == (DEARER_USD, DAY_OF_SPANS)
    assert update(published(), "--force").status == 0
    summary = call()
    assert (summary.estimated_cost_usd, summary.prices_as_of) == (LISTED_USD, later)


def test_a_newer_table_may_drop_a_model_but_one_older_than_the_bundled_is_refused(update, call):
    assert update(published(without=["gpt-5-mini"])).status == 2
    assert (
        "no longer listed gpt-4o at openai" in update(published(GPT_7 | {"deprecated": True}, without=["gpt-4o"])).words
    )
    assert "no longer listed gpt-7 at openai" in update(published(without=["gpt-4o"])).words
    assert call("gpt-7").gaps.unpriced_calls == 1


def test_an_alias_whose_model_was_dropped_blocks_no_other_change(update, cli):
    update(published(GPT_7))
    assert cli("prices", "set", "prod", "--same-as", "gpt-7").status == 0
    assert update(published(), "--force").status == 0
    assert cli("prices", "set", "other", "--free").status == 0
    assert cli("prices", "set", "stage", "--same-as", "gpt-7").status == 2


@both_databases
@pytest.mark.parametrize(("age", "flagged"), [(60, 0), (61, 1)])
def test_a_call_more_than_60_days_after_the_first_use_has_the_caveat(age, flagged, call, monkeypatch):
    set_today(monkeypatch, first_day := DAY_OF_SPANS - timedelta(age))
    call()
    set_today(monkeypatch, DAY_OF_SPANS)
    summary = call()
    assert (summary.prices_as_of, summary.caveats.calls_at_old_prices, summary.complete) == (first_day, flagged, True)


def test_the_caveats_advice_ends_it_even_if_the_table_has_not_changed(cli, site, call, monkeypatch):
    set_today(monkeypatch, DAY_OF_SPANS - timedelta(90))
    (advice,) = call().advice
    set_today(monkeypatch, DAY_OF_SPANS)
    site.body = published()
    monkeypatch.delenv("SPANLEDGER_DATABASE")
    outcomes = [cli(*shlex.split(command)[1:]) for command in advice.message.splitlines()[1:]]
    assert ([one.status for one in outcomes], "No price changed." in outcomes[0].out) == ([0, 0], True)
    summary = cli("report", "--json", *shlex.split(advice.message.splitlines()[-1])[-2:]).json
    assert (summary["advice"], summary["prices_as_of"]) == ([], "2026-12-25")


@pytest.mark.parametrize(
    ("fields", "doubted"),
    [
        ({"prices": GPT_7["prices"] | {"input_thought_mtok": 3}}, "input_thought_mtok"),
        ({"prices": GPT_7["prices"] | {"input_text_mtok": 3}}, "input_text_mtok"),
        (
            {"prices": [{"constraint": {"start_date": "2026-01-01", "weekdays": [1]}, "prices": GPT_7["prices"]}]},
            "weekdays",
        ),
        ({"prices": {"input_mtok": {"base": 10, "tiers": [], "mode": "marginal"}, "output_mtok": 100}}, "mode"),
        ({"minimum_charge": 0.5}, "minimum_charge"),
        ({"released": "2026-12-20", "successor": None}, None),
        ({"max_output_tokens": 8192, "pricing_urls": ["a"], "rate_limits": {"rpm": 5}}, None),
    ],
)
def test_a_model_with_a_rule_that_cannot_be_applied_is_doubted(fields, doubted, update, call):
    updated, summary = update(published(GPT_7 | fields)), call("gpt-7")
    assert (updated.status, summary.estimated_cost_usd, call().advice) == (0, GPT_7_USD, [])
    if doubted:
        (advice,) = summary.advice
        assert (advice.name, doubted in advice.message, doubted in updated.err) == ("calls_at_assumed_rate", True, True)
    else:
        assert (summary.advice, updated.err) == ([], "")


def test_prices_show_quotes_the_ledgers_table_with_its_date(cli, update):
    update(published(GPT_7))
    quoted = cli("prices", "show", "gpt-7", "--json").json
    assert (quoted["prices"][0]["rates"], quoted["prices_as_of"]) == (GPT_7["prices"], "2026-12-25")
    assert "List prices are as of 2026-12-25." in cli("prices", "show", "gpt-7").out


def test_removing_text_moves_neither_the_cost_nor_the_caveat(update, call, database, monkeypatch):
    set_today(monkeypatch, DAY_OF_SPANS - timedelta(90))
    call()
    set_today(monkeypatch, DAY_OF_SPANS)
    update(published(gpt_5_mini=DEARER))
    with Ledger(store := Store(database).open(create=False)) as ledger:
        store.prune(PruneSelection("0"), content_only=True)
        summary = ledger.run_summary("0")
    assert (summary.estimated_cost_usd, summary.caveats.calls_at_old_prices) == (LISTED_USD, 1)


def test_every_summary_has_the_date(cli, update, send, ledger):
    update(published())
    send(turn := task(session="s"), chat(turn))
    task_id = ledger.run_usage("r").items[0].task_id
    answers = [ledger.run_summary(), ledger.usage(), ledger.task(task_id), ledger.session_usage("s")]
    assert {one.prices_as_of for one in (*answers, ledger.compare("r", "r"))} == {DAY_OF_SPANS}
    assert cli("report", "--json").json["prices_as_of"] == "2026-12-25"
    for command in (["report"], ["usage"], ["task", task_id], ["report", "--session", "s"]):
        assert "List prices are as of 2026-12-25." in cli(*command).out


@both_databases
def test_each_version_of_the_package_has_its_own_date_and_a_reader_claims_none(call, database, monkeypatch):
    def use(version, days_ago):
        bundle(monkeypatch, published(), version)
        set_today(monkeypatch, DAY_OF_SPANS - timedelta(days_ago))

    use("0.9.0", 100)
    call()
    use("0.10.0", 50)
    with Ledger(database) as ledger:
        assert ledger.run_summary().prices_as_of == DAY_OF_SPANS - timedelta(100)
    for version, today, as_of in (("0.10.0", 10, 10), ("0.9.0", 5, 100), ("0.8.0", 0, 100), ("0.10.0", 0, 10)):
        use(version, today)
        summary = call()
        assert summary.prices_as_of == DAY_OF_SPANS - timedelta(as_of)
        assert summary.caveats.calls_at_old_prices == (as_of > 60)


@both_databases
def test_a_ledger_with_no_date_gets_one_unless_it_is_read_only(call, database):
    call()
    execute(database, FORGET_DATES)
    store = Store(database)
    only_reads = "PRAGMA query_only = ON" if store.database.path else "SET default_transaction_read_only = on"
    event.listen(store.database._engine, "connect", lambda connection, _: connection.execute(only_reads))
    with Ledger(store.open(create=False)) as ledger:
        assert ledger.run_summary().prices_as_of is None
    with Ledger(database) as ledger:
        assert ledger.run_summary().prices_as_of == DAY_OF_SPANS


@pytest.mark.parametrize(
    ("upgraded", "is_newer"),
    [
        (lambda: published(GPT_7, GPT_7 | {"id": "gpt-8"}, gpt_5_mini=DEARER), True),
        (lambda: published(GPT_7, gpt_5_mini=DEARER), True),
        (lambda: published(gpt_5_mini=DEARER), False),
        (lambda: published(GPT_7), False),
    ],
)
def test_after_an_upgrade_the_newer_table_applies(upgraded, is_newer, update, call, monkeypatch):
    set_today(monkeypatch, fetched_on := DAY_OF_SPANS - timedelta(9))
    update(published(GPT_7))
    set_today(monkeypatch, DAY_OF_SPANS)
    bundle(monkeypatch, upgraded(), "99.0")
    expected = (DEARER_USD, DAY_OF_SPANS) if is_newer else (LISTED_USD, fetched_on)
    assert [(one.estimated_cost_usd, one.prices_as_of) for one in (call(), call())] == [expected] * 2
    assert update(published(GPT_7), "--force").status == 0
    assert call().estimated_cost_usd == LISTED_USD


@both_databases
def test_a_stored_table_that_cannot_be_read_gives_way_with_a_warning(update, call, database, caplog, monkeypatch):
    set_today(monkeypatch, first_day := DAY_OF_SPANS - timedelta(70))
    call()
    set_today(monkeypatch, DAY_OF_SPANS)
    update(published(gpt_5_mini=DEARER))
    execute(database, "UPDATE spanledger_settings SET body = '[{}]' WHERE name = 'price_table'")
    summary = call()
    assert (summary.estimated_cost_usd, summary.prices_as_of) == (LISTED_USD, first_day)
    Ledger(database).close()
    assert ["fetched on 2026-12-25 cannot be used" in message for message in caplog.messages] == [True, True]
    update(published(gpt_5_mini=DEARER))
    assert call().estimated_cost_usd == DEARER_USD


def test_the_table_is_parsed_once_by_a_writer_and_never_by_a_reader(cli, update, send, ledger, monkeypatch):
    update(published(GPT_7))
    parsed = []
    monkeypatch.setattr(
        "spanledger.ledger.store.settle.prices.FetchedTable", lambda text: parsed.append(1) or FetchedTable(text)
    )
    for days in range(3):
        with monkeypatch.context() as patch:
            patch.setattr("spanledger.ledger.store.settle.prices.FetchedTable", FetchedTable)
            set_today(patch, DAY_OF_SPANS + timedelta(days))
            update(published(GPT_7))
        send(chat(model="gpt-7"))
        assert ledger.run_summary("r").prices_as_of == DAY_OF_SPANS + timedelta(days)
    assert (cli("report").status, len(parsed)) == (0, 1)


@pytest.mark.programs
def test_serve_fetches_only_if_asked_and_when_due_and_outlives_a_failure(database, site):
    site.body = b"<html>"
    with Server(database):
        pass
    assert site.requests == 0
    with Server(database, "--update-prices") as server:
        eventually(lambda: "Cannot update prices for now: The price table at" in server.log)
        server.get("/api/runs")
    site.body = published(GPT_7, whole=True)
    for _ in range(2):
        with Server(database, "--update-prices") as server:
            eventually(lambda: site.requests == 2 and Ledger(database).price_book().table.find_listing(None, "gpt-7"))
            server.send(request(chat(model="gpt-7", tokens=(1000, 100))))
            summary = server.get("/api/runs/r/usage/summary")
        assert (summary["complete"], bool(summary["prices_as_of"]), site.requests) == (True, True, 2)
