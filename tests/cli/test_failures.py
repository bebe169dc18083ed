"""From a reason to its tasks, in the terminal and over HTTP."""

import re
import shlex

from tests.support.sized_gaps import spent
from tests.support.spans import Span, chat, run_marker, task, tool


def test_a_reason_opens_its_tasks(send, cli, server):
    for n, code in enumerate([1, 1, 1, 137]):
        own = task(f"job-{n}", n, error=f"Command 'make' returned non-zero exit status {code}.")
        send(own, chat(own, model="home-made" if n else "gpt-5-mini", tokens=(10**6, 0)))
    send(task("stopped", error="", more={"error.type": "CancelledError"}))
    report = cli("failures")
    common, _ = re.findall(r"--reason (\w+)", report.out)
    assert "Cost ≥ $0.2500 Tokens 3,000,000 Examples" in report.words
    assert "Cancelled tasks are not listed" in report.words

    arguments = ("failures", "r", "--reason", common, "--limit", "2", "--offset", "1")
    assert re.findall(r"job-\d", cli(*arguments).words.partition("Failed tasks 2 to 3 of 3")[2]) == ["job-1", "job-2"]
    for route in ("/api/failures", "/api/runs/r/failures"):
        assert server.get(route, reason=common, limit=2, offset=1) == cli(*arguments, "--json").json
        assert server.http.get(route, params={"reason": "\0é"}).status_code == 404
    assert "no failed tasks at --offset 9" in cli("failures", "--offset", "9").out
    unknown = cli("failures", "--reason", "nope")
    assert (unknown.status, "no failure reason 'nope'" in unknown.err) == (2, True)


def test_a_cut_list_of_reasons_says_so(send, cli):
    send(*(task(error=f"exit status {code}") for code in range(1, 103)))
    assert "the 100 most common of 102 reasons" in cli("failures").words


def total(report):
    return report.wasted_cost_usd, report.wasted_tokens, report.missing_cost_usd, report.complete


def test_the_total_covers_the_reasons_and_tasks_that_are_not_listed(send, cli, ledger):
    send(*(span for code in range(1, 103) for span in spent("x", 0.25, error=f"exit status {code}")))
    send(*spent("well", 9), *spent("stopped", 7, error="", more={"error.type": "CancelledError"}))
    report = ledger.failures(limit=1)
    assert (len(report.reasons), total(report)) == (100, (25.5, 102_000_000, 0, True))
    assert "102 reasons. Cost $25.5000 Tokens 102,000,000 Latest" in cli("failures", "--limit", "1").words


def test_the_total_follows_the_run_and_the_reason_and_so_do_its_gaps(send, cli, ledger):
    send(*spent("x", 1, error="HTTP 500"), *spent("y", 2, 0.5, error="HTTP 504"), run="a")
    send(*spent("x", 4, error="HTTP 500"), *spent("well", 8, 0.25), run_marker("run_start", 0), run="open")
    send(*spent("well", 8), run="sound")
    commonest = ledger.failures().reasons[0].reason_id
    assert total(ledger.failures()) == (7, 28_000_000, 0.5, False)
    assert total(ledger.failures("a")) == (3, 12_000_000, 0.5, False)
    assert total(ledger.failures("open")) == (4, 16_000_000, 0, True)
    assert total(ledger.failures("sound")) == (0, 0, 0, True)
    assert total(ledger.failures(reason=commonest)) == (5, 20_000_000, 0, True)
    assert total(ledger.failures("a", reason=commonest)) == (1, 4_000_000, 0, True)

    send(Span("dropped", 5, 5, {"spanledger.marker": "dropped", "spanledger.dropped_spans": 3}), run="sound")
    assert total(ledger.failures(reason=commonest)) == (5, 20_000_000, None, False)
    assert total(ledger.failures("open")) == (4, 16_000_000, 0, True)
    assert "Nothing is known to have failed (dropped_spans: 3)." in cli("failures", "sound").words


def test_the_total_of_unpriced_failures_is_unknown(send, cli, ledger):
    send(own := task(error="boom"), chat(own, model="home-made"))
    assert total(ledger.failures()) == (None, 110, None, False)
    assert "1 reason. Cost unknown Tokens 110 Incomplete; unpriced_calls: 1." in cli("failures").words


def test_the_commands_that_it_prints_name_their_run_and_ledger(send, cli, database, monkeypatch, tmp_path):
    send(own := task("it", error="boom"), chat(own, model="home-made"), tool(own), run="-it's $HOME")
    send(task("later", 5, error="boom"))
    monkeypatch.setenv("SPANLEDGER_DATABASE", str(tmp_path / "another.db"))
    for command, shown in (("failures", "1 failed task,"), ("tools", "Run -it's $HOME: failed")):
        printed = re.findall(r"spanledger (.*--db .*)", cli(command, "--db", database, "--", "-it's $HOME").out)
        assert shown in cli(*shlex.split(printed[-1])).out
