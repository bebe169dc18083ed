"""`--analytics`, as a user meets it."""

import json
import time

import pytest

from tests.pipeline.checks import metrics_of
from tests.support.clickhouse import PASSWORD, ClickHouseFront
from tests.support.server import Server, eventually, spanledger
from tests.support.spans import chat, request, task


def work(customer):  # $0.25
    root = task(more={"spanledger.tag.customer": customer})
    return root, chat(root, tokens=(1_000_000, 0))


def costs(answer):
    return answer["engine"], {
        key: item["estimated_cost_usd"] for item in answer["items"] for key in item["keys"].values()
    }


def test_fill_check_and_ask(cli, send, tmp_path, monkeypatch):
    send(*work("acme"), *work("acme"), *work("globex"))
    assert cli("analytics", "fill").status == 2
    monkeypatch.setenv("SPANLEDGER_ANALYTICS", f"chdb:{tmp_path / 'new folder' / 'copy'}")
    assert [cli("analytics", command).status for command in ("check", "fill", "check")] == [2, 0, 0]
    ask, known = ("usage", "--by", "tag:customer", "--json"), {"acme": 0.5, "globex": 0.25}
    assert costs(cli(*ask).json) == ("clickhouse", known)
    assert costs(cli(*ask, "--max-cost", 1).json) == ("sql", known)


@pytest.mark.programs
def test_a_server_fills_its_folder_and_another_process_asks_the_record(database, tmp_path):
    setting = {"SPANLEDGER_ANALYTICS": f"chdb:{tmp_path / 'copy'}", "SPANLEDGER_DATABASE": database}
    with Server(database, env=setting) as server:
        server.send(request(*work("acme")))
        eventually(lambda: costs(server.get("/api/usage", group_by="tag:customer")) == ("clickhouse", {"acme": 0.25}))
        chart = server.get("/api/_page/timeline", group_by=["day", "tag:customer"])
        assert (chart["series"], [bar["parts"] for bar in chart["bars"]]) == (["acme"], [[0.25, 0]])
        beside = spanledger("usage", "--by", "tag:customer", "--json", env=setting)
        assert costs(json.loads(beside.stdout)) == ("sql", {"acme": 0.25})
        assert "holds the folder" in beside.stderr
    assert server.process.returncode == 0
    assert "agrees with the ledger on 1 task." in spanledger("analytics", "check", env=setting).stdout


@pytest.mark.programs
def test_a_server_goes_on_while_clickhouse_hangs_and_catches_up_unasked(database, tmp_path):
    with ClickHouseFront(tmp_path) as front, Server(database, "--analytics", front.url) as server:
        eventually(lambda: metrics_of(server)["analytics_lag_seconds"] == 0, timeout=120)
        front.awake.clear()
        eventually(lambda: metrics_of(server)["analytics_up"] == 0, timeout=120)
        server.send(request(*work("acme")))
        assert costs(server.get("/api/usage", group_by="tag:customer")) == ("sql", {"acme": 0.25})
        lag_s = metrics_of(server)["analytics_lag_seconds"]
        time.sleep(0.1)
        assert 0 < lag_s < metrics_of(server)["analytics_lag_seconds"]
        assert server.get("/health") == {"status": "ok"}

        front.awake.set()
        eventually(lambda: metrics_of(server)["analytics_lag_seconds"] == 0 and metrics_of(server)["analytics_up"])
        copied = "SELECT DISTINCT mapValues(arrayJoin(`spend.tags`)) FROM spend.spanledger_tasks FINAL"
        assert front.run(copied) == b"['acme']\n"
        assert costs(server.get("/api/usage", group_by="tag:customer")) == ("clickhouse", {"acme": 0.25})
        assert PASSWORD not in server.log
