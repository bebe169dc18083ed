"""Export, prune and rebuild."""

import csv
import io
import json

import pytest

from tests.support.spans import chat, task, tool

DAY = 86_400_000
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]


@pytest.fixture
def two_days(send):
    says = {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hello"}]}])}
    for run, start in (("old", 0), ("new", DAY)):
        own = task('naïve, "quoted"\nname', start, start + 100)
        send(own, chat(own, start + 1, start + 2, more=says), tool(own, start + 3, start + 4), run=run)


def runs(ledger):
    return [run.run_id for run in ledger.runs().items]


def test_tasks_and_calls_as_csv_and_json_lines(two_days, cli, tmp_path):
    assert cli("export", "--run", "new", "-o", tmp_path / "tasks.csv").status == 0
    with (tmp_path / "tasks.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["subject_path"], row["total_tokens"], row["cached_input_tokens"], row["estimated_cost_usd"]) == (
        'naïve, "quoted"\nname',
        "110",
        "",
        "0.000045000",
    )
    calls = list(csv.DictReader(io.StringIO(cli("export", "calls", "--until", "2026-12-26").out)))
    assert [(call["run_id"], call["total_tokens"]) for call in calls] == [("old", "110"), ("old", "0")]
    lines = cli("export", "--format", "jsonl", "--steps").out.splitlines()
    assert [json.loads(line)["steps"][0]["content"] for line in lines] == ["Hello", "Hello"]


def test_users_text_cannot_become_a_formula(send, cli):
    send(*(task(subject, n) for n, subject in enumerate(FORMULAS)))
    rows = csv.DictReader(io.StringIO(cli("export").out))
    assert sorted(row["subject_path"] for row in rows) == sorted(f"'{subject}" for subject in FORMULAS)
    lines = cli("export", "--format", "jsonl").out.splitlines()
    assert sorted(json.loads(line)["subject_path"] for line in lines) == sorted(FORMULAS)


def test_a_refused_export_leaves_its_output_file_alone(two_days, cli, tmp_path):
    (tmp_path / "kept.csv").write_text("kept")
    assert cli("export", "--run", "nope", "-o", tmp_path / "kept.csv").status == 2
    assert (tmp_path / "kept.csv").read_text() == "kept"


@pytest.mark.parametrize("command", ["export", "prices export"])
def test_no_output_overwrites_the_ledger_however_that_is_named(command, cli, tmp_path):
    file = tmp_path / "own.db"
    assert cli("prices", "set", "mine", "--free", "--db", file).status == 0
    for name in (file, f"sqlite:///{file}"):
        assert "is the ledger itself" in cli(*command.split(), "-o", file, "--db", name).err
    assert "mine" in cli("prices", "show", "--db", file).out


def test_prune_shows_what_will_go_and_asks(two_days, cli, ledger, monkeypatch):
    assert "1 task with 2 calls ($0.000045), in 1 run: old" in cli("prune", "old", "--dry-run", "--yes").words
    for answer, status, left in (("", 2, 2), ("n\n", 0, 2), ("y\n", 0, 1)):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert (cli("prune", "old").status, len(runs(ledger))) == (status, left)
    assert cli("rebuild").words == "Rebuilt 1 trace."
    assert runs(ledger) == ["new"]


def test_prune_by_date_and_text_only(two_days, cli, ledger):
    cli("prune", "--before", "2026-12-26", "--yes")
    cli("prune", "--content-only", "--yes")
    (row,) = ledger.run_usage("new").items
    assert (runs(ledger), row.total_tokens, row.steps[0].content) == (["new"], 110, None)


def test_rebuild_applies_a_price_file(two_days, cli, ledger, tmp_path):
    (tmp_path / "prices.toml").write_text('[models."gpt-5-mini"]\ninput_mtok = 1000\noutput_mtok = 10000\n')
    assert cli("rebuild", "--prices", tmp_path / "prices.toml").status == 0
    assert ledger.run_summary("old").estimated_cost_usd == 0.2
