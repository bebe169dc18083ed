import logging
import os
import socket
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from spanledger.instrumentation import instrument, run, task
from spanledger.instrumentation._shared import faults
from tests.support.wire import Wire

# Otherwise these libraries fetch lists and credentials, or send traces.
os.environ |= dict.fromkeys(
    (
        *("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"),
        *("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"),
    ),
    "True",
)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    look_up = socket.getaddrinfo

    def checked(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client looked for {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture
def wire():
    with Wire() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def tracing(tmp_path_factory, application_exporter):
    """One ledger for a whole file, whose tests keep apart by their run ids."""
    yield instrument(database=tmp_path_factory.mktemp("db") / "ledger.db", content=True)
    instrument(database=None).shutdown()


@pytest.fixture
def warnings(caplog):
    """Returns what spanledger has logged."""
    faults._reported.clear()
    ours = ("spanledger", "opentelemetry")
    return lambda: [
        one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING and one.name.startswith(ours)
    ]


@pytest.fixture
def recording(tracing, exported):
    """A run of one task. Afterwards the result has its summary, its row, and what other backends add up."""

    @contextmanager
    def record(**limits):
        seen = SimpleNamespace(run_id=uuid.uuid4().hex)
        try:
            with run(seen.run_id), task(**limits) as seen.task:
                yield seen
        finally:
            assert tracing.flush()
            seen.summary = tracing.ledger.run_summary(seen.run_id)
            (seen.row,) = tracing.ledger.run_usage(seen.run_id).items
            seen.cost = pytest.approx(seen.summary.estimated_cost_usd or 0, abs=2e-9)
            seen.flags = {name: count for name, count in (*seen.summary.gaps, *seen.summary.caveats) if count}
            seen.calls = seen.summary.llm_step_count, seen.summary.failed_llm_step_count
            seen.spans = exported.get_finished_spans()
            seen.input_elsewhere = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in seen.spans)

    return record
