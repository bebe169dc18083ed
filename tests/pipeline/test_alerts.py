"""The alert rules and the documented queries, in the real Prometheus."""

import re
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.support.programs import PATIENCE_S, ROOT, eventually, local_url, reserved_port
from tests.support.server import Server
from tests.support.spans import chat, request
from tests.support.spend import minutes_ago

pytestmark = pytest.mark.programs


def test_the_rules_over_hours_of_made_up_series():
    for arguments in (
        ["check", "config", "deploy/prometheus.yaml"],
        ["test", "rules", "tests/pipeline/alert_cases.yaml"],
    ):
        result = subprocess.run(["promtool", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)
        assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def prometheus(folder, servers):
    """With the shipped files, made quick. Yields a function from PromQL to the values by their labels."""
    config = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [one.url.removeprefix("http://") for one in servers]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yaml").write_text(re.sub(r"for: \w+", "for: 0s", (ROOT / "deploy/alerts.yaml").read_text()))

    def ask(query):
        with suppress(httpx.HTTPError):
            answer = httpx.get(f"{local_url(port)}/api/v1/query", params={"query": query}, trust_env=False)
            found = answer.raise_for_status().json()["data"]["result"]
            return {"/".join(one["metric"].values()): float(one["value"][1]) for one in found}

    with reserved_port() as port:
        command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
        with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as process:
            try:
                yield ask
            finally:
                process.kill()


def test_prometheus_warns_of_what_two_servers_report(database, tmp_path):
    def call(**options):  # $30 on gpt-5-mini
        return request(chat(None, minutes_ago(2), minutes_ago(1), (40_000_000, 10_000_000), **options))

    firing = 'count by (alertname, gap) (ALERTS{alertstate="firing"})'
    with Server(database) as one, Server(database) as other, prometheus(tmp_path, [one, other]) as ask:
        one.send(call())
        eventually(lambda: ask("sum(min_over_time(spanledger_last_hour_cost_usd[9s] offset 2s))") == {"": 60})
        assert ask(firing) == {}

        other.send(call())
        other.send(call(model="unheard-of"))
        eventually(lambda: ask(firing) == {"SpanledgerSpendRateHigh": 1, "SpanledgerGapsAppearing/unpriced_calls": 1})
        documented = re.findall(r"\| `(max.*)` \|", (ROOT / "docs/operate/monitoring.md").read_text())
        known = [{"gpt-5-mini": 60}, {"shop": 30_000_000}, {"": 60}, {"unheard-of": 1}]
        eventually(lambda: [ask(query) for query in documented] == known)
