"""`erase`, and what `prune` leaves on disk. tests/ledger/test_erase.py has the cases of counting."""

import io
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from spanledger.ledger.store import Store, sweeping
from tests.support.clickhouse import ClickHouseFront
from tests.support.people import ANN, conversation
from tests.support.remains import figures, files_in, marks_in
from tests.support.server import Server, eventually, spanledger
from tests.support.spans import batch_of, request

HERS = ("--where", f"user={ANN}")
on_sqlite = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)


@pytest.fixture
def two_people(send, store):
    send(*conversation(ANN), *conversation("bob"), run=None)
    store.catch_up()


def test_it_shows_what_it_would_do_and_asks(two_people, cli, store, ledger, monkeypatch):
    before = figures(ledger)
    for where, cause in (
        ((), "Say whose"),
        (("--where", "user="), "names nobody"),
        (("--where", "usr=x"), "mean user"),
    ):
        refused = cli("erase", *where, "--yes")
        assert (refused.status, cause in refused.err) == (2, True)
    said = [cli("erase", *HERS, "--where", f"user={ANN[:-1]}x", "--dry-run", "--yes")]
    assert "names of 3 tasks with 5 calls" in said[0].words
    assert "3 traces with no task" in said[0].words  # the replay, the report and the web request
    for answer, status, is_left in (("", 2, True), ("n\n", 0, True), ("y\n", 0, False)):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        said.append(cli("erase", *HERS))
        assert (said[-1].status, bool(marks_in(store, ANN))) == (status, is_left)
    assert [one for one in said if ANN in one.out + one.err] == []
    assert ("PostgreSQL keeps" in said[-1].out) == (store.database.path is None)
    assert figures(ledger) == before
    assert "Nothing matches" in cli("erase", *HERS, "--yes").out


def test_export_answers_a_request_for_a_persons_data(two_people, cli):
    exported = cli("export", *HERS, "--steps", "--format", "jsonl").out
    assert (len(exported.splitlines()), f"{ANN}-prompt" in exported, "bob" in exported) == (3, True, False)


@on_sqlite
@pytest.mark.parametrize(
    ("command", "mark"),
    [(("erase", *HERS), ANN), (("prune", *HERS), ANN), (("prune", "--content-only"), f"{ANN}-(?:why|prompt)")],
)
def test_what_earlier_writes_left_in_free_pages_goes_too(command, mark, two_people, database, cli, store):
    with closing(sqlite3.connect(database, isolation_level=None)) as other:  # as most builds of SQLite delete
        other.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE earlier AS SELECT t.*, zeroblob(9000)"
            " FROM spanledger_tasks t, spanledger_calls; DROP TABLE earlier"
        )
    Path(copy := f"{database}.format-0005").write_text("an upgrade's copy")
    done = cli(*command, "--yes")
    assert (done.status, marks_in(store, mark), copy in done.out) == (0, set(), True)


@on_sqlite
@pytest.mark.programs
def test_a_reader_that_keeps_the_log_is_reported_and_the_same_command_finishes(two_people, cli, store, monkeypatch):
    monkeypatch.setattr(sweeping, "READERS_WAIT_S", 0)
    command = ("prune", f"{ANN}-chat", "--yes")
    with store.reading() as snapshot:
        snapshot.run_gaps.set_aside_count()
        stopped = cli(*command)
        assert (stopped.status, "Another process is reading" in stopped.err) == (2, True)
        assert marks_in(store, f"{ANN}-prompt")
    assert (cli(*command).status, marks_in(store, f"{ANN}-prompt")) == (0, set())
    assert cli(*command).status == 2  # there is no such run


def names_in_copy(folder, engine):
    """Names in ClickHouse's files, whose parts are compressed, or in any part that it has, old ones included."""
    rows = engine("SELECT toString(tuple(*)) FROM spend.spanledger_tasks")
    old_parts = engine("SELECT name FROM system.parts WHERE table = 'spanledger_tasks' AND NOT active")
    return ANN.encode() in rows + files_in(folder), old_parts


@pytest.mark.programs
def test_clickhouse_loses_the_names_even_if_it_was_down(two_people, cli, ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "SERVER_WAIT_S", 0)
    with ClickHouseFront(tmp_path) as front:
        copy = ("--analytics", front.url)
        cli("analytics", "fill", *copy)
        assert ANN.encode() in files_in(tmp_path)
        assert "copy in ClickHouse" in cli("erase", *HERS, "--yes").words
        front.is_down = True
        assert cli("erase", *HERS, "--yes", *copy).status == 2
        front.is_down = False
        assert cli("erase", *HERS, "--yes", *copy).status == 0
        assert names_in_copy(tmp_path, front.run) == (False, b"")
        assert "agrees with the ledger on 6 tasks" in cli("analytics", "check", *copy).out

        assert b"bob-chat" in files_in(tmp_path)
        assert cli("prune", "bob-chat", "--yes", *copy).status == 0
        assert b"bob-chat" not in files_in(tmp_path)


@pytest.mark.programs
def test_beside_a_server_that_holds_the_file_and_the_copy(database, store, tmp_path):
    setting = {"SPANLEDGER_ANALYTICS": f"chdb:{tmp_path / 'copy'}", "SPANLEDGER_DATABASE": database}
    with Server(database, env=setting) as server:
        server.send(request(*conversation(ANN), *conversation("bob"), run=None))
        eventually(lambda: server.get("/api/usage", group_by="user")["engine"] == "clickhouse")
        assert ANN.encode() in files_in(tmp_path / "copy")
        done = spanledger("erase", *HERS, "--yes", env=setting)
        assert (done.returncode, ANN in done.stdout + done.stderr) == (0, False)
        assert (marks_in(store, ANN), ANN.encode() in files_in(tmp_path / "copy")) == (set(), False)
        answer = server.get("/api/usage", group_by="user")
        assert [one["total_tokens"] for one in answer["items"]] == [330, 330]
        assert ANN not in server.log


@pytest.mark.programs
def test_a_dump_of_postgresql_and_its_statistics_lack_the_person(postgres):
    url = postgres.new_database()
    with closing(Store(url).open(create=True)) as store:
        store.append(batch_of(request(*conversation(ANN), *conversation("bob"), run=None)))
        store.catch_up()
        with store.database.connected() as connection:
            connection.exec_driver_sql("ANALYZE")

        def found():
            with store.database.connected() as connection:
                sampled = connection.exec_driver_sql("SELECT pg_stats::text FROM pg_stats WHERE schemaname = 'public'")
                return [ANN in text for text in (postgres.dump(url).decode(), str(sampled.all()))]

        assert found() == [True, True]
        assert spanledger("erase", *HERS, "--yes", "--db", url).returncode == 0
        assert found() == [False, False]
