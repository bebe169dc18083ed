"""From the store's records to the models that `Ledger` returns. Nothing here writes, or holds any SQL."""
