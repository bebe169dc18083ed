"""OpenLIT."""

from spanledger.ledger.dialects.producers.conventions import Reader


class OpenLit(Reader):
    estimates_cost = True
    estimates_tokens = True
