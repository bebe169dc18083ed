"""Who can read a SQLite ledger and the files beside it."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from spanledger.ledger.store import Store
from spanledger.ledger.store.db import sqlite_files
from tests.releases.test_releases import FOLDER, restore
from tests.support.spans import batch_of, chat, request


@pytest.fixture(autouse=True)
def open_umask_on_a_scarce_disk(monkeypatch):
    monkeypatch.setattr(sqlite_files, "SCARCE_BYTES", float("inf"))
    monkeypatch.setattr(sqlite_files, "RESERVE_BYTES", 1024)
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {file.name.removeprefix("ledger.db"): stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def modes_in_use(path):
    store = Store(path).open(create=True)
    store.append(batch_of(request(chat())))
    found = modes(path.resolve().parent)
    store.close()
    return found


ALL_CLOSED = dict.fromkeys(["", "-wal", "-shm", "-reserve"], 0o600)


@pytest.mark.parametrize("umask", [0, 0o277])
def test_a_new_ledger_is_its_owners_alone(umask, tmp_path):
    os.umask(umask)
    assert modes_in_use(tmp_path / "ledger.db") == ALL_CLOSED


def test_no_file_is_open_at_first_and_closed_later(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    (tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "link.db").symlink_to(tmp_path / "elsewhere/ledger.db")
    assert modes_in_use(link) == dict.fromkeys(["", "-wal", "-shm"], 0o600)
    assert modes(tmp_path)["link.db-reserve"] == 0o600


def test_the_ledger_that_replaces_a_deleted_one_is_closed_too(tmp_path, sqlite_template):
    store = Store(shutil.copyfile(sqlite_template, path := tmp_path / "ledger.db")).open(create=True)
    path.unlink()
    store.append(batch_of(request(chat())))
    assert modes(tmp_path) == ALL_CLOSED
    store.close()


def test_a_shared_ledger_keeps_its_mode_through_an_upgrade(tmp_path):
    restore(FOLDER / "31ccab8", str(path := tmp_path / "ledger.db"))
    path.chmod(0o660)
    shared = dict.fromkeys(["", "-wal", "-shm"], 0o660)
    assert modes_in_use(path) == {**shared, "-reserve": 0o600, ".format-0005": 0o600}


def test_side_files_follow_when_the_owner_closes_a_ledger_that_is_in_use(tmp_path, sqlite_template):
    (tmp_path / "ledger.db-reserve").touch()
    running = Store(shutil.copyfile(sqlite_template, path := tmp_path / "ledger.db")).open(create=True)
    assert set(modes(tmp_path).values()) == {0o666}
    path.chmod(0o600)
    assert modes_in_use(path) == ALL_CLOSED
    running.close()
