"""The page's commands, pasted into a real shell."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from selenium.webdriver import Keys

from spanledger.ledger import Ledger
from tests.support.programs import ROOT
from tests.support.proxies import nginx
from tests.support.server import Server

pytestmark = pytest.mark.programs

ODD_TOKEN = "a,b=c+%41 'd\"$e"
CALL = """
from opentelemetry import trace
usage = {"operation.name": "chat", "request.model": "gpt-5-mini", "provider.name": "openai"}
usage |= {"usage.input_tokens": 10**6, "usage.output_tokens": 0}
trace.get_tracer("app").start_span("chat", attributes={f"gen_ai.{key}": value for key, value in usage.items()}).end()
"""
STOCK_EXPORTER = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
"""


def paste(script, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, **variables}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True, timeout=120)


def snippets(browser):
    return browser.run("return [...document.querySelectorAll('.ways pre')].map((one) => one.textContent)")


def sign_in(browser, url, token):
    browser.open(url)
    browser.find("#token").send_keys(token)
    browser.submit(Keys.ENTER)
    browser.expect_refusals("401")


def spent_usd(database):
    with Ledger(database) as ledger:
        return ledger.usage().total.estimated_cost_usd


def test_each_way_reaches_this_ledger_from_another_folder(browser, tmp_path):
    (folder := tmp_path / 'Zoë\'s $HOME \\n "x"').mkdir()
    with Server(database := folder / "ledger.db") as server:
        browser.open(f"{server.url}?budgets")
        set_budget = browser.run("return document.querySelector('.note code').textContent")
        browser.open(server.url)
        assert f"Its database is {database}" in browser.text(".facts")
        exporter, python, from_file, _ = snippets(browser)

        paste(f"{exporter}\npython -c {shlex.quote(STOCK_EXPORTER + CALL)}", tmp_path)
        assert spent_usd(database) == 0.25
        paste(f"python -c {shlex.quote(python + CALL)}", tmp_path)
        assert spent_usd(database) == 0.5
        paste(from_file.replace("FILE", shlex.quote(str(ROOT / "examples/worked_trace.jsonl"))), tmp_path)
        assert spent_usd(database) == 0.5049
        paste(set_budget, tmp_path)
        assert [one["max_cost_usd"] for one in server.get("/api/budgets")["budgets"]] == [50]
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("variable", ["SPANLEDGER_TOKEN", "SPANLEDGER_INGEST_TOKEN"])
def test_the_exporters_settings_hold_behind_a_proxy_and_with_any_token(browser, tmp_path, variable):
    tokens = {"SPANLEDGER_TOKEN": "reader", variable: ODD_TOKEN}
    with Server(tmp_path / "ledger.db", env=tokens) as server:
        config = (ROOT / "deploy/nginx.conf").read_text().replace("http://127.0.0.1:8318", server.url)
        with nginx(config.replace("/ledger/", "/r&d/(costs)/")) as url:
            sign_in(browser, f"{url}/r&d/(costs)/?page=1#main", tokens["SPANLEDGER_TOKEN"])
            exporter = snippets(browser)[0]
            assert "a,b" not in browser.text()
            paste(f"{exporter}\npython -c {shlex.quote(STOCK_EXPORTER + CALL)}", tmp_path, **{variable: ODD_TOKEN})
    assert spent_usd(tmp_path / "ledger.db") == 0.25


def test_it_shows_no_secret_of_the_database_and_no_way_that_cannot_work(browser, postgres):
    login, _, place = postgres.new_database().partition("@")
    with Server(f"{login}:hunter2@{place}?sslpassword=hunter3", env={"SPANLEDGER_FIGURES_TOKEN": "f"}) as server:
        sign_in(browser, server.url, "f")
        shown = browser.text()
        assert "hunter" not in shown + server.http.get("/api/_page/setup", headers={"Authorization": "Bearer f"}).text
    assert f"Its database is {login}@{place} " in shown
    assert ("set PGPASSWORD" in shown, "No token of this server can send" in shown) == (True, True)
    assert "OTEL_" not in shown
