"""The hook that `opentelemetry-instrument` calls once it has loaded the instrumentors."""

import logging
import os


def instrument_from_environment() -> None:
    """Without SPANLEDGER_DATABASE, spans are only completed and labelled, for a ledger behind the exporter."""
    from spanledger.instrumentation._setup.instrument import instrument
    from spanledger.ledger import LedgerError

    try:
        instrument(database=os.environ.get("SPANLEDGER_DATABASE") or None)
    except LedgerError as error:
        logging.getLogger("spanledger").error("spanledger records nothing: %s", error)
        instrument(database=None)
