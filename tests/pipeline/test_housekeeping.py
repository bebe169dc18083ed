"""Pruning when it is needed most: on a full disk, and with nobody there."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest

from spanledger.cli.server import Retention
from spanledger.ledger import BadInput, Ledger
from tests.pipeline.checks import assert_equals_load, deliver, post_once, summary_of
from tests.support import load
from tests.support.programs import eventually
from tests.support.server import Server, spanledger

DAY_S = 86_400


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs privileges")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextmanager
def sending_all_along(server):
    """As a Collector does while the disk is full: it takes up any room at once."""
    bodies, enough = load.generate(1_000, seed=4, run_id="meanwhile")[0], threading.Event()

    def send():
        for body in bodies:
            while not enough.is_set() and post_once(server, body).status_code != 200:
                pass

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            enough.set()
        sending.result()


@pytest.mark.programs
@pytest.mark.parametrize("server_is", ["idle", "receiving", "killed"])
def test_prune_on_a_full_disk(small_disk, server_is):
    database = small_disk / "ledger.db"
    kept, totals = load.generate(20, seed=1, run_id="kept")
    with Server(database) as server:
        deliver(server, kept)
        flood = load.generate(2_000, seed=2, run_id="flood", start=load.DEFAULT_START - 9 * DAY_S)[0]
        assert 503 in (post_once(server, body).status_code for body in flood)
        if server_is == "killed":
            server.process.kill()
        with suppress(OSError), open(small_disk / "the rest", "wb", buffering=0) as rest:
            while rest.write(b"x" * 4096):
                pass

        with sending_all_along(server) if server_is == "receiving" else nullcontext():
            for answer in ("--dry-run", "--yes"):
                result = spanledger("prune", "flood", answer, "--db", database)
                assert (result.returncode, result.stderr) == (0, "")
        if server_is == "idle":
            deliver(server, load.generate(5, seed=3, run_id="afterwards")[0])
        if server_is == "receiving":  # the disk may be full again, and the reserve must be back for that
            assert spanledger("prune", "meanwhile", "--yes", "--db", database).returncode == 0
    with Ledger(database) as ledger:
        assert {run.run_id for run in ledger.runs().items} - {"afterwards"} == {"kept"}
        assert_equals_load(ledger.run_summary("kept"), totals)


@pytest.mark.programs
def test_a_server_keeps_only_what_it_is_told_to_retain(database):
    now = int(time.time())
    recent, totals = load.generate(5, seed=1, run_id="recent", start=now - 89 * DAY_S)
    with Server(database) as server:
        deliver(server, recent + load.generate(5, seed=2, run_id="old", start=now - 91 * DAY_S)[0])
    with Server(database, "--retain", "90d") as server:
        eventually(lambda: [run["run_id"] for run in server.get("/api/runs")["items"]] == ["recent"])
        assert_equals_load(summary_of(server, "recent"), totals)


@pytest.mark.parametrize("age", ["3m", "0d", "90", "2026-01-01"])
def test_an_age_that_could_be_misread_is_refused(age):
    with pytest.raises(BadInput, match="hours, days or weeks"):
        Retention(None, age)
