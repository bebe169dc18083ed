"""The copy in ClickHouse, through its client's HTTP. test_groupings.py has the questions."""

import random
import sqlite3
from contextlib import closing

import pytest

from spanledger.ledger import BadInput, Ledger, LedgerError
from spanledger.ledger.store import Analytics, PruneSelection, Store, analytics
from spanledger.ledger.store.clickhouse import address_of
from tests.support.clickhouse import PASSWORD, ClickHouseFront
from tests.support.spans import batch_of, chat, request, task
from tests.support.spend import Traffic, check_answer

pytestmark = pytest.mark.programs

MILLION = (1_000_000, 0)  # $0.25 on gpt-5-mini


@pytest.fixture(scope="module")
def shared_front(tmp_path_factory):
    with ClickHouseFront(tmp_path_factory.mktemp("clickhouse")) as running:
        yield running


@pytest.fixture
def front(shared_front, monkeypatch):
    monkeypatch.setattr(analytics, "RETRY_AFTER_S", 0)
    monkeypatch.setattr(analytics, "GRACE_S", 0)
    shared_front.is_down, shared_front.refused = False, None
    shared_front.run("DROP DATABASE IF EXISTS spend SYNC")
    return shared_front


@pytest.fixture
def copy(store, front):
    with closing(Analytics(store, front.url)) as opened:
        yield opened


@pytest.fixture
def ledger(store, copy):
    return Ledger(store, analytics=copy)


def answer(ledger):
    report = ledger.usage("model")
    return report.engine, report.total.estimated_cost_usd


def counts(copy):
    found = copy.check()
    return found.equal, found.waiting, found.wrong


def test_late_spans_repeats_and_prunes_reach_the_copy(store, ledger, copy):
    traffic = Traffic(random.Random(3), tasks=60)
    for spans in [*traffic.deliveries, traffic.deliveries[0]]:
        store.append(batch_of(request(*spans, run=None)))
        copy.fill()
    assert check_answer(ledger, traffic.calls, ["tag:customer", "month", "status"]).engine == "clickhouse"
    assert counts(copy) == (60, 0, 0)
    for run, left in (("nightly", [call for call in traffic.calls if call["run"] != "nightly"]), ("weekly", [])):
        store.prune(PruneSelection(run_id=run))
        assert check_answer(ledger, left, ["user", "model"]).engine == "clickhouse"
        assert copy.check().agrees


def test_new_prices_reach_the_copy_and_unknown_is_not_zero(database, send, ledger, tmp_path):
    send(chat(tokens=MILLION, model="in-house"), chat(tokens=(None, None)))
    report = ledger.usage("model")
    assert [(item.keys["model"], item.estimated_cost_usd, item.total_tokens) for item in report.items] == [
        ("gpt-5-mini", None, None),
        ("in-house", None, 1_000_000),
    ]
    assert (report.engine, report.total.gaps.unpriced_calls, report.total.gaps.calls_without_usage) == (
        "clickhouse",
        1,
        1,
    )
    (tmp_path / "prices.toml").write_text('[models."in-house"]\ninput_mtok = 7\noutput_mtok = 9\n')
    with closing(Store(database, prices=tmp_path / "prices.toml").open(create=False)) as repriced:
        repriced.rebuild()
    assert answer(ledger) == ("clickhouse", 7)


def test_users_text_stays_text(send, ledger):
    texts = ["o'neil\\", "a\tb\nc", "{p0:String} %s %(x)s", "') OR 1 --", "\\N", "é😀 LIMIT 0", '`x` "y"']
    roots = [task(more={f"spanledger.tag.{text}": text, "user.id": text}) for text in texts]
    send(*roots, *(chat(root, tokens=MILLION) for root in roots))
    for text in texts:
        report = ledger.usage([f"tag:{text}", "user"], where=f"user={text}")
        assert (report.engine, [list(item.keys.values()) for item in report.items]) == ("clickhouse", [[text, text]])


def test_the_record_answers_in_an_outage_and_the_copy_loses_nothing(front, send, ledger, copy, caplog):
    send(chat(tokens=MILLION))
    assert (answer(ledger), copy.lag_s(), copy.is_up) == (("clickhouse", 0.25), 0, True)
    front.is_down = True
    send(chat(tokens=MILLION))
    assert answer(ledger) == answer(ledger) == ("sql", 0.5)
    assert (copy.lag_s() > 0, copy.is_up) == (True, False)
    assert len([record for record in caplog.records if record.levelname == "WARNING"]) == 1
    assert PASSWORD not in caplog.text
    front.is_down = False
    assert (answer(ledger), copy.lag_s(), copy.is_up) == (("clickhouse", 0.5), 0, True)


@pytest.mark.parametrize("step", ["INTO `spend`.spanledger_tasks", "INTO `spend`.spanledger_shipments", "ARRAY JOIN"])
def test_a_failure_at_any_step_loses_and_doubles_nothing(front, send, ledger, step):
    front.refused = step
    send(chat(tokens=MILLION))
    assert answer(ledger) == ("sql", 0.25)
    front.refused = None
    assert answer(ledger) == ("clickhouse", 0.25)


def test_a_slow_writer_cannot_bring_back_what_was_pruned(store, send, ledger, copy, monkeypatch):
    send(chat(tokens=MILLION), run="kept")
    send(chat(tokens=MILLION), run="pruned")
    held = []
    with monkeypatch.context() as patch:
        patch.setattr(copy._copy, "write", lambda *what: held.append(what))
        copy.fill()
    store.prune(PruneSelection(run_id="pruned"))
    copy.fill()
    copy._copy.write(*held[0])
    assert (answer(ledger), counts(copy)) == (("clickhouse", 0.25), (1, 0, 0))


def test_an_answer_states_its_lag_and_a_copy_far_behind_does_not_answer(send, ledger, copy, monkeypatch):
    monkeypatch.setattr(analytics, "BLOCKS_AT_ONCE", 1)
    send(*(chat(tokens=MILLION) for _ in range(300)))
    assert answer(ledger) == ("sql", 75)
    copy.fill()
    send(*(chat(tokens=MILLION) for _ in range(800)))
    report = ledger.usage("model")
    assert report.engine == "clickhouse"
    assert report.lag_seconds > 0
    assert 75 <= report.total.estimated_cost_usd < 275
    monkeypatch.setattr(analytics, "MAX_LAG_S", 0)
    assert answer(ledger) == ("sql", 275)


def test_check_tells_a_copy_that_is_behind_from_one_that_is_wrong(front, send, copy):
    send(*(chat() for _ in range(4)))
    with pytest.raises(LedgerError, match="holds no copy"):
        copy.check()
    copy.fill()
    send(chat())
    assert counts(copy) == (4, 1, 0)
    copy.fill()
    table = "spend.spanledger_tasks"
    front.run(f"INSERT INTO {table} SELECT * REPLACE (99999 AS task) FROM (SELECT * FROM {table} WHERE task = 1)")
    front.run(f"INSERT INTO {table} SELECT * REPLACE (99 AS version, 1 AS is_deleted) FROM {table} WHERE task = 2")
    front.run(f"INSERT INTO {table} SELECT * REPLACE (99 AS version, 'x' AS run) FROM {table} WHERE task = 3")
    assert counts(copy) == (3, 0, 3)
    copy.fill(fresh=True)
    assert counts(copy) == (5, 0, 0)


def test_a_dropped_table_is_filled_again(front, send, ledger):
    send(chat(tokens=MILLION))
    assert answer(ledger) == ("clickhouse", 0.25)
    front.run("DROP TABLE spend.spanledger_tasks SYNC")
    assert answer(ledger) == ("clickhouse", 0.25)


@pytest.mark.parametrize("other", ["backup.db", "new.db"])
def test_a_copy_of_another_ledger_or_of_a_lost_future_is_refused(front, tmp_path, other):
    def add(path, calls):
        store = Store(tmp_path / path).open(create=True)
        for _ in range(calls):
            store.append(batch_of(request(chat(tokens=MILLION))))
            store.catch_up()
        return store

    with Ledger(add("first.db", 1), analytics=front.url) as ledger:
        assert answer(ledger) == ("clickhouse", 0.25)
        with closing(sqlite3.connect(tmp_path / "first.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
        add("first.db", 1).close()
        assert answer(ledger) == ("clickhouse", 0.5)
    cost = 1 if other == "backup.db" else 0.75
    with Ledger(store := add(other, 3), analytics=(copy := Analytics(store, front.url))) as ledger:
        assert answer(ledger) == ("sql", cost)
        with pytest.raises(LedgerError, match="--fresh"):
            copy.fill()
        copy.fill(fresh=True)
        assert answer(ledger) == ("clickhouse", cost)


@pytest.mark.parametrize(
    "url",
    ["http://u:secret@h", "clickhouse://u:secret@/db", "clickhouse://u:secret@h:x", "clickhouse://h/a`b", "chdb:"],
)
def test_a_bad_address_is_refused_without_its_password(url):
    with pytest.raises(BadInput) as raised:
        address_of(url)
    assert "secret" not in str(raised.value)


def test_an_address_for_tls_takes_its_password_from_the_environment(monkeypatch):
    monkeypatch.setenv("CLICKHOUSE_PASSWORD", "secret")
    options = address_of("clickhouse://ann@example.test/db?secure=true").client_options
    assert options == {
        "interface": "https",
        "host": "example.test",
        "port": 8443,
        "username": "ann",
        "password": "secret",
    }
