import gc
import os
import shutil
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
share_compiled_statements()


def pytest_collection_finish():
    """Otherwise every full collection walks the objects of all the SDKs that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.programs)])
def new_database(request, tmp_path_factory):
    """Makes empty databases. Every test that uses one runs on both kinds."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: str(tmp_path_factory.mktemp("db") / "ledger.db")


@pytest.fixture
def database(new_database):
    return new_database()


@pytest.fixture(scope="session")
def empty_ledger(tmp_path_factory):
    """Copying a SQLite ledger is much quicker than running the migrations."""
    path = tmp_path_factory.mktemp("empty") / "ledger.db"
    Store(path).open(create=True).close()
    return path


@pytest.fixture
def store(database, empty_ledger):
    if "://" not in database and not os.path.exists(database):
        shutil.copy(empty_ledger, database)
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
def server(database):
    with Server(database) as running:
        yield running


@pytest.fixture(scope="module")
def shared_server(new_database):
    """One for a whole file, whose tests keep apart by their run ids."""
    with Server(new_database()) as running:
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
