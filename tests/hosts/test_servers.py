"""Real uvicorn, gunicorn and Celery, which end their workers without `atexit` or soon after the last call."""

from contextlib import suppress

import httpx
import pytest

from spanledger.instrumentation._export.process_end import RESULT_WAIT_S
from tests.support.outages import locked
from tests.support.programs import PATIENCE_S, eventually
from tests.support.server import free_port

pytestmark = pytest.mark.programs

UVICORN = "uvicorn tests.hosts.web:asgi --host 127.0.0.1 --port {port}"
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --no-control-socket --workers 2"


@pytest.fixture
def serve(start, tmp_path):
    def serving(command):
        port = free_port()
        with (tmp_path / "log").open("w") as log:
            process = start(*command.format(port=port).split(), stderr=log)

        def get(path):
            return httpx.get(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE_S).raise_for_status()

        def worker():
            with suppress(httpx.TransportError):
                return get("/ready").text

        workers = set()
        eventually(lambda: workers.add(worker()) or len(workers - {None}) == (2 if "--workers" in command else 1))
        return process, get

    return serving


def stop(process):
    process.terminate()
    process.communicate(timeout=PATIENCE_S)


@pytest.mark.databases("sqlite", "postgresql")
def test_no_request_waits_for_a_locked_ledger(serve, database, assert_kept):
    process, get = serve(f"{UVICORN} --workers 2")
    with locked(database):
        waits = [get(path).elapsed.total_seconds() for path in ("/work", "/work-in-thread") * 4]
    stop(process)
    assert max(waits) < RESULT_WAIT_S, waits  # the shortest of our waits for a database
    assert_kept(8)


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "command",
    [
        UVICORN,
        f"{UVICORN} --workers 2",
        f"{GUNICORN} tests.hosts.web:wsgi",
        f"{GUNICORN} --preload --max-requests 1 tests.hosts.web:wsgi",
        f"{GUNICORN} --preload --worker-class uvicorn.workers.UvicornWorker tests.hosts.web:asgi",
    ],
    ids=["uvicorn", "uvicorn's workers", "gunicorn", "gunicorn, one request each", "uvicorn in gunicorn"],
)
def test_a_server_that_is_stopped_after_its_last_request(command, serve, assert_kept):
    process, get = serve(command)
    for _ in range(8):
        get("/work")
    stop(process)
    assert_kept(8)


def test_celery_with_one_task_for_each_child(start, tmp_path, assert_kept):
    env, log = {"QUEUE": str(tmp_path / "queue")}, tmp_path / "log"
    (tmp_path / "queue").mkdir()
    assert start("tests.hosts.jobs", env=env).wait(PATIENCE_S) == 0
    options = "--concurrency 2 --max-tasks-per-child 1 --without-mingle --without-gossip --loglevel INFO"
    with log.open("w") as file:
        worker = start("celery", "--app", "tests.hosts.jobs", "worker", *options.split(), env=env, stderr=file)
    eventually(lambda: log.read_text().count(" succeeded in ") == 8)
    stop(worker)
    assert_kept(8)
