"""Who may write while the reserve is in use. `pipeline/test_housekeeping.py` prunes a disk that is really full."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.store import Store
from spanledger.ledger.store.db import sqlite_files
from tests.support.spans import batch_of, chat, request


@pytest.fixture
def on_a_full_disk(tmp_path, sqlite_template, monkeypatch):
    monkeypatch.setattr(sqlite_files, "SCARCE_BYTES", float("inf"))
    monkeypatch.setattr(sqlite_files, "RESERVE_BYTES", 1024)
    monkeypatch.setattr(sqlite_files, "is_disk_full", lambda ledger: True)
    with closing(Store(shutil.copyfile(sqlite_template, tmp_path / "ledger.db")).open(create=True)) as store:
        yield store


def write(store):
    store.append(batch_of(request(chat())))


def test_only_the_thread_that_prunes_gets_the_room(on_a_full_disk, tmp_path):
    store, reserve = on_a_full_disk, tmp_path / "ledger.db-reserve"
    with closing(Store(store.database.path)) as other, ThreadPoolExecutor(1) as thread:
        with store.database.using_reserve():
            other.open(create=True)
            assert not reserve.exists()
            write(store)
            for attempt in (thread.submit(write, store).result, lambda: write(other)):
                with pytest.raises(StoreBusy, match="while it is pruned"):
                    attempt()
        assert reserve.stat().st_size == 1024
        write(other)


def test_opening_to_prune_keeps_the_reserve(on_a_full_disk, tmp_path):
    before = (tmp_path / "ledger.db-reserve").read_bytes()
    Store(on_a_full_disk.database.path).open_to_prune().close()
    assert (tmp_path / "ledger.db-reserve").read_bytes() == before


def test_a_killed_prune_keeps_writers_out_for_two_minutes(on_a_full_disk, tmp_path):
    (claim := tmp_path / "ledger.db-pruning").touch()
    os.utime(claim, (time.time() - 100,) * 2)
    with pytest.raises(StoreBusy):
        write(on_a_full_disk)
    os.utime(claim, (time.time() - 121,) * 2)
    write(on_a_full_disk)
    assert on_a_full_disk.backlog()
