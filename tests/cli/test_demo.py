"""The demo, and the questions that follow a run with failures."""

import os
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from spanledger.cli.demo_agent import Folder
from spanledger.ledger import Ledger
from tests.support.agents import assert_equals_bill, price_of
from tests.support.provider import MockProvider, Reply, ToolCall, Usage
from tests.support.server import Server, spanledger
from tests.support.terminal import run_command


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "src").mkdir(parents=True)
    (tmp_path / "outside.txt").write_text("outside")
    files = {"src/good.py": "print(1)", "src/limited.py": "print(2)", "blank.txt": " \n", "a.bin": "\0", ".env": "KEY"}
    for path, text in files.items():
        (root / path).write_text(text)
    (root / "link").symlink_to(tmp_path / "outside.txt")
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture
def backend():
    """Stands for a Collector and for LangSmith. Yields its address and the paths that it is sent."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def real_places(folder, url):
    return {
        "SPANLEDGER_DATABASE": str(folder / "real.db"),
        "SPANLEDGER_ANALYTICS": f"chdb:{folder / 'real-copy'}",
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "LANGSMITH_TRACING": "true",
        "LANGSMITH_ENDPOINT": url,
        "LANGSMITH_API_KEY": "none",
    }


def printed(result, name):
    (line,) = (line for line in result.stdout.splitlines() if line.startswith(f"spanledger {name} "))
    return shlex.split(line)[1:]


def test_with_no_options_it_needs_no_key_and_its_simulated_spend_reaches_no_real_place(
    tmp_path, backend, capfd, monkeypatch
):
    url, paths = backend
    result = spanledger("demo", cwd=tmp_path, env=real_places(tmp_path, url))
    assert (result.returncode, result.stderr) == (0, "")
    for part in (
        "9 (5 completed, 2 failed, 2 skipped)",
        "Model calls        20, 1 more failed (1 with HTTP 429)",
        "Tool calls         15",
        "simulated",
    ):
        assert part in result.stdout
    assert "A budget of $0.005 a task stopped docs/faq.md." in result.stdout
    assert "The ledger agrees with the bill" in result.stdout
    assert "They were not exported." in result.stdout
    in_readme = (Path(__file__).parents[2] / "README.md").read_text().split("```text\n")[1].partition("```")[0]
    assert [line for line in in_readme.splitlines() if line not in result.stdout] == []
    predicted, real = (float(result.stdout.split(f"{name} saving")[1].split()[0][1:]) for name in ("Predicted", "Real"))
    assert predicted == pytest.approx(real, rel=0.15)
    with Ledger(tmp_path / "spanledger-demo.db") as ledger:
        mended, first = (ledger.savings(run.run_id) for run in ledger.runs().items)
    assert ([one.cause for one in first.findings], mended.findings) == (["system_changed"], [])
    assert paths == []
    assert {file.name.partition(".")[0] for file in tmp_path.iterdir()} == {"spanledger-demo"}
    assert "docs/faq.md" in run_command(capfd, monkeypatch, *printed(result, "failures")).out


@pytest.mark.programs
def test_the_printed_command_serves_the_demo_and_leaves_the_real_copy_alone(tmp_path, backend):
    env = real_places(tmp_path, backend[0])
    *options, flag, database = printed(spanledger("demo", cwd=tmp_path, env=env), "serve")[1:]
    assert flag == "--db"
    with Server(database, *options, env=env) as server:
        _, run = server.get("/api/runs")["items"]
        assert (run["task_count"], server.get("/api/usage")["total"]["llm_step_count"]) == (9, 2 * 20)
    assert list(tmp_path.glob("real*")) == []


@pytest.mark.programs
def test_it_exports_once_it_is_given_a_ledger(tmp_path, backend):
    url, paths = backend
    assert spanledger("demo", "--db", tmp_path / "demo.db", env={"OTEL_EXPORTER_OTLP_ENDPOINT": url}).returncode == 0
    assert set(paths) == {"/v1/traces"}


@pytest.mark.programs
def test_a_run_on_a_named_model_equals_the_bill_and_answers_each_question(project, database, cli):
    def reads(name):
        return Reply("", (ToolCall("read_file", {"path": f"src/{name}"}),), Usage(1000, 20), when=name)

    script = [
        reads("good.py"),
        Reply("It prints.", usage=Usage(1320, 30, 1024), when="good.py"),
        reads("limited.py"),
        *[Reply(status=429, when="limited.py")] * 3,  # the client tries three times
    ]
    with MockProvider(script) as provider:
        model = ("--model", "openai:gpt-5-mini", "--base-url", f"{provider.url}/v1")
        result = spanledger("demo", project, *model, "--run", "night", "--db", database)
    assert (result.returncode, "simulated" in result.stdout) == (0, False)
    with Ledger(database) as ledger:
        assert [run.run_id for run in ledger.runs().items] == ["night"]
        assert_equals_bill(ledger.run_summary("night"), provider)
        assert {row.subject_path: row.skip_reason or row.status for row in ledger.run_usage("night").items} == {
            "a.bin": "binary",
            "blank.txt": "empty",
            "link": "a link that leaves the folder",
            "pipe": "not a regular file",
            "src/good.py": "completed",
            "src/limited.py": "failed",
        }
    (reason,) = cli("failures", "--json").json["reasons"]
    assert (reason["diagnostic_code"], reason["wasted_tokens"]) == ("rate_limited", 1020)
    assert reason["wasted_cost_usd"] == pytest.approx((1000 * 0.25 + 20 * 2) / 1e6)
    (read_file,) = cli("tools", "--json").json["items"]
    assert (read_file["call_count"], read_file["estimated_result_tokens"]) == (2, 1320 - 1000 - 20)
    assert cli("report", "--json").json["cache_savings_usd"] == pytest.approx(1024 * (0.25 - 0.025) / 1e6)
    by_extension = cli("usage", "--by", "tag:extension", "--json").json["items"][0]
    assert (by_extension["keys"]["tag:extension"], by_extension["estimated_cost_usd"]) == (
        ".py",
        pytest.approx(sum(map(price_of, provider.bill))),
    )


@pytest.mark.parametrize("path", ["../outside.txt", "link", ".env", "src/../../outside.txt", "a\0b", "pipe"])
def test_the_tools_are_confined_to_the_folder(project, path):
    folder = Folder(project)
    assert folder.read_file(path).startswith("Error")
    assert folder.read_file(str(project.parent / "outside.txt")).startswith("Error")
    assert folder.list_folder("..").startswith("Error")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--model", "gpt-5"], "provider:name"), (["--model", "nobody:x"], "nobody"), (["--base-url", "x"], "--model")],
)
def test_a_bad_model(cli, arguments, cause):
    result = cli("demo", *arguments)
    assert (result.status, cause in result.err, result.err.count("\n")) == (2, True, 1)
