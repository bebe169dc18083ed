"""The ledger's public names. Result types are in `spanledger.ledger.models`; every other module is private.

`Ledger` and `extract_full_trace_from_state` are imported on first use. They load SQLAlchemy and pydantic, which takes
most of a second, and `spanledger --help` must be able to import this package without them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from spanledger.ledger.errors import BadInput, LedgerError, NotFound, StoreUnavailable

__all__ = ["BadInput", "Ledger", "LedgerError", "NotFound", "StoreUnavailable", "extract_full_trace_from_state"]

if TYPE_CHECKING:
    from spanledger.ledger.ledger import Ledger
    from spanledger.ledger.state import extract_full_trace_from_state
else:

    def __getattr__(name: str) -> object:
        if name == "models":
            return import_module(f"{__name__}.models")
        module = {"Ledger": "ledger", "extract_full_trace_from_state": "state"}.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "models"]
