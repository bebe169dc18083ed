"""The commands that answer a question. gpt-5-mini costs $0.25 for a million input tokens."""

import sqlite3

import pytest

from tests.support.spans import chat, task, tool

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\u202e[red]x[/]"


@pytest.fixture
def two_runs(send):
    for run, start, millions in (("before", 0, 4), ("after", 5000, 5)):
        fine, bad = task("fine.py", start, start + 1000, session=run), task("bad.py", start + 1, start + 2, error="no")
        calls = chat(fine, start + 1, start + 2, (millions * 10**6, 0)), tool(fine, start + 3, start + 8)
        send(fine, bad, *calls, chat(bad, start + 1, start + 2, (4 * 10**6, 0)), run=run)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["report"], ["Run after", "Cost $2.2500", "gpt-5-mini openai 2 9,000,000", "fine.py completed", "Complete"]),
        (["report", "--session", "before"], ["Turns 1", "Cost $1.0000", "Wall time 1,000 ms", "tool_execution search"]),
        (["failures"], ["2 failed tasks, for 1 reason", "Cost $2.0000 Tokens 8,000,000 Examples", "bad.py (task "]),
        (["tools", "before"], ["search 1 0 5 ms", "An estimate"]),
        (["usage", "--by", "run"], ["after 2 2 9,000,000", "$4.2500"]),
        (["compare", "before", "after"], ["Cost $2.0000 $2.2500 +$0.2500 +12.5%", "fine.py $1.0000 $1.2500"]),
    ],
)
def test_readable_answers(two_runs, cli, arguments, expected):
    result = cli(*arguments)
    assert (result.status, result.err) == (0, "")
    assert [part for part in expected if part not in result.words] == []


def test_json_is_the_apis_body(two_runs, cli, server):
    for arguments, route in [
        (["report"], "/api/runs/after/usage/summary"),
        (["report", "--session", "before"], "/api/sessions/before/usage"),
        (["failures", "before"], "/api/runs/before/failures"),
        (["tools"], "/api/runs/after/tools"),
        (["usage"], "/api/usage"),
        (["compare", "before", "after", "--max-cost", "1"], "/api/compare?a=before&b=after&max_cost=1"),
    ]:
        assert cli(*arguments, "--json").json == server.http.get(route).json()


def test_gates(two_runs, cli, send):
    gates = [
        ("compare", "before", "after", "--max-increase", "12.5%"),
        ("compare", "before", "after", "--max-increase", "12%"),
        ("report", "after", "--max-cost", "2.25"),
        ("report", "after", "--max-cost", "2.24"),
    ]
    assert [cli(*gate).status for gate in gates] == [0, 1, 0, 1]
    send(chat(None, 6000, 6001, (None, None)), run="after")
    assert [cli(*gate, "--allow-incomplete").status for gate in gates] == [0, 1, 0, 1]
    for gate in gates[::2]:
        result = cli(*gate)
        assert (result.status, "incomplete (calls_without_usage: 1)" in result.out) == (1, True)


def test_a_report_says_what_is_missing_and_what_to_do(send, cli):
    send(chat(tokens=(None, None)), chat(model="our-llama", provider="ollama"), chat(tokens=(10**6, 0)))
    report = cli("report")
    for part in ("Cost ≥ $0.2500", "Incomplete", "stream_usage=True", "prices set our-llama --input USD"):
        assert part in report.words


def test_escape_sequences_do_not_reach_the_terminal(send, cli):
    labels = {"error.type": ESCAPES, "spanledger.diagnostic_code": ESCAPES, "spanledger.tool_invocation_mode": ESCAPES}
    own = task(ESCAPES, session=ESCAPES, error=ESCAPES, more=labels)
    send(own, chat(own, model=ESCAPES, provider=ESCAPES), tool(own, name=ESCAPES), run=ESCAPES)
    for arguments in [
        ["report"],
        ["report", "--session", ESCAPES],
        ["report", f"{ESCAPES}?"],
        ["failures"],
        ["tools"],
        ["usage", "--by", "model"],
        ["compare", ESCAPES, ESCAPES, "--max-cost", "1"],
        ["prune", ESCAPES, "--dry-run"],
        ["failures", "--json"],
    ]:
        result = cli(*arguments)
        assert "[red]x[/]" in result.out + result.err
        assert not set("\x1b\x07\x9b\u202e") & set(result.out + result.err), arguments


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "nope"], "no run 'nope'"),
        (["report", "--session", "nope"], "nope"),
        (["report", "--max-cost", "cheap"], "--max-cost"),
        (["failures", "--limit", "501"], "500"),
        (["usage", "--since", "12/25/2026"], "2026-12-25"),
        (["compare", "before", "after", "--max-increase", "lots"], "percentage"),
        (["export", "--run", "nope"], "nope"),
        (["prune"], "Say what to delete"),
        (["import", "missing.json"], "missing.json"),
        (["rebuild", "--prices", "missing.toml"], "missing.toml"),
        (["demo", "missing-folder"], "missing-folder"),
    ],
)
def test_bad_input_gets_one_message(two_runs, cli, arguments, cause):
    result = cli(*arguments)
    (message,) = result.err.splitlines()
    assert (result.status, result.out, cause in message) == (2, "", True)


def test_files_that_are_no_ledger_are_named_and_left_alone(cli, tmp_path):
    (tmp_path / "notes.db").write_text("Buy tea.\n" * 100)
    with sqlite3.connect(tmp_path / "other.db") as other:
        other.execute("CREATE TABLE orders (id)")
    other.close()
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for name in ("notes.db", "other.db", "missing.db", "."):
        result = cli("report", "--db", tmp_path / name)
        assert (result.status, str(tmp_path / name) in result.err, result.err.count("\n")) == (2, True, 1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_empty_ledger_and_an_empty_run(store, send, cli):
    assert (cli("report").status, cli("failures").words) == (2, "Nothing failed.")
    send(task(more={"spanledger.marker": "run_end"}), run="empty")
    assert "no tasks" in cli("report").out
    assert "no tool calls" in cli("tools").out
    compared, gate = cli("compare", "empty", "empty"), cli("report", "--max-cost", "5")
    assert (compared.status, "no tasks" in compared.err) == (2, True)
    assert (gate.status, "nothing to check" in gate.out) == (1, True)
