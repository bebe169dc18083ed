"""The manual's monthly statement, run as it is written, and the exports against the SQL views."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.spans import Span, chat, task, tool

DAY_MS = 86_400_000
DECEMBER, JANUARY = -24 * DAY_MS, 7 * DAY_MS
FORMULA = '=HYPERLINK("x"),Inc'
STAGING = {"deployment.environment.name": "staging", "service.name": "worker"}


def of(customer, **more):
    return {"more": {"spanledger.tag.customer": customer, **more}}


def millions(parent, start, count, **options):
    """Each million input tokens of gpt-5-mini costs $0.25. The call takes two seconds."""
    return chat(parent, start, start + 2000, (count * 10**6, 0), **options)


@pytest.fixture(autouse=True)
def customers(send):
    early = task("early", DECEMBER - 9000, DECEMBER + 9000, **of("acme", **{"user.id": "ann"}))
    late = task("late", JANUARY - 9000, JANUARY + 9000, session="talk", **of("acme"))
    odd, nobody = task("odd", 0, 9000, **of(FORMULA)), task("nobody", 0, 9000)
    send(
        *(early, millions(early, DECEMBER - 1, 1), millions(early, DECEMBER, 2), tool(early, DECEMBER, DECEMBER + 7)),
        *(late, millions(late, JANUARY - 1, 4), millions(late, JANUARY, 8)),
        millions(late, JANUARY - 5000, 16, resource=STAGING, **of("bolt")),
        *(odd, millions(odd, 1, 32), millions(odd, 3000, 1, model="home-made")),
        *(nobody, millions(nobody, 1, 64), task("idle"), task("failed", error="boom")),
    )


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_recipe(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    recipe = (ROOT / "docs/ask/questions.md").read_text().partition("## A monthly statement")[2]
    commands = re.search(r"```sh\n(.*?)```", recipe, re.DOTALL)[1].splitlines()
    totals, statements, calls = (cli(*shlex.split(line.partition(" > ")[0])[1:]) for line in commands)
    assert (totals.status, statements.status, calls.status) == (0, 0, 0)

    assert re.search(r"^acme .* \$1\.5000$", totals.out, re.MULTILINE)
    assert re.search(r"^Total .* ≥ \$29\.5000$", totals.out, re.MULTILINE)
    assert "spanledger prices set home-made" in totals.out
    columns = ("tag:customer", "model", "estimated_cost_usd", "complete")
    assert sorted(tuple(row[name] for name in columns) for row in rows(statements.out)) == [
        ("", "gpt-5-mini", "16.000000000", "true"),
        (f"'{FORMULA}", "gpt-5-mini", "8.000000000", "true"),
        (f"'{FORMULA}", "home-made", "", "false"),
        ("acme", "gpt-5-mini", "1.500000000", "true"),
        ("bolt", "gpt-5-mini", "4.000000000", "true"),
    ]
    assert "unpriced_calls: 1" in statements.err
    columns = ("cost_nano_usd", "tags", "user", "service")
    assert sorted(tuple(map(row.get, columns)) for row in rows(Path("acme.csv").read_text("utf-8-sig"))) == [
        ("0", '{"customer": "acme"}', "ann", "shop"),
        ("1000000000", '{"customer": "acme"}', "", "shop"),
        ("500000000", '{"customer": "acme"}', "ann", "shop"),
    ]


def test_a_csv_whose_rows_are_whole_still_tells_of_its_runs_lost_spans(cli, send):
    send(chat(), Span("dropped", 5, 5, {"spanledger.marker": "dropped", "spanledger.dropped_spans": 3}), run="lossy")
    assert "dropped_spans: 3" in cli("usage", "--run", "lossy", "--format", "csv").err


@pytest.mark.parametrize(("what", "view"), [("calls", "usage_calls"), ("tasks", "usage_rows")])
def test_an_export_has_every_column_of_its_view(cli, store, what, view):
    steps = ["--steps"] * (what == "tasks")
    lines = [json.loads(line) for line in cli("export", what, *steps, "--format", "jsonl").out.splitlines()]
    with store.database.reading() as connection:
        of_view = [dict(row) for row in connection.exec_driver_sql(f"SELECT * FROM {view}").mappings()]
    assert set(rows(cli("export", what, *steps).out)[0]) == set(lines[0])
    by_key = {(line["task_id"], line.get("call_index")): line for line in lines}
    assert len(by_key) == len(of_view) == (9 if what == "calls" else 6)
    for row in of_view:
        row["user"] = row.pop("user_id")
        line = by_key[row["task_id"], row.get("call_index")]
        assert set(row) <= set(line)
        # Each database has its own form for times, JSON and fractions.
        row["tags"] = json.loads(row["tags"]) if isinstance(row["tags"], str) else row["tags"]
        same = [name for name in row if not name.endswith(("_at", "cost_usd", "steps"))]
        assert {name: line[name] for name in same} == {name: row[name] for name in same}
