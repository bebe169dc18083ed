"""From ended spans to the ledger or an exporter: processing, queueing, filtering text, and saving at the end."""
