"""Ways for a test's own database to keep its clients waiting."""

from contextlib import ExitStack, contextmanager, suppress

import psutil

from spanledger.ledger.store.db.database import Database


@contextmanager
def locked(database):
    other = Database(database)
    with other.writing() as connection:
        if not other.path:
            connection.exec_driver_sql("LOCK TABLE spanledger_traces IN EXCLUSIVE MODE")
        yield
    other.close()


@contextmanager
def frozen(postgres):
    """The server keeps its sockets open, and answers nothing."""
    server = psutil.Process(postgres.pid)
    with ExitStack() as suspended:
        suspended.enter_context(_suspended(server))  # first, so that it starts no more children
        for child in server.children():
            suspended.enter_context(_suspended(child))
        yield


@contextmanager
def _suspended(process):
    """A backend ends whenever its client leaves. That must not keep the server's other processes stopped."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()
