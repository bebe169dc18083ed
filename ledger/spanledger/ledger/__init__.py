"""The ledger's public names. Result types are in `spanledger.ledger.models`; every other module is private."""

from spanledger.ledger.errors import BadInput, LedgerError, NotFound, StoreUnavailable
from spanledger.ledger.ledger import Ledger
from spanledger.ledger.state import extract_full_trace_from_state

__all__ = ["BadInput", "Ledger", "LedgerError", "NotFound", "StoreUnavailable", "extract_full_trace_from_state"]
