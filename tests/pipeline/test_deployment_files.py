"""The files that users deploy agree with each other and with the docs. No container is started."""

import re

import pytest
import yaml
from typer.main import get_command

from spanledger.cli.main import app
from tests.support.programs import ROOT


def read(name):
    return (ROOT / name).read_text()


def defaults(name):
    return dict(re.findall(r"\$\{env:(\w+):-([^}]*)}", read(name)))


def services(name):
    return yaml.safe_load(read(name))["services"]


@pytest.mark.parametrize("name", ["otel-config.yaml", "examples/existing_collector.yaml"])
def test_the_ledgers_pipeline_is_unsampled_on_disk_and_never_gives_up(name):
    config = yaml.safe_load(read(name))
    assert config["service"]["pipelines"]["traces/ledger"] == {"receivers": ["otlp"], "exporters": ["otlp_http/ledger"]}
    exporter = config["exporters"]["otlp_http/ledger"]
    assert exporter["retry_on_failure"]["max_elapsed_time"] == "0s"
    assert "batch" not in exporter["sending_queue"]
    assert config["extensions"][exporter["sending_queue"]["storage"]]["fsync"] is True


def test_the_defaults_fit_a_local_server_and_jaeger():
    serve = {option.name: option.default for option in get_command(app).commands["serve"].params}
    collector, jaeger = defaults("otel-config.yaml"), defaults("deploy/jaeger.yaml")
    assert (collector["OTELCOL_GRPC_ADDRESS"], collector["OTELCOL_HTTP_ADDRESS"]) == (
        "127.0.0.1:4317",
        "127.0.0.1:4318",
    )
    assert collector["SPANLEDGER_ENDPOINT"] == f"http://{serve['host']}:{serve['port']}"
    assert collector["TRACE_BACKEND_ENDPOINT"] == f"http://{jaeger['JAEGER_OTLP_HTTP_ADDRESS']}"


def test_the_docs_list_every_variable():
    variables = defaults("otel-config.yaml") | defaults("deploy/jaeger.yaml")
    assert [name for name in variables if f"`{name}`" not in read("docs/operate/deploying.md")] == []


@pytest.mark.parametrize("name", ["compose.yaml", "deploy/compose.tempo.yaml"])
def test_compose_mounts_files_that_exist_and_publishes_on_loopback(name):
    for service in services(name).values():
        mounted = [volume.partition(":")[0] for volume in service.get("volumes", ())]
        assert all((ROOT / source).is_file() for source in mounted if source.startswith("./"))
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))


def test_compose_runs_the_tested_collector_with_variables_that_it_reads():
    compose = services("compose.yaml")
    version = yaml.safe_load(read("collector/builder-manifest.yaml"))["dist"]["version"]
    assert compose["collector"]["image"].endswith(f":{version}")
    assert compose["collector"]["environment"].keys() <= defaults("otel-config.yaml").keys()
    assert compose["jaeger"]["environment"].keys() <= defaults("deploy/jaeger.yaml").keys()
