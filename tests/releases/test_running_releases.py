"""A released process that is still running when a newer one upgrades its ledger. Each release is really installed."""

import json
import subprocess

import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.releases import freeze
from tests.releases.test_releases import RELEASES
from tests.support.server import Server, eventually, spanledger
from tests.support.spans import SDK, batch_of, chat, request, task

pytestmark = pytest.mark.programs
each_release = pytest.mark.parametrize("release", [release.name for release in RELEASES])

AGENT = """
import sys
from opentelemetry import trace
from spanledger.instrumentation import instrument, run, task

tracing = instrument(database=sys.argv[1])
for line in sys.stdin:
    call = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-5-mini"}
    call |= {"gen_ai.usage.input_tokens": int(line), "gen_ai.usage.output_tokens": 10}
    with run("r"), task(subject=line.strip()):
        trace.get_tracer("app").start_span("chat", attributes=call).end()
    print(tracing.flush(), flush=True)
"""


@pytest.fixture(scope="session")
def pythons(tmp_path_factory):
    commits = [f"{release.name}^{{commit}}" for release in RELEASES]
    if subprocess.run(["git", "rev-parse", *commits], cwd=freeze.PROJECT, capture_output=True).returncode:
        pytest.skip("The releases are installed from git, and this copy of the project lacks that history.")
    return {release.name: freeze.install(release.name, tmp_path_factory.mktemp(release.name)) for release in RELEASES}


def turn(tokens, at=0):
    root = task(start=at, end=at + 1000)
    return root, chat(root, at + 10, at + 20, (tokens, 10))


def seen_twice(tokens, at):
    """One call, which two producers report in traces of their own."""
    return [chat(None, at + n, at + 99 - n, (tokens, 10), id=f"chatcmpl-{at}", scope=["app", SDK][n]) for n in (0, 1)]


def assert_counts(database, inputs):
    """Each of `inputs` is a call with 10 tokens of output, at $0.25 and $2 a million."""
    expected = (len(inputs), sum(inputs), pytest.approx((sum(inputs) * 0.25 + len(inputs) * 20) / 10**6), True)
    with Ledger(database) as ledger:
        by_family = ledger.usage("model_family")
        assert [item.keys["model_family"] for item in by_family.items] == ["gpt-5-mini"]
        for totals in (ledger.run_summary("r"), ledger.usage("day").total, by_family.total):
            found = totals.llm_step_count, totals.total_input_tokens, totals.estimated_cost_usd, totals.complete
            assert found == expected


@each_release
def test_all_that_its_server_acknowledges_is_counted_once(release, pythons, database):
    (root, call), both_here, one_here = turn(100), seen_twice(4000, 5000), seen_twice(50_000, 9000)
    with Server(database, python=pythons[release]) as old:
        old.send(request(*turn(1), call))
        assert old.get("/api/runs/r/usage/summary")["total_input_tokens"] == 101
        upgrade = spanledger("report", "--db", database)
        assert (upgrade.returncode, "Upgrading" in upgrade.stderr) == (0, True)

        old.send(request(root, chat(root, 30, 40, (20, 10)), *turn(300), both_here[0], one_here[0]))
        refusal = old.http.get("/api/runs/r/usage/summary")
        assert refusal.status_code == 503  # it cannot settle them, so it gives no figure
        assert_counts(database, [1, 100, 20, 300, 4000, 50_000])

        old.send(request(both_here[1]))
        new = Store(database).open(create=False)
        new.append(batch_of(request(one_here[1], *turn(600_000))))
        assert_counts(database, [1, 100, 20, 300, 4000, 50_000, 600_000])
    new.rebuild()
    new.close()
    assert_counts(database, [1, 100, 20, 300, 4000, 50_000, 600_000])
    assert spanledger("prune", "r", "--yes", "--db", database).returncode == 0
    assert spanledger("report", "r", "--db", database).returncode == 2


@each_release
def test_all_that_its_agent_flushes_is_counted(release, pythons, database):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([pythons[release], "-c", AGENT, database], text=True, **pipes) as agent:
        for count, tokens in enumerate(inputs := [1, 20, 300], 1):
            print(tokens, file=agent.stdin, flush=True)
            assert agent.stdout.readline() == "True\n"
            assert_counts(database, inputs[:count])
        assert agent.communicate("4000\n", timeout=60) == ("True\n", "")
    assert_counts(database, [*inputs, 4000])


def test_a_ledger_that_the_first_release_broke_under_the_second_is_repaired(pythons, database, tmp_path):
    def second_release(*arguments):
        command = [pythons["31ccab8"], "-m", "spanledger.cli", *arguments, "--db", database]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    twice, file = seen_twice(4000, 5000), tmp_path / "spans.json"
    file.write_text(json.dumps(request(twice[1], *turn(50_000))))
    with Server(database, python=pythons["b88524d"]) as first:
        first.send(request(*turn(1)))
        assert second_release("report").returncode == 0
        first.send(request(*(span for _ in range(100) for span in turn(20)), twice[0]))
        eventually(lambda: first.get("/api/runs/r/usage/summary")["total_input_tokens"] == 6001)
    second_release("import", file)
    assert "shape" in second_release("report").stderr
    assert_counts(database, [1, *[20] * 100, 4000, 50_000])
