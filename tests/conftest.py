import gc
import os
import shutil
import ssl
import sys

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanledger.instrumentation import instrument
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.support.postgres import Postgres
from tests.support.provider import MockProvider
from tests.support.server import Server
from tests.support.spans import batch_of, request
from tests.support.statement_cache import share_compiled_statements
from tests.support.terminal import run_command

pytest.register_assert_rewrite("tests.support.agents", "tests.support.corpus", "tests.support.spend")
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# A developer's own settings must not send the tests' spans anywhere, or change their results.
for name in list(os.environ):
    if name.startswith(("SPANLEDGER_", "OTEL_", "TRACELOOP_", "LANGSMITH_", "LANGCHAIN_", "OPENAI_", "ANTHROPIC_")):
        del os.environ[name]
# The tests start hundreds of processes, each of which would compile every library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
# Each new HTTP client would otherwise take 40 ms to load the certificates of all authorities.
ssl.SSLContext.load_verify_locations = ssl.SSLContext.load_default_certs = lambda *arguments, **options: None
share_compiled_statements()
gc.set_threshold(50_000)  # at the default, collections take a third of the time of importing the SDKs

# A test that takes a database runs on SQLite and on PostgreSQL, unless it is in one of these files. What they test is
# the same on both. The mark `databases` makes an exception.
SQLITE_ONLY = {
    "cli": "analytics assumed_rates compare demo figures_shown price_updates prices reconcile_advice reports"
    " worked_trace",
    "collector": "agent_cases cases corpus formats importer log_receivers slow_senders ways_in",
    "hosts": "recipes servers",
    "instrumentation": "diagnosis filing langchain real_errors sampling scopes web_responses",
    "ledger": "accounting billed_units dialects gateways merging possible_duplicates producers unknown_or_zero"
    " trust unread_usage",
    "page": "page_failures",
    "pipeline": "alerts isolation",
    "reconciling": "combining files",
}
# Their files take long and often wait, so a worker that began one last would be left to finish alone.
RUN_FIRST = ("pipeline", "hosts", "releases", "collector")


def pytest_collection_modifyitems(items):
    items[:] = sorted(
        (item for item in items if not _is_needless_twin(item)), key=lambda item: item.path.parent.name not in RUN_FIRST
    )


def _is_needless_twin(item):
    kind = item.callspec.params.get("new_database") if hasattr(item, "callspec") else None
    if kind and (mark := item.get_closest_marker("databases")):
        return kind not in mark.args
    listed = SQLITE_ONLY.get(item.path.parent.name, "").split()
    return kind == "postgresql" and item.path.stem.removeprefix("test_") in listed


def pytest_collection_finish():
    """Otherwise every full collection walks the objects of all the SDKs that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres(vacuums=False) as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "ledger.db"
    Store(path).open(create=True).close()
    return path


@pytest.fixture(scope="session")
def postgresql_template(postgres):
    url = postgres.new_database()
    Store(url).open(create=True).close()
    return url.rpartition("/")[2]


@pytest.fixture(scope="session", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.programs)])
def new_database(request, tmp_path_factory):
    """Makes empty databases. With `migrated=True` it copies an empty ledger, which is quicker than making one."""
    template = request.getfixturevalue(f"{request.param}_template")
    if request.param == "postgresql":
        postgres = request.getfixturevalue("postgres")
        return lambda migrated=False: postgres.new_database(
            f"TEMPLATE {template} STRATEGY FILE_COPY" if migrated else ""
        )

    def new_file(migrated=False):
        path = str(tmp_path_factory.mktemp("db") / "ledger.db")
        return shutil.copy(template, path) if migrated else path

    return new_file


@pytest.fixture
def database(request, new_database):
    """Empty, unless the test has a fixture that would make a ledger in it anyway."""
    return new_database(migrated=not {"store", "server", "tracing"}.isdisjoint(request.fixturenames))


@pytest.fixture
def store(database):
    opened = Store(database).open(create=True)
    yield opened
    opened.close()


@pytest.fixture
def ledger(store):
    return Ledger(store)


@pytest.fixture
def send(store):
    """Stores hand-made spans, under the run "r" unless told otherwise."""
    return lambda *spans, run="r": store.append(batch_of(request(*spans, run=run)))


@pytest.fixture
def cli(database, capfd, monkeypatch):
    """Runs a command on the test's database."""
    monkeypatch.setenv("SPANLEDGER_DATABASE", database)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *arguments: run_command(capfd, monkeypatch, *arguments)


@pytest.fixture
def server(database):
    with Server(database) as running:
        yield running


@pytest.fixture(scope="module")
def shared_server(new_database):
    """One for a whole file, whose tests keep apart by their run ids."""
    with Server(new_database(migrated=True)) as running:
        yield running


@pytest.fixture
def provider():
    with MockProvider() as scripted:
        yield scripted


@pytest.fixture(scope="session")
def application_exporter():
    """The application has a tracer provider of its own, as our users do."""
    exporter, application = InMemorySpanExporter(), TracerProvider()
    application.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(application)
    runtime.raise_internal_errors = True
    return exporter


@pytest.fixture
def exported(application_exporter):
    application_exporter.clear()
    return application_exporter


@pytest.fixture
def tracing(database, exported):
    yield instrument(database=database, content=True)
    instrument(database=None).shutdown()
