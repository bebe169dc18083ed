import json
import time
from types import SimpleNamespace

import pytest

from tests.support.billing.recorded import span_of


@pytest.fixture
def record(send):
    """Stores a span for each billed request."""
    return lambda *requests, run="r", **options: send(*(span_of(one, **options) for one in requests), run=run)


@pytest.fixture
def reconcile(ledger):
    """Each file is bytes, text, or what JSON holds."""

    def content(file):
        return file if isinstance(file, bytes) else (file if isinstance(file, str) else json.dumps(file)).encode()

    return lambda *files, **options: ledger.reconcile(
        [(f"file-{number}", content(file)) for number, file in enumerate(files, 1)], **options
    )


@pytest.fixture
def waits(monkeypatch):
    """The seconds that urllib3 would have slept between attempts."""
    asked = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=asked.append, time=time.time))
    return asked
