"""The ledger's errors. Each is either the caller's to fix or worth a retry, and a transport picks its code by that."""


class LedgerError(Exception):
    """A problem whose message is written for the user."""


class BadInput(LedgerError, ValueError):
    """A setting, parameter or file is wrong. A retry cannot help."""


class NotFound(LedgerError, LookupError):
    """No run, session or task has that id."""


class StoreUnavailable(LedgerError):
    """The database is unreachable, full or read-only. A retry may help."""


class StoreBusy(StoreUnavailable):
    """Another writer holds the database, or too much is waiting."""
