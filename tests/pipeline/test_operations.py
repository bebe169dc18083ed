"""What docs/operate/database.md tells an operator to watch and to do."""

import json
import sqlite3
import subprocess
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.pipeline.checks import assert_equals_load, deliver, metrics_of, summary_of
from tests.support import load
from tests.support.programs import PATIENCE_S, eventually
from tests.support.server import Server
from tests.support.spans import batch_of, chat, request


@pytest.fixture(scope="module")
def server(new_database):
    viewer = {"SPANLEDGER_TRACE_VIEWER": "http://127.0.0.1:3000", "SPANLEDGER_TEMPO_DATASOURCE": "tempo"}
    location = new_database()
    with Server(location, env=viewer) as running:
        running.database = location
        yield running


def copy_live(source, target):
    if source.startswith("postgresql://"):
        dump = subprocess.check_output(["pg_dump", "--format=custom", source], timeout=PATIENCE_S)
        subprocess.run(["pg_restore", "--no-owner", "--dbname", target], input=dump, check=True, timeout=PATIENCE_S)
    else:
        with closing(sqlite3.connect(source)) as connection:
            connection.execute("VACUUM INTO ?", [target])


def test_the_counters_say_what_became_of_each_span(server):
    before = metrics_of(server)
    server.send(request(chat(), chat(tokens=(-5, 7)), chat(span_id="0" * 16), run="counted"))
    eventually(lambda: metrics_of(server)["backlog"] == 0)

    after = metrics_of(server)
    known = {"attempted": 3, "persisted": 2, "skipped_no_identity": 1, "anomalous_value": 1, "failed": 0, "dropped": 0}
    assert {name: after[name] - before[name] for name in known} == known
    summary = summary_of(server, "counted")
    assert (summary["total_input_tokens"], summary["total_output_tokens"], summary["complete"]) == (100, 17, False)


def test_every_row_links_to_its_trace_in_grafana(server):
    deliver(server, load.generate(3, seed=1, run_id="linked")[0])

    rows = server.get("/api/runs/linked/usage", steps=False)["items"]
    assert len(rows) == 3
    for row in rows:
        assert row["trace_url"].startswith("http://127.0.0.1:3000/explore?")
        (pane,) = json.loads(parse_qs(urlsplit(row["trace_url"]).query)["panes"][0]).values()
        assert (pane["datasource"], pane["queries"][0]["query"]) == ("tempo", row["trace_id"])


def test_a_backup_of_a_running_server_restores_and_takes_repeats(server, new_database):
    database = new_database()
    bodies, totals = load.generate(20, seed=2, run_id="saved", batch_size=50)
    deliver(server, bodies[:2])
    copy_live(server.database, database)
    deliver(server, bodies[2:])

    with Ledger(database) as restored:
        assert_equals_load(restored.run_summary("saved"), load.generate(10, seed=2)[1])
    with Server(database) as restored:
        deliver(restored, bodies[1:])
        assert_equals_load(summary_of(restored, "saved"), totals)


def test_readers_of_a_compacted_sqlite_copy_do_not_block_its_writer(tmp_path):
    original, copy = tmp_path / "ledger.db", tmp_path / "copy.db"
    Store(original).open(create=True).close()
    copy_live(str(original), str(copy))  # the copy has no write-ahead log

    store = Store(copy, lock_wait_s=0.1).open(create=True)
    with Ledger(store) as ledger:
        with store.database.reading() as reader:
            reader.exec_driver_sql("SELECT * FROM usage_rows").all()
            store.append(batch_of(request(chat())))
        assert ledger.run_summary("r").total_tokens == 110
