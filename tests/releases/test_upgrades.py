"""What an upgrade says, keeps and repairs, and what becomes of a process that it leaves behind."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from spanledger.ledger import Ledger, StoreUnavailable
from spanledger.ledger.store import PruneSelection, Store
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.settle import scheduler
from tests.releases.answers import answers_of, connect
from tests.releases.test_releases import FOLDER, corrected, differences, restore
from tests.support.spans import SDK, chat, task

SECOND_RELEASE = FOLDER / "31ccab8"


def execute(database, *statements):
    with closing(connect(str(database))) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
    return rows


def contents(path):
    with closing(sqlite3.connect(path)) as connection:
        return sorted(connection.iterdump())


@pytest.fixture
def released(tmp_path):
    restore(SECOND_RELEASE, str(path := tmp_path / "led[g]er.db"))
    return path


def upgraded(path):
    """Returns the copies beside it."""
    with closing(Store(path).open(create=False)) as store:
        return store.database.upgrade_copies()


def test_it_says_that_it_runs_and_where_its_copy_is(released, caplog):
    before = contents(released)
    (copy,) = upgraded(released)
    assert contents(copy) == before
    assert caplog.messages[0].startswith(f"Upgrading {released} from format 0005 to {schema.REVISION}.")
    assert f"is at {released}.format-0005." in caplog.messages[-1]

    caplog.clear()
    assert (upgraded(released), caplog.messages) == ([copy], [])
    shutil.copy(copy, released)
    assert [one.suffix for one in upgraded(released)] == [".format-0005", ".2"]


def test_a_new_ledger_is_made_in_silence(database, caplog):
    with closing(Store(database).open(create=True)) as store:
        assert (store.database.upgrade_copies(), caplog.messages) == ([], [])


def test_without_room_it_says_so_and_goes_on(released, caplog, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=released.stat().st_size))
    assert upgraded(released) == []
    assert "there is no room for one" in caplog.text
    assert execute(released, "SELECT version_num FROM spanledger_version") == [(schema.REVISION,)]


def test_one_that_fails_leaves_the_ledger_as_it_was_and_no_copy(released):
    execute(released, "CREATE TABLE spanledger_trace_links (in_the_way)")
    before = contents(released)
    with pytest.raises(StoreUnavailable, match="already"):
        upgraded(released)
    assert (contents(released), list(released.parent.glob("*.format-*"))) == (before, [])


def test_prices_that_a_file_once_displaced_stay_out_of_effect_and_can_be_had_back(database, caplog):
    restore(SECOND_RELEASE, database)
    with closing(Store(database).open(create=False)) as store:
        assert "retired-13b" not in store.stored_prices.current().text
    (notice,) = (message for message in caplog.messages if "prices import" in message)
    ((earlier,),) = execute(database, notice[notice.index("SELECT") :])
    assert earlier.split() == ["[models.retired-13b]", "input_mtok", "=", "0.70", "output_mtok", "=", "2.80"]


def test_rows_as_the_first_release_left_them_in_format_0005_are_repaired(database):
    old = restore(SECOND_RELEASE, database)
    theirs = "SELECT id FROM spanledger_tasks WHERE run_id IN ('nightly-2', 'dimensions', 'chat-1')"
    their_traces = f"SELECT trace FROM spanledger_tasks WHERE id IN ({theirs})"
    execute(
        database,
        f"UPDATE spanledger_tasks SET shape = NULL, service = NULL, user_id = NULL WHERE id IN ({theirs})",
        f"UPDATE spanledger_subtotals SET model_family = NULL, environment = NULL WHERE task IN ({theirs})",
        f"UPDATE spanledger_traces SET started_ns = NULL, awaits_root = NULL WHERE id IN ({their_traces})",
        f"DELETE FROM spanledger_claims WHERE trace IN ({their_traces})",
        "DELETE FROM spanledger_day_blocks",
        "DELETE FROM spanledger_days",
    )
    assert list(differences(corrected(old), answers_of(database))) == []
    assert execute(database, "SELECT id FROM spanledger_traces WHERE started_ns IS NULL") == []


@pytest.fixture
def set_format(database):
    return lambda revision: execute(database, f"UPDATE spanledger_version SET version_num = '{revision}'")


def test_a_process_that_a_later_upgrade_leaves_behind_only_stores_spans(send, store, ledger, set_format):
    send(chat())
    set_format("9999")
    send(chat())
    refused = (ledger.runs, store.rebuild, store.run_upkeep, lambda: store.prune(PruneSelection("r")))
    for work in (*refused, lambda: store.stored_prices.change(list), store.database.settling().__enter__):
        with pytest.raises(StoreUnavailable, match="now has format 9999"):
            work()
    assert not store.is_healthy()
    set_format(schema.REVISION)
    assert ledger.run_summary("r").total_tokens == 220


@pytest.mark.parametrize("was_settled_meanwhile", [False, True])
def test_what_it_stores_is_noted_again_by_the_ledgers_own_format(
    was_settled_meanwhile, send, store, database, set_format, monkeypatch
):
    monkeypatch.setattr(scheduler, "UNNOTED_AT_ONCE", 2)
    turn, twice = task(), [chat(None, 100 + n, 199 - n, id="chatcmpl-1", scope=["app", SDK][n]) for n in (0, 1)]
    set_format("9999")
    send(chat(turn), *twice)
    set_format(schema.REVISION)
    execute(database, "DELETE FROM spanledger_call_index", "UPDATE spanledger_traces SET started_ns = NULL")
    send(turn)
    if was_settled_meanwhile:
        with store.database.reading() as connection:
            versions = dict(connection.execute(select(*schema.traces.c["id", "received"])).all())
        store._settler.settle(versions)
    with Ledger(database) as ledger:
        assert ledger.run_summary("r").total_tokens == 220
    assert execute(database, f"SELECT id FROM spanledger_traces WHERE started_ns IS NULL OR {schema.IS_UNNOTED}") == []
