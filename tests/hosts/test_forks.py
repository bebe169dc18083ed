"""`fork()` does not wait for the database, and both sides go on recording."""

import pytest

from spanledger.ledger.store.db.database import FORK_WAIT_S
from tests.support.outages import frozen, locked
from tests.support.programs import PATIENCE_S


@pytest.mark.programs
def test_a_fork_while_the_database_hangs(request, database, start, assert_kept):
    process = start("tests.hosts.programs", "fork_while_the_database_hangs")
    assert process.stdout.readline() == "True\n"
    with frozen(request.getfixturevalue("postgres")) if "://" in database else locked(database):
        print(file=process.stdin, flush=True)
        fork_s = float(process.stdout.readline())
    _, errors = process.communicate("\n", timeout=PATIENCE_S)
    assert (fork_s < FORK_WAIT_S / 2, process.returncode, "Traceback" in errors) == (True, 0, False), (fork_s, errors)
    assert_kept(3)


def test_a_fork_during_an_export(start, assert_kept):
    out, errors = start("tests.hosts.programs", "fork_during_an_export").communicate("\n", timeout=PATIENCE_S)
    flushed, fork_s, *exported = out.split()
    assert (flushed, sorted(exported), errors) == ("True", ["0", "1", "2"], "")
    assert float(fork_s) < FORK_WAIT_S / 2
    assert_kept(4)


@pytest.mark.programs
def test_forks_while_threads_write_and_export(start, assert_kept):
    process = start("tests.hosts.programs", "forks_while_threads_write_and_export")
    out, errors = process.communicate(timeout=3 * PATIENCE_S)
    assert "Traceback" not in errors
    assert_kept(int(out))
